"""Steps host envs one after another in this process, checking all that they return."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from snugrl import heartbeat
from snugrl.envs.host_env import HostEnv
from snugrl.envs.observations import ObservationWriter
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Episode, step_columns, under, within
from snugrl.errors import FaultError, InputError
from snugrl.heartbeat import Heartbeat
from snugrl.pools.action_log import ActionLog
from snugrl.pools.env_calls import env_call, env_failure
from snugrl.seeding import Role, reset_seed


class InlinePool:
    """A Pool over envs that the caller owns."""

    def __init__(self, envs: Sequence[HostEnv], spec: Spec, beat: Heartbeat) -> None:
        self._envs, self._spec, self._beat = envs, spec, beat
        self._writer = ObservationWriter(spec)
        self._log = ActionLog(spec, len(envs))
        self.current = spec.zero_step(len(envs))
        self._floats = [(name, array) for name, array in self.current.obs.items() if array.dtype.kind == "f"]
        self.steps = 0
        self.finished: list[Episode] = []
        self._seed = 0
        self._role: Role = "env"
        self._episodes = [0] * len(envs)
        self._lengths = [0] * len(envs)
        self._returns = [0.0] * len(envs)

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        self._seed, self._role = seed, role
        self._episodes = [episode] * len(self._envs)
        for index in range(len(self._envs)):
            with env_call(self._beat, heartbeat.RESET, index):
                self._reset(index)
        self._check_finite()

    def advance(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        self._log.add(action)
        actions, ended = self._spec.actions.for_envs(action), self.current.last.tolist()
        enter, index = self._beat.enter, 0
        try:
            for index in range(len(ended)) if active is None else active:
                if ended[index]:
                    enter(heartbeat.RESET, index)
                    self._episodes[index] += 1
                    self._reset(index)
                else:
                    enter(heartbeat.STEP, index)
                    self.steps += 1
                    if self._step(index, actions[index]):
                        self.finished.append(Episode(self.steps, index, self._returns[index], self._lengths[index]))
        except Exception as error:
            raise env_failure(error, heartbeat.RESET if ended[index] else heartbeat.STEP, index) from error
        finally:
            self._beat.leave()
        self._check_finite()

    def returns(self) -> Sequence[float]:
        return self._returns

    def snapshot(self) -> Arrays:
        return {
            **under("step", {name: array.copy() for name, array in step_columns(self.current).items()}),
            **under("actions", self._log.newest(max(self._lengths))),
            "steps": np.array(self.steps),
            "episodes": np.array(self._episodes),
            "lengths": np.array(self._lengths),
            "returns": np.array(self._returns),
        }

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        self._seed, self._role, self.steps = seed, "env", int(saved["steps"])
        self._episodes = saved["episodes"].tolist()
        actions, step, columns = within("actions", saved), within("step", saved), step_columns(self.current)
        logged = self._log.refill(actions)
        lost = []
        for index, length in enumerate(saved["lengths"].tolist()):
            if step["last"][index]:
                continue
            played = {name: column[logged - length :, index] for name, column in actions.items()}
            same = length <= logged and self._replay(index, played)
            same = same and self._returns[index] == saved["returns"][index]
            if not (same and all(np.array_equal(columns[name][index], step[name][index]) for name in columns)):
                lost.append(index)
        for name, column in columns.items():
            column[...] = step[name]
        self._lengths, self._returns = saved["lengths"].tolist(), saved["returns"].tolist()
        # As a truncation, so that no transition leads from the lost episode into the fresh one.
        self.current.last[lost] = True
        if self.current.legal is not None:
            self.current.legal[lost] = True
        return lost

    def _replay(self, index: int, played: Arrays) -> bool:
        """Plays an episode again. False as soon as it is seen to go another way."""
        with env_call(self._beat, heartbeat.RESET, index):
            self._reset(index)
        for row, action in enumerate(self._spec.actions.for_envs(played)):
            if self._spec.mask and not self._spec.actions.allows(self.current.legal[index], played["discrete"][row]):
                return False
            with env_call(self._beat, heartbeat.STEP, index):
                if self._step(index, action):
                    return False
        return True

    def _reset(self, index: int) -> None:
        obs, info = self._envs[index].reset(reset_seed(self._seed, self._role, index, self._episodes[index]))
        step = self.current
        step.first[index], step.last[index], step.terminal[index], step.reward[index] = True, False, False, 0
        self._lengths[index], self._returns[index] = 0, 0.0
        self._observe(index, obs, info)

    def _step(self, index: int, action: Any) -> bool:
        obs, reward, terminated, truncated, info = self._envs[index].step(action)
        step = self.current
        if type(reward) is not float:
            reward = _number(reward)
        self._lengths[index] += 1
        if not abs(reward) < _LARGEST_FLOAT:
            raise self._nonfinite(index, f"{reward} as its reward")
        self._returns[index] += reward
        step.first[index], step.reward[index] = False, reward
        ended = bool(terminated or truncated)
        if ended:
            step.last[index], step.terminal[index] = True, bool(terminated)
        self._observe(index, obs, info)
        return ended

    def _observe(self, index: int, obs: Any, info: Any) -> None:
        step, source = self.current, self._spec.mask
        self._writer.write(obs, step.obs, index)
        if source:
            step.legal[index] = step.last[index] or self._spec.actions.read_mask(
                self._envs[index].mask(source, obs, info)
            )

    def _check_finite(self) -> None:
        for name, array in self._floats:
            if not np.isfinite(array).all():
                index = int(np.argwhere(~np.isfinite(array))[0, 0])
                raise self._nonfinite(index, f"NaN or infinity in {name}")

    def _nonfinite(self, index: int, what: str) -> FaultError:
        when = f"at step {self._lengths[index]} of its episode {self._episodes[index]}"
        message = (
            f"Env {index} returned {what}, {when}. Nothing was learned from it. Fix the env, or clip in a wrapper."
        )
        return FaultError(message, kind="nonfinite", source="env")


_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _number(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"the reward is {reward!r:.80}. Return one number.")
    return float(array.item())
