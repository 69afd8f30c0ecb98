"""Multi-agent host envs with the parallel API, in which `reset` and `step` take and return dicts by agent."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from snugrl.envs.host_env import HostEnv, has_mask, read_reward, step_limit, wrapper_attr
from snugrl.envs.info import Info, team_numbers
from snugrl.envs.lazy import np
from snugrl.envs.observations import ObservationWriter, naming_agent
from snugrl.envs.precision import RoundedLeaves
from snugrl.envs.spaces import part_of, read_space
from snugrl.envs.spec import MASK_KEY, MaskSource, Spec
from snugrl.envs.step import Step
from snugrl.envs.team import ENDLESS, AgentId, Team
from snugrl.envs.tracebacks import user_errors
from snugrl.errors import InputError

# A state larger than this and than all observations together is a picture of the whole screen. Those serve better.
_LARGEST_STATE = 16_384
READING_SPACES = "Reading the env's spaces and state"


class JointObservation(NamedTuple):
    """What all agents observe at one step. Agents that are absent are in none of it."""

    obs: Mapping[AgentId, Any]
    infos: Mapping[AgentId, Any]
    alive: Collection[AgentId]
    rewards: Mapping[AgentId, float]
    dead: Collection[AgentId]
    done: bool
    state: Callable[[], Any]


class HostTeam(HostEnv):
    """A multi-agent env as one HostEnv, whose observation is joint and whose reward is the mean over its agents."""

    def __init__(self, env: Any) -> None:
        self._agents, self._acting = possible_agents(env), list[AgentId]()
        self._returns = dict.fromkeys(self._agents, 0.0)
        super().__init__(env)

    def reset(self, seed: int) -> tuple[Any, Any]:
        result = read_reset(self._env.reset(seed=seed))
        self._acting, self._first_obs = list(self._env.agents), result[0]
        self._returns = dict.fromkeys(self._agents, 0.0)
        if not self._acting:
            message = "env.agents is empty after a reset. List the agents that act first there."
            raise InputError(message, code="invalid_agents")
        return self._joint(*result, {}, (), self._acting), result[1]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        result = self._env.step({agent: action[agent] for agent in self._acting})
        obs, rewards, terminations, truncations, infos = read_step(result)
        dead = [agent for agent, flag in terminations.items() if flag]
        truncated = [agent for agent in self._acting if truncations.get(agent) and agent not in dead]
        self._acting = [agent for agent in self._env.agents if agent not in dead and not truncations.get(agent)]
        if missing := [agent for agent in truncated if agent not in obs]:
            message = f"Agent {missing[0]} was truncated with no final observation. Return one for it."
            raise InputError(message, code="missing_observation")
        joint = self._joint(obs, infos, rewards, dead, self._acting or truncated)
        for agent, own in joint.rewards.items():
            self._returns[agent] += own
        reward = math.fsum(joint.rewards.values()) / len(self._agents)
        return joint, reward, joint.done and not truncated, joint.done, infos

    def episode_info(self, info: Any) -> Info:
        return team_numbers(info, self._agents)

    def agent_returns(self) -> dict[int, float]:
        """Each agent's return in this episode, by its number."""
        return dict(enumerate(self._returns.values()))

    def state(self) -> Any:
        return self._env.state()

    def spec(self, info: Any) -> Spec:
        with user_errors(READING_SPACES, "invalid_env"):
            members = agent_specs(self._env, self._agents, info, self._first_obs)
            limit = wrapper_attr(getattr(self._env, "unwrapped", self._env), "max_cycles")
            obs_size = sum(leaf.size for member in members for leaf in member.obs.values())
            team = Team(self._agents, members, self._state_size(max(obs_size, _LARGEST_STATE)))
            return Spec.of_team(team, step_limit(limit, ENDLESS))

    def _joint(
        self, obs: Any, infos: Any, rewards: Any, dead: Collection[AgentId], alive: Collection[AgentId]
    ) -> JointObservation:
        if unknown := [agent for agent in (*alive, *rewards) if agent not in self._agents]:
            raise unknown_agent(unknown[0])
        require_observations(alive, obs)
        rewards = {agent: read_reward(reward) for agent, reward in rewards.items()}
        return JointObservation(obs, infos, alive, rewards, dead, not self._acting, self.state)

    def _state_size(self, largest: int) -> int:
        try:
            state = np.asarray(self._env.state() if callable(getattr(self._env, "state", None)) else None)
        except NotImplementedError:
            return 0
        except AttributeError as error:
            if error.name != "metadata":  # PettingZoo's own NotImplementedError is worded from that.
                raise
            return 0
        return state.size if state.dtype.kind in "biuf" and state.size <= largest else 0


