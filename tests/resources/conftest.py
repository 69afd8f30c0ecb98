import copy

import pytest

from snugrl.resources import planner
from tests.resources.machines import MIB

_PROGRAMS = {}
_NOT_COMPILED_IN = ("memory", "cores", "device", "gpu_memory", "env_gpu_memory", "workers", "seeds", "seeds_per_wave")


@pytest.fixture(autouse=True)
def _programs_compiled_once(monkeypatch):
    """Most tests plan one small run on different machines, and tracing it again would be most of their time."""
    compile_programs = planner.Programs

    def cached(train_spec, *width, learners=None):
        unused = dict.fromkeys(_NOT_COMPILED_IN, True) | ({} if train_spec.fused else {"replay": {"capacity"}})
        key = train_spec.fused, width, train_spec.settings.model_dump_json(exclude=unused)
        if key not in _PROGRAMS:
            _PROGRAMS[key] = compile_programs(train_spec, *width)
        programs = copy.copy(_PROGRAMS[key])
        programs.train_spec = train_spec
        return programs

    monkeypatch.setattr(planner, "Programs", cached)


@pytest.fixture(autouse=True)
def _a_trainer_of_known_size(monkeypatch):
    """The test process holds whatever earlier tests left in it."""
    monkeypatch.setattr(planner, "tree_rss", lambda pid: 300 * MIB)
    monkeypatch.setattr(planner, "peak_rss", lambda: 320 * MIB)
