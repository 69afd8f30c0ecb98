import runpy
from pathlib import Path

import pytest

from snugrl.algorithms.resolve import resolve_with_reasons
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.validation import parse_assignments
from snugrl.system.files import read_rows

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"


@pytest.mark.parametrize("name", ["defaults.jsonl", "learning.jsonl"])
def test_every_published_score_is_of_todays_defaults(name):
    runs = [run for run in read_rows(RESULTS / name) if run["library"] == "snugrl"]
    assert runs
    for run in runs:
        env = "any.py:Env" if run["hidden"] or run["env"].startswith(":") else run["env"]
        given = {"algo.name": run["algo"], "env": env, "steps": run["steps"], **parse_assignments(run["given"])}
        presets = resolve_with_reasons(given, EnvTraits(**run["traits"])).presets
        assert {key: value for each in presets for key, value in each.settings.items()} == run["defaults"], run["row"]


@pytest.mark.parametrize("name", ["defaults.jsonl", "learning.jsonl"])
def test_every_published_score_is_of_a_fresh_seed(name, monkeypatch):
    monkeypatch.syspath_prepend(RESULTS.parent)
    fresh = runpy.run_path(RESULTS.parent / "scoreboard.py")["fresh_seeds"]
    assert [run["row"] for run in read_rows(RESULTS / name) if run["seed"] not in fresh(run["algo"], run["env"])] == []
