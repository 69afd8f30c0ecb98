"""JaxMARL: `jaxmarl/NAME`, SMAX's maps as `smax/MAP`, and multi-agent JAX envs with its API."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_env import step_limit
from snugrl.envs.importing import import_module
from snugrl.envs.info import team_numbers
from snugrl.envs.jax_env import EnvOutput, JaxEnv, read_mask, read_observation, traced_number
from snugrl.envs.lazy import jax, jnp, np
from snugrl.envs.observations import naming_agent, select_leaf
from snugrl.envs.spaces import Space, make_leaf, read_space
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.envs.step import Arrays, Step
from snugrl.envs.team import ENDLESS, STATE_KEY, AgentId, Team
from snugrl.errors import InputError

# Where `max_steps` says nothing: every ending of the one is a time limit, and none of the other.
_TIME_LIMITS = {"CoinGame": 0, "SwitchRiddle": math.inf}
_STORM = {"InTheGrid", "InTheGrid_2p", "InTheMatrix"}
_SHAPED_REWARD = "shaped_reward"


class JaxMarlAdapter(Adapter):
    """The adapter for JaxMARL. A SMAX map is played against its heuristic enemy."""

    prefixes = ("jaxmarl/", "smax/")
    extra = "jaxenvs"
    packages = ("jaxmarl",)

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        jaxmarl = self.require("jaxmarl", f"{library}/{name}")
        if library == "jaxmarl":
            name = require_name(name, jaxmarl.registered_envs, "JaxMARL has no env")
            if name == "overcooked" and isinstance(layout := env_args.get("layout"), str):
                layouts = import_module("jaxmarl.environments.overcooked").overcooked_layouts
                env_args = env_args | {"layout": layouts[require_name(layout, layouts, "Overcooked has no layout")]}
            return jaxmarl.make(name, **env_args)
        maps = import_module("jaxmarl.environments.smax.smax_env").MAP_NAME_TO_SCENARIO
        scenario = maps[require_name(name, maps, "SMAX has no map")]
        return jaxmarl.make("HeuristicEnemySMAX", scenario=scenario, **env_args)

    def takes(self, env: Any) -> bool:
        return hasattr(env, "step_env") and hasattr(env, "agents")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        return JaxMarlEnv(StormByAgent(env) if _class_names(env) & _STORM else env)


class StormByAgent:
    """A STORM env, whose arrays and tuples become JaxMARL's usual dicts by agent."""

    def __init__(self, env: Any) -> None:
        self._env, self.agents, self.action_space = env, env.agents, env.action_space
        self.max_steps = env.num_inner_steps * env.num_outer_steps

    def reset(self, key: Any) -> tuple[Any, Any]:
        obs, state = self._env.reset(key)
        return self._by_agent(obs), state

    def step_env(self, key: Any, state: Any, actions: Mapping[AgentId, Any]) -> tuple[Any, ...]:
        obs, state, rewards, dones, info = self._env.step_env(key, state, tuple(actions.values()))
        # Its final observation is of a new board, so no value is bootstrapped from that.
        info = {key: value for key, value in info.items() if key != "discount"} | {"truncated": False}
        dones = dict.fromkeys((*self.agents, "__all__"), dones["__all__"])
        return self._by_agent(obs), state, self._by_agent(rewards), dones, info

    def _by_agent(self, value: Any) -> dict[AgentId, Any]:
        if isinstance(value, Mapping):  # `storm` has the agents on the inventory's last axis.
            value = [{"observation": x, "inventory": y} for x, y in zip(value["observations"], value["inventory"].T)]  # noqa: B905
        return dict(zip(self.agents, value, strict=True))


class JaxMarlState(NamedTuple):
    """The env's own state, with the episode's length and each agent's done flag."""

    inner: Any
    length: Any
    done: Any


