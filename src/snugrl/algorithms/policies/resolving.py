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
from snugrl.config.validation import build_settings, with_changes
from snugrl.errors import InputError

# Policies that agree in these learn from the same batches of one replay buffer.
_SAMPLING = (
    *("algo.name", "algo.batch_size", "algo.learning_starts", "algo.updates_per_step", "algo.rollout_steps"),
    *("algo.n_step", "algo.sequence_length", "algo.burn_in", "algo.stride"),
)
_ROLLOUT, _HORIZON = "algo.rollout_steps", "algo.schedule_steps"
_OF_THE_RUN = _HORIZON, "net.precision"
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


def with_other_algorithms(
    settings: Settings, given: Mapping[str, Any], resolve: Callable[[Mapping[str, Any]], Settings]
) -> Settings:
    """Gives each policy of another algorithm that one's defaults, from `resolve`. The run stores them all."""
    run, added = flatten(settings.as_dict()), dict[str, Any]()
    inherited = {key: value for key, value in given.items() if key.startswith(("net.", "selfplay."))}
    inherited |= {key: run[key] for key in ("env", "wrappers", "steps", "envs", "preset", _HORIZON)}
    rollout = {} if settings.algo.abilities.off_policy else {_ROLLOUT: run.get(_ROLLOUT)}
    for name, policy in settings.named_policies.items():
        with naming_policy(name):
            if (algo := _algorithm_name(policy.overrides, settings.algo.name)) == settings.algo.name:
                continue
            off_policy, replay = ALGORITHMS[algo].abilities.off_policy, _replay(given) if policy.learns else _NO_BUFFER
            own = flatten(resolve(inherited | (replay if off_policy else rollout) | policy.overrides).as_dict())
        own = {key: value for key, value in own.items() if key.startswith(_GROUPS) and key not in _OF_THE_RUN}
        rollout = rollout if off_policy or not policy.learns else {_ROLLOUT: own[_ROLLOUT]} | rollout
        added |= in_policy(name, {key: x for key, x in own.items() if policy.learns or not key.startswith("replay.")})
    return with_changes(settings, added)


def with_own_buffers(settings: Settings, run: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """If the policies cannot all learn from the same batches, gives each off-policy one a replay buffer of its own.

    Args:
        run: The run's dotted keys with its defaults, of which those under `replay.` pass to its algorithm's policies.
        given: Those that the user gave.
    """
    own = {name: policy_settings(settings, name) for name, policy in settings.named_policies.items() if policy.learns}
    flats = (flatten(each.as_dict()) for each in (settings, *own.values()))
    if settings.replay and len({repr([flat.get(key) for key in _SAMPLING]) for flat in flats}) == 1:
        return settings
    buffered = [name for name, each in own.items() if each.replay]
    for key in _replay(given):
        if all(f"policies.{name}.{key}" in given for name in buffered):
            instead = f"Give policies.{buffered[0]}.{key}" if buffered else "Remove it"
            raise InputError(f"{key} would reach no policy of this run. {instead}.", code="setting_does_not_apply")
    added: dict[str, Any] = {}
    for name in (name for name in buffered if own[name].algo.name == settings.algo.name):
        keys = _replay(run) | _replay(settings.named_policies[name].overrides)
        added |= in_policy(name, _replay(flatten(with_changes(own[name], keys).as_dict())))
    return with_changes(settings, added)


def learning_settings(settings: Settings) -> dict[str, Settings]:
    """The settings of whatever learns, by the prefix of its keys: of each named policy that does, or of the run."""
    named = (name for name, policy in settings.named_policies.items() if policy.learns)
    return {f"policies.{name}.": policy_settings(settings, name) for name in named} or {"": settings}


def _replay(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key.startswith("replay.")}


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
            if own.net.precision != settings.net.precision:
                raise InputError("net.precision is the whole run's. Give it there.", code="invalid_policies")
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
