"""The command line: its output, its JSON and its exit statuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from snugrl.cli.main import run as command_line
from tests.helpers import cli, finish, odd, small, words

PPO = words(small("ppo"))


@pytest.mark.slow
def test_train_then_resume_then_eval():
    done = cli("train", "PPO", odd("Noisy"), *PPO, "steps=100", "--out", "my run é", "--json")
    summary, run = done.json, Path("my run é")
    assert done.code == 0, done.err
    assert summary["status"] == "finished"
    assert summary["eval_return"] == 9
    assert summary["restarts"] == 0
    assert summary == json.loads((run / "summary.json").read_text())
    assert 0 < summary["memory"]["measured_bytes"] <= summary["memory"]["planned_bytes"]
    assert "hello [bold]from[/bold] the env" in done.err
    assert {"config.yaml", "plan.json", "provenance.json", "metrics.jsonl"} <= {path.name for path in run.iterdir()}
    row = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    assert row.keys() >= {"seed", "step", "time", "episodes", "episode_return", "episode_length"}

    resumed = cli("resume", run, "steps=200")
    assert resumed.code == 0
    assert resumed.out.startswith("Finished 20")
    assert cli("eval", run, "--episodes", "3", "--json").json["seeds"][0]["returns"] == [9, 9, 9]


@pytest.mark.slow
def test_json_stays_clean_when_the_env_prints_in_the_same_process():
    done = cli("check", odd("Noisy"), "supervise=false", "--json")
    assert done.json["ok"]
    assert "hello from C" in done.err


@pytest.mark.slow
def test_a_replay_buffer_that_cannot_fit_is_refused_and_the_suggestion_fits():
    command = ["dqn", "CartPole-v1", *words(small("dqn")), "replay.capacity=1e12", "--json"]
    refused = cli("train", *command)
    assert refused.code == 3
    assert refused.json["code"] == "does_not_fit"
    assert refused.json["status"] == "refused"
    assert not refused.json["fits"]
    assert "replay" in refused.json["error"].splitlines()[1]
    assert not list(Path().iterdir())
    # A budget of its own, since other tests move what is free.
    refused = cli("plan", *command, "memory=1GiB")
    accepted = cli("plan", *command, "memory=1GiB", *refused.json["suggestions"][0])
    assert refused.code == 3
    assert accepted.code == 0
    assert accepted.json["fits"]


@pytest.mark.slow
def test_under_an_address_space_limit_the_suggested_capacity_can_really_be_allocated():
    def limited(*arguments):
        shell = ["sh", "-c", 'ulimit -v 4000000; exec "$@"', "sh", sys.executable, "-m", "snugrl", *arguments]
        return finish(subprocess.Popen(shell, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))

    command = ["train", "dqn", "CartPole-v1", *words(small("dqn", steps=100, cores=1)), "replay.capacity=1e9", "--json"]
    refused = limited(*command)
    assert refused.code == 3
    assert "ulimit -v" in refused.err
    assert limited(*command, *refused.json["suggestions"][0]).code == 0


def test_a_gpu_that_is_not_there_is_refused():
    done = cli("train", "ppo", "CartPole-v1", "device=gpu", "--json", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.code == 3
    assert done.json["status"] == "refused"
    assert done.json["code"] == "gpu_unavailable"
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        (["train"], "missing_algorithm", "ppo"),
        (["train", "ppo"], "missing_env", "CartPole-v1"),
        (["train", "ppo", "CartPole-v1", "--steps", "5"], "invalid_usage", "--steps"),
        (["train", "ppo", "CartPole-v1", "--config", "none.yaml"], "config_missing", "none.yaml"),
        (["train", "ppo", "Nope-v0"], "unknown_env", "Nope"),
        (["check", "CartPole-v1", "steps=5"], "unknown_setting", "steps"),
        (["resume", "nowhere"], "not_a_run", "nowhere"),
        (["train", "a3c", "CartPole-v1"], "unknown_algorithm", "impala"),
        (["train", "ppo", "CartPole-v1", "envs=2", "workers=3"], "invalid_setting", "workers=2, or envs=3"),
        (["fly"], "invalid_usage", "fly"),
    ],
)
def test_bad_input_exits_2_with_one_json_object_and_no_traceback(arguments, code, named, capfd):
    assert command_line([*arguments, "--json"]) == 2
    out, err = capfd.readouterr()
    result = json.loads(out)
    assert result["status"] == "failed"
    assert result["code"] == code
    assert named in result["error"]
    assert "Traceback" not in err
    assert not list(Path().iterdir())


def test_the_parent_imports_no_jax_and_help_imports_next_to_nothing():
    script = (
        "import sys, snugrl.cli.main\nassert not {'numpy', 'pydantic'} & set(sys.modules)\n"
        "import snugrl.experiments.commands\nassert 'numpy' not in sys.modules\n"
        "snugrl.check('CartPole-v1')\nassert 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    assert "resume" in cli("--help").out
