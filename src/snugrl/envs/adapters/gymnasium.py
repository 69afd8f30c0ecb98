"""Gymnasium: its registered ids, and envs with its API or old Gym's, also multi-agent ones with Tuple spaces."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from snugrl.envs.adapter import Adapter, EnvBuilder, VectorBuilder, import_silently, match_name
from snugrl.envs.host_env import HostEnv, wrapper_attr
from snugrl.envs.host_team import HostTeam
from snugrl.envs.lazy import gymnasium, np
from snugrl.envs.spec import MASK_KEY
from snugrl.errors import InputError

_REQUIRES_GYMNASIUM = re.compile(r"gymnasium\b(?!.*extra\s*==)", re.IGNORECASE)


class GymnasiumAdapter(Adapter):
    """The adapter for every name and object that no other library takes."""

    packages = ("gymnasium", "box2d", "mujoco")

    def builder(self, name: str, registration: Any) -> EnvBuilder:
        name = name.rpartition(":")[2]
        env_id = name if registration else _find_id(name)
        spec = registration or gymnasium.registry.get(env_id)
        entry_point = getattr(spec, "entry_point", None)
        if extra := re.match(r"gymnasium\.envs\.(box2d|mujoco)\.", str(entry_point)):
            self.require({"box2d": "Box2D", "mujoco": "mujoco"}[extra[1]], name, extra[1])
        if spec and entry_point is None and spec.vector_entry_point:
            return VectorBuilder(lambda env_args: gymnasium.make_vec(spec, **env_args))
        if isinstance(entry_point, str):
            with suppress(Exception):  # Building reports it.
                importlib.import_module(entry_point.partition(":")[0])
        # A vector env never steps before it resets, so the wrapper that checks for it would only cost time.
        return partial(_make, name, dataclasses.replace(spec, order_enforce=False) if spec else env_id)

    def takes(self, env: Any) -> bool:
        return hasattr(env, "reset") and hasattr(env, "step")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> HostEnv:
        observations, actions = (_items(getattr(env, name, None)) for name in ("observation_space", "action_space"))
        if trains_team is not False and len(observations) == len(actions) > 0 and (trains_team or _has_agents(env)):
            return HostTeam(TupleParallelEnv(env))
        return HostEnv(env)

    def registrations(self) -> dict[str, Any]:
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        built_in = ("gymnasium.", "ale_py")
        return {name: spec for name, spec in registry.items() if not str(spec.entry_point).startswith(built_in)}

    def register(self, name: str, registration: Any) -> None:
        gymnasium.registry.setdefault(name, registration)


def _make(name: str, spec: Any, env_args: dict[str, Any]) -> Any:
    try:
        # snugrl checks every step itself, with errors that say more.
        return gymnasium.make(spec, disable_env_checker=True, **env_args)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(
            f"Gymnasium has no env {name!r}. {error}\n"
            f"If a package registers it, install that, and write package:{name}. For your own env, write file.py:name.",
            code="unknown_env",
        ) from None
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot build {name!r}: {error}", code="env_build_failed") from None


def has_some_version(name: str) -> bool:
    """Whether the id is registered, in this version or another."""
    known = any(spec.name in (name, name.rpartition("-v")[0]) for spec in gymnasium.registry.values())
    return known or match_name(name, gymnasium.registry) is not None


def _find_id(name: str) -> str:
    """The id as Gymnasium spells it. Gymnasium knows an id only once the package that registers it is imported."""
    for package in () if has_some_version(name) else _registering_packages(name):
        import_silently(package)
        if match_name(name, gymnasium.registry):
            break
    return match_name(name, gymnasium.registry) or name


def _registering_packages(name: str) -> Iterator[str]:
    """Packages that depend on Gymnasium, and whose registering code holds the id's first word. It imports none."""
    word = re.split(r"[-/]", name)[0]
    mentions = re.compile(rf"""["']{re.escape(word)}(?!\w)""", re.IGNORECASE)
    for distribution in importlib.metadata.distributions():
        if any(map(_REQUIRES_GYMNASIUM.match, distribution.requires or ())):
            for package in _packages(distribution):
                if any("register" in text and "gym" in text and mentions.search(text) for text in _sources(package)):
                    yield package


