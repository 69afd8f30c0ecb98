"""Whole studies, with real processes."""

import random
import shutil
import time
from pathlib import Path

import optuna
import psutil
import pytest

import snugrl
from snugrl.config.schedules import parse_schedule
from snugrl.config.yaml_file import read_yaml
from snugrl.system.files import read_json
from tests import tuning_envs
from tests.errors import raises
from tests.experiments.tuning.studies import LR, env, tune
from tests.helpers import alive, cli, contents, finish, hashes, rows, small, start, wait_for, words
from tests.tuning_envs import Dial

pytestmark = pytest.mark.slow
PPO = words(small("ppo", steps=600))
QUICK = ["--finalists", 1, "--fresh-seeds", 2, "--out", "study", "--json"]


def stored_trials():
    return optuna.load_study(study_name=None, storage="sqlite:///study/study.db").trials


def trained_again(folder, **changes):
    return hashes(snugrl.train(config=Path(folder, "config.yaml"), memory="auto", **changes).summary)


def test_a_study_prunes_outlives_failures_and_names_a_winner_that_train_repeats():
    search = {"env_args.pay": "uniform(0,5)", "env_args.fault": [None, "crash"]}
    study = tune(env("Dial"), search, trials=7, sampler="random", max_restarts=0, finalists=2)
    result, table = study.summary, study.dataframe()
    assert set(table.status) == {"finished", "pruned", "failed"}
    assert list(table.status == "failed") == list(table["env_args.fault"] == "crash")
    healthy = table[table.status != "failed"]
    assert list(healthy.eval_return) == pytest.approx(list(healthy["env_args.pay"]))
    assert healthy[healthy.status == "pruned"].steps.max() < 600 <= healthy[healthy.status == "finished"].steps.min()
    assert result["total_steps"] == table.steps.sum()
    assert result["best"]["eval_return"] == pytest.approx(healthy["env_args.pay"].max())
    assert [seed["seed"] for seed in study.best.summary["seeds"]] == result["best"]["seeds"]
    assert (
        hashes(snugrl.train(config="study/best.yaml", seed=result["best"]["seeds"][1], threads=1).summary)
        == (hashes(study.best.summary)[1:])
    )
    assert snugrl.evaluate(study.best)["eval_return"] == result["best"]["eval_return"]
    assert f"Trial {result['best']['trial']} wins" in Path("study/report.html").read_text()

    shutil.move("study", "moved")
    before = contents("moved/best")
    assert cli("resume", "moved", "--json").json["best"]["scores"] == result["best"]["scores"]
    assert contents("moved/best") == before
    assert cli("report", "moved", "--metric", "entropy").code == 0
    listed = {Path(each["out"]).name: each for each in cli("ls", ".", "--json").json["runs"]}
    assert (listed["moved"]["kind"], listed["moved"]["eval_return"]) == ("study", result["best"]["eval_return"])
    with raises("folder_taken", "--search"):
        tune(env("Dial"), out="moved", trials=7)


def test_trials_that_differ_in_floats_share_a_process_and_programs_but_no_state(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(Path("cold").resolve()))
    search = LR | {"algo.gamma": "uniform(0.5,1)", "algo.entropy_coef": [0.0, 0.01]}
    study = tune(env("Spy"), search, trials=3, cores=1, scheduler="none", env_args={"log": str(Path("log").resolve())})
    log = [line.split() for line in Path("log").read_text().splitlines()]
    starts = [at for at, (_, word) in enumerate(log) if word == "first"]
    assert len(starts) == 1 + 3 + 2  # The plan, the trials and the fresh seeds each ran the env's file anew.
    assert len({pid for pid, _ in log[starts[1] :]}) == 1
    assert "miss" in [word for _, word in log[: starts[1]]]
    assert "miss" not in [word for _, word in log[starts[2] :]]
    assert trained_again("study/trial-002") == hashes(read_json(Path("study/trial-002/summary.json")))
    assert len(study.summary["trials"]) == 3


def test_an_env_that_starts_once_in_a_process_gets_a_new_one():
    study = tune(env("OncePerProcess"), trials=2, cores=1, scheduler="none", max_restarts=0)
    assert list(study.dataframe().status) == ["finished"] * 2


@pytest.mark.parametrize(("algo", "name"), [("ppo", "CartPole-v1"), ("dqn", "gymnax/CartPole-v1")])
def test_pauses_at_rungs_change_no_weight(algo, name):
    study = tune(name, algo=algo, trials=1, seeds=2)
    assert study.summary["total_steps"] == 2 * study.summary["trials"][0]["steps"] >= 1200
    assert trained_again("study/trial-000") == hashes(read_json(Path("study/trial-000/summary.json")))


