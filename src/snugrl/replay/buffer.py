"""`Buffer`: the host store as a replay buffer for anyone's training loop."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from snugrl.config.fields import AutoSize, Count, Group, Name, OptionalCount, PositiveCount, UnitInterval
from snugrl.config.units import format_size
from snugrl.envs.step import Arrays
from snugrl.errors import InputError, RunError
from snugrl.migrations import define_old_buffer_records
from snugrl.replay.batch import Batch, n_step_returns
from snugrl.replay.capacity import choose_storage_mode
from snugrl.replay.flattening import Nesting, as_array, dtype_name, parse_dtype, to_rows, unflatten
from snugrl.replay.frame_stacks import FrameStack, as_bytes
from snugrl.replay.host_store import HostStore
from snugrl.replay.layout import Column, Layout, columns_of
from snugrl.replay.sampler import importance_weights, td_priority
from snugrl.replay.shards import SavedStore, Shard, prune
from snugrl.replay.storage_modes import MIN_CHUNKED_BYTES, DataSample, StorageMode, measure_sample
from snugrl.system.files import FORMAT, read_checksummed, write_checksummed

_SAMPLE_TICKS = 256
_SAMPLE_BYTES = 16 * 2**20
_MANIFEST = "buffer.json"
_FLAGS = ("terminated", "truncated")

define_old_buffer_records()


class _Manifest(TypedDict):
    """All of a buffer but its rows and priorities, as plain data. buffer.json adds the list of shards."""

    format: int
    options: dict[str, Any]
    columns: dict[str, tuple[tuple[int, ...], str]]
    nesting: dict[str, Nesting]
    pairs: list[str]
    survey: list[Any] | None
    ticks: int
    random: Any


class _Options(Group):
    """The arguments of `Buffer`, validated."""

    capacity: PositiveCount
    envs: OptionalCount
    length: OptionalCount
    stride: PositiveCount
    n_step: PositiveCount
    gamma: UnitInterval
    prioritized: bool
    alpha: UnitInterval
    storage: Annotated[Literal["auto", "memory", "compressed", "disk"], Name]
    memory: AutoSize
    folder: Path
    seed: Count


class Buffer:
    """A replay buffer that keeps the last `capacity` steps without loss, in the fastest storage mode that fits.

    Shapes and dtypes come from the first `add`, and each frame of a stacked observation is stored once. The storage
    mode is chosen from the first few hundred steps. A buffer can be pickled.

    Args:
        capacity: The number of steps, over all envs, as in `1_000_000` or `"1M"`.
        envs: If given, all that is added leads with an axis of this many envs.
        length: Sample sequences of this many steps, in place of transitions.
        stride: Sequences start every this many steps.
        n_step: The n of n-step returns: the rewards summed before the TD target bootstraps.
        gamma: The discount factor of that sum.
        prioritized: Use prioritized replay (Schaul et al. 2016).
        alpha: The priority exponent of prioritized replay. 0 is uniform.
        storage: The storage mode: `auto`, `memory`, `compressed` or `disk`.
        memory: The most memory to use, such as `"2GiB"`. By default, half of what is free.
        folder: Where steps that do not fit in `memory` spill to.
        seed: The sampler's seed.

    Raises:
        InputError: If an argument is out of range.
    """

    __module__ = "snugrl.replay"  # So that a pickle names only the public path.

    def __init__(
        self,
        capacity: float | str,
        *,
        envs: int | None = None,
        length: int | None = None,
        stride: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        prioritized: bool = False,
        alpha: float = 0.5,
        storage: str = "auto",
        memory: float | str | None = None,
        folder: str | os.PathLike[str] = ".",
        seed: int = 0,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _Options.model_fields}
        try:
            options = _Options.model_validate(
                {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
            )
        except ValidationError as error:
            problems = (f"{each['loc'][0]}={each['input']!r:.80}: {each['msg']}." for each in error.errors())
            raise InputError("\n".join(problems), code="invalid_argument") from None
        self._options, envs, window = options, options.envs or 1, (options.length or 1) + options.n_step - 1
        ticks = Layout.ticks_for(options.capacity, envs, options.stride)
        if ticks < window + options.stride - 1:
            minimum = envs * (window + options.stride - 1)
            message = f"capacity={capacity} cannot hold {window} steps in a row of each env. Use at least {minimum}."
            raise InputError(message, code="invalid_argument")
        if not options.folder.is_dir():
            message = f"folder={folder!r} is not a folder. Give one on the disk that the buffer may spill to."
            raise InputError(message, code="invalid_argument")
        self._layout = Layout({}, ticks, envs, window, options.stride, options.prioritized)
        self._rng = np.random.default_rng(options.seed)
        self._nesting: dict[str, Nesting] = {}
        self._obs_names: list[str] = []
        """The observation's leaves. Each column holds one beside the next."""
        self._newest: Arrays = {}
        self._store: HostStore | None = None
        self._measured: DataSample | None = None
        """Until there is one, the store is a short one of plain arrays."""
        self._saved: SavedStore | None = None

    def __len__(self) -> int:
        """The number of steps stored, over all envs."""
        return min(self._ticks, self._layout.ticks) * self._layout.envs

    def __repr__(self) -> str:
        size = f", {self.storage}, {format_size(self.nbytes)}" if self._measured else ""
        return f"<Buffer: {len(self):,} of {self._layout.rows:,} steps{size}>"

    @property
    def can_sample(self) -> bool:
        """Whether there are enough steps for `sample`."""
        return self._ticks >= self._layout.window

    @property
    def nbytes(self) -> int:
        """The size of the stored steps, in memory and on the disk."""
        return self._store.stored_bytes if self._store else 0

    @property
    def storage(self) -> str | None:
        """The storage mode, or None until it has been chosen."""
        return self._store.storage_mode.storage if self._store and self._measured else None

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        carry: Any = None,
    ) -> None:
        """Copies in one step of each env.

        `obs`, `action`, `extras` and `carry` may be arrays in dicts and tuples.

        Args:
            obs: The observation. If it is not the previous `next_obs`, it starts an episode, even if none ended.
            action: The action taken there.
            reward: The reward for it.
            next_obs: The next observation. At an episode's end, its final observation.
            terminated: Whether the episode terminated.
            truncated: Whether the episode was truncated.
            extras: Anything else to store with the step.
            carry: A recurrent network's hidden state before `obs`. It is stored only where sequences start.

        Raises:
            InputError: If the step does not match the first one. Nothing is added.
            RefusedError: If the full buffer would not fit. The message gives the capacity that would.
        """
        parts = {"obs": obs, "action": action, "extras": extras, "carry": carry}
        scalars = {"reward": reward, "terminated": terminated, "truncated": truncated}
        rows, nesting, obs_names = to_rows(parts, next_obs, scalars, self._layout, self._nesting, self._options.envs)
        if not self._nesting:
            self._set_layout(columns_of(rows, 1), nesting, obs_names)
        store = self._store = self._store or self._initial_store()
        if self._measured is None and store.added == store.layout.ticks:
            store = self._switch_to_full_store(store)
        rows["first"] = self._starts_episode(rows)
        self._newest = {name: rows[name] for name in (*self._obs_names, *_FLAGS)}
        store.add(rows)

    def sample(self, batch_size: int, *, beta: float = 0.4) -> Batch:
        """Samples a minibatch, with replacement.

        Args:
            batch_size: The number of transitions or sequences.
            beta: The importance-sampling exponent of prioritized replay. At 1, `weight` undoes all of its bias.

        Returns:
            The minibatch.

        Raises:
            InputError: If `can_sample` is false.
        """
        valid_size = isinstance(batch_size, int | np.integer) and batch_size >= 1
        if not valid_size or not isinstance(beta, Real) or not 0 <= beta <= 1:
            message = f"batch_size is {batch_size!r} and beta {beta!r}. Give a whole number from 1, and 0 to 1."
            raise InputError(message, code="invalid_argument")
        if self._store is None or not self.can_sample:
            message = f"A sample needs {self._layout.window} steps of each env, and there are {self._ticks}. Add more."
            raise InputError(message, code="too_few_steps")
        layout, options = self._store.layout, self._options
        rows = layout.batch(np.empty, batch_size)
        draws = self._rng.integers(2**32, size=(layout.words_per_draw, batch_size), dtype=np.uint32)
        ids, priorities = self._store.sample(draws, rows)
        last, returns = n_step_returns(rows, options.n_step, options.gamma)

        def batch_first(array: NDArray[Any]) -> NDArray[Any]:
            return np.ascontiguousarray(array[: options.length].swapaxes(0, 1) if options.length else array[0])

        next_obs = {name: batch_first(rows[name][*last, 1]) for name in self._obs_names}
        rows |= {name: rows[name][:, :, 0] for name in self._obs_names}
        columns = {name: batch_first(rows[name]) for name in layout.columns}
        return Batch(
            **{name: unflatten(self._nesting[name], columns) for name in ("obs", "action", "extras")},
            **{name: batch_first(array) for name, array in returns.items()},
            next_obs=unflatten(self._nesting["obs"], next_obs),
            first=columns["first"],
            carry=unflatten(self._nesting["carry"], rows),
            weight=np.ones(batch_size, np.float32)
            if priorities is None
            else importance_weights(priorities, float(beta)),
            ids=ids,
        )

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Sets the priorities of a minibatch's samples. Those that have since left the buffer are skipped.

        Args:
            ids: The minibatch's `ids`.
            errors: Each sample's TD error, of either sign.

        Raises:
            InputError: If the buffer is not prioritized, or an error is not finite. No priority is changed.
        """
        if not self._options.prioritized:
            message = "This buffer samples uniformly, so it has no priorities. Make it with prioritized=True."
            raise InputError(message, code="not_prioritized")
        layout, (ids, errors) = self._layout, (as_array(ids, "ids").ravel(), as_array(errors, "errors").ravel())
        if len(ids) != len(errors) or errors.dtype.kind not in "biuf" or not (abs(errors.astype(float)) < 1e30).all():
            message = f"There are {len(ids)} ids. Give one finite error for each; no priority was changed."
            raise InputError(message, code="invalid_argument")
        starts = ids // layout.envs if ids.dtype.kind in "iu" else np.array(-1)
        if (
            self._store is None
            or ((starts < 0) | (starts + layout.window > self._ticks) | (starts % layout.stride > 0)).any()
        ):
            message = "These ids were not sampled from this buffer. Give a batch's `ids`."
            raise InputError(message, code="invalid_argument")
        self._store.update_priorities(ids.astype(np.int64), td_priority(errors.astype(np.float32), self._options.alpha))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the buffer atomically. A later save to the same folder writes only what is new.

        Args:
            path: A new folder, or one that holds a saved buffer, which is replaced.

        Raises:
            InputError: If the folder holds other files.
            RunError: If writing fails. What was saved there before is intact.
        """
        folder = Path(path).absolute()
        store = self._store
        saved = self._saved if self._saved and self._saved.folder == folder else SavedStore(folder)
        before = set(folder.glob("*"))
        if not (folder / _MANIFEST).exists() and {file.suffix for file in before} - {".safetensors", ".partial"}:
            message = f"{folder} holds other files. Save the buffer in a folder of its own."
            raise InputError(message, code="folder_taken")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            saved = saved.continued(store.oldest, store.shards) if store else saved
            write_checksummed(folder / _MANIFEST, {**self._manifest(), "pieces": saved.entries})
        except OSError as error:
            for file in set(folder.glob("*.safetensors")) - before:
                file.unlink()
            message = f"Saving in {folder} failed: {error}. What was saved there before is intact."
            raise RunError(message, code="write_failed") from None
        self._saved = saved
        prune(folder, saved.entries)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        storage: str | None = None,
        memory: float | str | None = None,
        folder: str | os.PathLike[str] = ".",
    ) -> Buffer:
        """Loads a saved buffer. It runs no code from the folder.

        Args:
            path: A folder that `save` wrote.
            storage: Another storage mode than the saved one.
            memory: Another memory limit than the saved one.
            folder: Where to spill to.

        Returns:
            A buffer that goes on to sample the same minibatches as the saved one would have.

        Raises:
            InputError: If the folder holds no buffer, or a damaged one.
            RefusedError: If the buffer does not fit here.
        """
        if not (Path(path) / _MANIFEST).is_file():
            message = f"{path} holds no saved buffer. Give a folder that `Buffer.save` wrote."
            raise InputError(message, code="not_a_buffer")
        manifest: Any = read_checksummed(Path(path) / _MANIFEST)
        saved = SavedStore(Path(path).absolute(), manifest["pieces"])
        if damage := saved.damage():
            raise InputError(f"{damage} Restore it from a copy.", code="damaged_shard")
        given = {"storage": storage, "memory": memory, "folder": folder}
        buffer = cls.__new__(cls)
        buffer._restore(manifest, saved.read(), {name: value for name, value in given.items() if value is not None})
        buffer._saved = saved
        return buffer

    def __getstate__(self) -> tuple[_Manifest, list[tuple[Any, ...]]]:
        return self._manifest(), list(map(tuple, self._store.shards(0))) if self._store else []

    def __setstate__(self, state: tuple[_Manifest, list[tuple[Any, ...]]]) -> None:
        manifest, shards = state
        changes = {} if Path(manifest["options"]["folder"]).is_dir() else {"folder": "."}
        self._restore(manifest, map(Shard._make, shards), changes)

    @property
    def _ticks(self) -> int:
        return self._store.added if self._store else 0

    def _set_layout(self, columns: dict[str, Column], nesting: dict[str, Nesting], obs_names: list[str]) -> None:
        carries = {name: columns.pop(name) for name in list(columns) if name.startswith("carry")}
        for name in obs_names:
            columns[name] = columns[name]._replace(paired=columns[name].nbytes >= 2 * MIN_CHUNKED_BYTES)
        self._layout = replace(self._layout, columns=columns, carries=carries)
        self._nesting, self._obs_names = nesting, obs_names

    def _starts_episode(self, rows: Arrays) -> NDArray[np.bool_]:
        before, envs = self._newest, self._layout.envs
        first: NDArray[np.bool_] = before["terminated"] | before["truncated"] if before else rows["first"]
        for name in self._obs_names if before else ():
            ended_on, given = (as_bytes(pair).reshape(envs, 2, -1) for pair in (before[name], rows[name]))
            first |= (ended_on[:, 1] != given[:, 0]).any(1)
        return first

    def _initial_store(self) -> HostStore:
        layout = self._layout
        ticks = min(_SAMPLE_TICKS, max(8, _SAMPLE_BYTES // (layout.envs * layout.row_bytes)), layout.ticks)
        plain = {name: column._replace(paired=False) for name, column in layout.columns.items()}
        return HostStore(replace(layout, columns=plain, ticks=Layout.ticks_for(ticks, 1, layout.stride)), StorageMode())

    def _switch_to_full_store(self, initial: HostStore) -> HostStore:
        """Chooses the storage mode, from all that has been added so far."""
        large = {name: column for name, column in self._layout.columns.items() if column.nbytes >= MIN_CHUNKED_BYTES}
        measured = measure_sample(large, {name: initial.rows(name, range(initial.added)) for name in (*large, "first")})
        store = self._full_store(measured)
        store.copy_from(initial)
        self._store, self._measured, self._saved = store, measured, None
        return store

    def _full_store(self, measured: DataSample) -> HostStore:
        options = self._options
        mode = choose_storage_mode(self._layout, measured, options.storage, options.memory, options.folder)
        return HostStore(self._layout, mode, options.folder)

    def _manifest(self) -> _Manifest:
        columns, measured = {**self._layout.columns, **self._layout.carries}, self._measured
        stacks = {name: list(stack) for name, stack in measured.stacks.items()} if measured else {}
        return {
            "format": FORMAT,
            "options": self._options.model_dump(mode="json"),
            "columns": {name: (column.shape, dtype_name(column.dtype)) for name, column in columns.items()},
            "nesting": self._nesting,
            "pairs": self._obs_names,
            "survey": [stacks, measured.raw, measured.packed] if measured else None,
            "ticks": self._ticks,
            "random": self._rng.bit_generator.state,
        }

    def _restore(self, manifest: _Manifest, shards: Iterable[Shard], changes: dict[str, Any]) -> None:
        Buffer.__init__(self, **manifest["options"] | changes)
        self._rng.bit_generator.state, ticks = manifest["random"], manifest["ticks"]
        if not ticks:
            return
        columns = {
            name: Column(tuple(shape), parse_dtype(dtype)) for name, (shape, dtype) in manifest["columns"].items()
        }
        self._set_layout(columns, manifest["nesting"], manifest["pairs"])
        if manifest["survey"]:
            stacks, raw, packed = manifest["survey"]
            self._measured = DataSample({name: FrameStack(*stack) for name, stack in stacks.items()}, raw, packed)
        self._store = self._full_store(self._measured) if self._measured else self._initial_store()
        self._store.refill(shards, ticks)
        newest = range(ticks - 1, ticks)
        self._newest = {name: self._store.rows(name, newest)[0] for name in (*self._obs_names, *_FLAGS)}
