"""The base class of JAX envs: a batch of copies as two pure functions that return Steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from snugrl.envs.lazy import jax, jnp, np
from snugrl.envs.observations import mismatch_error, select_leaf
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.envs.tracebacks import user_errors

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray


class EnvOutput(NamedTuple):
    """What a JAX env returns from a reset or a step."""

    state: Any
    step: Step
    in_space: Any
    """Whether the observation's integers and categories are what its space declares."""
    won: Any = None
    info: Any = None
    """Of a step: its numbers, by name."""
    payoff: Any = None
    """In a game, the return so far, which includes what came before the seat's first turn."""


class ResetPool(NamedTuple):
    """First states that were made ahead, one for each env. Each starts one episode at most, so they have no bias."""

    outputs: EnvOutput
    used: Any


class JaxEnvBatch(Protocol):
    """All that the fused loop asks of its envs. `pool` is whatever they share."""

    spec: Spec

    def reset(self, keys: PRNGKeyArray) -> EnvOutput: ...

    def empty_pool(self, keys: PRNGKeyArray) -> Any: ...

    def tick(self, state: Any, last: Any, action: Arrays, keys: PRNGKeyArray, pool: Any) -> tuple[EnvOutput, Any]: ...


class JaxEnv(ABC):
    """An env that is traced into the trainer's programs. It is stateless, so one object serves every copy and seed."""

    spec: Spec
    pools_resets = False
    """Whether first states come from a ResetPool. Otherwise all envs compute a reset whenever one needs it."""
    renders = False
    """Whether `frame` can draw a state."""

    def reset(self, keys: PRNGKeyArray) -> EnvOutput:
        """Starts an episode for each key."""
        # Weak types would make the state's type differ between a reset and a step.
        return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), jax.vmap(self._reset)(keys))  # type: ignore[no-any-return]

    def empty_pool(self, keys: PRNGKeyArray) -> ResetPool | None:
        if not self.pools_resets:
            return None
        return ResetPool(jax.tree.map(jnp.zeros_like, jax.eval_shape(self.reset, keys)), jnp.int32(len(keys)))

    def tick(
        self, state: Any, last: Any, action: Arrays, keys: PRNGKeyArray, pool: ResetPool | None
    ) -> tuple[EnvOutput, ResetPool | None]:
        """Steps each env, or resets it if its step was the `last`."""
        stepped, shapes = jax.vmap(self._step)(state, action, keys), jax.eval_shape(self.reset, keys)
        info, stepped = stepped.info, stepped._replace(info=None)
        stepped = jax.tree.map(lambda like, x: jnp.broadcast_to(x, like.shape).astype(like.dtype), shapes, stepped)
        if pool:
            output, pool = self._start_from_pool(stepped, last, keys, pool)
        elif not _branches_are_cheap():
            output = _where(last, self.reset(keys), stepped)
        else:
            output = jax.lax.cond(last.any(), lambda: _where(last, self.reset(keys), stepped), lambda: stepped)
        return output._replace(info=info), pool

    def _start_from_pool(
        self, stepped: EnvOutput, last: Any, keys: PRNGKeyArray, pool: ResetPool
    ) -> tuple[EnvOutput, ResetPool]:
        """Loops of no rounds or one stand for `cond`, which copies its state, and under vmap runs both branches."""

        def refill(index: Any, _: ResetPool) -> ResetPool:
            # Keys that depend on the index also keep XLA from moving the reset out of its loop.
            return ResetPool(self.reset(jax.vmap(jax.random.fold_in, (0, None))(keys, 2**20 + index)), jnp.int32(0))

        def start(index: Any, stepped: EnvOutput) -> Any:
            rows = index + pool.used + jnp.cumsum(last) - 1
            return _where(last, jax.tree.map(lambda x: x[rows], pool.outputs), stepped)

        pool = jax.lax.fori_loop(0, (pool.used + last.sum() > len(last)).astype(int), refill, pool)
        output = jax.lax.fori_loop(0, last.any().astype(int) if _branches_are_cheap() else 1, start, stepped)
        return output, pool._replace(used=pool.used + last.sum())

    def frame(self, state: Any) -> tuple[Any, float | None]:
        """A picture of one env's state, if it `renders`, and the frames a second that it declares."""
        return None, None

    def use_shaped_reward(self) -> None:  # noqa: B027
        """From now on, Steps hold the env's shaped reward too, if it has one."""

    def reveal(self, keys: Collection[str]) -> None:  # noqa: B027
        """From now on, observations also hold those of these keys that the adapter leaves out unless asked."""

    @abstractmethod
    def _reset(self, key: PRNGKeyArray) -> EnvOutput: ...

    @abstractmethod
    def _step(self, state: Any, action: Arrays, key: PRNGKeyArray) -> EnvOutput:
        """At an episode's end it returns the final observation, and does not reset."""

    @contextmanager
    def _reading_spec(self) -> Iterator[None]:
        """For the code that sets `spec`. Then it traces a reset and a step, so that errors show before planning."""

        def reset_and_step() -> None:
            keys = jax.random.split(jax.random.key(0), 1)
            first = self.reset(keys)
            action = jax.tree.map(jnp.asarray, self.spec.zero_action(1))
            self.tick(first.state, first.step.last, action, keys, self.empty_pool(keys))

        with user_errors("Tracing the env", "env_trace_failed"):
            yield
            self.spec.require_precision()
            jax.eval_shape(reset_and_step)


def _branches_are_cheap() -> bool:
    """At a branch a GPU waits for the host, which takes longer than most resets do."""
    from snugrl.compiling import targets_cpu

    return targets_cpu()


def _where(last: Any, first: EnvOutput, stepped: EnvOutput) -> Any:
    return jax.tree.map(lambda *both: jax.vmap(jnp.where)(last, *both), first, stepped)


def read_observation(spec: Spec, raw: Any) -> tuple[Arrays, Any]:
    """One traced observation as a Step holds it, and whether its values are in its space."""
    obs, in_space = {}, jnp.asarray(True)
    for name, (path, leaf) in spec.paths.items():
        value = select_leaf(spec, raw, path)
        value = jnp.asarray(value) if isinstance(value, int | float) else value
        if not hasattr(value, "shape") or (value.shape != leaf.shape and (value.size, leaf.size) != (1, 1)):
            example = jax.tree.map(lambda x: np.zeros(jnp.shape(x), jnp.result_type(x)), raw)
            raise mismatch_error(spec, f"{name} is declared as {leaf}, and something else came.", example)
        value = jnp.reshape(value, leaf.shape)
        obs[name] = value.astype(leaf.stored_dtype)
        if leaf.stored_dtype.kind != "f":
            in_space &= (obs[name] == value).all()
        if leaf.kind != "Box":
            in_space &= ((value >= leaf.low) & (value <= leaf.high)).all()
    return obs, in_space


def traced_number(value: Any, agents: int = 1) -> Any:
    """A traced value of `info` as one float, which for one of each agent's is their mean. None if it is no number."""
    if not isinstance(value, int | float) and getattr(getattr(value, "dtype", None), "kind", "V") not in "biuf":
        return None
    return jnp.asarray(value, jnp.float32).mean() if jnp.size(value) == 1 or jnp.shape(value) == (agents,) else None


def read_mask(spec: Spec, mask: Any) -> Any:
    legal = jnp.ravel(mask).astype(bool)
    spec.actions.read_mask(np.ones(legal.shape, bool))  # Its size is all that is known while tracing.
    return legal
