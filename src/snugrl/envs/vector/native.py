"""Steps an env that is a vector env itself, in any of Gymnasium's autoreset modes."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snugrl.envs.dlpack import to_numpy
from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_vector import DECLARE_MODE, DISABLED, NEXT_STEP, SAME_STEP, HostVector, row_of
from snugrl.envs.observations import select_leaf
from snugrl.envs.precision import RoundedLeaves
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Episode, Step, add_prefix, step_columns
from snugrl.envs.vector.batch_writer import BatchWriter
from snugrl.envs.vector.env_calls import env_call, env_failure, nonfinite_error
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.envs.vector.journal import EnvCall, Journal, journal_arrays, read_journals
from snugrl.errors import InputError
from snugrl.seeding import Role, reset_seed
from snugrl.system.heartbeat import METHOD, RESET, STEP, Heartbeat

_FINAL_OBS = ("final_obs", "final_observation")


def vector_env_over(
    envs: Sequence[HostEnv], spec: Spec, beat: Heartbeat, count: int
) -> InlineVectorEnv | NativeVectorEnv:
    """A VectorEnv over the first `count` of the envs that `open_envs` gave."""
    if isinstance(envs[0], HostVector):
        return NativeVectorEnv(envs[0], spec, beat, count)
    return InlineVectorEnv(envs[:count], spec, beat)


class NativeVectorEnv:
    """A VectorEnv over the first `count` envs of a HostVector. The others play at random, unseen.

    Every env steps in every tick. So if the env `resets_at_once`, an episode's first observation is only in `restarts`,
    and `current` goes from the final row to the one after it. Training puts that right with a RowQueue.
    """

    def __init__(self, env: HostVector, spec: Spec, beat: Heartbeat, count: int) -> None:
        spec.require_precision()
        self._env, self._spec, self._beat, self._count = env, spec, beat, count
        self.resets_at_once, self.rounded = env.mode != NEXT_STEP, RoundedLeaves()
        self._step, self.restarts = spec.zero_step(env.num_envs), spec.zero_step(env.num_envs * self.resets_at_once)
        self._writer, self._restart_writer = (BatchWriter(spec, x, self.rounded) for x in (self._step, self.restarts))
        self.restarts.first[:] = True
        self.current = _first_rows(self._step, count)
        self.steps = 0
        self.finished: list[Episode] = []
        self.seconds: dict[str, float] = {}
        self._lengths, self._returns = np.zeros(env.num_envs, np.int64), np.zeros(env.num_envs)
        self._nowhere = np.zeros(env.num_envs, bool)
        self._rng, self._journal = np.random.default_rng(0), Journal()
        self._action: Arrays = {}
        self.paid_on_reset = False
        """Whether a step that only resets gave a reward. Some envs do, and so does one that misnames its mode."""
        self._next_seed: int | None = None
        """Set by `restore`: the next tick resets every env with it."""

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        env = self._env
        with env_call(self._beat, METHOD, 0):
            if role != "env":
                env.state_before_lending = env.state_before_lending or env.kept_state.save()
                env.kept_state.load(env.kept_state.initial)
        env.trained_on |= role == "env"
        self._rng = np.random.default_rng(seed)
        self._reset(reset_seed(seed, role, 0, episode))

    def step_async(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        step, count = self._step, self._count
        if count < len(step.last) or self.resets_at_once:
            legal = step.legal
            if legal is not None and self.resets_at_once:
                legal = np.where(step.last[:, None], self.restarts.legal, legal)
            given, action = action, self._spec.actions.random(self._rng, len(step.last), legal)
            seen = np.flatnonzero(~step.last[:count] | (not self.resets_at_once))
            for name, column in action.items():
                column[seen] = given[name][seen]
        self.send(action)

    def send(self, action: Arrays) -> None:
        """`step_async` for a caller that has seen every env, and the `restarts`."""
        self._action = action

    def step_wait(self) -> Sequence[int]:
        if self._next_seed is not None:
            self._reset(self._next_seed)
            return ()
        self._beat.enter(STEP, 0)
        try:
            self._read(*self._env.step(self._spec.actions.for_batch(self._action)))
        except (Exception, SystemExit) as error:
            raise env_failure(error, STEP, 0) from error
        finally:
            self._beat.leave()
        return ()

    def returns(self) -> Sequence[float]:
        return self._returns[: self._count].tolist()  # type: ignore[no-any-return]

    def call(self, call: EnvCall) -> list[Any]:
        with env_call(self._beat, METHOD, 0):
            results = self._env.call(*call)
        self._journal = self._journal.with_call(0, call, b"").ended(b"")
        return results

    def snapshot(self) -> Arrays:
        with env_call(self._beat, METHOD, 0):
            state = self._env.state_before_lending or self._env.kept_state.save()
        rows = {name: column.copy() for name, column in step_columns(self.current).items()}
        journal = journal_arrays({0: self._journal._replace(state=state)})
        return add_prefix("step", rows) | journal | {"steps": np.array(self.steps)}

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        """No episode can be played again. Each ends where it was, as if truncated."""
        env, self._journal = self._env, read_journals(saved).get(0, Journal())
        with env_call(self._beat, METHOD, 0):
            for _, _, call in () if env.called else self._journal.calls:
                if call:
                    env.call(*EnvCall.read(call))
            if env.owns_env or env.state_before_lending or not env.trained_on:  # Otherwise its owner may have set it.
                env.kept_state.load(self._journal.state)
        env.state_before_lending, env.trained_on = b"", True
        for name, column in step_columns(self.current).items():
            column[...] = saved[f"step/{name}"]
        self.steps, self.finished = int(saved["steps"]), []
        self._next_seed = reset_seed(seed, "env", 1, self.steps)
        lost = np.flatnonzero(~self.current.last).tolist()
        self.current.last[:] = True
        return lost

    def _reset(self, seed: int) -> None:
        step, self._next_seed = self._step, None
        step.first[:], step.last[:], step.terminal[:], step.reward[:] = True, False, False, 0
        self._lengths[:], self._returns[:] = 0, 0.0
        with env_call(self._beat, RESET, 0):
            obs, info = self._env.reset(seed)
            self._writer.write(obs, step.terminal)
            if self._spec.mask:
                self._writer.write_masks(self._masks(obs, info), step.last)
            self._check_finite(step)

    def _read(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """A NumPy call costs as much as a small env's step, so the few rows that start or end are seen to singly."""
        step, same_step, starting = self._step, self._env.mode == SAME_STEP, self._step.last.nonzero()[0].tolist()
        step.first[:] = False if self.resets_at_once else step.last
        self._lengths += 1
        for row in starting:
            self._lengths[row], self._returns[row] = self.resets_at_once, 0.0
            if not self.resets_at_once:
                self.paid_on_reset, reward[row] = self.paid_on_reset or bool(reward[row]), 0.0
        self._returns += reward
        step.reward[:], step.terminal[:] = reward, terminated
        ended = np.logical_or(terminated, truncated, step.last).nonzero()[0].tolist()
        self._writer.write(obs, self._nowhere if same_step else terminated)
        if self._spec.mask:
            masks = self._masks(obs, info, len(ended) == len(step.last))
            self._writer.write_masks(masks, self._nowhere if same_step else step.last)
        idle, steps_before = [] if self.resets_at_once else starting, self.steps
        self.steps += self._count - bisect(idle, self._count - 1)
        if ended:
            self._end_episodes(ended, to_numpy(info), [steps_before + row + 1 - bisect(idle, row) for row in ended])
        self._check_finite(step)

    def _end_episodes(self, rows: list[int], info: Any, steps: list[int]) -> None:
        step, env = self._step, self._env
        if env.mode != SAME_STEP and (any(map(step.first.item, rows)) or not info.keys().isdisjoint(_FINAL_OBS)):
            message = f"The vector env declares the autoreset mode {env.mode}, and resets in another. {DECLARE_MODE}"
            raise InputError(message, code="autoreset_mode")
        for row, reached in zip(rows, steps, strict=True):
            own = row_of(info, row) if info else {}
            own = self._put_final_row(row, own) if env.mode == SAME_STEP else own
            if row < self._count:
                total, length = self._returns.item(row), self._lengths.item(row)
                self.finished.append(Episode(reached, row, total, length, info=env.episode_info(own) if own else None))
        if self._spec.mask:
            step.legal[step.terminal] = True
        if env.mode == DISABLED:
            obs, info = env.reset_ended(step.last)
            self._require_others_untouched(obs)
            masks = self._masks(obs, info) if self._spec.mask else None
            for row in rows:
                self._restart_writer.write_row(row_of(obs, row), row)
                if masks is not None:
                    self._restart_writer.write_mask(row_of(masks, row), row, final=False)
        if self.resets_at_once:
            self._check_finite(self.restarts)

    def _require_others_untouched(self, obs: Any) -> None:
        """A reset may leave the other rows as they were, or blank. Anything else means that it reset them too."""
        going_on = ~self._step.last
        for name, (path, _) in self._spec.paths.items():
            before = self._step.obs[name][going_on]
            after = np.asarray(select_leaf(self._spec, obs, path))[going_on].astype(before.dtype).reshape(before.shape)
            if after.any() and not np.array_equal(before, after):
                raise InputError(
                    f'reset(options={{"reset_mask": ...}}) changed {name} of envs outside the mask. Under '
                    "AutoresetMode.DISABLED, reset only those in it, and return the others' observations as they were.",
                    code="autoreset_mode",
                )

    def _put_final_row(self, row: int, info: Mapping[str, Any]) -> Any:
        """Moves the next episode's first row to `restarts`, and returns the `info` of the episode that ended."""
        step, source = self._step, self._spec.mask
        for name, column in step.obs.items():
            self.restarts.obs[name][row] = column[row]
        final_obs = to_numpy(next((info[key] for key in _FINAL_OBS if key in info), None))
        final_info = to_numpy(info.get("final_info"))
        if final_obs is not None:
            self._writer.write_row(final_obs, row, terminal=step.terminal[row])
        elif not step.terminal[row]:
            raise InputError(
                'An episode was truncated, and info["final_obs"] does not hold its last observation. Its value '
                "is needed to learn from that step. Give it, or use AutoresetMode.NEXT_STEP.",
                code="missing_final_obs",
            )
        if source:
            self.restarts.legal[row] = step.legal[row]
            mask = None if source == "method" else self._env.final_mask(source, final_obs, final_info)
            self._writer.write_mask(mask, row, final=True)
        return info if final_info is None else final_info

    def _masks(self, obs: Any, info: Any, all_ended: bool = False) -> Any:
        assert self._spec.mask is not None
        read = self._env.final_mask if all_ended and self._env.mode != SAME_STEP else self._env.mask
        return to_numpy(read(self._spec.mask, obs, info))

    def _check_finite(self, step: Step) -> None:
        for name, column in (("its reward", step.reward), *step.obs.items()):
            # A sum of squares is finite unless a value is not, or is huge.
            if column.dtype.kind == "f" and not np.vdot(column, column) < np.inf and not np.isfinite(column).all():
                row = int(np.argwhere(~np.isfinite(column))[0, 0])
                raise nonfinite_error(row, f"NaN or infinity in {name}", f"at step {self._lengths[row]} of an episode")


def _first_rows(step: Step, count: int) -> Step:
    obs = {name: column[:count] for name, column in step.obs.items()}
    return Step(obs, *(None if column is None else column[:count] for column in step[1:]))
