"""Reads a Minari dataset, an episode at a time, as the rows of a replay buffer. Nothing in it is run as code."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

from snugrl.envs.spaces import Leaf, describe, leaf_name, leaves, read_space
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.envs.step import Arrays
from snugrl.errors import InputError, SnugError, needs_extra

_BOUNDS_TOLERANCE = 1e-4


def require_minari(what: str) -> None:
    if not all(map(importlib.util.find_spec, ("minari", "h5py", "PIL"))):
        raise InputError(needs_extra(what, "data"), code="missing_extra")


@dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset on the disk, and what is known of it before its episodes are read."""

    name: str
    folder: Path
    """The one that holds its metadata."""
    spec: Spec
    lengths: tuple[int, ...]
    """The steps of each episode."""

    @classmethod
    def open(cls, name: str) -> Dataset:
        """From its folder, or its id among Minari's local datasets."""
        require_minari("data")
        folder = _find(name)
        with _reading(name):
            storage = _storage(name, folder)
            lengths = [int(each["total_steps"]) for each in storage.get_episode_metadata(range(storage.total_episodes))]
            if not lengths:
                raise InputError(f"The dataset {name} has no episodes. Record some.", code="invalid_dataset")
            (first,) = storage.get_episodes([0])
        observations = read_space(storage.observation_space, "obs")
        mask = "info" if MASK_KEY in (first.get("infos") or ()) else None
        return cls(
            name, folder, Spec.of_agent(observations, read_space(storage.action_space, "action"), mask), (*lengths,)
        )

    @property
    def rows(self) -> int:
        return sum(self.lengths) + len(self.lengths)

    def require_fit(self, spec: Spec, env: str, *, needs_masks: bool) -> None:
        """Refuses an env that the dataset cannot be of. Only the bounds of observations may differ."""
        ours, theirs = _fields(self.spec), _fields(spec)
        for field in sorted(ours.keys() | theirs.keys()):
            if ours.get(field, (None,))[0] != theirs.get(field, (None,))[0]:
                here, there = (each[field][1] if field in each else "missing" for each in (ours, theirs))
                raise InputError(
                    f"The dataset {self.name} does not fit {env}. From episode 0 on, {field} is {here}, and in the "
                    f"env it is {there}. Give the env that it was recorded on, with the same wrappers.",
                    code="dataset_mismatch",
                )
        if spec.mask and needs_masks and not self.spec.mask:
            raise InputError(
                f"{env} has action masks, and episode 0 of {self.name} has no infos/{MASK_KEY}. Values would be "
                "bootstrapped from illegal actions. Record it with its infos.",
                code="dataset_mismatch",
            )

    def episodes(self, spec: Spec, order: Sequence[int]) -> Iterator[Arrays]:
        """The columns of each of these episodes, as [rows, ...], for a Spec that it fits."""
        stream = _storage(self.name, self.folder).get_episodes(order)
        for number in order:
            with _reading(self.name, number):
                columns = _EpisodeReader(self, spec, number, next(stream)).columns()
            yield columns