class TeamWriter:
    """Writes one env's JointObservation into its row of a Step."""

    def __init__(self, team: Team, step: Step, rounded: RoundedLeaves | None = None) -> None:
        self._team, self._step = team, step
        self._writers = [
            ObservationWriter(
                member, {own: step.obs[name][:, index] for own, name in team.names(index).items()}, rounded
            )
            for index, member in enumerate(team.members)
        ]

    def write(self, joint: JointObservation, row: int) -> None:
        team, step = self._team, self._step
        for array in step.obs.values():
            array[row] = 0
        step.reward[row] = [joint.rewards.get(agent, 0.0) for agent in team.agents]
        step.alive[row] = [agent in joint.alive for agent in team.agents]
        step.dead[row] = [agent in joint.dead for agent in team.agents]
        if step.legal is not None:
            step.legal[row] = team.full_masks
        for index, agent in enumerate(team.agents):
            # Nothing is learned from what a terminated agent sees, which many envs leave out or spoil.
            if agent in joint.obs and agent not in joint.dead:
                with naming_agent(agent):
                    self._writers[index].write(joint.obs[agent], row)
                    self._write_mask(joint, row, index)
        if team.state_size:
            # Some envs take their world apart as an episode ends. The state before then stands in.
            with suppress(Exception) if joint.done else nullcontext():
                self._write_state(np.ravel(joint.state()), row)

    def _write_state(self, state: Any, row: int) -> None:
        if state.size != self._team.state_size or state.dtype.kind not in "biuf":
            raise InputError(
                f"state() gave {state.size} values of {state.dtype}, and {self._team.state_size} numbers at first. "
                "Keep its size.",
                code="invalid_env_output",
            )
        self._step.state[row] = state

    def _write_mask(self, joint: JointObservation, row: int, index: int) -> None:
        agent, member = self._team.agents[index], self._team.members[index]
        if not member.mask:
            refuse_late_mask(member, joint.infos.get(agent))
            return
        holder: Any = (joint.obs if member.mask == "obs" else joint.infos).get(agent)
        final = joint.done or agent not in joint.alive
        if has_mask(holder):
            mask = member.actions.read_mask(holder[MASK_KEY], final=final)
            self._step.legal[row, index, self._team.mask_indices[index]] = mask
        elif not final:
            message = f'{member.mask}["{MASK_KEY}"] is missing. Give it for every agent that acts.'
            raise InputError(message, code="missing_mask")


def possible_agents(env: Any) -> tuple[AgentId, ...]:
    agents = tuple(getattr(env, "possible_agents", ()))
    if not agents or not all(type(agent) in (str, int) for agent in agents) or len(set(agents)) < len(agents):
        raise InputError(
            f"The env's possible_agents is {list(agents)!r:.80}. List every agent that can appear there, "
            "once each, as strings or as integers.",
            code="invalid_agents",
        )
    return agents


def agent_specs(
    env: Any, agents: tuple[AgentId, ...], infos: Mapping[AgentId, Any], obs: Any, mask: MaskSource | None = None
) -> tuple[Spec, ...]:
    """Each agent's own Spec, given the infos and observations of a reset. A mask in those comes before `mask`."""
    return tuple(
        Spec.of_agent(
            read_space(env.observation_space(agent), f"obs of {agent}", part_of(obs, agent)),
            read_space(env.action_space(agent), f"action of {agent}"),
            "info" if any(map(has_mask, infos.values())) else mask,
        )
        for agent in agents
    )


def read_reset(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2 or not all(isinstance(x, Mapping) for x in result):
        raise InputError("reset must return observations and infos, each a dict by agent.", code="invalid_env_output")
    return result


def read_step(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != 5 or not all(isinstance(x, Mapping) for x in result):
        message = "step must return five dicts by agent: obs, rewards, terminations, truncations, infos."
        raise InputError(message, code="invalid_env_output")
    return tuple(result)


def unknown_agent(agent: AgentId) -> InputError:
    message = f"Agent {agent} is not in possible_agents. List every agent that can appear there."
    return InputError(message, code="unknown_agent")


def require_observations(agents: Collection[AgentId], obs: Mapping[AgentId, Any]) -> None:
    if missing := [agent for agent in agents if agent not in obs]:
        message = f"Agent {missing[0]} is in env.agents and has no observation. Return one for it."
        raise InputError(message, code="missing_observation")


def refuse_late_mask(spec: Spec, info: Any) -> None:
    """For an agent whose Spec has no mask: one that appears later would be ignored."""
    if spec.actions.choices and has_mask(info):
        message = f'info["{MASK_KEY}"] came, and none did at the first reset. Give one there too.'
        raise InputError(message, code="missing_mask")
