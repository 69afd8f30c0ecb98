"""Chooses between the fused and the host loop, and describes the replay buffer's storage mode for the plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.errors import InputError
from snugrl.replay.frame_stacks import FrameStack
from snugrl.replay.layout import Layout
from snugrl.replay.storage_modes import Footprint
from snugrl.runs.checkpoints import Manifest
from snugrl.runs.plan import Adjustment

VMAP_WIDTH_KEY = "vmap width"
"""The key for the number of vmapped seeds in a checkpoint's platform."""


class StoredRun(NamedTuple):
    """What a run's checkpoints have fixed, and the bytes that they take."""

    bytes: int
    fused: bool
    stacks: Mapping[str, FrameStack]
    width: int | None = None
    """The width of its waves, if a seed is part-way through on a GPU."""

    @classmethod
    def of(cls, size: int, manifest: Manifest, *, under_way: bool) -> StoredRun:
        stacks = {name: FrameStack(*stack) for name, stack in manifest["stacks"].items()}
        platform = manifest["platform"]
        width = platform.get(VMAP_WIDTH_KEY) if under_way and platform["device"] != "cpu" else None
        return cls(size, manifest["fused"], stacks, width)


def loops_for(settings: Settings, stored: StoredRun | None, *, jax_env: bool) -> list[bool]:
    """The loops to try, in order: True for the fused loop, and False for the host loop."""
    storage = settings.replay.storage if settings.replay else "device" if jax_env else "auto"
    if storage == "device" and not jax_env:
        message = "replay.storage=device needs a JAX env, and this one runs on the host. Use auto."
        raise InputError(message, code="setting_conflict")
    loops = [True, False] if storage == "auto" and jax_env else [storage == "device"]
    if stored and stored.fused not in loops:
        place = "the device" if stored.fused else "the host"
        message = f"replay.storage={storage}: this run's replay buffer began on {place}, and stays there. Use auto."
        raise InputError(message, code="fixed_setting")
    return [stored.fused] if stored else loops


def replay_detail(layout: Layout, replay: Footprint | None) -> str:
    detail = f"{layout.rows:,} rows x {round(replay.row_bytes) if replay else layout.row_bytes:,} B"
    if replay and replay.storage_mode.stacks:
        detail += ", each frame stored once"
    if replay and replay.storage_mode.storage != "memory":
        detail += ", compressed" if replay.row_bytes < 0.9 * replay.raw_row_bytes else ", which do not compress"
    return detail + (f"; up to {format_size(replay.spill)} more on the disk" if replay and replay.spill else "")


def storage_choice(layout: Layout, replay: Footprint | None, *, left_device: bool) -> Adjustment:
    """The storage mode that `replay.storage=auto` chose, and why."""
    if replay is None:
        return Adjustment(key="replay.storage", value="device", why="the fastest storage mode, and it fits")
    storage = replay.storage_mode.storage
    why = {
        "memory": "the fastest storage mode on the host, and it fits",
        "compressed": f"uncompressed it would take {format_size(round(layout.rows * replay.raw_row_bytes))}",
        "disk": f"even compressed it needs up to {format_size(replay.fixed + replay.chunks)}, so its oldest rows spill",
    }[storage]
    if left_device:
        why += ". The device has no room for it, so the host loop is used, which is slower and rounds differently"
    return Adjustment(key="replay.storage", value=storage, why=why)
