"""Mangled run folders: each reader works, or gives a clear error and changes nothing."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

import snugrl
from snugrl.config.yaml_file import read_yaml
from snugrl.experiments import reporting
from snugrl.system.files import read_json, read_rows, to_json
from tests.errors import raises
from tests.helpers import HERE, contents

INTACT = HERE / "stored" / "format-1" / "own"
FILES = sorted(path.relative_to(INTACT) for path in INTACT.rglob("*") if path.is_file())
JUNK = (None, True, -1, 0, 1e308, "", "text", [], [None], {}, {"": None})
# Set it higher for a longer search.
CASES = int(os.environ.get("SNUGRL_DAMAGE_CASES", 1))


def with_junk(value, rng):
    """One value somewhere inside is replaced or left out."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return rng.choice(JUNK)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = with_junk(value[key], rng)
    return value


def mangle(path, rng):
    data, way = path.read_bytes(), rng.randrange(4 if path.suffix == ".safetensors" else 14)
    at = rng.randrange(len(data))
    if way == 0:
        path.unlink()
    elif way < 4:
        path.write_bytes(
            [data[:at], data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :], b""][way - 1]
        )
    elif path.suffix == ".jsonl":
        rows = with_junk([json.loads(line) for line in data.splitlines()], rng)
        path.write_text("".join(f"{json.dumps(row)}\n" for row in (rows if isinstance(rows, list) else [rows])))
    else:
        path.write_text(json.dumps(with_junk(read_yaml(path) if path.suffix == ".yaml" else json.loads(data), rng)))


RESUME_OPTIONS = {"steps": 130, "supervise": False, "eval": {"episodes": 0}, "trust_code": True}
READERS = {
    "report": (60, lambda: reporting.report([Path("run")], Path("report.html"))),
    "load": (40, lambda: snugrl.load("run", trust_code=True).act([0.0] * 4)),
    "resume": (12, lambda: snugrl.resume("run", **RESUME_OPTIONS)),
    "branch": (6, lambda: snugrl.resume("run", out="branch", **RESUME_OPTIONS)),
}


@pytest.mark.parametrize(
    "name", [name if name == "report" else pytest.param(name, marks=pytest.mark.slow) for name in READERS]
)
def test_a_reader_works_or_says_what_is_damaged(name):
    (cases, read), refused, wrong = READERS[name], 0, []
    for case in range(cases * CASES):
        for folder in ("run", "branch"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(INTACT, "run")
        rng = random.Random(f"{name} {case}")
        mangle(file := "run" / rng.choice(FILES), rng)
        before = contents("run")
        try:
            read()
        except (snugrl.InputError, snugrl.RefusedError) as error:
            refused += 1
            after = {path: data for path, data in contents("run").items() if not Path(path).name.startswith(".")}
            if after != before or Path("branch").exists() or "Traceback" in str(error):
                wrong.append(f"{case}, {file}: it left a change or a traceback: {error}")
        except Exception as error:
            wrong.append(f"{case}, {file}: {error!r:.300}")
    assert not wrong, "\n".join(wrong)
    assert 0 < refused < cases * CASES


@pytest.mark.parametrize("out", [None, "branch"])
@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("metrics.jsonl", '{"seed": 0, "step": "x"}', ["row 1", "'step'"]),
        ("episodes.jsonl", '{"seed": 0, "step": 1}\n{"step": 2}', ["row 2", "'seed'"]),
        ("findings.jsonl", '{"source": "env", "message": ""}', ["row 1", "'kind'"]),
        ("provenance.json", '{"resumes": 1}', ["'resumes'"]),
        ("spec.json", "{", []),
    ],
)
def test_a_damaged_record_is_named_before_anything_changes(file, text, named, out):
    run = Path(shutil.copytree(INTACT, "run"))
    (run / file).write_text(text + "\n")
    (run / ".lock").touch()
    before = contents(".")
    with raises("damaged_record", file, *named):
        snugrl.resume(run, out=out, steps=130)
    assert contents(".") == before


def test_a_row_cut_short_by_a_kill_is_dropped():
    Path("rows").write_text('{"a": 1}\n{"a": 2')
    assert list(read_rows(Path("rows"))) == [{"a": 1}]


def test_json_is_strict_and_a_newer_format_is_refused():
    assert to_json({"a": [float("nan"), float("inf")]}) == '{"a": [null, null]}'
    Path("new.json").write_text('{"format": 99}')
    with raises("newer_format", "new.json"):
        read_json(Path("new.json"))
