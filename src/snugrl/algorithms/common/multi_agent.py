"""Parameter sharing: lays a team's agents along the batch axis, so that one network serves them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from snugrl.algorithms.base import Batch
from snugrl.envs.spaces import Space, make_leaf
from snugrl.envs.spec import Spec
from snugrl.envs.step import Step
from snugrl.networks.encoders import plain_encoder

STATE = "obs.state"


class Agents:
    """Converts between a team's steps and a batch of single agents, each of which also observes its id."""

    def __init__(self, spec: Spec, *, central: bool) -> None:
        """With `central`, training also sees the global state."""
        assert spec.team
        self.count, self._central, self.membership = len(spec.team.agents), central, spec.team.membership
        self._encoders = {name: plain_encoder(leaf, spec) for name, leaf in spec.obs.items()}
        self.state_size = spec.team.state_size or self.count * sum(each.features for each in self._encoders.values())
        agent_id = make_leaf("Discrete", np.int32, (), 0, len(self.membership.everyone) - 1)
        own: dict[str, Space] = {"own": spec.observation_space, "agent": agent_id}
        state = make_leaf("Box", np.float32, self.state_size, -np.inf, np.inf)
        self.actor_spec = Spec(own, spec.action_space)
        """What one agent observes: its own observation and its id."""
        self.critic_spec = Spec({**own, "state": state} if central else own, spec.action_space)

    def state(self, step: Step) -> Float[Array, "*batch state"]:
        """The env's global state, or else all observations concatenated."""
        if step.state is not None:
            return jnp.asarray(step.state)
        features = jnp.concatenate([encoder(step.obs[name]) for name, encoder in self._encoders.items()], -1)
        return features.reshape(*step.first.shape, -1)

    def per_agent(self, step: Step) -> Step:
        """A Step whose batch holds every agent of every env, with its own reward and the team's flags."""
        obs = {"obs.own" + name.removeprefix("obs"): array for name, array in step.obs.items()}
        obs["obs.agent"] = jnp.broadcast_to(jnp.array(self.membership.ids), step.reward.shape)
        obs |= {STATE: self._repeat(self.state(step), step)} if self._central else {}
        return self.alone(step._replace(obs=obs))

    def alone(self, step: Step) -> Step:
        """`per_agent` with nothing added to the observations."""
        flags = {name: self._repeat(getattr(step, name), step) for name in ("first", "last", "terminal")}
        return self.fold(step._replace(state=None, **flags), step.first.ndim)  # type: ignore[no-any-return]

    def _repeat(self, shared: Any, step: Step) -> Any:
        return jnp.repeat(jnp.expand_dims(shared, step.first.ndim), self.count, step.first.ndim)

    def fold(self, tree: Any, axis: int) -> Any:
        """Merges the agents' `axis` into the envs' before it."""
        return jax.tree.map(lambda x: x.reshape(*x.shape[: axis - 1], -1, *x.shape[axis + 1 :]), tree)

    def unfold(self, tree: Any, axis: int) -> Any:
        """The inverse of `fold`."""
        return jax.tree.map(lambda x: x.reshape(*x.shape[: axis - 1], -1, self.count, *x.shape[axis:]), tree)


class Teammate(NamedTuple):
    """One policy of a team that updates together."""

    algorithm: Any
    state: Any
    batch: Batch
    """Its own agents' part of the team's."""


def joint_step(team: Sequence[Teammate]) -> Step:
    """The first teammate's rows, with the rewards and flags of all the team's agents, policy by policy."""
    steps = [mate.batch.rows.step for mate in team]
    joined: dict[str, Any] = {
        name: jnp.concatenate([getattr(each, name) for each in steps], -1) for name in ("reward", "alive", "dead")
    }
    return steps[0]._replace(**joined)


def with_team_reward(step: Step) -> Step:
    """Gives every agent the mean of all agents' rewards."""
    return step._replace(reward=jnp.broadcast_to(step.reward.mean(-1, keepdims=True), step.reward.shape))


def per_agent_episodes(per_agent: Step) -> Step:
    """Ends each agent's episode where it dies or leaves. Rows from which it is absent start no transition."""
    return per_agent._replace(last=per_agent.last | ~per_agent.alive, terminal=per_agent.terminal | per_agent.dead)
