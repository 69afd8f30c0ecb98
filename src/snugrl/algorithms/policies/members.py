"""The kinds of policy that are not a team's algorithm as it stands: independent learners, frozen, random, scripted."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.multi_agent import Agents, per_agent_episodes
from snugrl.compiling import shapes_of
from snugrl.envs.script import FAILED, Script
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.errors import InputError

QUERIES = ("probabilities", "value", "q_values", "log_prob")
"""What a trained policy may be asked, if its algorithm has the method."""
_ONE_SCRIPT_AT_A_TIME = threading.RLock()  # The seeds of a wave are threads, and share the global generators.


class IndependentLearners:
    """A single-agent algorithm for a team: it takes each agent of each env for an env of its own."""

    def __init__(self, inner: Any, spec: Spec) -> None:
        self._inner, self._agents = inner, Agents(spec, central=False)
        self.data, self.weights = inner.data, inner.weights
        for name in filter(partial(hasattr, inner), QUERIES):
            setattr(self, name, partial(self._query, name))

    def describe(self) -> str:
        return str(self._inner.describe())

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        return self._inner.init(key, spec.of_one_agent())

    def initial_carry(self, batch: int) -> Any:
        return self._inner.initial_carry(batch * self._agents.count)

    def act(
        self, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool, **noise: Any
    ) -> tuple[Any, Arrays, Arrays]:
        agents = self._agents
        carry, *chosen = self._inner.act(
            weights, carry, agents.alone(step), clock, key, greedy, **agents.fold(noise, 1)
        )
        return carry, *agents.unfold(chosen, 1)

    def update(self, state: Any, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[Any, Any, Arrays]:
        agents, (step, *chosen) = self._agents, batch.rows
        rows = Row(per_agent_episodes(agents.alone(step)), *agents.fold(chosen, 2))
        weight = None if batch.weight is None else jnp.repeat(batch.weight, agents.count)
        state, errors, metrics = self._inner.update(state, Batch(rows, batch.carry, weight), clock, key)
        return state, None if errors is None else agents.unfold(errors, 1).mean(1), metrics

    def _query(self, name: str, weights: Any, carry: Any, step: Step, *action: Arrays) -> Array:
        agents = self._agents
        return agents.unfold(getattr(self._inner, name)(weights, carry, agents.alone(step), *agents.fold(action, 1)), 1)  # type: ignore[no-any-return]


class Frozen:
    """An algorithm whose state is only its weights. It acts as a trained policy does, past the end of any schedule."""

    def __init__(self, inner: Any) -> None:
        self._inner, self.initial_carry = inner, inner.initial_carry
        for name in filter(partial(hasattr, inner), QUERIES):
            setattr(self, name, getattr(inner, name))

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        return self._inner.weights(self._inner.init(key, spec))

    def weights(self, state: Any) -> Any:
        return state

    def act(
        self, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Any, Arrays, Arrays]:
        carry, action, _ = self._inner.act(weights, carry, step, clock._replace(steps=jnp.float32(2**63)), key, greedy)
        return carry, action, {}


class _WithoutWeights:
    """A policy with no network and no memory."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def init(self, key: PRNGKeyArray, spec: Spec) -> tuple[()]:
        return ()

    def weights(self, state: Any) -> tuple[()]:
        return ()

    def initial_carry(self, batch: int) -> tuple[()]:
        return ()


class RandomActions(_WithoutWeights):
    """Uniformly random legal actions, even when asked to be greedy."""

    def act(
        self, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Any, Arrays, Arrays]:
        layout, lead, action = self._spec.actions, step.reward.shape, {}
        draws = jax.random.uniform(key, (*lead, layout.mask_size + layout.continuous), minval=-1)
        if layout.choices:
            scores = jnp.where(self._legal(step), draws[..., : layout.mask_size], -2)
            action["discrete"] = jnp.stack([each.argmax(-1) for each in jnp.split(scores, layout.starts[1:], -1)], -1)
        if layout.continuous:
            action["continuous"] = draws[..., layout.mask_size :]
        return carry, action, {}

    def probabilities(self, weights: Any, carry: Any, step: Step) -> Array:
        choices = jnp.split(self._legal(step), self._spec.actions.starts[1:], -1)
        return jnp.concatenate([legal / legal.sum(-1, keepdims=True) for legal in choices], -1)

    def _legal(self, step: Step) -> Any:
        return jnp.ones((*step.reward.shape, self._spec.actions.mask_size), bool) if step.legal is None else step.legal


class Scripted(_WithoutWeights):
    """The user's function, which a compiled program calls on the host for each agent that acts.

    It is never traced, since a draw from Python's or NumPy's generator would silently become a constant.
    """

    def __init__(self, spec: Spec, script: Script, seats: np.ndarray) -> None:
        """In a game, `seats` are the numbers of its own."""
        super().__init__(spec)
        self._script, self._seats = script, seats.tolist()

    def act(
        self, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Any, Arrays, Arrays]:
        acting = step.alive & ~jnp.expand_dims(step.last, range(1, step.reward.ndim))
        inputs = step.obs, step.legal, step.seat, acting, jax.random.bits(key, acting.shape)
        shapes = shapes_of(self._spec.zero_action(), len(step.last))
        return carry, jax.pure_callback(self._on_host, shapes, inputs, vmap_method="sequential"), {}

    def _on_host(self, inputs: Any) -> Arrays:
        obs, legal, seats, acting, seeds = jax.tree.map(np.asarray, inputs)
        action = self._spec.zero_action(len(acting))
        with _ONE_SCRIPT_AT_A_TIME:
            try:
                for at in map(tuple, np.argwhere(acting)):
                    agent = at[1] if self._spec.team else self._seats.index(seats[at])
                    own = {name: array[at] for name, array in obs.items()}, None if legal is None else legal[at]
                    for name, values in self._script.act(agent, *own, int(seeds[at])).items():
                        action[name][at][: len(values)] = values
            except InputError as error:
                Script.failure = error
                return {name: np.full_like(array, FAILED) for name, array in action.items()}
        return action
