"""One Atari game on ale-py's vector env, which does the frame skip, resizing and stacking in C++."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from snugrl.errors import InputError

_FRAMES_PER_GAME = 108_000
_REFUSED = {
    "reward_clipping": "Scores stay raw. For the learner's rewards, use algo.clip_reward=1.",
    **dict.fromkeys(("episodic_life", "life_loss_info"), "Each lost life would restart the whole game. Leave it out."),
    "autoreset_mode": "snugrl resets each game itself. Leave it out.",
    **dict.fromkeys(("num_envs", "batch_size", "num_threads"), "Use envs=N and cores=N."),
}


class Atari(gymnasium.Env[Any, Any]):
    """Each copy is a vector env of one, so that it is seeded, wrapped and replayed like any other env."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        for key, why in _REFUSED.items():
            if arguments.get(key):
                raise InputError(f"env_args.{key} is not for snugrl. {why}")
        fixed: dict[str, Any] = {"reward_clipping": False, "episodic_life": False, "num_threads": 1}
        self._begun = False
        self._game: Any = gymnasium.make_vec(name, 1, **arguments | fixed)
        self.observation_space, self.action_space = self._game.single_observation_space, self._game.single_action_space
        frames = arguments.get("max_num_frames_per_episode", _FRAMES_PER_GAME)
        self._max_episode_steps = -(-frames // arguments.get("frameskip", 4))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self._game.reset(seed=seed)
        return obs[0], {"lives": info["lives"][0]}

    def begin_step(self, action: Any) -> None:
        """Has the game's own thread start on the `step` that comes next."""
        self._game.send(np.array([action]))
        self._begun = True

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._begun:
            self.begin_step(action)
        self._begun = False
        obs, reward, terminated, truncated, info = self._game.recv()
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {"lives": info["lives"][0]}

    def close(self) -> None:
        self._game.close()
