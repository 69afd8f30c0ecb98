"""EnvPool (Weng et al. 2022): `envpool/ID`, and its Gymnasium pools."""

from __future__ import annotations

import importlib.util
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from snugrl.envs.adapter import Adapter, EnvBuilder, VectorBuilder, require_name
from snugrl.envs.host_env import step_limit, wrapper_chain
from snugrl.envs.host_vector import HostVector, is_vector_env
from snugrl.envs.lazy import gymnasium
from snugrl.errors import InputError
from snugrl.system.limits import allowed_cores

_REFUSED = {
    "reward_clip": "Scores stay raw. For the learner's rewards, use algo.clip_reward=1.",
    "episodic_life": "Scores are whole games. For lives, use ALE/GAME-v5 with env_args.protocol=classic.",
    "env_seed": "Use seed=N.",
}
_NO_LIMIT = 2**31 - 1
_BOOKKEEPING = ("env_id", "players", "elapsed_step", "reward", "terminated", "ram")


class EnvPoolAdapter(Adapter):
    """The adapter for EnvPool, whose envs step on its own threads."""

    prefixes = ("envpool/",)
    extra = "envpool"
    packages = ("envpool",)

    def builder(self, name: str, registration: Any) -> EnvBuilder | None:
        build = super().builder(name, registration)
        return build and VectorBuilder(build)

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        envpool = self.require("envpool", f"envpool/{name}")
        name = require_name(name, envpool.list_all_envs(), "EnvPool has no env")
        if "seed" in env_args:
            raise InputError("env_args.seed is not for snugrl. Use seed=N.", code="invalid_env_args")
        # By itself it starts a thread for each of the machine's cores, whatever this process may use.
        threads = min(env_args["num_envs"], len(allowed_cores()))
        return _seeded(envpool.make(name, "gymnasium", **{"num_threads": threads} | env_args))

    def canonical_name(self, name: str) -> str:
        """Its Atari games get the presets of ALE's."""
        assets = name.startswith(self.prefixes) and importlib.util.find_spec("envpool_assets")
        roms = Path(assets.origin).parent.glob("atari/roms/*.bin") if assets and assets.origin else ()
        game = name.partition("/")[2]
        return f"ale/{game}" if any(f"{rom.stem.replace('_', '')}-v5" == game for rom in roms) else name

    def takes(self, env: Any) -> bool:
        return is_vector_env(env) and hasattr(type(wrapper_chain(env)[-1]), "all_env_ids")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> HostVector:
        if env is wrapper_chain(env)[-1]:
            return HostVector(_seeded(env))
        _require_plain(wrapper_chain(env)[-1])
        return HostVector(env)


def _seeded(pool: Any) -> Any:
    _require_plain(pool)
    return _as_vector_env()(pool)


def _require_plain(pool: Any) -> None:
    config = pool.config
    for key, why in _REFUSED.items():
        if config.get(key):
            raise InputError(f"EnvPool's {key} is not for snugrl. {why}", code="invalid_env_args")
    if pool.is_async:
        message = "With a batch_size under num_envs, EnvPool steps whichever envs are ready, and no run repeats."
        raise InputError(f"{message} Leave out batch_size.", code="invalid_env_args")
    if config["max_num_players"] > 1:
        message = "This EnvPool env has several players. For self-play, use pgx/NAME or openspiel/NAME."
        raise InputError(message, code="invalid_env")


@cache
def _as_vector_env() -> Any:
    """Vector wrappers insist on this base class."""
    return type(SeededPool.__name__, (SeededPool, gymnasium.vector.VectorEnv), {})


class SeededPool:
    """A pool that takes a seed on reset. EnvPool takes one only as it is built, so the pool is built again."""

    def __init__(self, pool: Any) -> None:
        self._pool, self.num_envs = pool, pool.num_envs
        self.metadata, self.render_mode = dict(pool.metadata), pool.render_mode
        self.max_episode_steps = step_limit(pool.config["max_episode_steps"], _NO_LIMIT)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # It gives float32 spaces float64 bounds.
            self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = gymnasium.vector.utils.batch_space(pool.observation_space, pool.num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(pool.action_space, pool.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            kind, spec, attributes = type(self._pool), self._pool.spec, vars(self._pool)
            del self._pool  # First, so that two are never in memory.
            self._pool = kind(type(spec)(spec.config._replace(seed=seed)))
            vars(self._pool).update({name: value for name, value in attributes.items() if name != "spec"})
        obs, info = self._pool.reset(options=options)
        return obs, _measurements(info)

    def step(self, actions: Any) -> tuple[Any, ...]:
        *results, info = self._pool.step(actions)
        return *results, _measurements(info)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **_: Any) -> None:
        self._pool.close()


def _measurements(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _BOOKKEEPING}
