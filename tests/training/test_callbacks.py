"""`Callback` objects, and the stop rules."""

import pickle
import threading
from pathlib import Path

import pytest

import snugrl
from snugrl.runs.folder import RunFolder
from snugrl.training import seed_run
from snugrl.training.ranking import score_of, with_score
from tests.errors import raises
from tests.helpers import (
    FUSED_IS_SLOW,
    LEVELS,
    agent_here,
    game,
    hashes,
    rows,
    settings_of,
    small,
    steering,
    train_here,
    weights_of,
    without_time,
)
from tests.steering_envs import Steer

SETTINGS = {"steps": 900, "log_every": 100}


class Watch(snugrl.Callback):
    def __init__(self, stops_in=None, at=200):
        self.episodes, self.results, self.stops_in, self.at = [], [], stops_in, at

    def maybe_stop(self, agent, hook):
        if hook == self.stops_in and agent.steps >= self.at:
            agent.stop()

    def on_episode(self, agent, episode):
        self.episodes.append(episode)
        self.maybe_stop(agent, "episode")

    def on_metrics(self, agent, row):
        self.maybe_stop(agent, "metrics")

    def on_evaluation(self, agent, result):
        self.results.append(result)
        self.maybe_stop(agent, "evaluation")


@pytest.mark.parametrize("loop", FUSED_IS_SLOW)
def test_steering_gives_the_same_run_whatever_the_chunks_pauses_and_saves(loop, monkeypatch):
    def steer():
        return {"callbacks": [Steer(envs=loop == "host")]}

    whole = train_here("dqn", LEVELS[loop], **SETTINGS, **steer())
    assert [row["seen"] for row in whole.metrics] == [row["episodes"] for row in whole.metrics]
    assert whole.metrics[-1]["lr"] == pytest.approx(0.1 / (whole.metrics[-1]["seen"] // 20 * 20))
    monkeypatch.setattr(seed_run, "_CHUNK_SECONDS", 1e-9)
    with agent_here("dqn", LEVELS[loop], **SETTINGS, **steer()) as agent:
        agent.learn(170).learn(185).save("run")
    with snugrl.Agent.load("run", **(again := steer())) as loaded:
        assert again["callbacks"][0].episodes > 40
        loaded.learn()
    assert [weights_of(loaded)] == hashes(whole.summary)
    assert without_time(loaded.metrics) == without_time(whole.metrics)


@pytest.mark.slow
def test_a_trainer_that_is_killed_between_a_checkpoint_and_its_callbacks_calls_them_again():
    settings = small("ppo", **SETTINGS, checkpoint_every=200, seeds=2)
    plain, dying = Steer(), Steer(dies_at=400)
    whole = snugrl.train("ppo", steering("Curriculum"), **settings, callbacks=[plain])
    killed = snugrl.train("ppo", steering("Curriculum"), **settings, callbacks=[dying])
    assert killed.summary["restarts"] == 1
    assert hashes(killed.summary) == hashes(whole.summary)
    assert rows(killed.path) == rows(whole.path)
    last = {row["seed"]: row for row in whole.metrics}
    assert [row["seen"] for row in last.values()] == [row["episodes"] for row in last.values()]
    assert plain.episodes == dying.episodes == last[0]["episodes"]


@pytest.mark.parametrize("hook", ["episode", "metrics", "evaluation"])
def test_a_callback_stops_the_run_with_one_final_evaluation(hook):
    watch = Watch(hook)
    run = train_here("ppo", LEVELS["host"], **SETTINGS, eval={"every": 300}, callbacks=[watch])
    steps = run.summary["steps"]
    assert (run.summary["status"], run.summary["stopped_by"]) == ("finished", "callback")
    assert 200 <= steps < (350 if hook == "evaluation" else 250)
    assert [result["seeds"][0]["step"] for result in watch.results] == [steps] == [run.metrics[-1]["step"]]
    assert run.summary["eval_return"] == watch.results[0]["eval_return"] == run.metrics[-1]["eval_return"]
    assert len(watch.episodes) == run.metrics[-1]["episodes"]
    assert {each["success"] for each in watch.episodes} == {0, 1}
    assert watch.episodes[0]["episode_return"] == watch.episodes[0]["episode_length"]


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.slow
@pytest.mark.every_case
def test_a_callback_may_use_the_agent_and_that_changes_nothing(held):
    class Uses:
        def on_metrics(self, agent, row):
            row["hard"] = agent.evaluate(1, env_args={"level": 9})["seeds"][0]["info"]["level"]
            row["rows"], row["value"] = len(agent.metrics), agent.policy.value([3, 1])
            agent.state = agent.state
            if len(agent.metrics) == 1:
                agent.save("saved")
            with raises("agent_busy"):
                agent.learn()

    settings = {"steps": 300, "log_every": 100}
    if held:
        with agent_here("ppo", LEVELS["host"], **settings, callbacks=[Uses()]) as agent:
            weights, logged = [weights_of(agent.learn())], agent.metrics
    else:
        run = train_here("ppo", LEVELS["host"], **settings, callbacks=[Uses()])
        weights, logged = hashes(run.summary), run.metrics
    assert [(row["hard"], row["rows"]) for row in logged] == [(9, 0), (9, 1), (9, 2)]
    assert weights == hashes(train_here("ppo", LEVELS["host"], **settings).summary)
    assert weights == hashes(snugrl.resume("saved", supervise=False, callbacks=[]).summary)


def test_a_faulty_callback_is_named():
    class Raises(snugrl.Callback):
        def on_episode(self, agent, episode):
            raise KeyError("mine")

    class Lists(snugrl.Callback):
        def on_metrics(self, agent, row):
            row["many"] = [1, 2]

    class Forgets(Lists):
        def state_dict(self):
            return {}

    with raises("callback_crash", "Raises", "test_callbacks.py", kind=snugrl.RunError):
        train_here("ppo", LEVELS["host"], **SETTINGS, callbacks=[Raises()], out="run")
    assert snugrl.load("run").step > 0
    with raises("invalid_callback", "many"):
        train_here("ppo", LEVELS["host"], **SETTINGS, callbacks=[Lists()])
    with raises("invalid_callback", "load_state_dict"):
        train_here("ppo", LEVELS["host"], **SETTINGS, callbacks=[Forgets()])


def test_a_run_does_not_go_on_unnoticed_without_its_callback():
    (steer := Steer()).lock = threading.Lock()
    with pytest.raises(TypeError):
        pickle.dumps(steer)
    run = train_here("ppo", LEVELS["host"], steps=200, callbacks=[steer])
    with raises("object_not_found", "callbacks="):
        snugrl.resume(run, steps=300)
    (found,) = snugrl.resume(run, steps=300, callbacks=[]).summary["findings"]
    assert (found["kind"], "Steer" in found["message"]) == ("inexact_resume", True)


@pytest.mark.parametrize("loop", FUSED_IS_SLOW)
@pytest.mark.slow
@pytest.mark.every_case
def test_each_seed_stops_at_its_own_success_and_stays_finished_until_the_rule_changes(loop):
    settings = {
        "steps": 3000,
        "seeds": 2,
        "algo": {"lr": 0.003},
        "env_args": {"bonus": 5},
        "eval": {"every": 100, "episodes": 1},
    }
    run = train_here("ppo", LEVELS[loop], **settings, stop={"success_rate": 1})
    for seed in run.summary["seeds"]:
        rates = [row["success_rate"] for row in run.metrics if row["seed"] == seed["seed"] and "success_rate" in row]
        assert rates == [0] * (len(rates) - 1) + [1]
        assert (seed["stopped_by"], seed["success_rate"]) == ("stop.success_rate", 1)
    assert snugrl.resume(run).summary["seeds"] == run.summary["seeds"]
    going_on = snugrl.resume(run, stop={"success_rate": None}).summary
    assert (going_on["stopped_by"], going_on["steps"] >= 3000) == (None, True)


def test_patience_counts_evaluations_since_the_best_across_a_save():
    settings = {"steps": 5000, "eval": {"every": 100, "best_by": "info/level"}, "stop": {"patience": 3}}
    with agent_here("ppo", LEVELS["host"], **settings) as agent:
        agent.learn(250).save("run")
    run = snugrl.resume("run", supervise=False)
    assert (run.summary["stopped_by"], run.summary["steps"] // 100) == ("stop.patience", 4)


def test_only_a_better_score_renews_patience():
    settings, history, counts = settings_of("ppo", "CartPole-v1"), {}, []
    for score in (None, 1, 1, 0, 2, None, 1):
        counts.append((history := with_score(history, score, settings))["since"])
    assert counts == [0, 0, 1, 2, 0, 1, 2]
    assert score_of({"eval_info/cost": 3}, "-info/cost") == -3


def test_a_return_or_a_time_ends_a_call_of_learn_and_the_next_goes_on():
    with agent_here("ppo", LEVELS["host"], steps=2000, stop={"eval_return": 0}) as agent:
        assert (agent.learn().steps // 100, agent.stopped_by) == (2, "stop.eval_return")
        assert (agent.learn(100).steps // 100, agent.stopped_by) == (3, None)
    summary = train_here("ppo", LEVELS["host"], steps=10**9, seeds=2, stop={"time": "0.2s"}).summary
    assert (summary["stopped_by"], summary["eval_return"] > 0) == ("stop.time", True)


def test_a_rule_that_the_env_can_never_meet_is_a_finding():
    run = train_here("ppo", "CartPole-v1", steps=200, stop={"success_rate": 0.9})
    assert [each["kind"] for each in run.summary["findings"]] == ["missing_score"]


@pytest.mark.parametrize(("best_by", "pick"), [("info/level", max), ("-info/level", min)])
def test_the_best_policy_is_picked_by_the_named_score(best_by, pick):
    class Moves(snugrl.Callback):
        def on_evaluation(self, agent, result):
            agent.call_envs("set_level", {1: 7, 7: 3, 3: 4}.get(result["seeds"][0]["info"]["level"], 5))

    settings = {"envs": 1, "steps": 500, "eval": {"every": 100, "best_by": best_by}}
    run = train_here("ppo", LEVELS["host"], **settings, callbacks=[Moves()])
    steps = {row["eval_info/level"]: row["step"] for row in run.metrics if "eval_return" in row}
    assert snugrl.load(run, step="best").step == steps[pick(steps)] < run.summary["steps"]


def test_a_checkpoint_that_is_being_replaced_is_still_found():
    run = train_here("ppo", LEVELS["host"], steps=100, checkpoint_keep=1, callbacks=[Steer()])
    (only,) = RunFolder(run.path).checkpoints(0).newest_first()
    only.path.rename(f"{only.path}-replaced")
    assert snugrl.resume(run, steps=200).metrics[0] == run.metrics[0]
    assert not list(Path(run).rglob("*-replaced"))


@pytest.mark.slow
def test_a_game_takes_callbacks_and_stop_rules():
    watch = Watch()
    run = train_here("ppo", game("Pennies"), steps=400, stop={"eval_return": -9}, callbacks=[watch])
    assert run.summary["stopped_by"] == "stop.eval_return"
    assert {episode["won"] for episode in watch.episodes} == {True, False}


class Counts(snugrl.Callback):
    """It fails once, in the hook that it is told to."""

    def __init__(self, fails_in=None):
        self.seen, self.fails_in = {"episode": 0, "evaluation": 0, "metrics": 0}, fails_in

    def count(self, agent, hook):
        if agent.steps >= 600 and self.fails_in == hook:
            raise KeyError(hook)
        if agent.steps >= 600 and self.fails_in == "state":
            self.seen["path"] = Path()
        self.seen[hook] += 1

    def on_episode(self, agent, episode):
        self.count(agent, "episode")

    def on_evaluation(self, agent, result):
        self.count(agent, "evaluation")

    def on_metrics(self, agent, row):
        self.count(agent, "metrics")

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


@pytest.mark.parametrize("hook", ["episode", "evaluation", "metrics"])
def test_after_a_callback_has_failed_a_resume_misses_no_call_and_repeats_none(hook):
    settings, whole, again = {**SETTINGS, "eval": {"every": 300}}, Counts(), Counts()
    expected = train_here("ppo", LEVELS["host"], **settings, callbacks=[whole])
    with raises("callback_crash", kind=snugrl.RunError):
        train_here("ppo", LEVELS["host"], **settings, callbacks=[Counts(hook)], out="run")
    assert snugrl.load("run").step >= 600
    snugrl.resume("run", callbacks=[again])
    assert again.seen == whole.seen
    assert rows("run") == rows(expected.path)


def test_a_state_that_cannot_be_stored_loses_no_training():
    with raises("state_not_plain", "Counts"):
        train_here("ppo", LEVELS["host"], **SETTINGS, callbacks=[Counts("state")], out="run")
    assert snugrl.load("run").step >= 600


def test_a_stop_from_outside_a_callback_gets_its_final_evaluation():
    def stops(row):
        if row["step"] >= 400:
            agent.stop()

    with agent_here("ppo", LEVELS["host"], **SETTINGS, eval={"every": 300}, callbacks=[stops]) as agent:
        assert (agent.learn().steps // 100, agent.stopped_by) == (4, "callback")
        assert agent.metrics[-1]["step"] == agent.steps
        assert "eval_return" in agent.metrics[-1]


@pytest.mark.slow
@pytest.mark.every_case
def test_a_run_that_has_stopped_trains_again_in_a_new_call_a_branch_or_a_job_without_the_rule():
    with agent_here("ppo", LEVELS["host"], steps=10**9, stop={"time": "0.05s"}) as agent:
        assert agent.learn().steps < agent.learn().steps
    job = {"steps": 500, "out": "run", "resume": True}
    stopped = train_here("ppo", LEVELS["host"], **job, stop={"eval_return": 0}).summary["steps"]
    assert snugrl.resume("run", out="branch", algo={"lr": 0.1}).summary["steps"] > stopped
    assert train_here("ppo", LEVELS["host"], **job).summary["steps"] >= 500


@pytest.mark.slow
@pytest.mark.every_case
def test_a_callback_saves_over_its_own_earlier_save_after_a_resume_and_over_no_other_run():
    class Saves(snugrl.Callback):
        def on_metrics(self, agent, row):
            agent.save("latest")

    run = train_here("ppo", LEVELS["host"], steps=200, log_every=100, callbacks=[Saves()])
    assert snugrl.resume(run, steps=300).summary["steps"] == snugrl.load("latest").step
    with raises("folder_taken"):
        train_here("ppo", LEVELS["host"], steps=200, callbacks=[Saves()])