def test_a_misspelt_metric_is_named_and_can_be_mended_and_lower_can_be_better():
    arguments = {"search": {"env_args.pay": [1, 2, 3]}, "trials": 4, "sampler": "random"}
    with raises("no_such_metric", "eval_info/cost"):
        tune(env("Dial"), metric="-cost", **arguments)
    study = tune(env("Dial"), metric="-info/cost", **arguments)
    table = study.dataframe()
    assert list(table.score) == list(10 - table["env_args.pay"])
    assert study.summary["best"]["score"] == table.score.min() < table.score.max()
    assert set(table.status[table.score == table.score.min()]) == {"finished"}


def test_the_winner_of_pure_noise_is_scored_on_seeds_that_chose_nothing():
    study = tune(env("Dial"), trials=12, scheduler="none", env_args={"noise": 1}, finalists=2, fresh_seeds=4, steps=64)
    best, table = study.summary["best"], study.dataframe()
    chose = {row["seed"] for run in (*table.out, *Path("study/finalists").iterdir()) for row in rows(run)}
    assert len(chose) == 12 + 2
    assert not chose & {row["seed"] for row in rows(best["out"])}
    assert best["interval"][0] < 0 < best["interval"][1]
    assert best["score"] == pytest.approx(study.best.summary["eval_return"])
    assert best["score"] < table.score.max()


def test_a_winner_that_a_rule_has_stopped_is_scored_on_held_out_episodes():
    study = tune(env("Dial"), trials=1, scheduler="none", env_args={"noise": 1}, stop={"eval_return": -9})
    assert study.best.summary["stopped_by"] == "stop.eval_return"
    assert study.summary["best"]["eval_return"] != study.best.summary["eval_return"]
    assert study.summary["best"]["scores"] == [seed["eval_return"] for seed in snugrl.evaluate(study.best)["seeds"]]


def test_a_trial_that_cannot_fit_is_recorded_and_one_that_needs_more_than_its_share_gets_it():
    search = {"replay.capacity": [1000, 20_000_000, 10**11]}
    given = {"replay.storage": "memory", "memory": "1500MiB", "steps": 200}
    table = tune("CartPole-v1", search, "dqn", trials=5, scheduler="none", sampler="random", **given).dataframe()
    assert dict(zip(table["replay.capacity"], table.status, strict=True)) == {
        1000: "finished",
        20_000_000: "finished",
        10**11: "refused",
    }


def test_time_ends_a_search_and_more_trials_extend_it():
    first = tune(env("Dial"), time=0.01, scheduler="none").summary["trials"]
    assert 1 <= len(first) <= psutil.cpu_count()
    assert tune(env("Dial"), time=0.01, scheduler="none").summary["trials"] == first
    more = tune(env("Dial"), trials=len(first) + 1, scheduler="none").summary["trials"]
    assert more[:-1] == first


def test_pbt_leaves_a_range_that_is_too_low_and_its_schedule_repeats_a_members_weights():
    given = {"algo.lr_decay_to": 0.5, "eval.greedy": False, "eval.episodes": 400, "steps": 1200, "rung": 200}
    study = tune(env("Bandit"), {"algo.lr": "log(4e-4,5e-4)"}, trials=3, scheduler="pbt", **given)
    result = study.summary
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 3
    assert sum(len(trial["copied"]) for trial in result["trials"]) == 5
    assert max(trial["settings"]["algo.lr"] for trial in result["trials"]) > 5e-4
    for trial in (trial for trial in result["trials"] if trial["schedules"]):
        assert parse_schedule(trial["schedules"]["algo.lr"]) == trial["settings"]["algo.lr"]
        assert rows(trial["out"])[-1]["lr"] == pytest.approx(trial["settings"]["algo.lr"] / 2)
    longest = max(result["trials"], key=lambda trial: len(trial["schedules"].get("algo.lr", "")))
    assert trained_again(longest["out"]) == hashes(read_json(Path(longest["out"], "summary.json")))
    config = read_yaml(Path("study/best.yaml"))["algo"]
    assert (config["lr"], config["lr_decay_to"]) == (result["best"]["settings"]["algo.lr"], 0.5)


