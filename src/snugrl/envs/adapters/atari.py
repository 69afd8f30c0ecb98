"""Atari, on ale-py's vector env, which does the frame skip, resizing and frame stacking in C++."""

from __future__ import annotations

import importlib.util
import re
from functools import partial
from pathlib import Path
from typing import Any

from snugrl.envs.adapter import Adapter, EnvBuilder, as_gymnasium_env, import_silently, match_name, require_name
from snugrl.envs.adapters.gymnasium import has_some_version
from snugrl.envs.host_env import HostEnv
from snugrl.envs.lazy import gymnasium, np
from snugrl.errors import InputError

_FRAMES_PER_GAME = 108_000
_STEPS_PER_SEED = 5000
"""Seeding reloads the ROM, which takes as long as 200 steps. A resume plays up to this many more steps again."""
_PROTOCOLS: dict[str, dict[str, Any]] = {
    "classic": {"repeat_action_probability": 0.0, "noop_max": 30},
    "machado": {"repeat_action_probability": 0.25, "noop_max": 0, "use_fire_reset": False, "full_action_space": True},
}
_OLDER_ID = re.compile(r"(\w+?)(noframeskip)?-v[04]", re.IGNORECASE)
_REFUSED = {
    "reward_clipping": "Scores stay raw. For the learner's rewards, use algo.clip_reward=1.",
    **dict.fromkeys(("episodic_life", "life_loss_info"), "For the learner's lives, use env_args.protocol=classic."),
    "autoreset_mode": "snugrl resets each game itself. Leave it out.",
    **dict.fromkeys(("num_envs", "batch_size", "num_threads"), "Use envs=N and cores=N."),
}


class AtariAdapter(Adapter):
    """The adapter for `ALE/Pong-v5`, and for older ids such as `Pong-v4` and `PongNoFrameskip-v4`."""

    extra = "atari"
    packages = ("ale-py",)

    def builder(self, name: str, registration: Any) -> EnvBuilder | None:
        if registration:
            return None
        module, _, name = name.rpartition(":")
        if re.match(r"ale/|\w+noframeskip-v", name, re.IGNORECASE) and not match_name(name, gymnasium.registry):
            self.require("ale_py", name)
        elif _OLDER_ID.fullmatch(name) and not has_some_version(name) and importlib.util.find_spec("ale_py"):
            import_silently("ale_py")
        spec = gymnasium.registry.get(match_name(name, gymnasium.registry) or name)
        # `ale_py:ID` names one of the older ids as it is, with no preprocessing.
        return partial(_make, spec) if spec and (spec.namespace == "ALE" or (not module and _is_older(spec))) else None

    def canonical_name(self, name: str) -> str:
        if not (older := _OLDER_ID.fullmatch(name)):
            return name.removeprefix("ale_py:") if name.startswith("ale_py:ale/") else name
        package = importlib.util.find_spec("ale_py")
        roms = Path(package.origin).with_name("roms").glob("*.bin") if package and package.origin else ()
        return f"ale/{older[1]}-v5" if older[2] or any(rom.stem.replace("_", "") == older[1] for rom in roms) else name

    def takes(self, env: Any) -> bool:
        """Only a game with no wrapper steps in its own thread, since a wrapper could change the action."""
        return isinstance(env, Atari)

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> HostEnv:
        adapted = HostEnv(env)
        adapted.begin_step = env.begin_step
        return adapted


def _is_older(spec: Any) -> bool:
    from_ale = str(spec.entry_point).startswith("ale_py.") and not spec.namespace and spec.version in (0, 4)
    return from_ale and _current_id(spec) in gymnasium.registry


def _current_id(spec: Any) -> str:
    return f"ALE/{spec.name.removesuffix('NoFrameskip')}-v5"


def _make(spec: Any, env_args: dict[str, Any]) -> Any:
    """The game of any id that ale-py registers, with that id's sticky actions and the standard preprocessing."""
    if (protocol := env_args.get("protocol")) is not None:
        protocol = require_name(
            str(protocol), _PROTOCOLS, "env_args.protocol: Atari has no protocol", "invalid_env_args"
        )
        env_args = _PROTOCOLS[protocol] | env_args | {"protocol": protocol}
    if spec.namespace:
        return as_gymnasium_env(Atari)(spec.id, env_args)
    name, frameskip = _current_id(spec), spec.kwargs["frameskip"]
    env_args = {"repeat_action_probability": spec.kwargs["repeat_action_probability"]} | env_args
    # NoFrameskip ids leave the skipping to the preprocessing.
    if isinstance(frameskip, int) or "frameskip" in env_args:
        return as_gymnasium_env(Atari)(name, env_args)
    frames = as_gymnasium_env(RandomSkipAtari)(name, env_args, frameskip)
    return gymnasium.wrappers.FrameStackObservation(frames, env_args.get("stack_num", 4))


