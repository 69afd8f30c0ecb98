"""QMIX (Rashid et al. 2018). With another mixer it is IQL, VDN or SHAQ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Replay
from snugrl.algorithms.common.diagnostics import RewardPairs
from snugrl.algorithms.common.multi_agent import (
    STATE,
    Agents,
    Teammate,
    joint_step,
    per_agent_episodes,
    with_team_reward,
)
from snugrl.algorithms.common.off_policy import OffPolicyAlgorithm
from snugrl.algorithms.common.q_learning import (
    epsilon_greedy_probs,
    epsilon_schedule,
    explore,
    greedy_action,
    legal_values,
    periodic_update,
    select_action,
)
from snugrl.algorithms.common.returns import Outcomes, masked_mean, n_step_returns, starts_transition
from snugrl.algorithms.qmix.settings import QMIXSettings
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.networks.custom import CustomNetwork
from snugrl.networks.heads import ActionValueHead
from snugrl.networks.mixers import AlphaNetwork, Mix, QMixer
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso, hidden_state_size

_START = "start"


class Carry(NamedTuple):
    """Every agent's hidden state, and the steps of each env's episode so far."""

    memory: Float[Array, "agents hidden"]
    steps: Int[Array, " batch"]


class AgentNetwork(NamedTuple):
    """The Q-network that a policy's agents share."""

    torso: Torso
    head: ActionValueHead

    def __call__(
        self, normalizer: Normalizer, hidden: Float[Array, "batch hidden"], per_agent: Step
    ) -> tuple[Float[Array, "batch hidden"], Float[Array, "time batch actions"]]:
        """Over rows of [time, batch]: the hidden state after the last, and the Q-values."""
        x = self.torso.embed(normalizer.observe(per_agent.obs))
        if self.torso.cell is None:
            return hidden, self.head(x)
        states, x = self.torso.remember(hidden, x, per_agent.first)
        return states[-1], self.head(x)


class Weights(NamedTuple):
    """The agents' network with its normaliser: all that decentralised execution needs."""

    net: AgentNetwork
    normalizer: Normalizer


class Networks(NamedTuple):
    """The networks that have a target copy."""

    net: AgentNetwork
    mixer: QMixer | CustomNetwork | None


class Utilities(NamedTuple):
    """What the agents give the mixer, for one action of each."""

    q: Float[Array, "rows batch agents"]
    greedy: Bool[Array, "rows batch agents"]
    """Whether that is the agent's best action."""
    features: Float[Array, "rows batch agents width"] | None


class State(NamedTuple):
    """QMIX's training state."""

    weights: Weights
    mixer: QMixer | CustomNetwork | None
    target: Networks
    optimizer: Any
    alpha: AlphaNetwork | None
    alpha_optimizer: Any
    """Of SHAQ's α network, or of a user's mixer."""
    target_age: Int[Array, ""]
    reward_pairs: RewardPairs | None = None
    """Detects rivals under a mixer, unless the user has said that the agents are one team."""


