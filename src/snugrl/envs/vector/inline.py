"""Steps host envs one after another in this process, checking all that they return."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from snugrl.envs.host_env import HostEnv, read_reward
from snugrl.envs.host_game import GameWriter, HostGame
from snugrl.envs.host_team import HostTeam, TeamWriter
from snugrl.envs.observations import ObservationWriter
from snugrl.envs.precision import RoundedLeaves, wide_action_message
from snugrl.envs.spec import MaskSource, Spec
from snugrl.envs.step import Arrays, Episode, step_columns, strip_prefix
from snugrl.envs.vector.action_log import ActionLog
from snugrl.envs.vector.env_calls import env_call, env_failure, nonfinite_error
from snugrl.envs.vector.journal import BEFORE_RESET, EnvCall, Journal, journal_arrays, read_journals
from snugrl.envs.vector.state import VectorEnvState
from snugrl.errors import FaultError
from snugrl.seeding import Role, reset_seed
from snugrl.system.heartbeat import METHOD, RESET, STEP, Heartbeat

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_STATE_EVERY = 1000  # Steps of one episode. An env whose episodes never end has its state taken that often.


class InlineVectorEnv:
    """A VectorEnv over host envs in this process, which the caller builds and closes."""

    def __init__(
        self, envs: Sequence[HostEnv], spec: Spec, beat: Heartbeat, offset: int = 0, total: int | None = None
    ) -> None:
        """If these are one worker's slice, `offset` is the number of the first env, and `total` counts all slices."""
        self._envs, self._spec, self._beat, self._offset = envs, spec, beat, offset
        spec.require_precision()
        self.rounded = RoundedLeaves()
        self._threaded = all(env.begin_step for env in envs)
        self._has_lives = any(env.ends_for_learner for env in envs)
        self._pending: tuple[Any, Sequence[int]] = (), ()
        self._all_envs = range(len(envs))
        self._log = ActionLog(spec, len(envs), total)
        self._last_action: tuple[Arrays, Sequence[int] | None] = {}, None
        self.current = step = spec.vector_step(len(envs))
        # The writers of teams and games see to their masks, and a team's to its rewards.
        self._writer: ObservationWriter | TeamWriter | GameWriter = ObservationWriter(spec, step.obs, self.rounded)
        self._mask = None if spec.team or spec.players else spec.mask
        self._games = [env for env in envs if isinstance(env, HostGame)]
        if spec.team:
            self._writer = TeamWriter(spec.team, step, self.rounded)
        elif spec.players:
            self._writer = GameWriter(spec.players, step, self.rounded)
            for game in self._games:
                game.set_players(spec.players)
        reward: Any = np.zeros(len(envs)) if spec.team else step.reward
        # One item is set several times faster through a memoryview than through NumPy.
        self._reward, self._first, self._last = reward.data, step.first.data, step.last.data
        columns = step_columns(step) if spec.team else step.obs
        floats = {name: array.reshape(-1) for name, array in columns.items() if array.dtype.kind == "f"}
        self._floats = [(name, flat, np.zeros_like(flat)) for name, flat in floats.items()]
        self.steps = 0
        self.finished: list[Episode] = []
        self.seconds: dict[str, float] = {}
        self._seed = 0
        self._role: Role = "env"
        self._episodes = [0] * len(envs)
        self._lengths = [0] * len(envs)
        self._returns = [0.0] * len(envs)
        self._stateful = any(env.kept_state for env in envs)
        self.journals: dict[int, Journal] = {}
        """By env number, for those that have a state or have been called."""
        self._changed: set[int] = set()

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        self._seed, self._role = seed, role
        self._episodes = [episode] * len(self._envs)
        for leaf in self._spec.actions.too_wide:
            self.rounded.add({"action": wide_action_message(leaf)})
        self.journals = {}
        for index, env in enumerate(self._envs):
            with env_call(self._beat, RESET, self._offset + index):
                env.trained_on |= role == "env"
                if env.kept_state:
                    env.kept_state.load(b"" if role == "env" else env.kept_state.initial)
                    self._note(index, Journal(env.kept_state.save()))
                self._reset(index)
        self._check_finite()

    def step_async(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        self._last_action = action, active
        self._pending = actions, active = self._spec.for_envs(action), self._all_envs if active is None else active
        for index in active if self._threaded else ():
            if not self._last[index] and (begin := self._envs[index].begin_step):
                begin(actions[index])

    def step_wait(self) -> Sequence[int]:
        self._step_envs(*self._pending)
        self._check_finite()
        self._log.add(*self._last_action, self._lengths)  # Only now, so that a tick that fails can be taken back.
        for index in self._pending[1] if self._stateful else ():
            if self._lengths[index] % _STATE_EVERY == _STATE_EVERY - 1:
                with env_call(self._beat, METHOD, self._offset + index):
                    self._note(index, self._journal(index)._replace(latest=self._envs[index].kept_state.save()))
        return ()

    def call(self, call: EnvCall) -> list[Any]:
        results = []
        for index, env in enumerate(self._envs):
            with env_call(self._beat, METHOD, self._offset + index):
                results.append(env.call(*call))
                state = env.kept_state.save()
            journal = self._journal(index).with_call(self._lengths[index], call, state)
            self._note(index, journal.ended(state) if self._last[index] else journal)
        return results

    def changed_journals(self) -> dict[int, Journal]:
        """Those that have changed since the last call."""
        changed, self._changed = self._changed, set()
        return {env: self.journals[env] for env in changed if env in self.journals}

    def returns(self) -> Sequence[float]:
        return self._returns

    def env_state(self) -> VectorEnvState:
        return VectorEnvState(self.current, self._episodes, self._lengths, self._returns)

    def snapshot(self) -> Arrays:
        return self.env_state().snapshot(self._log, self.steps) | journal_arrays(self.journals)

    def restore(self, seed: int, saved: Arrays, role: Role = "env") -> list[int]:
        self._seed, self._role = seed, role
        self._episodes = saved["episodes"].tolist()
        actions, step, columns = strip_prefix("actions", saved), strip_prefix("step", saved), step_columns(self.current)
        logged = self._log.refill(actions)
        lost, journals = [], read_journals(saved)
        for index, length in enumerate(saved["lengths"].tolist()):
            env, journal, ended = self._envs[index], journals.get(self._offset + index, Journal()), step["last"][index]
            own = env.kept_state.save() if env.trained_on and not env.owns_env else b""  # Its owner may have set it.
            # A copy that has had a call is given it again only if its state can take it back to before that.
            repeats = (call for call in journal.calls if not env.called or (env.kept_state and call[0] != BEFORE_RESET))
            calls = deque(call for call in repeats if call[2])
            self._repeat(index, calls, BEFORE_RESET)
            with env_call(self._beat, METHOD, self._offset + index):
                env.kept_state.load(journal.state)
            if not ended:
                episode_actions = {name: column[logged - length :, index] for name, column in actions.items()}
                same = length <= logged and self._replay(index, episode_actions, calls)
                same = same and self._returns[index] == saved["returns"][index]
                if not (same and all(np.array_equal(columns[name][index], step[name][index]) for name in columns)):
                    lost.append(index)
            self._repeat(index, calls, math.inf)
            with env_call(self._beat, METHOD, self._offset + index):
                if lost[-1:] == [index] and (env.kept_state or journal.calls):
                    env.kept_state.load(journal.latest or journal.state)
                    journals[self._offset + index] = journal.ended(env.kept_state.save())
                env.kept_state.load(own)
            env.trained_on |= role == "env"
        self.journals, self._changed = journals, set(journals)
        for name, column in columns.items():
            column[...] = step[name]
        self.steps, self.finished = int(saved["steps"]), []
        self._lengths, self._returns = saved["lengths"].tolist(), saved["returns"].tolist()
        # As a truncation, so that no transition leads from the lost episode into the fresh one.
        self.current.last[lost] = True
        return [self._offset + index for index in lost]

    def _journal(self, index: int) -> Journal:
        return self.journals.get(self._offset + index, Journal())

    def _note(self, index: int, journal: Journal) -> None:
        self.journals[self._offset + index] = journal
        self._changed.add(self._offset + index)

    def _repeat(self, index: int, calls: deque[tuple[int, str, bytes]], length: float) -> None:
        """Makes the journal's next calls again, up to those that came after `length` steps of the episode."""
        while calls and calls[0][0] <= length:
            with env_call(self._beat, METHOD, self._offset + index):
                self._envs[index].call(*EnvCall.read(calls.popleft()[2]))

    def _replay(self, index: int, episode_actions: Arrays, calls: deque[tuple[int, str, bytes]]) -> bool:
        """Replays an episode from its seed. False as soon as it is seen to diverge."""
        with env_call(self._beat, RESET, self._offset + index):
            self._reset(index)
        for row, action in enumerate(self._spec.for_envs(episode_actions)):
            if self._spec.mask and not self._spec.actions.allows(
                self.current.legal[index], episode_actions["discrete"][row]
            ):
                return False
            self._repeat(index, calls, row)
            self._step_envs({index: action}, [index])
            if self._last[index]:
                return False
        return True

    def _reset(self, index: int) -> None:
        if players := self._spec.players:
            seat = (self._offset + index + self._episodes[index]) % len(players.agents)
            self._games[index].seat = self.current.seat[index] = seat
        obs, info = self._envs[index].reset(
            reset_seed(self._seed, self._role, self._offset + index, self._episodes[index])
        )
        step = self.current
        step.first[index], step.last[index], step.terminal[index], step.reward[index] = True, False, False, 0
        self._lengths[index], self._returns[index] = 0, 0.0
        self._writer.write(obs, index)
        if self._mask:
            self._write_mask(index, self._mask, obs, info)

    def _step_envs(self, actions: Any, active: Sequence[int]) -> None:
        """Steps or resets each active env. One flat loop, since a Python call costs a tenth of a small env's step."""
        envs, enter, write, mask = self._envs, self._beat.enter, self._writer.write, self._mask
        lengths, returns, rewards, first, last = self._lengths, self._returns, self._reward, self._first, self._last
        index, call, offset, has_lives = 0, STEP, self._offset, self._has_lives
        try:
            for index in active:
                call = RESET if last[index] else STEP
                enter(call, offset + index)
                if call == RESET:
                    self._episodes[index] += 1
                    self._reset(index)
                    continue
                obs, reward, terminated, truncated, info = envs[index].step(actions[index])
                self.steps += 1
                lengths[index] += 1
                if type(reward) is not float:
                    reward = read_reward(reward)
                if not -_LARGEST_FLOAT < reward < _LARGEST_FLOAT:
                    raise self._nonfinite(index, f"{reward} as its reward")
                returns[index] += reward
                rewards[index], first[index] = reward, False
                if terminated or truncated:
                    self._end_episode(index, obs, info, terminal=bool(terminated))
                    continue
                write(obs, index)
                if has_lives and (ends := envs[index].ends_for_learner):
                    self.current.terminal[index] = ends()
                if mask:
                    self._write_mask(index, mask, obs, info)
        except (Exception, SystemExit) as error:
            raise env_failure(error, call, offset + index) from error
        finally:
            obs = info = None  # Or a trace would take them for memory that the env keeps.
            self._beat.leave()

    def _end_episode(self, index: int, obs: Any, info: Any, *, terminal: bool) -> None:
        if terminal and isinstance(self._writer, ObservationWriter):
            self._writer.write_terminal(obs, index)
        else:
            self._writer.write(obs, index)
        self._last[index], self.current.terminal[index] = True, terminal
        if self._mask:
            # A truncated episode bootstraps from this row, so only what is legal here may count.
            mask = None if terminal else self._envs[index].final_mask(self._mask, obs, info)
            self.current.legal[index] = self._spec.actions.read_mask(mask, final=True)
        env, number = self._envs[index], self._offset + index
        won, drawn = self._games[index].result() if self._games else (None, False)
        numbers = env.episode_info(info) if info or self._games else None
        total, by_agent = self._returns[index], env.agent_returns() if isinstance(env, HostTeam) else None
        by_agent = {self._games[index].seat: total} if self._games else by_agent
        self.finished.append(Episode(self.steps, number, total, self._lengths[index], won, drawn, numbers, by_agent))
        if self._stateful or number in self.journals:
            self._note(index, self._journal(index).ended(env.kept_state.save()))

    def _write_mask(self, index: int, source: MaskSource, obs: Any, info: Any) -> None:
        self.current.legal[index] = self._spec.actions.read_mask(self._envs[index].mask(source, obs, info))

    def _check_finite(self) -> None:
        for name, flat, zeros in self._floats:
            # Only NaN and infinity survive a product with 0, and one call is far quicker than `isfinite` and `all`.
            if np.vdot(flat, zeros):
                index = int(np.argwhere(~np.isfinite(step_columns(self.current)[name]))[0, 0])
                raise self._nonfinite(index, f"NaN or infinity in {name}")

    def _nonfinite(self, index: int, what: str) -> FaultError:
        when = f"at step {self._lengths[index]} of its episode {self._episodes[index]}"
        return nonfinite_error(self._offset + index, what, when)