class _EpisodeReader:
    """Checks one of Minari's episodes, and lays it out as rows."""

    def __init__(self, dataset: Dataset, spec: Spec, number: int, episode: Mapping[str, Any]) -> None:
        self._dataset, self._spec, self._number, self._episode = dataset, spec, number, episode
        self._steps = dataset.lengths[number]

    def columns(self) -> Arrays:
        steps, spec, episode = self._steps, self._spec, self._episode
        if not steps:
            raise self._broken("rewards", "is empty", "Leave that episode out.")
        reward, terminated, truncated = (
            self._array(name, episode[name], steps, ()) for name in ("rewards", "terminations", "truncations")
        )
        for name, flags in (("terminations", terminated), ("truncations", truncated)):
            if flags[:-1].any():
                raise self._broken(name, f"is true at step {flags.argmax()} of {steps}", "Split the episode there.")
        rows = np.arange(steps + 1)
        columns = {"reward": np.append(0, reward).astype(np.float32), "first": rows == 0, "last": rows == steps}
        columns["terminal"] = columns["last"] & bool(terminated[-1])  # One that just stops counts as truncated.
        for name, (path, leaf) in spec.paths.items():
            field = leaf_name("observations", path)
            values = self._array(field, reduce(getitem, path, episode["observations"]), steps + 1, leaf.shape)
            if leaf.dtype.kind != "f":
                if terminated[-1]:  # No value is taken from there, and many envs leave their space.
                    values = np.concatenate([values[:-1], np.clip(values[-1:], leaf.low, leaf.high)])
                is_box = leaf.kind == "Box"
                self._require(field, leaf, values.astype(leaf.dtype) == values if is_box else _within(leaf, values))
            columns[name] = values.astype(leaf.stored_dtype)
        columns |= self._actions()
        return columns | ({"legal": self._masks(columns)} if spec.mask else {})

    def _actions(self) -> Arrays:
        layout, steps, parts = self._spec.actions, self._steps, {}
        for path, leaf in leaves(layout.space):
            field = leaf_name("actions", path)
            values = self._array(field, reduce(getitem, path, self._episode["actions"]), steps, leaf.shape)
            self._require(field, leaf, _within(leaf, values))
            parts[path] = np.clip(values, leaf.low, leaf.high)
        action = layout.from_parts(parts, (steps,))
        return {name: np.concatenate([column, np.zeros_like(column[:1])]) for name, column in action.items()}

    def _masks(self, columns: Arrays) -> Any:
        layout, source, steps = self._spec.actions, self._dataset.spec.mask, self._steps
        if not source:
            return np.ones((steps + 1, layout.mask_size), bool)
        holder = "observations" if source == "obs" else "infos"
        field, masks = f"{holder}.{MASK_KEY}", (self._episode[holder] or {}).get(MASK_KEY, ())
        masks = self._array(field, masks, steps + 1, np.shape(masks)[1:])
        if masks[0].size == layout.mask_size:
            legal = masks.reshape(steps + 1, -1).astype(bool)
        else:
            legal = np.stack([layout.read_mask(mask, final=row == steps) for row, mask in enumerate(masks)])
        legal[-1] |= columns["terminal"][-1] or not layout.has_legal_action(legal[-1], np)
        columns["discrete"][-1] = [part.argmax() for part in np.split(legal[-1], layout.starts[1:])]
        if not (allowed := np.take_along_axis(legal, layout.starts + columns["discrete"], 1).all(1)).all():
            fix = "Record each mask with the observation that the action was chosen on."
            raise self._broken(field, f"forbids the action of step {allowed.argmin()}", fix)
        return legal

    def _array(self, field: str, values: Any, rows: int, shape: tuple[int, ...]) -> Any:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or len(array) != rows or array[0].size != np.prod(shape):
            fix = "An episode has one more observation and info than it has actions, rewards and flags."
            raise self._broken(field, f"is {array.dtype} {array.shape}, and should be {(rows, *shape)}", fix)
        with np.errstate(over="ignore"):
            if array.dtype.kind == "f" and not (finite := np.isfinite(array.astype(np.float32))).all():
                what = f"holds NaN or infinity at step {np.argwhere(~finite)[0, 0]}"
                raise self._broken(field, what, "Mend it, or leave that episode out.")
        return array.reshape(rows, *shape)

    def _require(self, field: str, leaf: Leaf, holds: Any) -> None:
        if not holds.all():
            fix = "Record what the env really took and gave, and clip actions to their bounds first."
            raise self._broken(field, f"is outside {leaf} at step {np.argwhere(~holds)[0, 0]}", fix)

    def _broken(self, field: str, what: str, fix: str) -> InputError:
        message = f"In episode {self._number} of the dataset {self._dataset.name}, {field} {what}. {fix}"
        return InputError(message, code="invalid_dataset")


def _within(leaf: Leaf, values: Any) -> Any:
    if leaf.dtype.kind != "f":
        return (values >= leaf.low) & (values <= leaf.high) & (values == np.round(values))
    slack = _BOUNDS_TOLERANCE * (1 + np.abs(values))
    return (values >= leaf.low - slack) & (values <= leaf.high + slack)


def _fields(spec: Spec) -> dict[str, tuple[Any, str]]:
    """For each field of an episode, what must agree, and its space in words."""
    fields = {}
    for path, leaf in spec.paths.values():
        unbounded = replace(leaf, low=0 * np.isfinite(leaf.low), high=0 * np.isfinite(leaf.high))
        fields[leaf_name("observations", path)] = _layout(unbounded if leaf.kind == "Box" else leaf), str(leaf)
    return fields | {leaf_name("actions", path): (_layout(x), describe(x)) for path, x in leaves(spec.action_space)}


def _layout(leaf: Leaf) -> Any:
    with np.errstate(over="ignore"):
        bounds = (np.float32(bound).tobytes() for bound in (leaf.low + 0.0, leaf.high + 0.0))
        return leaf.kind, leaf.shape, leaf.kind == "Box" and leaf.dtype.kind == "f", *bounds


def _find(name: str) -> Path:
    from minari.storage import get_dataset_path

    root = Path(name) if Path(name).is_absolute() else get_dataset_path(name)
    if folder := next((each for each in (root / "data", root) if (each / "metadata.json").is_file()), None):
        return folder
    raise InputError(
        f"There is no Minari dataset at {root}. Give a dataset's folder, or the id of one that `minari list local` "
        "shows. `minari download ID` fetches a public one, and `snugrl record` makes one.",
        code="dataset_not_found",
    )


def _storage(name: str, folder: Path) -> Any:
    from minari.dataset.minari_storage import MinariStorage

    if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
        raise InputError(
            f"The dataset {name} does not store its spaces, so Minari would run the env that it names to get them. "
            "If you trust it, load it with Minari and save it again with create_dataset_from_buffers.",
            code="invalid_dataset",
        )
    return MinariStorage.read(folder)


@contextmanager
def _reading(name: str, episode: int | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, SnugError) and "dataset" in error.code:
            raise
        where = "The dataset" if episode is None else f"Episode {episode} of the dataset"
        message = f"{where} {name} cannot be read: {error!r:.300}. Restore it from a copy, or record it again."
        raise InputError(message, code="invalid_dataset") from error
