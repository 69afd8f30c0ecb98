"""Chooses the width of a wave, which is the number of seeds that train at once on a device."""

from __future__ import annotations

import math

from snugrl.config.settings import Settings
from snugrl.resources.budget import Resources
from snugrl.resources.storage import StoredRun
from snugrl.runs.plan import Adjustment

# Each seed's state is an argument of its own to a vmapped program, whose compile grows with their number.
_MAX_VMAP_WIDTH = 64


def widths_for(settings: Settings, resources: Resources, stored: StoredRun | None, *, fused: bool) -> list[int]:
    """The widths to try, from the widest to 1. None is wider than its number of waves needs."""
    seeds, limit = _seeds_per_trainer(settings, resources), _max_width(settings, resources, stored, fused=fused)[0]
    even = sorted({math.ceil(seeds / waves) for waves in range(math.ceil(seeds / limit), seeds + 1)}, reverse=True)
    if stored and resources.gpu and limit == stored.width:
        return [limit, *(width for width in even if width < limit)]
    return even


def width_choice(
    settings: Settings, resources: Resources, stored: StoredRun | None, width: int, *, fused: bool
) -> Adjustment:
    """The reason for `width`, for the plan."""
    seeds, (limit, why) = _seeds_per_trainer(settings, resources), _max_width(settings, resources, stored, fused=fused)
    if width >= seeds:
        why = "all fit at once"
    elif width < widths_for(settings, resources, stored, fused=fused)[0]:
        why = f"more do not fit in {'the GPU' if resources.gpu else 'memory'}, or would save no wave"
    elif width < limit:
        why += ", shared evenly among the waves"
    if resources.gpu and width > 1:
        why += ". They are vmapped, so another width agrees only up to rounding"
    return Adjustment(key="seeds_per_wave", value=width, why=resources.reasons.get("seeds_per_wave", why))


def _seeds_per_trainer(settings: Settings, resources: Resources) -> int:
    return math.ceil(settings.seeds / resources.trainers)


def _max_width(settings: Settings, resources: Resources, stored: StoredRun | None, *, fused: bool) -> tuple[int, str]:
    asked = settings.seeds_per_wave
    if not fused:
        return 1, "the host loop trains one seed at a time"
    if resources.learners > 1:
        return 1, "the learners train one seed at a time"
    if resources.gpu and stored and stored.width and (asked is None or asked == stored.width):
        return stored.width, "as before in this run"
    if asked:
        return asked, f"at most the {asked} that were asked for"
    if resources.gpu:
        return _MAX_VMAP_WIDTH, f"at most {_MAX_VMAP_WIDTH}"
    return resources.trainer_cores, "one for each core"
