"""The base class of JAX envs with one agent. It keeps their time limit, and draws their parameters."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from snugrl.envs.host_env import wrapper_chain
from snugrl.envs.info import numbers_in
from snugrl.envs.jax_env import EnvOutput, JaxEnv, read_mask, read_observation, traced_number
from snugrl.envs.lazy import jax, jnp
from snugrl.envs.observations import as_dicts, select_leaf
from snugrl.envs.param_batch import ParamBatch
from snugrl.envs.spaces import describe, to_json
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.envs.step import Arrays, Step
from snugrl.errors import InputError


class Transition(NamedTuple):
    """What one step of one env gives. At an episode's end, `obs` is the final observation."""

    obs: Any
    state: Any
    reward: Any
    terminal: Any
    truncated: Any
    info: Any


class EpisodeState(NamedTuple):
    """An env's own state, with what snugrl keeps beside it."""

    own: Any
    steps: Any
    row: Any
    """Of the ParamBatch, if there is one."""


class JaxAgentEnv(JaxEnv):
    """A JAX env with one agent. `params` are whatever its library passes to it, or a ParamBatch of those."""

    pools_resets = True
    truncates_itself = False
    """Whether the env sees to `spec.max_steps`."""
    spec_reads_params = True
    """Whether its parameters can change its spaces or its time limit."""

    def __init__(self, params: Any = None) -> None:
        self._params, self._batch = params, params if isinstance(params, ParamBatch) else None
        self._bare_state = self.truncates_itself and not self._batch
        with self._reading_spec():
            rows = range(self._batch.size if self._batch and self.spec_reads_params else 1)
            self.spec = _common_spec([self.read_spec(self._params_of(row)) for row in rows])

    @abstractmethod
    def read_spec(self, params: Any) -> Spec: ...

    @abstractmethod
    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        """The first observation and state of an episode."""

    @abstractmethod
    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        """`action` has the form of the action space."""

    def mask_in(self, obs: Any, state: Any) -> Any:
        return select_leaf(self.spec, obs, (MASK_KEY,))

    def render(self, state: Any) -> tuple[Any, float | None]:
        """`frame`, of the env's own state."""
        return None, None

    def frame(self, state: Any) -> tuple[Any, float | None]:
        return self.render(state if self._bare_state else state.own)

    def _params_of(self, row: Any) -> Any:
        return self._batch.row(row) if self._batch else self._params

    def _reset(self, key: Any) -> EnvOutput:
        row = None
        if self._batch:
            key, row_key = jax.random.split(key)
            row = jax.random.randint(row_key, (), 0, self._batch.size)
        obs, own = self.first(key, self._params_of(row))
        _require_arrays(own)
        return self._output(Transition(obs, own, 0.0, False, False, None), 0, row, first=True)

    def _step(self, state: Any, action: Arrays, key: Any) -> EnvOutput:
        own, steps, row = (state, 0, None) if self._bare_state else state
        before = _dtypes(own)  # A step may change its argument.
        result = self.transition(key, own, self.spec.actions.for_env(action, jnp), self._params_of(row))
        _require_same_state(before, _dtypes(result.state))
        if self.spec.max_steps and not self.truncates_itself:
            result = result._replace(truncated=jnp.logical_or(result.truncated, steps + 1 >= self.spec.max_steps))
        return self._output(result, steps + 1, row, first=False)._replace(info=numbers_in(result.info, traced_number))

    def _output(self, result: Transition, steps: Any, row: Any, *, first: bool) -> EnvOutput:
        raw = as_dicts(result.obs, self.spec.observation_space)
        obs, in_space = read_observation(self.spec, raw)
        terminal, truncated = (_scalar(getattr(result, name), bool, name) for name in ("terminal", "truncated"))
        last = terminal | truncated
        legal = None
        if self.spec.mask:
            legal = read_mask(self.spec, self.mask_in(raw, result.state))
            legal |= terminal | (truncated & ~self.spec.actions.has_legal_action(legal, jnp))
        step = Step(obs, _scalar(result.reward, jnp.float32, "reward"), jnp.asarray(first), last, terminal, legal)
        state = result.state if self._bare_state else EpisodeState(result.state, steps, row)
        return EnvOutput(state, step, in_space | terminal)


def require_bare(env: Any, fix: str) -> None:
    """Refuses an env that is inside its library's wrappers for resetting or batching."""
    for name in (type(layer).__name__ for layer in wrapper_chain(env)):
        if "AutoReset" in name or "Vmap" in name:
            message = f"The env is inside {name}, and snugrl batches and resets envs itself. {fix}"
            raise InputError(message, code="invalid_env")


def _require_arrays(state: Any) -> dict[str, Any]:
    """The state's leaves by their paths. Refuses one that is no array."""
    found = {f"state{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(state)}
    for name, leaf in found.items():
        if not hasattr(leaf, "dtype") and not isinstance(leaf, int | float):
            raise InputError(
                f"The env's {name} is a {type(leaf).__name__}, which JAX cannot trace. Use arrays in a dict or a "
                "NamedTuple, or decorate a dataclass with jax.tree_util.register_dataclass.",
                code="invalid_env_output",
            )
    return found


def _dtypes(state: Any) -> dict[str, Any]:
    return {name: jax.typeof(leaf).dtype for name, leaf in _require_arrays(state).items()}


def _require_same_state(before: dict[str, Any], after: dict[str, Any]) -> None:
    """A step's state is stored in the dtypes of a reset's, which must not round it."""
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if old is None or new is None or (jnp.issubdtype(new, jnp.floating) and not jnp.issubdtype(old, jnp.floating)):
            old, new = ("missing" if dtype is None else dtype for dtype in (old, new))
            raise InputError(
                f"The env's {name} is {old} after reset, and {new} after step. Keep each part of the state, and its "
                "type. Start a float at 0.0, not 0.",
                code="invalid_env_output",
            )


def _scalar(value: Any, dtype: Any, name: str) -> Any:
    array = jnp.asarray(value, dtype)
    if array.size != 1:
        message = f"A step's {name} has the shape {array.shape}. Return one value, for one env with one agent."
        raise InputError(message, code="invalid_env_output")
    return array.reshape(())


def _common_spec(specs: Sequence[Spec]) -> Spec:
    """The first, with the longest time limit of all."""
    first, limits = specs[0], [spec.max_steps for spec in specs]
    for other in specs:
        if to_json(other.action_space) != to_json(first.action_space):
            spaces = f"{describe(first.action_space)} and {describe(other.action_space)}"
            message = f"The sets of a ParamBatch give different action spaces: {spaces}. Declare one for all of them."
            raise InputError(message, code="invalid_env")
    return replace(first, max_steps=max(filter(None, limits)) if all(limits) else None)