def _packages(distribution: importlib.metadata.Distribution) -> list[str]:
    """An editable install lists no sources, and then its name is the best guess."""
    names = {file.parts[0] for file in distribution.files or () if file.parts[1:] == ("__init__.py",)}
    names = names or {*(distribution.read_text("top_level.txt") or distribution.name.replace("-", "_")).split()}
    return sorted(name for name in names if name.isidentifier() and name != "snugrl")


def _sources(package: str) -> Iterator[str]:
    found = importlib.util.find_spec(package)
    for folder in (found.submodule_search_locations or ()) if found else ():
        for pattern in ("__init__.py", "*regist*.py", "*/__init__.py", "*/*regist*.py"):
            yield from (file.read_text(errors="replace") for file in Path(folder).glob(pattern))


def _items(space: Any) -> list[Any]:
    items = getattr(space, "spaces", space)
    return list(items) if isinstance(items, tuple | list) else []


def _has_agents(env: Any) -> bool:
    """Takes a step, to see whether there is a reward for each agent. One agent can have Tuple spaces too."""
    from snugrl.envs.rng_isolation import seeded_globals  # It imports NumPy.

    with suppress(Exception), seeded_globals(0):  # Whatever is wrong will be reported when it is played.
        HostEnv(env).reset(0)
        return np.size(env.step(tuple(space.sample() for space in _items(env.action_space)))[1]) > 1
    return bool(wrapper_attr(env, "n_agents"))


class TupleParallelEnv:
    """The parallel API over an env whose Tuple spaces have an item for each agent, as in level-based foraging.

    Agents are numbered from 0, and a reward or a flag is either each one's or everyone's.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._single = env, HostEnv(env)
        self._observations, self._actions = _items(env.observation_space), _items(env.action_space)
        self.possible_agents, self.agents = list(range(len(self._actions))), list[int]()
        self.max_cycles = wrapper_attr(env, "_max_episode_steps")
        self._masks = wrapper_attr(env, "action_masks")
        self._last_actions: dict[int, Any] = {}

    def observation_space(self, agent: int) -> Any:
        return self._observations[agent]

    def action_space(self, agent: int) -> Any:
        return self._actions[agent]

    def reset(self, seed: int) -> tuple[Any, Any]:
        obs, info = self._single.reset(seed)
        self.agents = list(self.possible_agents)
        return self._by_agent(obs, "observation"), self._infos(info)

    def step(self, actions: Mapping[int, Any]) -> tuple[Any, ...]:
        self._last_actions |= actions  # The env wants an action even of an agent that has ended.
        result = self._env.step(tuple(self._last_actions[agent] for agent in self.possible_agents))
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            message = "step must return obs, rewards, terminated, truncated and info."
            raise InputError(message, code="invalid_env_output")
        obs, rewards, terminated, *_, info = result
        truncated = result[3]
        if len(result) == 4:
            truncated = bool(isinstance(info, Mapping) and info.get("TimeLimit.truncated"))
            terminated = False if truncated else terminated
        terminated, truncated = self._broadcast(terminated, "terminated"), self._broadcast(truncated, "truncated")
        self.agents = [agent for agent in self.agents if not terminated[agent] and not truncated[agent]]
        obs, rewards = self._by_agent(obs, "observation"), self._broadcast(rewards, "reward")
        shared = info if isinstance(info, Mapping) and not self.agents else {}
        return obs, rewards, terminated, truncated, {**self._infos(info), "__common__": shared}

    def render(self) -> Any:
        return self._single.frame()[0]

    def close(self) -> None:
        self._single.close()

    def _by_agent(self, values: Any, what: str) -> dict[int, Any]:
        is_sequence = isinstance(values, tuple | list) or getattr(values, "ndim", 0) > 0
        if not is_sequence or len(values) != len(self.possible_agents):
            message = f"The {what} is {values!r:.80}. Give one for each of {len(self.possible_agents)} agents."
            raise InputError(message, code="invalid_env_output")
        return dict(enumerate(values))

    def _broadcast(self, values: Any, what: str) -> dict[int, Any]:
        return self._by_agent(values, what) if np.ndim(values) else dict.fromkeys(self.possible_agents, values)

    def _infos(self, info: Any) -> dict[int, Any]:
        masks = info.get(MASK_KEY) if isinstance(info, Mapping) else None
        with suppress(*() if self.agents else (Exception,)):  # An episode's last step need not have masks.
            if masks is None:
                masks = self._masks() if callable(self._masks) else self._masks
            if masks is not None:
                return {agent: {MASK_KEY: mask} for agent, mask in self._by_agent(masks, "action mask").items()}
        return {}