class JaxMarlEnv(JaxEnv):
    """A JaxMARL env. It has no flag for truncation, and most run one step past `max_steps`."""

    def __init__(self, env: Any) -> None:
        if not hasattr(type(env), "step_env"):
            raise InputError(
                f"{type(env).__name__} wraps `step`, which drops each episode's final observation, so snugrl calls "
                "`step_env`. Give the wrapper a `step_env`, or leave it out: snugrl logs and batches envs itself.",
                code="invalid_env",
            )
        self._env, classes = env, _class_names(env)
        limit = step_limit(getattr(env, "max_steps", None), ENDLESS)
        self._is_smax = "EnemySMAX" in classes
        self._time_limit = next((steps for name, steps in _TIME_LIMITS.items() if name in classes), limit or math.inf)
        with self._reading_spec():
            obs, state = jax.eval_shape(env.reset, jax.random.key(0))
            if not isinstance(obs, Mapping) or not set(env.agents) <= set(obs):
                message = f"The env's observations are not a dict by agent, of {list(env.agents)}. Return one."
                raise InputError(message, code="invalid_env_output")
            self._masks = _mask_function(env, state)
            members = tuple(self._agent_spec(agent, obs[agent]) for agent in env.agents)
            state_size = obs[STATE_KEY].size if STATE_KEY in obs else 0
            self._team = Team(tuple(env.agents), members, state_size, wins=self._is_smax)
            self.spec = Spec.of_team(self._team, limit + 1 if limit else None)

    def use_shaped_reward(self) -> None:
        agents = self._team.agents

        def shaped_rewards(key: Any) -> Any:
            action = self._team.for_env(jax.tree.map(jnp.asarray, self.spec.zero_action()), jnp)
            *_, info = self._env.step_env(key, self._env.reset(key)[1], action)
            shaped = info.get(_SHAPED_REWARD) if isinstance(info, Mapping) else None
            by_agent = isinstance(shaped, Mapping) and set(agents) <= set(shaped)
            return _stacked(info[_SHAPED_REWARD], agents, jnp.float32) if by_agent else None

        if jax.eval_shape(shaped_rewards, jax.random.key(0)) is not None:
            self._team = replace(self._team, shaped=True)
            self.spec = Spec.of_team(self._team, self.spec.max_steps)

    def _agent_spec(self, agent: AgentId, obs: Any) -> Spec:
        observations: Space
        is_own = type(self._env).__module__.startswith("jaxmarl.") and hasattr(obs, "shape")
        if is_own or isinstance(self._env, StormByAgent):
            # Several of JaxMARL's own envs declare another shape or range than they return.
            observations = jax.tree.map(lambda x: make_leaf("Box", x.dtype, x.shape, -np.inf, np.inf), obs)
        else:
            observations = read_space(_space_of(self._env.observation_space, agent), f"obs of {agent}")
        actions = read_space(_space_of(self._env.action_space, agent), f"action of {agent}")
        return Spec.of_agent(observations, actions, "state" if self._masks else None)

    def _reset(self, key: Any) -> EnvOutput:
        obs, inner = self._env.reset(key)
        no, nobody = jnp.asarray(False), jnp.zeros(self.spec.agent_axes, bool)
        flags = Step({}, jnp.zeros(self.spec.agent_axes), ~no, no, no, alive=~nobody, dead=nobody)
        flags = flags._replace(shaping=flags.reward) if self._team.shaped else flags
        return self._output(JaxMarlState(inner, jnp.int32(0), nobody), obs, flags, no)

    def _step(self, state: JaxMarlState, action: Arrays, key: Any) -> EnvOutput:
        agents = self._team.agents
        obs, inner, rewards, dones, info = self._env.step_env(key, state.inner, self._team.for_env(action, jnp))
        reward, done = _stacked(rewards, agents, jnp.float32), _stacked(dones, agents, bool)
        last, length, won = jnp.asarray(dones["__all__"], bool).reshape(()), state.length + 1, jnp.asarray(False)
        if self._is_smax:
            allies, enemies = (side.any() for side in jnp.split(_units_alive(inner), [len(agents)]))
            truncated, won = last & allies & enemies, allies & ~enemies
        else:
            timeout = length >= self._time_limit
            timeout = info.get("truncated", timeout) if isinstance(info, Mapping) else timeout
            timeout = timeout.get("__all__", list(timeout.values())) if isinstance(timeout, Mapping) else timeout
            truncated = last & jnp.asarray(timeout, bool).all()
            done = jnp.where(truncated, state.done, done)  # A time limit sets every flag.
        terminal = last & ~truncated
        flags = Step({}, reward, jnp.asarray(False), last, terminal, alive=~done & ~terminal, dead=done | terminal)
        if self._team.shaped:
            flags = flags._replace(shaping=_stacked(info[_SHAPED_REWARD], agents, jnp.float32))
        numbers = team_numbers(info, agents, partial(traced_number, agents=len(agents)))
        own = {key: value for key, value in numbers.items() if key.partition("/")[0] != "truncated"}
        return self._output(JaxMarlState(inner, length, done), obs, flags, won)._replace(info=own)

    def _output(self, state: JaxMarlState, raw: Any, flags: Step, won: Any) -> EnvOutput:
        team, in_space, masks = self._team, jnp.asarray(True), self._masks(state.inner) if self._masks else {}
        zeros = {name: jnp.zeros(leaf.shape, leaf.stored_dtype) for name, leaf in self.spec.obs.items()}
        observations, legal = [], []
        for index, (agent, member) in enumerate(zip(team.agents, team.members, strict=True)):
            with naming_agent(agent):
                obs, obs_in_space = read_observation(member, raw[agent])
                allowed = jnp.asarray(team.full_masks[index])
                if member.mask:
                    mask = select_leaf(member, raw[agent], (MASK_KEY,)) if member.mask == "obs" else masks[agent]
                    mask = read_mask(member, mask)
                    # Whoever acts here must have a legal action, which the vector env checks.
                    mask |= ~member.actions.has_legal_action(mask, jnp) & (flags.last | ~flags.alive[index])
                    allowed = mask if mask.shape == allowed.shape else allowed.at[team.mask_indices[index]].set(mask)
            observations.append(zeros | {name: obs[own_name] for own_name, name in team.names(index).items()})
            legal.append(allowed)
            in_space &= obs_in_space | ~flags.alive[index]
        step = flags._replace(
            obs=jax.tree.map(lambda *leaves: jnp.stack(leaves), *observations),
            legal=None if self.spec.zero_step().legal is None else jnp.stack(legal),
            state=jnp.ravel(raw[STATE_KEY]).astype(jnp.float32) if team.state_size else None,
        )
        return EnvOutput(state, step, in_space, won if team.wins else None)


def _stacked(by_agent: Mapping[AgentId, Any], agents: tuple[AgentId, ...], dtype: Any) -> Any:
    return jnp.stack([jnp.asarray(by_agent[agent], dtype).reshape(()) for agent in agents])


def _class_names(env: Any) -> set[str]:
    """The classes of the env, and of any that it wraps."""
    inner = vars(env).get("_env", vars(env).get("env"))
    names = {kind.__name__ for kind in type(env).__mro__}
    return names | _class_names(inner) if hasattr(inner, "step_env") else names


def _units_alive(state: Any) -> Any:
    """SMAX's flags, allies first, however deep in the states of wrappers they lie."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: hasattr(part, "unit_alive"))
    return next(part.unit_alive for part in parts if hasattr(part, "unit_alive"))


def _space_of(method: Callable[..., Any], agent: AgentId) -> Any:
    return method(agent) if inspect.signature(method).parameters else method()


def _mask_function(env: Any, state: Any) -> Callable[[Any], Any] | None:
    for function in filter(None, (getattr(env, name, None) for name in ("get_avail_actions", "get_legal_moves"))):
        try:
            jax.eval_shape(function, state)
        except NotImplementedError:
            continue
        return function  # type: ignore[no-any-return]
    return None
