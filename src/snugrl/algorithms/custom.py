"""Loads a user's algorithm, and checks what each of its methods returns while JAX traces it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Replay, Rollout
from snugrl.algorithms.common.multi_agent import Teammate
from snugrl.algorithms.registry import ALGORITHMS, algorithm_class, built_in_parent
from snugrl.algorithms.resolve import ALL_KEYS, absolute_paths, without_decay
from snugrl.config.algorithms import AlgoSettings, NetSettings, OffPolicySettings
from snugrl.config.fields import dump_group
from snugrl.config.keys import flatten
from snugrl.config.settings import GAME_SCORES
from snugrl.config.validation import build_scheduled, check_keys
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.envs.tracebacks import source_location, tracing_errors
from snugrl.errors import InputError
from snugrl.networks.custom import unwrap_static, wrap_static

MAX_METRICS = 31
_RESERVED_METRICS = {
    *("seed", "step", "time", "updates", "episodes", "episode_return", "episode_length", "episode_win_rate"),
    *("eval_return", "win_rate", "episode_success_rate", "success_rate", *GAME_SCORES),
}
_METHODS = {
    "__init__": "settings, net, spec, envs",
    "init": "key, spec",
    "weights": "state",
    "initial_carry": "batch",
    "act": "weights, carry, step, clock, key, greedy",
    "probabilities": "weights, carry, step",
    "update": "state, batch, clock, key",
}
_OPTIONAL = ("initial_carry", "probabilities")


def _invalid(where: Any, problem: str) -> InputError:
    return InputError(f"{source_location(where)} {problem}.", code="invalid_algorithm")


def _settings_class(cls: type) -> type[AlgoSettings]:
    found = getattr(cls, "Settings", None)
    if not isinstance(found, type) or not issubclass(found, AlgoSettings):
        bases = "snugrl.extend.OffPolicySettings if it needs a replay buffer, or else from snugrl.extend.AlgoSettings"
        raise _invalid(cls, f"has no class Settings. Derive one from {bases}")
    if (parent := built_in_parent(cls)) and not issubclass(found, ALGORITHMS[parent]):
        raise _invalid(
            cls, f"has Settings of another algorithm. Derive them from {algorithm_class(parent).__name__}.Settings"
        )
    return found


def _recorded_abilities(cls: type) -> dict[str, Any]:
    """What a run's settings record of the class, so that they can be read without loading it."""
    if parent := built_in_parent(cls):
        return {"algo.extends": parent}
    learns_from = "replay" if issubclass(_settings_class(cls), OffPolicySettings) else "rollout"
    return {"algo.learns_from": learns_from, "algo.for_teams": bool(getattr(cls, "for_teams", False))}


def typed_settings(cls: type, given: Mapping[str, Any]) -> AlgoSettings:
    """The class's typed settings, from the dotted keys under `algo.`."""
    group, kind = _settings_class(cls), _recorded_abilities(cls)
    for key, value in kind.items():
        if given.get(key, value) != value:
            message = f"{key} is {given[key]}, and {cls.__qualname__} makes it {value}. Start a run without it."
            raise InputError(message, code="invalid_setting")
    algo = {key: value for key, value in given.items() if key.startswith("algo.") and key not in kind}
    own = {f"algo.{name}" for name in group.model_fields}
    # A class that an earlier release pickled lacks the fields that its base has gained since.
    algo = {key: value for key, value in algo.items() if key in own or key[5:] not in AlgoSettings.model_fields}
    check_keys(algo, own, cls.__qualname__, ALL_KEYS)
    with tracing_errors(group.__qualname__):
        return build_scheduled(group, {key.removeprefix("algo."): value for key, value in algo.items()}, "algo.")


def complete_settings(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the class adds to the `given` settings: its `defaults`, and its own under `algo.` as plain data."""
    defaults = getattr(cls, "defaults", {})
    if not isinstance(defaults, Mapping):
        raise _invalid(cls, f"has defaults of type {type(defaults).__name__}. Give a dict of settings")
    defaults = {key: value for key, value in flatten(defaults).items() if key not in given}
    if file := getattr(sys.modules.get(cls.__module__), "__file__", None):
        defaults = absolute_paths(defaults, Path(file).parent)
    typed = typed_settings(cls, {**defaults, **without_decay(given)})
    defaults = {key: value for key, value in defaults.items() if key not in without_decay(given)}
    algo = dump_group(typed)
    if parent := ALGORITHMS.get(built_in_parent(cls) or ""):
        # The fields that it does not declare itself are the presets' to choose.
        own = {
            name for base in type(typed).__mro__ if base not in parent.__mro__ for name in inspect.get_annotations(base)
        }
        algo = {name: value for name, value in algo.items() if name in own}
        if (
            "noise_correlation" in parent.model_fields
            and not _takes_noise(cls)
            and "algo.noise_correlation" not in given
        ):
            defaults.setdefault("algo.noise_correlation", 0.0)  # Its `act` explores in its own way.
    return defaults | flatten({"algo": algo}) | _recorded_abilities(cls)


def _takes_noise(cls: Any) -> bool:
    parameters = inspect.signature(cls.act).parameters.values()
    return any(each.name == "noise" or each.kind is each.VAR_KEYWORD for each in parameters)


def wrap_custom(cls: type, settings: AlgoSettings, net: NetSettings, spec: Spec, envs: int) -> CheckedAlgorithm:
    """Checks the signatures of a user's class, and builds it."""
    for name, arguments in _METHODS.items():
        method = getattr(cls, name, None)
        if method is None and name in _OPTIONAL:
            continue
        if method in (None, object.__init__):
            raise _invalid(cls, f"has no {name}. Add `def {name}(self, {arguments})`")
        try:
            is_static = isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod)
            inspect.signature(method).bind(*(arguments if is_static else f"self, {arguments}").split(", "))
        except TypeError:
            raise _invalid(method, f"takes other arguments than (self, {arguments})") from None
    with tracing_errors(cls.__qualname__):
        algorithm = cls(settings, net, spec, envs)
    return CheckedAlgorithm(algorithm, spec, off_policy=isinstance(settings, OffPolicySettings))


