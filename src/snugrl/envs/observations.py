"""Checks raw observations against their declared space, and copies them into a Step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

from snugrl.envs.lazy import NDArray, np
from snugrl.envs.precision import RoundedLeaves, RoundingMonitor
from snugrl.envs.spaces import (
    ABSENT,
    CONVERSION_HINT,
    Leaf,
    Path,
    Space,
    as_text,
    describe,
    leaf_name,
    part_of,
    space_matching,
)
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.errors import InputError


def select_leaf(spec: Spec, raw: Any, path: Path) -> Any:
    """The part of a raw observation that `path` leads to."""
    value = raw
    for depth, key in enumerate(path):
        try:
            value = value[key]
        except (KeyError, IndexError, TypeError):
            name = leaf_name("obs", path[: depth + 1])
            raise mismatch_error(spec, f"{name} is declared, and is missing from the observation.", raw) from None
    return value


def as_dicts(raw: Any, space: Space | None) -> Any:
    """An observation with a dict in place of each named tuple or dataclass that stands for a Dict space."""
    if not isinstance(space, dict):
        return raw
    if hasattr(raw, "_asdict"):
        raw = raw._asdict()
    elif is_dataclass(raw):
        raw = {field.name: getattr(raw, field.name) for field in fields(raw)}
    return {key: as_dicts(part, space.get(key)) for key, part in raw.items()} if isinstance(raw, dict) else raw


def mismatch_error(spec: Spec, what: str, raw: Any) -> InputError:
    return InputError(
        f"{what}\n  declared: {describe(spec.observation_space)}\n  came:     {space_matching(raw)}\n"
        "Declare the space that matches what came, or return what is declared.",
        code="observation_mismatch",
    )


@contextmanager
def naming_agent(agent: object, hint: str = "") -> Iterator[None]:
    """Adds the agent's name to any InputError about its observation or mask."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Agent {agent}: {error}\n{hint}".strip(), code=error.code) from None


class ObservationWriter:
    """Writes one env's raw observation into its row of `batch`."""

    def __init__(self, spec: Spec, batch: Arrays, rounded: RoundedLeaves | None = None) -> None:
        """`rounded` is told of values that float32 does not hold."""
        self._spec, self._batch = spec, batch
        monitors = {
            name: RoundingMonitor(name, leaf, batch[name], rounded) for name, leaf in spec.obs.items() if rounded
        }
        targets = batch | {name: monitor for name, monitor in monitors.items() if monitor.is_needed(spec.obs[name])}
        self._float32_monitors = {
            name: monitor for name, monitor in monitors.items() if spec.obs[name].dtype == np.float32
        }
        self._leaves = [
            # An array of exactly the declared shape and dtype needs no further look, unless it is a category.
            (name, path, leaf.shape, leaf.dtype if leaf.kind == "Box" else None, targets[name])
            for name, (path, leaf) in spec.paths.items()
        ]
        # Chosen once, so that an env with no such leaf pays nothing for them.
        self.write = self._write_and_compare if spec.constants else self._write

    def _write_and_compare(self, raw: Any, row: int) -> None:
        for name, (path, leaf) in self._spec.constants.items():
            if (value := part_of(raw, *path)) is not ABSENT and (text := as_text(value)) != leaf.text:
                raise InputError(
                    f"{name} has changed from {leaf.text} to {text}. No network can read it, so it can be left out "
                    f"only if it never changes.\n{CONVERSION_HINT}",
                    code="constant_changed",
                )
        self._write(raw, row)

    def _write(self, raw: Any, row: int) -> None:
        for name, path, shape, dtype, batch in self._leaves:
            value = select_leaf(self._spec, raw, path) if path else raw
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = self._cast(name, self._spec.obs[name], value, raw)
            batch[row] = value

    def write_terminal(self, raw: Any, row: int) -> None:
        """No value is taken from a terminal observation, so integers that have left their space are clipped into it."""
        try:
            self._write(raw, row)
        except InputError:
            for name, (path, leaf) in self._spec.paths.items():
                self._batch[name][row] = self._cast(name, leaf, select_leaf(self._spec, raw, path), raw, clip=True)

    def _cast(self, name: str, leaf: Leaf, value: Any, raw: Any, *, clip: bool = False) -> NDArray[Any]:
        """`value` as an array, if storing it loses nothing beyond float rounding."""
        declared = f"{name} is declared as {leaf}"
        try:
            array = np.asarray(None if isinstance(value, Mapping) else value)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise mismatch_error(self._spec, f"{declared}, and a {type(value).__name__} came.", raw)
        if array.shape != leaf.shape:
            if array.size != 1 or leaf.size != 1:
                raise mismatch_error(self._spec, f"{declared}, and shape {array.shape} came.", raw)
            array = array.reshape(leaf.shape)
        if clip and leaf.dtype.kind != "f":
            array = np.clip(array, leaf.low, leaf.high)
        if leaf.dtype.kind != "f" and array.dtype != leaf.dtype:
            with np.errstate(invalid="ignore"):
                if not (array.astype(leaf.dtype) == array).all():
                    raise mismatch_error(
                        self._spec, f"{declared}, and {array.dtype} values came that it cannot hold.", raw
                    )
        if leaf.kind != "Box" and not ((array >= leaf.low) & (array <= leaf.high)).all():
            raise mismatch_error(self._spec, f"{declared}, and {array.tolist()!r:.80} came, which is outside it.", raw)
        if array.dtype.itemsize > 4 and name in self._float32_monitors:
            self._float32_monitors[name].record(array)
        return array