@pytest.mark.parametrize(("scheduler", "kills"), [("pbt", 3), ("asha", 10), ("pbt", 10)])
def test_a_study_that_is_killed_again_and_again_ends_as_an_unbroken_one(scheduler, kills):
    """On one core, since with more the order in which ASHA's trials report depends on timing."""
    trials = {"pbt": ["--trials", 3, "--rung", 300 if kills == 3 else 100], "asha": ["--trials", 12]}[scheduler]
    command = ["tune", "ppo", "CartPole-v1", *PPO, "cores=1", "--search", f"algo.lr={LR['algo.lr']}", *trials]
    command += ["--scheduler", scheduler, *QUICK]
    unbroken = cli(*command).json
    shutil.move("study", "unbroken")
    rng, ended = random.Random(0), {}
    for _ in range(kills):
        began, process = time.time(), start(*command)
        wait_for(lambda: written_since(began) or process.poll() is not None)  # noqa: B023
        time.sleep(rng.uniform(0, 1))
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert finish(process).code == -9
        wait_for(lambda: not any(alive(child.pid) for child in children))  # noqa: B023
        for trial in (each for each in stored_trials() if each.state.is_finished()):
            ended.setdefault(trial.number, contents(f"study/trial-{trial.number:03d}"))
    result = cli(*command).json
    assert result == unbroken
    assert all(trial.state.is_finished() for trial in stored_trials())
    assert len(stored_trials()) == trials[1]
    assert all(contents(f"study/trial-{number:03d}") == before for number, before in ended.items())
    for name in (Path(trial["out"]).name for trial in result["trials"]):
        assert hashes(read_json(Path("study", name, "summary.json"))) == hashes(
            read_json(Path("unbroken", name, "summary.json"))
        )


def written_since(moment):
    """Whether a run of the study has finished a stretch of training since then."""
    try:
        return any(file.stat().st_mtime > moment for file in Path("study").glob("*/summary.json"))
    except FileNotFoundError:
        return False


def test_a_signal_checkpoints_the_trials_under_way():
    command = ["tune", "ppo", env("Dial"), *PPO, "env_args.seconds=0.002", "--trials", 2, "--scheduler", "none", *QUICK]
    process = start(*command)
    wait_for(lambda: rows("study/trial-000") or process.poll() is not None)
    process.terminate()
    stopped = finish(process)
    assert (stopped.code, stopped.json["status"], stopped.json["best"]) == (143, "interrupted", None)
    assert stopped.json["trials"][0]["status"] == "unfinished"
    assert list(Path("study/trial-000/checkpoints/seed-0").glob("step-*"))
    assert [trial["status"] for trial in cli("resume", "study", "--json").json["trials"]] == ["finished"] * 2


def test_a_sweep_from_python_gives_a_dataframe_and_is_not_taken_for_that_of_another_object():
    arguments = {"vary": {"env_args": {"pay": range(1, 3)}}, "out": "grid", **small("ppo", steps=64)}

    def make(pay):
        return Dial(pay)

    grid = snugrl.sweep("ppo", make, **arguments)
    assert grid.dataframe()[["env_args.pay", "eval_return"]].values.tolist() == [[2, 2], [1, 1]]
    assert grid.best.summary["eval_return"] == 2
    assert snugrl.sweep("ppo", make, **arguments).summary == grid.summary
    with raises("folder_taken", "another env"):
        snugrl.sweep("ppo", lambda pay: Dial(-pay), **arguments)


@pytest.mark.exhaustive
def test_a_population_that_all_fails_goes_on_once_the_env_is_mended():
    source = Path(tuning_envs.__file__).read_text()
    Path("own.py").write_text(source.replace("        time.sleep(self.seconds)", "        os._exit(7)"))
    arguments = {"scheduler": "pbt", "trials": 2, "rung": 300, "max_restarts": 0}
    with raises("no_winner", "Every member", kind=snugrl.RunError):
        tune("own.py:Dial", **arguments)
    Path("own.py").write_text(source)
    assert list(tune("own.py:Dial", **arguments).dataframe().status) == ["finished"] * 2


@pytest.mark.exhaustive
def test_a_trial_that_diverges_is_recorded():
    search = {"algo.lr": [1e-3, 1e30]}
    table = tune("Pendulum-v1", search, trials=4, scheduler="none", sampler="random", max_restarts=0).dataframe()
    assert dict(zip(table["algo.lr"], table.status, strict=True)) == {1e-3: "finished", 1e30: "failed"}
    assert all("NaN" in error for error in table.error.dropna())
