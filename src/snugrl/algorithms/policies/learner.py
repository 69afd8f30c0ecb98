"""Trains several policies from one stream of steps, each on its own agents' part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Replay, Rollout
from snugrl.algorithms.common.multi_agent import Teammate
from snugrl.algorithms.common.noise import inner_carry, with_noise
from snugrl.algorithms.policies.groups import sides_of
from snugrl.algorithms.policies.members import RandomActions
from snugrl.algorithms.policies.multi_policy import Member, MultiPolicy, flat
from snugrl.algorithms.policies.own_replay import OwnReplay
from snugrl.algorithms.policies.pool import PLAYS_RANDOM, Lineup, OpponentPool, PoolState
from snugrl.compiling import shapes_of
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step, strip_prefix
from snugrl.errors import InputError

# No policy's name has a dot.
POOL_KEY, REPLAY_PREFIX = "selfplay.pool", "replay."
_BENCHED = "selfplay.benched"
_TICKS_BETWEEN_UPDATES = 8
"""If every policy has a replay buffer of its own, and so none sets the length of a rollout."""


class TrainingCarry(NamedTuple):
    """What the policies keep between the steps of training."""

    own: dict[str, Any]
    past: dict[str, Any]
    """Of the opponents from the pool."""
    lineup: Lineup | None


class MultiPolicyLearner(MultiPolicy):
    """The algorithm of a run with several policies.

    Args:
        settings: The run's.
        units: The names of the policies that learn. Those under one mixer or central critic update as one unit.
    """

    def __init__(self, settings: Settings, spec: Spec, members: Sequence[Member], units: Sequence[Sequence[str]]):
        super().__init__(spec, members)
        self.units, self._envs = {unit[0]: [self.members[name] for name in unit] for unit in units}, settings.envs
        self.learners = {member.group.name: member for unit in self.units.values() for member in unit}
        asked = {name: self._data_of(self.members[name]) for name in self.units}
        lengths = [data.length for data in asked.values() if isinstance(data, Rollout)]
        self.data: Rollout | Replay = Rollout(lengths[0] if lengths else _TICKS_BETWEEN_UPDATES)
        self._buffers: dict[str, OwnReplay] = {}
        for name, data in asked.items():
            if isinstance(data, Replay) and settings.replay:
                self.data = data
            elif isinstance(data, Replay):
                self._buffers[name] = self._own_replay(self.members[name], data)
        self._pool = self._opponent_pool(settings) if spec.team and settings.selfplay else None

    def describe(self) -> str:
        lines = {name: member.algorithm.describe() for name, member in self.learners.items()}
        if len(set(lines.values())) == 1:
            return f"for each policy, {lines.popitem()[1]}"
        return "; ".join(f"for {name}, {line}" for name, line in lines.items())

    def init(self, key: PRNGKeyArray, spec: Spec) -> dict[str, Any]:
        state = super().init(key, spec)
        if self._pool:
            state[POOL_KEY] = self._pool.init(self._learners_weights(state))
        if self._buffers:
            step, clock = shapes_of(spec.zero_step(), self._envs), Clock(jnp.zeros(()), jnp.zeros((), jnp.uint32))
            inputs = self.training_weights(state), self.training_carry(self._envs), step, clock, key
            row = Row(step._replace(shaping=None), *jax.eval_shape(self.collect, *inputs)[1:])
            state |= {REPLAY_PREFIX + name: buffer.init(row) for name, buffer in self._buffers.items()}
        return state

    def training_weights(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What `collect` acts by."""
        return self.weights(state) | ({POOL_KEY: state[POOL_KEY]} if self._pool else {})

    def training_carry(self, envs: int) -> TrainingCarry:
        plain, pool = self.initial_carry(envs), self._pool
        noisy = {
            name: with_noise(plain[name], envs, member.view.spec, member.settings.algo.exploration_correlation)
            for name, member in self.learners.items()
        }
        past = {name: plain[name] for name in self.learners if pool and pool.slots}
        return TrainingCarry(plain | noisy, past, pool.first_lineup(envs) if pool else None)

    def collect(
        self, weights: Any, carry: TrainingCarry, step: Step, clock: Clock, key: PRNGKeyArray
    ) -> tuple[TrainingCarry, Arrays, Arrays]:
        """`act` as training does it: with each policy's exploration noise, and with opponents from the pool."""
        if not self._pool or carry.lineup is None:
            own, action, extras = self.act(weights, carry.own, step, clock, key, False)
            return carry._replace(own=own), action, extras
        keys = jax.random.split(key, 4)
        own, action, extras = self.act(weights, carry.own, step, clock, keys[0], False)
        lineup, past = self._pool.draw(weights[POOL_KEY], carry.lineup, step.first, keys[1]), carry.past
        benched, opponents = self._pool.benched(lineup), []
        if self._pool.slots:
            keys_by_env = jax.random.split(keys[2], len(step.first))
            act = jax.vmap(partial(self._act_as_past, weights[POOL_KEY], clock))
            past, earlier = act(jnp.maximum(lineup.opponent, 0), carry.past, step, keys_by_env)
            opponents.append((lineup.opponent >= 0, earlier))
        if self._pool.plays_random:
            random = RandomActions(self.spec).act((), (), step, clock, keys[3], False)[1]
            opponents.append((lineup.opponent == PLAYS_RANDOM, random))
        for plays, other in opponents:
            action = jax.tree.map(partial(jnp.where, (benched & plays[:, None])[..., None]), other, action)
        return TrainingCarry(own, past, lineup), action, extras | {_BENCHED: benched}

    def update(self, state: Any, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[Any, Any, Arrays]:
        """The metrics are each policy's, as `KEY/POLICY`, and the mean over those of the first one's algorithm."""
        state, errors, metrics = dict(state), [], dict[str, Any]()
        for index, (lead, unit) in enumerate(self.units.items()):
            update, own_key = partial(self._update_unit, unit), jax.random.fold_in(key, index)
            states = {member.group.name: state[member.group.name] for member in unit}
            if buffer := self._buffers.get(lead):
                inputs = states, state[REPLAY_PREFIX + lead], batch.rows, clock, own_key
                states, state[REPLAY_PREFIX + lead], own = buffer.learn(update, *inputs)
            else:
                states, error, own = update(states, batch, clock, own_key)
                errors.append(error)
            state, metrics = state | states, metrics | own
        if self._pool:
            state[POOL_KEY] = self._pool.snapshot(state[POOL_KEY], self._learners_weights(state), clock.steps)
        priorities = None if batch.weight is None else jnp.stack(errors).mean(0)
        return state, priorities, self._means(metrics) | metrics

    def _update_unit(
        self, unit: Sequence[Member], states: Mapping[str, Any], batch: Batch, clock: Clock, key: PRNGKeyArray
    ) -> tuple[dict[str, Any], Any, Arrays]:
        names = [member.group.name for member in unit]
        team = [
            Teammate(member.algorithm, states[name], self._own_batch(member, unit, batch))
            for name, member in zip(names, unit, strict=True)
        ]
        if len(team) > 1:
            after, errors, metrics = team[0].algorithm.update_team(team, clock, key)
        else:
            alone, errors, own = team[0].algorithm.update(*team[0][1:], clock, key)
            after, metrics = [alone], [own]
        named = {f"{key}/{name}": x for name, own in zip(names, metrics, strict=True) for key, x in own.items()}
        return dict(zip(names, after, strict=True)), errors, named

    def _own_batch(self, member: Member, unit: Sequence[Member], batch: Batch) -> Batch:
        rows, view, algo, name = batch.rows, member.view, member.settings.algo, member.group.name
        team = [
            agent
            for each in self.members.values()
            if each.group.team == member.group.team
            for agent in each.group.agents
        ]
        has_team_reward = self.spec.team and algo.abilities.trains_teams and algo.learns_one_return
        # A unit that is the whole team gets the agents' own rewards, so that its mixer can tell if they are rivals.
        if has_team_reward and len(team) > sum(len(each.group.agents) for each in unit):
            reward = rows.step.reward[..., np.array(team)].mean(-1, keepdims=True)
            rows = rows._replace(step=rows.step._replace(reward=jnp.broadcast_to(reward, rows.step.reward.shape)))
        own = view.row(rows, strip_prefix(name, rows.extras))
        if _BENCHED in rows.extras:
            benched, step = view.select(rows.extras[_BENCHED], 2), own.step
            own = own._replace(step=step._replace(alive=step.alive & ~benched, last=step.last | benched.all(-1)))
        return Batch(own, flat(inner_carry(batch.carry.own[name])) if batch.carry else (), batch.weight)

    def _act_as_past(self, pool: PoolState, clock: Clock, slot: Any, carry: Any, step: Step, key: PRNGKeyArray) -> Any:
        """The learners' agents in one env, by the weights in one slot."""
        weights = jax.tree.map(lambda x: x[slot], pool.weights)
        carry, step = jax.tree.map(lambda x: x[None], (carry, step))
        actions = {name: dict[str, Any]() for name in self.members}
        for name, member in self.learners.items():
            carry[name], actions[name], _ = self.act_for(member, weights[name], carry[name], step, clock, key, False)
        return jax.tree.map(lambda x: x[0], (carry, self.joint_action(list(actions.values()), step)))

    def _learners_weights(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: member.algorithm.weights(state[name]) for name, member in self.learners.items()}

    def _means(self, metrics: Arrays) -> Arrays:
        first, found = next(iter(self.learners.values())).settings.algo.name, dict[str, list[Any]]()
        for key, value in metrics.items():
            metric, _, name = key.rpartition("/")
            if self.learners[name].settings.algo.name == first:
                found.setdefault(metric, []).append(value)
        return {metric: sum(values) / len(values) for metric, values in found.items()}

    def _data_of(self, member: Member) -> Rollout | Replay:
        """What it asks for, in terms of the extras and the carry of all the policies together."""
        if isinstance(data := member.algorithm.data, Rollout):
            return data
        remembers = bool(jax.tree.leaves(jax.eval_shape(lambda: member.algorithm.initial_carry(1))))
        starts = data.starts and f"{member.group.name}/{data.starts}"
        return data._replace(starts=starts, stores_carry=data.stores_carry and remembers and not starts)  # type: ignore[no-any-return]

    def _own_replay(self, member: Member, data: Replay) -> OwnReplay:
        assert isinstance(self.data, Rollout)
        if data.stores_carry:
            raise InputError(
                f"The policy {member.group.name}: {member.settings.algo.name} replays stored hidden states, which it "
                "cannot beside policies that learn from other batches. Use iql, or give all the same algorithm.",
                code="invalid_policies",
            )
        return OwnReplay(member.settings, data, self.data.length)

    def _opponent_pool(self, settings: Settings) -> OpponentPool:
        assert self.spec.team and settings.selfplay
        groups = [member.group for member in self.members.values()]
        for name, member in self.learners.items():
            algo = member.settings.algo
            if len({group.team for group in groups}) == 1 and algo.abilities.trains_teams and algo.learns_one_return:
                raise InputError(
                    f"Self-play needs rivals, and under {algo.name} the policy {name} learns from the reward of all "
                    "agents. Name each side in policies, or leave out the selfplay settings.",
                    code="self_play_unsupported",
                )
        learners = [agent for member in self.learners.values() for agent in member.group.agents]
        return OpponentPool(settings.selfplay, list(sides_of(groups, self.spec.team).values()), learners)