class CheckedAlgorithm:
    """A user's algorithm, with defaults for its optional methods. A wrong result is an error that names its line."""

    def __init__(self, inner: Any, spec: Spec, *, off_policy: bool) -> None:
        self._inner, self._spec = inner, spec
        with tracing_errors(type(inner).__qualname__):
            data = getattr(inner, "data", None)
        if not isinstance(data, Replay if off_policy else Rollout):
            fix = "Set it to a Replay where Settings derive from OffPolicySettings, and else to a Rollout"
            raise _invalid(type(inner), f"has data = {data!r:.80}. {fix}")
        counts = (data.window, data.batch, data.stride, data.ticks or 1) if isinstance(data, Replay) else data
        if not all(type(n) is int and n > 0 for n in counts) or getattr(data, "updates_per_row", 1) < 1e-4:
            raise _invalid(type(inner), f"has data = {data}. Its sizes and its rate must be above 0")
        self.data: Rollout | Replay = data
        if hasattr(type(inner), "probabilities") and spec.actions.choices:
            self.probabilities = self._probabilities
        for name in filter(partial(hasattr, type(inner)), ("value", "q_values", "log_prob", "held_out_metrics")):
            setattr(self, name, partial(self._query, name))
        if getattr(inner, "Settings", AlgoSettings).abilities.actors:
            self.upcoming = lambda state: wrap_static(inner.upcoming(unwrap_static(state)))

    def describe(self) -> str:
        if hasattr(self._inner, "describe"):
            return str(self._call("describe"))
        if isinstance(data := self.data, Rollout):
            return f"one per rollout of {data.length:,} rows for each env"
        return (
            f"{data.batch:,} windows of {data.window:,} rows a batch, "
            f"{data.updates_per_row:g} per row after {data.learning_starts:,} rows"
        )

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        return self._as_arrays("init", "state", wrap_static(self._call("init", key, self._spec)))

    def weights(self, state: Any) -> Any:
        leaves, structure = jax.tree.flatten(state)
        placeholders = [_Placeholder(index) for index in range(len(leaves))]
        try:
            picked = wrap_static(self._inner.weights(unwrap_static(jax.tree.unflatten(structure, placeholders))))
            return jax.tree.map(lambda place: leaves[place.number], picked)
        except Exception as error:
            raise self._error("weights", f"must only pick parts of the state, and compute nothing ({error})") from error

    def initial_carry(self, batch: int) -> Any:
        if not hasattr(self._inner, "initial_carry"):
            return ()
        carry = self._as_arrays("initial_carry", "carry", self._call("initial_carry", batch))
        for path, leaf in jax.tree.leaves_with_path(carry):
            # A built-in algorithm may lay a team's agents along the batch.
            if leaf.shape[:1] != (batch,) and not built_in_parent(type(self._inner)):
                problem = f"gave carry{jax.tree_util.keystr(path)} the shape {leaf.shape} for a batch of {batch}"
                raise self._error("initial_carry", f"{problem}. Every leaf must begin with the batch")
        return carry

    def act(
        self, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool, **noise: Any
    ) -> tuple[Any, Arrays, Arrays]:
        step = jax.tree.map(jnp.asarray, step)
        result = self._call("act", unwrap_static(weights), carry, step, clock, key, greedy, **noise)
        after, action, extras = self._check_triple("act", result, "carry, action, extras")
        envs = len(step.first)
        after = self._check_like("act", "carry", after, carry)
        action = self._check_like("act", "action", action, self._spec.zero_action(envs))
        extras = self._check_dict("act", "extras", extras)
        if wrong := [name for name, extra in extras.items() if extra.shape[:1] != (envs,)]:
            raise self._error("act", f"gave extras[{wrong[0]!r}] a shape that does not begin with the batch, {envs}")
        if (marks := getattr(self.data, "starts", None)) and _describe(extras.get(marks)) != f"bool {(envs,)}":
            raise self._error("act", f"must give a bool for each env in extras[{marks!r}], which data.starts names")
        return after, action, extras

    def update(self, state: Any, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[Any, Any, Arrays]:
        result = self._call("update", unwrap_static(state), batch, clock, key)
        after, errors, metrics = self._check_triple("update", result, "state, errors, metrics")
        after = self._check_like("update", "state", wrap_static(after), state)
        if batch.weight is not None:
            errors = jnp.abs(
                self._check_like("update", "the errors that replay.prioritized needs", errors, batch.weight)
            )
        return after, errors, self._check_metrics(metrics)

    def update_team(self, team: Sequence[Teammate], clock: Clock, key: PRNGKeyArray) -> tuple[Any, Any, list[Arrays]]:
        """The built-in parent's joint update of several policies, which calls the user's losses."""
        parent = built_in_parent(type(self._inner))
        if not parent or not type(self._inner).update.__module__.startswith("snugrl.algorithms."):
            problem = "updates one policy, and these learn together. Use policies=shared, or override only a loss"
            raise self._error("update", problem)
        inner = [Teammate(mate.algorithm._inner, unwrap_static(mate.state), mate.batch) for mate in team]
        states, errors, metrics = self._call("update_team", inner, clock, key)
        after = [
            self._check_like("update", "state", wrap_static(new), mate.state)
            for new, mate in zip(states, team, strict=True)
        ]
        return after, errors, list(map(self._check_metrics, metrics))

    def _check_metrics(self, given: Any) -> Arrays:
        metrics = self._check_dict("update", "metrics", given)
        for name, value in metrics.items():
            if value.shape or name in _RESERVED_METRICS or len(metrics) > MAX_METRICS:
                rule = f"Give up to {MAX_METRICS} scalars, named none of {', '.join(sorted(_RESERVED_METRICS))}"
                raise self._error("update", f"gave the metric {name!r} as {_describe(value)}. {rule}")
        return metrics

    def _probabilities(self, weights: Any, carry: Any, step: Step) -> Any:
        expected = jnp.zeros((*step.reward.shape, self._spec.actions.mask_size))
        return self._check_like(
            "probabilities", "the probabilities", self._query("probabilities", weights, carry, step), expected
        )

    def _query(self, method: str, weights: Any, carry: Any, *arrays: Any) -> Any:
        return self._call(method, unwrap_static(weights), carry, *jax.tree.map(jnp.asarray, arrays))

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        with tracing_errors(f"{type(self._inner).__qualname__}.{method}"):
            return getattr(self._inner, method)(*arguments, **keywords)

    def _error(self, method: str, problem: str) -> InputError:
        return _invalid(getattr(self._inner, method), problem)

    def _check_triple(self, method: str, result: Any, names: str) -> tuple[Any, ...]:
        if type(result) is not tuple or len(result) != 3:
            raise self._error(method, f"must return three values: {names}")
        return result

    def _check_dict(self, method: str, what: str, arrays: Any) -> Arrays:
        flat = isinstance(arrays, dict) and len(jax.tree.leaves(arrays)) == len(arrays)
        if not flat or not all(isinstance(name, str) and jax.tree_util.all_leaves([x]) for name, x in arrays.items()):
            raise self._error(method, f"must give its {what} as a dict of arrays by name, which may be empty")
        return self._as_arrays(method, what, arrays)  # type: ignore[no-any-return]

    def _as_arrays(self, method: str, what: str, tree: Any) -> Any:
        """With Python's numbers as arrays, which a checkpoint gives back just as they were."""

        def array(path: Any, leaf: Any) -> Any:
            if isinstance(leaf, int | float) or getattr(getattr(leaf, "dtype", None), "kind", "V") in "biuf":
                return jnp.asarray(leaf, jnp.result_type(leaf))
            problem = f"gave {what}{jax.tree_util.keystr(path)} as {_describe(leaf)}, which cannot be stored"
            raise self._error(method, f"{problem}. Keep to NumPy's dtypes, and use the key that each call is given")

        return jax.tree.map_with_path(array, tree)

    def _check_like(self, method: str, what: str, tree: Any, like: Any) -> Any:
        tree = self._as_arrays(method, what, tree)
        found, wanted = (
            {jax.tree_util.keystr(path): _describe(leaf) for path, leaf in jax.tree.leaves_with_path(each)}
            for each in (tree, like)
        )
        for path in (*wanted, *found):
            if found.get(path) != wanted.get(path):
                problem = f"gave {found.get(path, 'nothing')} for {what}{path}"
                raise self._error(method, f"{problem}, where {wanted.get(path, 'nothing')} is expected")
        return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


class _Placeholder:
    """Stands in for a leaf, and fails in any arithmetic."""

    def __init__(self, number: int) -> None:
        self.number = number


def _describe(leaf: Any) -> str:
    return f"{leaf.dtype} {leaf.shape}" if hasattr(leaf, "shape") else f"a {type(leaf).__name__}"
