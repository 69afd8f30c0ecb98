"""The settings of each named policy: the run's, under those that the policy has of its own. It imports no JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from snugrl.algorithms.policies.groups import PolicyGroup
from snugrl.algorithms.registry import ALGORITHMS, settings_type
from snugrl.config.keys import POLICY_GROUPS, flatten
from snugrl.config.policies import NETWORK, PolicySettings, in_policy, keys_by_policy
from snugrl.config.schedules import Schedule
from snugrl.config.settings import Settings
from snugrl.config.validation import build_settings
from snugrl.errors import InputError

# Policies that agree in these learn from the same batches of one replay buffer.
_SAMPLING = (
    *("algo.name", "algo.batch_size", "algo.learning_starts", "algo.updates_per_step", "algo.rollout_steps"),
    *("algo.n_step", "algo.sequence_length", "algo.burn_in", "algo.stride"),
)
_ROLLOUT, _HORIZON = "algo.rollout_steps", "algo.schedule_steps"
_NO_BUFFER = {"replay.capacity": 2**40}
"""For a frozen policy, whose windows need not fit in any."""
_GROUPS = tuple(f"{group}." for group in POLICY_GROUPS)


@contextmanager
def naming_policy(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"In the policy {name}: {error}",)
        raise


def policy_settings(settings: Settings, name: str) -> Settings:
    """Those of a run in which this policy were the only one."""
    own = (policy := settings.named_policies.get(name, PolicySettings())).overrides
    flat = {key: value for key, value in flatten(settings.as_dict()).items() if not key.startswith("policies")}
    with naming_policy(name):
        algo = _algorithm_name(own, settings.algo.name)
        if algo != settings.algo.name:
            flat = {key: value for key, value in flat.items() if not key.startswith(("algo.", "replay."))}
        flat |= own | {"algo.name": algo, "algo.schedule_steps": settings.algo.schedule_steps, "policies": "shared"}
        flat |= {"init_from": policy.init_from} if policy.init_from else {}
        kind = settings_type(algo, flat)
        flat |= _NO_BUFFER if kind.abilities.off_policy and not policy.learns else {}
        return build_settings(kind, flat, _keys_elsewhere())


def policy_defaults(
    settings: Settings, given: Mapping[str, Any], resolve: Callable[[Mapping[str, Any]], Settings]
) -> dict[str, Any]:
    """What the run stores for its policies beyond what was `given`, so that no later default can change them.

    A policy of another algorithm gets that algorithm's defaults, from `resolve`. If the policies cannot all learn from
    the same batches, each off-policy one gets the settings of a replay buffer of its own.
    """
    run, added, whole = flatten(settings.as_dict()), dict[str, Any](), dict[str, dict[str, Any]]()
    inherited = {key: value for key, value in given.items() if key.startswith(("net.", "selfplay."))}
    inherited |= {key: run[key] for key in ("env", "wrappers", "steps", "envs", "preset", "algo.schedule_steps")}
    rollout = {} if settings.algo.abilities.off_policy else {_ROLLOUT: run.get(_ROLLOUT)}
    for name, policy in settings.named_policies.items():
        if policy.acts != NETWORK:
            continue
        own = policy.overrides
        with naming_policy(name):
            if (algo := _algorithm_name(own, settings.algo.name)) != settings.algo.name:
                off_policy = ALGORITHMS[algo].abilities.off_policy
                shared = {key: value for key, value in given.items() if key.startswith("replay.")}
                shared = shared if policy.learns else _NO_BUFFER
                own = flatten(resolve(inherited | (shared if off_policy else rollout) | own).as_dict())
                own = {key: value for key, value in own.items() if key.startswith(_GROUPS) and key != _HORIZON}
                rollout = rollout if off_policy or not policy.learns else {_ROLLOUT: own[_ROLLOUT]} | rollout
                added |= in_policy(name, {key: x for key, x in own.items() if policy.learns or "replay." not in key})
            else:
                own = run | own
        if policy.learns:
            whole[name] = own
    sampling = {repr([flat.get(key) for key in _SAMPLING]) for flat in (run, *whole.values())}
    if len(sampling) > 1 or any(policy.replay for policy in settings.named_policies.values()):
        for name, flat in whole.items():
            added |= in_policy(name, {key: value for key, value in flat.items() if key.startswith("replay.")})
    return added


def check_policies(settings: Settings) -> None:
    """Refuses named policies that cannot train in one run, whatever its env."""
    policies, lengths = settings.named_policies, {}
    if policies and not any(policy.learns for policy in policies.values()):
        message = "Every policy is frozen, scripted or random, so none would learn. Let one train, or use snugrl eval."
        raise InputError(message, code="invalid_policies")
    has_own_buffers = any(policy.replay for policy in policies.values())
    for name, policy in policies.items():
        if policy.acts != NETWORK:
            continue
        own = policy_settings(settings, name)
        with naming_policy(name):
            if own.has_actors:
                raise InputError(f"{own.algo.name}'s actors run one policy. Use ppo.", code="invalid_policies")
            if policy.algo.get("schedule_steps", settings.algo.schedule_steps) != settings.algo.schedule_steps:
                raise InputError("algo.schedule_steps is the whole run's. Give it there.", code="invalid_policies")
            if has_own_buffers and policy.learns and own.replay and own.replay.storage not in ("auto", "device"):
                raise InputError(
                    f"replay.storage={own.replay.storage}: these policies learn from different batches, so each has a "
                    "replay buffer of its own, which is on the device. Use replay.storage=auto.",
                    code="invalid_policies",
                )
            if has_own_buffers and own.replay and any(isinstance(value, Schedule) for _, value in own.replay):
                raise InputError(
                    "A policy's own replay buffer takes no schedule. Give numbers.", code="invalid_policies"
                )
        if policy.learns and not own.replay:
            lengths[name] = getattr(own.algo, "rollout_steps", None)
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{length} in {name}" for name, length in lengths.items())
        message = (
            f"All policies learn from the same rollouts, and algo.rollout_steps is {listed}. Give one for the run."
        )
        raise InputError(message, code="invalid_policies")


def update_units(learners: Sequence[PolicyGroup], own: Mapping[str, Settings], *, team: bool) -> list[list[str]]:
    """The names of the policies that learn, with those under one mixer or central critic together."""
    units: dict[object, list[str]] = {}
    for name, _, side, _ in learners:
        algo = own[name].algo
        units.setdefault((side, algo.name) if team and algo.learns_jointly else name, []).append(name)
    for lead, *others in units.values():
        ours = flatten(own[lead].as_dict())
        for name in others:
            if ":" in own[lead].algo.name:
                raise InputError(
                    f"{lead} and {name} would learn together, and a class of your own updates one policy. "
                    "Use policies=shared, or give each policy a team of its own.",
                    code="invalid_policies",
                )
            theirs, keys = flatten(own[name].as_dict()), own[lead].algo.team_settings
            for key in (key for key in ours if key in (*_SAMPLING, *keys) or key.startswith("replay.")):
                if ours[key] != theirs[key]:
                    raise InputError(
                        f"{lead} and {name} learn together, as one team, so they need the same {key}. "
                        f"They have {ours[key]} and {theirs[key]}. Give it for the whole run.",
                        code="invalid_policies",
                    )
    return list(units.values())


def without_replaced_policies(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A config file's keys, less those of `policies` that `given` has in the other form: a word, or names."""
    if "policies" in given:
        return {key: value for key, value in stored.items() if not key.startswith("policies.")}
    return {key: value for key, value in stored.items() if key != "policies" or not keys_by_policy(given)}


def _algorithm_name(own: Mapping[str, Any], otherwise: str) -> str:
    if (name := str(own.get("algo.name", otherwise))) == otherwise or (name := name.strip().lower()) in ALGORITHMS:
        return name
    raise InputError(
        f"algo.name={name!r:.80} is not a built-in algorithm. Choose one of {', '.join(ALGORITHMS)}. "
        "A class of your own can be the run's algorithm.",
        code="unknown_algorithm",
    )


def _keys_elsewhere() -> set[str]:
    return {f"algo.{name}" for each in ALGORITHMS.values() for name in each.model_fields} | {"replay.capacity"}