class QMIX(OffPolicyAlgorithm[QMIXSettings]):
    """Multi-agent Q-learning with parameter sharing, whose mixer turns the agents' Q-values into the team's."""

    Settings = QMIXSettings

    def __init__(self, settings: QMIXSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        super().__init__(settings, net, spec, envs)
        self._length, self._mixer_class = settings.window - 1, settings._mixer_class
        self._agents = Agents(spec, central=settings.mixer not in ("none", "vdn"))
        lr = settings.lr if self._mixer_class and settings.name != "shaq" else settings.alpha_lr
        self._alpha_optimizer = self.optimizer_at(lr)

    @property
    def data(self) -> Replay:
        return Replay.of(self.settings)._replace(starts=_START)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        s, agents, mixer_key = self.settings, self._agents, jax.random.split(key, 3)[2]
        # Of a team's policies, the first holds the mixer.
        leads, allies = agents.membership.first == 0, len(agents.membership.allies)
        net, mixer = self.init_network(key, spec), self.init_mixer(mixer_key, allies) if leads else None
        alpha = AlphaNetwork(agents.state_size, s.mixer_hidden, mixer_key) if leads and s.mixer == "shaq" else None
        weights = Weights(net, self.init_normalizer(agents.critic_spec))
        opt_state, custom = self.optimizer.init(Networks(net, mixer)), None
        if leads and self._mixer_class:
            flags = jnp.ones(allies, bool)
            example = Mix(jnp.zeros(allies), jnp.zeros(agents.state_size), flags, flags, key)
            custom = CustomNetwork(self._mixer_class, s, example, mixer_key, 0)
        alpha_state = None if (alpha or custom) is None else self._alpha_optimizer.init(alpha or custom)
        target, age = Networks(net, mixer or custom), jnp.zeros((), jnp.int32)
        pairs = RewardPairs.empty(allies) if leads and s.mixer != "none" and not s.team_reward else None
        return State(weights, mixer or custom, target, opt_state, alpha, alpha_state, age, pairs)

    def init_network(self, key: PRNGKeyArray, spec: Spec) -> Any:
        torso_key, head_key, _ = jax.random.split(key, 3)
        head = ActionValueHead(self.net.hidden[-1], spec.actions, head_key, dueling=self.settings.dueling)
        return AgentNetwork(Torso(self._agents.actor_spec, self.net, torso_key), head)

    def init_mixer(self, key: PRNGKeyArray, agents: int) -> Any:
        s = self.settings
        return QMixer(agents, self._agents.state_size, s.mixer_hidden, key) if s.mixer == "qmix" else None

    def initial_carry(self, batch: int) -> Carry:
        return Carry(jnp.zeros((batch * self._agents.count, hidden_state_size(self.net))), jnp.zeros(batch, jnp.int32))

    def forward(self, weights: Weights, carry: Carry, step: Step) -> tuple[Array, Float[Array, "agents actions"], Any]:
        """At one step, for every agent of every env: the next hidden state, the Q-values and the action mask."""
        per_agent = self._agents.per_agent(step)
        hidden, q = weights.net(weights.normalizer, carry.memory, jax.tree.map(lambda x: x[None], per_agent))
        return hidden, q[0], weights.net.head.joint_mask(per_agent.legal)

    def act(
        self, weights: Weights, carry: Carry, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Carry, Arrays, Arrays]:
        hidden, q, mask = self.forward(weights, carry, step)
        if not greedy:
            q = explore(q, epsilon_schedule(clock, self.settings), key)
        action = self._agents.unfold({"discrete": weights.net.head.unravel(greedy_action(q, mask))}, 1)
        # An episode that is longer than a window is covered by several.
        steps = jnp.where(step.first, 0, carry.steps) % self._length
        return Carry(hidden, steps + 1), action, {_START: (steps == 0) & starts_transition(step.last)}

    def probabilities(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch agents mask"]:
        probs = epsilon_greedy_probs(*self.forward(weights, carry, step)[1:], self.settings.epsilon_end)
        return weights.net.head.marginals(probs).reshape(*step.reward.shape, -1)

    def q_values(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch agents actions"]:
        _, q, mask = self.forward(weights, carry, step)
        q = weights.normalizer.unscale(q) / self.settings.reward_scale
        return legal_values(q, mask).reshape(*step.reward.shape, -1)

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        (state,), priorities, (metrics,) = self.update_team([Teammate(self, state, batch)], clock, key)
        return state, priorities, metrics

    def update_team(
        self, team: Sequence[Teammate], clock: Clock, key: PRNGKeyArray
    ) -> tuple[list[State], Array, list[Arrays]]:
        """One gradient step for each policy of a team, on the loss of the first one's mixer."""
        s, (_, lead, batch), step = self.settings, team[0], joint_step(team)
        pairs, size = lead.reward_pairs, step.first.shape[1]
        if pairs is not None:
            pairs = pairs.update(step.reward[1:], step.alive[:-1] & starts_transition(step.last[:-1])[..., None])

        # The n-step returns of each trajectory, which is the team's or, with no mixer, one agent's.
        step = with_team_reward(step) if s.learns_one_return else step
        if s.mixer == "none":
            trajectories = per_agent_episodes(self._agents.alone(step))
        else:
            trajectories = step._replace(reward=step.reward[..., 0])
        outcomes = Outcomes.of(trajectories, s.clip_reward)
        outcomes = outcomes._replace(last=outcomes.last.at[-1].set(True))  # A return stops at the window's end.
        reward, discount, next_row = n_step_returns(outcomes, len(outcomes.last), n=s.n_step, gamma=s.gamma)
        valid = starts_transition(trajectories.last[:-1])

        normalizers = [mate.algorithm.next_normalizer(*mate[1:], reward, valid) for mate in team]
        reward = s.reward_scale * normalizers[0].scale(reward)
        global_state = normalizers[0].observe({STATE: self._agents.state(step)})[STATE]
        weight = 1.0 if batch.weight is None else jnp.repeat(batch.weight, valid.shape[1] // size)[None]
        targets = [
            mate.algorithm.unroll(mate.state.target.net, each, mate.batch)
            for mate, each in zip(team, normalizers, strict=True)
        ]

        def objective(online: list[Networks], alpha: AlphaNetwork | None) -> tuple[Float[Array, ""], Any]:
            parts = zip(team, online, normalizers, targets, strict=True)
            own = [
                mate.algorithm.utilities(nets.net, normalizer, mate.batch, target)
                for mate, nets, normalizer, target in parts
            ]
            taken, best = jax.tree.map(lambda *each: jnp.concatenate(each, 2), *own)
            target_q_tot = self.mix(lead.target.mixer, best, global_state, step, key)
            y_tot, metrics = reward + discount * jnp.take_along_axis(target_q_tot, next_row, 0), {}
            if alpha is not None:  # SHAQ weighs the Q-value of each action that is not greedy (Wang et al. 2022).
                ranks = jax.random.uniform(key, (*taken.q.shape[:-1], s.orderings, taken.q.shape[-1]))
                alphas = alpha(taken.q, global_state[:-1], step.alive[:-1], ranks)
                taken = taken._replace(q=taken.q * jnp.where(taken.greedy, 1.0, alphas))
                metrics["alpha"] = masked_mean(alphas, step.alive[:-1] & valid[..., None])
            q_tot = self.mix(online[0].mixer, taken, global_state[:-1], jax.tree.map(lambda x: x[:-1], step), key)
            total, own_metrics = self.loss(q_tot, y_tot, valid, weight)
            value = normalizers[0].in_env_units(masked_mean(q_tot, valid))
            return total, (jnp.where(valid, q_tot - y_tot, 0.0), {**own_metrics, **metrics, "value": value})

        online = [Networks(mate.state.weights.net, mate.state.mixer) for mate in team]
        (grads, alpha_grads), (td_error, metrics) = jax.grad(objective, (0, 1), has_aux=True)(online, lead.alpha)
        states, all_metrics = [], []
        for (algorithm, state, _), normalizer, own in zip(team, normalizers, grads, strict=True):
            states.append(algorithm.apply_gradients(state, normalizer, own, alpha_grads, clock))
            norm, epsilon = algorithm.optimizer.grad_norm(own), epsilon_schedule(clock, algorithm.settings)
            all_metrics.append(metrics | {"grad_norm": norm, "epsilon": epsilon})
        priorities = jax.vmap(masked_mean, 1)(*(x.reshape(len(x), size, -1) for x in (jnp.abs(td_error), valid)))
        return [states[0]._replace(reward_pairs=pairs), *states[1:]], priorities, all_metrics

    def next_normalizer(self, state: State, batch: Batch, returns: Array, valid: Array) -> Normalizer:
        """This policy's normaliser, updated with its agents' observations and the `valid` returns."""
        per_agent, steps = self._agents.per_agent(batch.rows.step), self.steps_per_sample(batch, self._length)
        acted = per_agent.alive & starts_transition(per_agent.last)
        normalizer = state.weights.normalizer.including_obs(
            per_agent.obs, acted, jnp.repeat(steps, self._agents.count, 1)
        )
        return normalizer.including_returns(returns, valid, jnp.repeat(steps, valid.shape[1] // steps.shape[1], 1))

    def unroll(self, net: Any, normalizer: Normalizer, batch: Batch) -> tuple[Array, Array | None]:
        """The Q-values, and any features that the mixer reads, as [rows, batch, agents, ...]."""
        step = batch.rows.step
        q = net(normalizer, self.initial_carry(step.first.shape[1]).memory, self._agents.per_agent(step))[1]
        return self._agents.unfold(q, 2), None

    def utilities(
        self, net: Any, normalizer: Normalizer, batch: Batch, target: tuple[Array, Array | None]
    ) -> tuple[Utilities, Utilities]:
        """Of the actions that were taken, and of the best ones by the `target` network's `unroll`."""
        (all_q, features), (target_q, target_features) = self.unroll(net, normalizer, batch), target
        actions, mask = net.head.ravel(batch.rows.action["discrete"])[:-1], net.head.joint_mask(batch.rows.step.legal)
        greedy = greedy_action(all_q, mask)
        best = greedy if self.settings.double else greedy_action(target_q, mask)
        taken = Utilities(
            select_action(all_q[:-1], actions), actions == greedy[:-1], None if features is None else features[:-1]
        )
        return taken, Utilities(select_action(target_q, best), jnp.ones_like(best, bool), target_features)

    def mix(
        self, mixer: Any, agents: Utilities, state: Float[Array, "rows batch state"], step: Step, key: PRNGKeyArray
    ) -> Float[Array, "rows trajectories"]:
        """Q_tot: each agent's own Q-value (IQL), their sum (VDN and SHAQ), or the mixing network's output."""
        if self.settings.mixer == "none":
            return agents.q.reshape(len(state), -1)
        q, lead = jnp.where(step.alive, agents.q, 0.0), agents.q.shape[:-1]
        if isinstance(mixer, CustomNetwork):
            return mixer(Mix(q, state, step.alive, agents.greedy, jax.random.split(key, lead)), lead)
        return q.sum(-1) if mixer is None else mixer(q, state)

    def apply_gradients(
        self, state: State, normalizer: Normalizer, grads: Networks, alpha_grads: Any, clock: Clock
    ) -> State:
        """One step of this policy's optimisers, and of its target networks' clock."""
        online, alpha, alpha_state = Networks(state.weights.net, state.mixer), state.alpha, state.alpha_optimizer
        if isinstance(online.mixer, CustomNetwork):
            params, net_grads = online._replace(mixer=None), grads._replace(mixer=None)
            (net, _), opt_state = self.optimizer.step(params, state.optimizer, net_grads, clock)
            mixer, alpha_state = self._alpha_optimizer.step(online.mixer, alpha_state, grads.mixer, clock)
            online = Networks(net, mixer)
        else:
            online, opt_state = self.optimizer.step(online, state.optimizer, grads, clock)
        if alpha is not None:
            alpha, alpha_state = self._alpha_optimizer.step(alpha, alpha_state, alpha_grads, clock)
        target, age = periodic_update(online, state.target, state.target_age, self.settings.target_every)
        return State(Weights(online.net, normalizer), online.mixer, target, opt_state, alpha, alpha_state, age)

    def loss(self, q_tot: Array, y_tot: Array, valid: Array, weight: Any) -> tuple[Float[Array, ""], Arrays]:
        """Returns (y_tot - Q_tot)² (Rashid et al. 2018, Eq. 6), and a dict of metrics.

        Args:
            q_tot: The team's Q-value, or under IQL each agent's, as [time, batch].
            y_tot: Its n-step target.
            valid: Which rows start a transition.
            weight: The importance-sampling weights of prioritized replay, or 1.
        """
        total = masked_mean(weight * jnp.where(valid, q_tot - y_tot, 0.0) ** 2, valid)
        return total, {"loss": total}

    def describe(self) -> str:
        s = self.settings
        return (
            f"{s.batch_size:,} episodes a batch, each in a window of {self._length:,} steps that later ones fill, "
            f"{s.updates_per_step:.3g} per row after {s.learning_starts:,} rows"
        )


class IQL(QMIX):
    """Independent Q-learning (Tan 1993): QMIX's code with no mixer."""


class VDN(QMIX):
    """Value-decomposition networks (Sunehag et al. 2018): QMIX's code with a sum for its mixer."""


class SHAQ(QMIX):
    """Shapley Q-learning (Wang et al. 2022): VDN with a learned weight on each action that is not greedy."""
