"""Checks a vector env's observations and masks, and copies them into a Step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from snugrl.envs.host_vector import row_of
from snugrl.envs.observations import ObservationWriter, mismatch_error, select_leaf
from snugrl.envs.precision import RoundedLeaves
from snugrl.envs.spaces import Leaf
from snugrl.envs.spec import Spec
from snugrl.envs.step import Step
from snugrl.errors import InputError

_CLOSE_LOOKS = 2048
"""For so many batches, one row also goes the slow way, which notices rounding and a constant that changes."""


class BatchWriter:
    """Writes whole arrays where they are plainly right, and otherwise row by row, as for single envs."""

    def __init__(self, spec: Spec, step: Step, rounded: RoundedLeaves) -> None:
        self._spec, self._step, self._rows = spec, step, len(step.last)
        self._writer = ObservationWriter(spec, step.obs, rounded)
        self._looks = _CLOSE_LOOKS

    def write(self, obs: Any, terminal: Any) -> None:
        plain = True
        for name, (path, leaf) in self._spec.paths.items():
            array = select_leaf(self._spec, obs, path) if path else obs
            if self._fits(leaf, array):
                self._step.obs[name][...] = array
            elif np.shape(array)[:1] == (self._rows,):
                plain = False
            else:
                came = f"{name} came with shape {np.shape(array)}. Its first axis is for the {self._rows} envs."
                raise mismatch_error(self._spec, came, obs)
        self._looks -= 1
        for row in range(int(self._looks >= 0) if plain else self._rows):
            self.write_row(row_of(obs, row), row, terminal=terminal[row])

    def write_row(self, obs: Any, row: int, *, terminal: bool = False) -> None:
        try:
            (self._writer.write_terminal if terminal else self._writer.write)(obs, row)
        except InputError:
            with _naming_env(row):
                raise

    def write_masks(self, masks: Any, ended: Any) -> None:
        legal, actions = self._step.legal, self._spec.actions
        whole = isinstance(masks, np.ndarray) and masks.shape == legal.shape and masks.dtype.kind in "biu"
        if whole:
            legal[...] = masks
        for row in np.flatnonzero(~actions.has_legal_action(legal, np)).tolist() if whole else range(self._rows):
            self.write_mask(row_of(masks, row), row, final=ended[row])

    def write_mask(self, mask: Any, row: int, *, final: bool) -> None:
        with _naming_env(row):
            self._step.legal[row] = self._spec.actions.read_mask(mask, final=final)

    def _fits(self, leaf: Leaf, array: Any) -> bool:
        if not isinstance(array, np.ndarray) or array.shape != (self._rows, *leaf.shape):
            return False
        if leaf.kind == "Box":
            return bool(array.dtype == leaf.dtype or (leaf.dtype.kind == "f" and array.dtype.kind in "biuf"))
        return array.dtype.kind in "biu" and bool(((array >= leaf.low) & (array <= leaf.high)).all())


@contextmanager
def _naming_env(row: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In row {row} of the batch: {error}", code=error.code) from None
