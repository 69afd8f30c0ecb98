"""Whole runs, in this process."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import snugrl
from snugrl.networks.distributions import Distribution
from snugrl.system.files import read_rows
from snugrl.system.limits import inspect_machine
from snugrl.system.machine import Gpu
from snugrl.training import seed_run
from tests.errors import raises
from tests.helpers import HERE, LOOPS, contents, hashes, odd, probe, train_here, without_time

ENVS = {"host": "CartPole-v1", "fused": "gymnax/CartPole-v1"}


def kinds(run):
    return [finding["kind"] for finding in run.summary["findings"]]


@pytest.mark.parametrize(("algo", "loop"), [("ppo", "host"), pytest.param("dqn", "fused", marks=pytest.mark.slow)])
def test_a_seeds_weights_depend_on_nothing_but_the_experiment(algo, loop):
    alone = train_here(algo, ENVS[loop], steps=500, seed=1)
    busy = {"log_every": 7, "checkpoint_every": 90, "eval": {"every": 130}, "log_episodes": True}
    both = train_here(algo, ENVS[loop], steps=500, seeds=2, **busy)
    assert hashes(both.summary)[1] == hashes(alone.summary)[0] != hashes(both.summary)[0]
    assert both.summary["seeds"][1]["eval_return"] == alone.summary["eval_return"]
    assert sum("eval_return" in row for row in both.metrics if row["seed"] == 0) == 4


@pytest.mark.parametrize(("algo", "loop"), [("ppo", "fused"), ("dqn", "host")])
@pytest.mark.slow
def test_extending_twice_gives_the_unbroken_run(algo, loop):
    common = {"log_every": 100, "log_episodes": True, "seeds": 2}
    unbroken = train_here(algo, ENVS[loop], steps=600, **common)
    first = train_here(algo, ENVS[loop], steps=200, out="é run", **common).metrics
    snugrl.resume("é run", steps=400)
    Path("é run").rename("moved")
    run = snugrl.resume("moved", steps=600)
    assert (hashes(run.summary), kinds(run)) == (hashes(unbroken.summary), [])
    assert all(row in run.metrics for row in first)

    def series(path, name):
        rows = without_time(read_rows(path / name))
        return sorted(({k: v for k, v in row.items() if k != "eval_return"} for row in rows), key=lambda r: r["seed"])

    for name in ("metrics.jsonl", "episodes.jsonl"):
        assert series(run.path, name) == series(unbroken.path, name)


@pytest.mark.slow
def test_with_one_env_evaluation_borrows_it_and_training_goes_on_unchanged():
    quiet = train_here("dqn", "CartPole-v1", steps=300, envs=1)
    evaluated = train_here("dqn", "CartPole-v1", steps=300, envs=1, eval={"every": 70})
    assert (hashes(evaluated.summary), kinds(evaluated)) == (hashes(quiet.summary), [])


def test_borrowing_the_only_env_cuts_no_episode_even_if_it_does_not_repeat():
    run = train_here("dqn", odd("Unseeded"), steps=90, envs=1, eval={"every": 20}, log_every=1000)
    assert [row["step"] for row in run.metrics][:4] == [27, 45, 63, 81]
    assert (run.metrics[-1]["episodes"], kinds(run)) == (10, [])


@pytest.mark.slow
def test_a_fused_branch_with_another_update_ratio_finishes():
    train_here("dqn", ENVS["fused"], steps=100, out="source")
    assert (
        200
        <= snugrl.resume("source", out="branch", steps=200, algo={"updates_per_step": 0.5 / 7}).summary["steps"]
        < 220
    )


def test_the_best_policy_is_only_compared_under_the_same_evaluation():
    train_here("ppo", odd("Plain"), steps=50, out="run")
    assert (
        snugrl.resume("run", steps=100, eval={"max_steps": 3}).summary["steps"] == snugrl.load("run", step="best").step
    )


@pytest.mark.slow
def test_checkpoints_by_the_clock_inside_a_rollout_resume_exactly(monkeypatch):
    unbroken = train_here("ppo", "CartPole-v1", steps=100, log_every=30)
    monkeypatch.setattr(seed_run, "_CHUNK_SECONDS", 0.0)
    monkeypatch.setattr(seed_run, "_CHECKPOINT_SECONDS", 0.0)
    train_here("ppo", "CartPole-v1", steps=100, log_every=30, checkpoint_keep=100, out="run")
    for path in Path("run/checkpoints/seed-0").glob("step-*"):
        if int(path.name.rpartition("-")[2]) > 21:
            shutil.rmtree(path)
    run = snugrl.resume("run")
    assert hashes(run.summary) == hashes(unbroken.summary)
    assert without_time(run.metrics) == without_time(unbroken.metrics)


@pytest.mark.slow
def test_a_branch_repeats_its_source_or_departs_from_it_and_leaves_it_alone():
    source = train_here("ppo", "CartPole-v1", steps=400, checkpoint_every=100, checkpoint_keep=9, out="source")
    before = contents("source")
    same = snugrl.resume("source", from_step=200, out="same")
    other = snugrl.resume("source", from_step=200, out="other", algo={"lr": 0.1})
    assert hashes(same.summary) == hashes(source.summary) != hashes(other.summary)
    assert without_time(same.metrics) == without_time(source.metrics)
    for options, expected in [
        ({"from_step": 200}, "needs_branch"),
        ({"from_step": 250, "out": "never"}, "no_such_checkpoint"),
        ({"steps": 100}, "steps_passed"),
        ({"envs": 3}, "fixed_setting"),
        ({"memory": "10MiB"}, "does_not_fit"),
    ]:
        with raises(expected, kind=snugrl.SnugError):
            snugrl.resume("source", **options)
    with raises("folder_taken"):
        train_here("ppo", "CartPole-v1", out="source")
    assert contents("source") == before
    assert not Path("never").exists()


@pytest.mark.slow
def test_config_yaml_repeats_a_run_and_eval_repeats_itself():
    run = train_here("ppo", "CartPole-v1", steps=200)
    assert hashes(snugrl.train(config=run.path / "config.yaml").summary) == hashes(run.summary)
    assert snugrl.evaluate(run.path) == snugrl.evaluate(run.path)
    assert len(snugrl.evaluate(run.path, episodes=5)["seeds"][0]["returns"]) == 5


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over_kept_and_reported():
    run = train_here("dqn", "CartPole-v1", steps=300, checkpoint_every=100, out="run")
    max(Path("run").glob("checkpoints/seed-0/store/rows-*")).write_bytes(b"rot")
    assert kinds(snugrl.resume("run", out="branch")) == ["damaged_checkpoint"]
    again = snugrl.resume("run")
    assert (hashes(again.summary), kinds(again)) == (hashes(run.summary), ["damaged_checkpoint"])
    assert without_time(again.metrics) == without_time(run.metrics)
    assert len(list(Path("run").glob("checkpoints/seed-0/damaged-*"))) == 1


@pytest.mark.slow
def test_what_makes_a_resume_inexact_is_recorded():
    shutil.copy(HERE / "odd_envs.py", "mine.py")
    train_here("ppo", "mine.py:Unseeded", steps=50, threads=1, out="run")
    Path("mine.py").write_text(Path("mine.py").read_text() + "# edited")
    resumed = snugrl.resume("run", steps=100, threads=2, allow_changes=True)
    messages = [finding["message"] for finding in resumed.summary["findings"]]
    for message, expected in zip(messages, ["mine.py has changed", "threads 1 is now 2", "envs [0, 1]"], strict=True):
        assert expected in message


@pytest.mark.slow
def test_the_copy_stands_in_for_a_file_that_is_gone_and_changed_spaces_are_refused():
    shutil.copy(HERE / "odd_envs.py", "mine.py")
    train_here("ppo", "mine.py:Plain", steps=50, out="run")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("spaces.Discrete(2)", "spaces.Discrete(3)"))
    with raises("spaces_changed", "Discrete(2)", "Discrete(3)"):
        snugrl.resume("run", steps=100, allow_changes=True)
    Path("mine.py").unlink()
    resumed = snugrl.resume("run", steps=100, env="mine.py:Plain")
    assert hashes(snugrl.train(config="run/config.yaml").summary) == hashes(resumed.summary)


def test_scores_are_raw_and_every_env_plays_its_share():
    algo = {"normalize_reward": True, "clip_reward": 0.1}
    run = train_here("ppo", odd("by_index"), steps=100, env_args={"index": "{index}"}, algo=algo, log_episodes=True)
    episodes = {(row["env"], row["episode_return"]) for row in read_rows(run.path / "episodes.jsonl")}
    assert (episodes, run.summary["eval_return"]) == ({(0, 3), (1, 7)}, 5)


def test_an_episode_that_never_ends_is_cut_in_evaluation_and_that_is_said(capsys):
    run = train_here("ppo", odd("Plain"), steps=50, env_args={"length": 10**9}, eval={"max_steps": 20})
    assert (run.summary["eval_return"], run.metrics[-1]["episode_return"]) == (20, None)
    said = capsys.readouterr().err
    assert "no episode has finished yet" in said
    assert "had not ended after 20 steps" in said


def test_the_old_gym_api_trains_and_that_is_said(capsys):
    assert 1 <= train_here("ppo", odd("OldGym"), steps=50).summary["eval_return"] <= 3
    assert "old Gym API" in capsys.readouterr().err


def test_nan_from_the_env_stops_the_run_with_its_last_checkpoint_sound():
    with raises("env_nonfinite", "Seed 0, after 200 steps", "Env 0", kind=snugrl.RunError):
        train_here("ppo", odd("Faulty"), steps=500, checkpoint_every=50, env_args={"fault": "nan"}, out="run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["findings"][0]["kind"]) == ("failed", "nonfinite")
    assert 150 <= snugrl.load("run").step == summary["steps"] < 200


def test_weights_that_diverge_are_never_saved():
    with raises("learner_nonfinite", kind=snugrl.RunError):
        train_here("ppo", probe("host"), steps=5000, algo={"lr": 1e38}, log_every=5000, out="run")
    assert not list(Path("run").glob("checkpoints/*/step-*"))


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("loop", LOOPS)
def test_a_policy_that_gives_nan_is_named_with_its_env_and_step(loop, monkeypatch):
    choose = Distribution.sample
    spoilt = np.array([[0], [np.nan]], np.float32)
    monkeypatch.setattr(Distribution, "sample", lambda *a, **k: {"continuous": choose(*a, **k)["continuous"] + spoilt})
    with raises("learner_nonfinite", "env 1", "action at step", kind=snugrl.RunError):
        train_here("ppo", probe(loop), env_args={"rules": "aim", "continuous": True}, out="run")
    assert not list(Path("run").glob("checkpoints/*/step-*"))


@pytest.mark.slow
def test_a_gpu_that_is_left_idle_is_a_finding(monkeypatch):
    machine = replace(inspect_machine(Path()), gpus=(Gpu(0, "GPU-a", "a fake card", 2**33, 2**33),))
    monkeypatch.setattr("snugrl.resources.budget.inspect_machine", lambda folder: machine)
    monkeypatch.setattr("snugrl.resources.budget.jax_has_cuda", lambda: False)
    for device, kinds in (("auto", ["device"]), ("cpu", [])):
        summary = train_here("ppo", probe("host"), steps=30, device=device).summary
        assert [each["kind"] for each in summary["findings"]] == kinds


def test_dqn_on_continuous_actions_points_to_ppo_and_leaves_nothing():
    with raises("needs_discrete_actions", "ppo"):
        train_here("dqn", "Pendulum-v1")
    assert not list(Path().iterdir())
