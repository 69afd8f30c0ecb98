"""Real leaks and stalls, through the real command."""

import signal
from pathlib import Path

import pytest

from tests.helpers import HERE, cli, finish, hashes, odd, rows, small, start, trainer_of, wait_for, words

pytestmark = pytest.mark.slow
TROUBLES = HERE.parent / "benchmarks" / "troubles.py"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_leak_is_named_and_survived_with_no_restart_to_spare(workers):
    settings = words(small("ppo", steps=10**6, workers=workers, max_restarts=0, log_every=100, memory="750MiB"))
    process = start("train", "ppo", f"{TROUBLES}:Leaky", *settings, "env_args.rate=25", "--out", "run", "--json")
    findings = Path("run/findings.jsonl")
    wait_for(lambda: process.poll() is not None or (findings.exists() and '"planned"' in findings.read_text()))
    logged = len(rows("run"))
    wait_for(lambda: process.poll() is not None or len(rows("run")) > logged + 3)
    process.terminate()
    done = finish(process)
    assert (done.code, done.json["restarts"]) == (128 + signal.SIGTERM, 1), done.err
    assert {(each["kind"], each["source"]) for each in done.json["findings"]} == {("leak", "env")}
    assert done.json["memory"]["measured_bytes"] <= 750 * 2**20
    assert "troubles.py" in done.json["findings"][0]["line"]
    assert [row["step"] // 100 for row in rows("run")] == list(range(1, len(rows("run")) + 1))
    assert "restarts" in Path("run/report.html").read_text() and not Path("run/.orders").exists()


def test_a_trainer_that_stalls_outside_any_env_call_is_restarted():
    command = ["train", "ppo", "gymnax/CartPole-v1", *words(small("ppo", steps=60_000, timeout=25)), "--json"]
    unbroken, process = cli(*command, "--out", "unbroken").json, start(*command, "--out", "run")
    wait_for(lambda: rows("run"))
    trainer_of(process).suspend()
    summary = finish(process).json
    assert [(each["kind"], each["source"]) for each in summary["findings"]] == [("hang", "learner")]
    assert (hashes(summary), rows("run")) == (hashes(unbroken), rows("unbroken"))


def test_a_callback_that_hangs_is_named_with_its_line():
    Path("mine.py").write_text("import time\ndef wait(row):\n    time.sleep(600)")
    done = cli(
        "train",
        "ppo",
        odd("Plain"),
        *words(small("ppo", timeout=3, max_restarts=0)),
        "callbacks=mine.py:wait",
        "--json",
    )
    assert (done.code, [(each["kind"], each["source"]) for each in done.json["findings"]]) == (
        4,
        [("hang", "callback")],
    )
    assert "Callback 0 did not return within 3 s" in done.err and "line 3 in wait" in done.err