class Atari:
    """One game, as a vector env of one, so that it is seeded, wrapped and replayed like any other env.

    A reset takes its seed only once in `_STEPS_PER_SEED` steps. In between, the emulator's own generator goes on, and
    `state_dict` holds all that has been played since the seed.
    """

    def __init__(self, name: str, env_args: dict[str, Any]) -> None:
        for key, why in _REFUSED.items():
            if env_args.get(key):
                raise InputError(f"env_args.{key} is not for snugrl. {why}", code="invalid_env_args")
        fixed: dict[str, Any] = {"reward_clipping": False, "episodic_life": False, "num_threads": 1}
        env_args = dict(env_args)
        self.ends_for_learner = self._lost_life if env_args.pop("protocol", None) == "classic" else None
        self._game: Any = gymnasium.make_vec(name, 1, **env_args | fixed)
        self._stepping = self._resetting = self._is_behind = False
        self._seed: int | None = None
        self._games: list[list[Any]] = []
        """The actions of each game since the seed. While it `_is_behind`, the emulator has yet to play them."""
        self._lives = self._lives_before = 0
        self.observation_space, self.action_space = self._game.single_observation_space, self._game.single_action_space
        frames = env_args.get("max_num_frames_per_episode", _FRAMES_PER_GAME)
        self._max_episode_steps = -(-frames // env_args.get("frameskip", 4))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._is_behind and self._goes_on:
            self._replay()
        obs, info = self._new_game() if self._goes_on else self._seeded_game(seed or 0)
        self._lives = self._lives_before = info["lives"][0]
        return obs[0], {"lives": self._lives}

    def begin_step(self, action: Any) -> None:
        """Has the game's own thread start on the `step` that comes next."""
        self._game.send(np.array([action]))
        self._games[-1].append(action)
        self._stepping = True

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._stepping:
            self.begin_step(action)
        self._stepping = False
        obs, reward, terminated, truncated, info = self._game.recv()
        if (terminated[0] or truncated[0]) and self._goes_on:
            self._game.send(np.array([action]))  # This step resets, and the other games need not wait for it.
            self._resetting = True
        self._lives = info["lives"][0]
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {"lives": self._lives}

    def state_dict(self) -> dict[str, Any]:
        games = self._games if self._goes_on else []
        return {"seed": self._seed, "games": [np.array(actions) for actions in games]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._games, self._is_behind = state["seed"], list(map(list, state["games"])), True

    @property
    def _goes_on(self) -> bool:
        """Whether the next game goes without a seed."""
        return bool(self._games) and sum(map(len, self._games)) + len(self._games) < _STEPS_PER_SEED

    def _seeded_game(self, seed: int) -> Any:
        if self._stepping or self._resetting:
            self._game.recv()
        self._seed, self._games = seed, [[]]
        self._stepping = self._resetting = self._is_behind = False
        return self._game.reset(seed=seed)

    def _new_game(self) -> Any:
        self._games.append([])
        if not self._resetting:
            return self._game.reset()
        self._resetting = False
        obs, *_, info = self._game.recv()
        return obs, info

    def _replay(self) -> None:
        games = self._games
        self._seeded_game(self._seed or 0)
        for number, actions in enumerate(games):
            if number:
                self._new_game()
            for action in actions:
                Atari.step(self, action)

    def _lost_life(self) -> bool:
        """Since it was last asked."""
        lost, self._lives_before = self._lives < self._lives_before, self._lives
        return bool(lost)

    def close(self) -> None:
        self._game.close()


class RandomSkipAtari(Atari):
    """A game of single frames that repeats each action a number of times in `range(*frameskip)`, as `Pong-v4` does."""

    def __init__(self, name: str, env_args: dict[str, Any], frameskip: tuple[int, int]) -> None:
        super().__init__(name, env_args | {"frameskip": 1, "maxpool": False, "stack_num": 1})
        self._frameskip, self._rng = frameskip, np.random.default_rng(0)
        self._max_episode_steps = -(-self._max_episode_steps // frameskip[0])
        self.observation_space = gymnasium.spaces.Box(0, 255, (self.observation_space.shape or ())[1:], np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._rng = np.random.default_rng(seed)
        obs, info = super().reset(seed=seed)
        return obs[0], info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._rng.integers(*self._frameskip)):
            obs, reward, terminated, truncated, info = super().step(action)
            total += reward
            if terminated or truncated:
                break
        return obs[0], total, terminated, truncated, info
