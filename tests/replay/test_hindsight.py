"""Hindsight experience replay."""

from functools import partial

import jax
import numpy as np
import pytest

import snugrl
from snugrl.algorithms.common.returns import Outcomes, n_step_return
from snugrl.config.references import UserCode
from snugrl.envs.goals import ACHIEVED, DESIRED, GoalFacts
from snugrl.replay.hindsight import Hindsight
from snugrl.replay.host_store import HostStore
from snugrl.replay.layout import Layout, columns_of
from snugrl.replay.storage_modes import StorageMode
from snugrl.resources.probe import probe_env
from snugrl.system.heartbeat import Heartbeat
from tests.datasets import goal_probe
from tests.errors import raises
from tests.helpers import agent_here, hashes, settings_of, small, train_here

ENVS, TICKS, N, GAMMA = 3, 23, 3, 0.5


class Goals:
    """A goal is reached where the place is equal, and pays 5 in place of -1. Its second number names its episode."""

    facts = GoalFacts(success_reward=5.0)

    def __init__(self, ends, says):
        self._ends, self.has_terminations = ends, says

    def reward(self, achieved, desired):
        return np.where(achieved[:, 0] == desired[:, 0], 5, -1).astype(np.float32)

    def terminated(self, achieved, desired):
        return (achieved[:, 0] == desired[:, 0]) & self._ends


def walks(rng, goals_end):
    """One env's rows, with each one's episode and place in it. Places repeat, and the real goal is at 3."""
    while True:
        name, crashes, rows = rng.integers(10**6), rng.random() < 0.3, []
        for time in range((length := rng.integers(1, 30 if rng.random() < 0.1 else 7)) + 1):
            place = rng.integers(6) if time else 5
            won, crashed = place == 3 and goals_end, crashes and time == length and place != 3
            row = {ACHIEVED: np.float32([place, name]), DESIRED: np.float32([3, -1]), "crashed": crashed}
            row |= {"reward": np.float32((5 if place == 3 else -1) * bool(time) - 100 * crashed), "first": not time}
            rows.append(row | {"last": won or time == length, "terminal": won or crashed})
            if won:
                break
        yield from ((rows, time) for time in range(len(rows)))


def target_by_hand(rows, start, place, goals_end):
    """The discounted rewards, the bootstrap's discount, and the steps to it, had the goal been at `place`."""
    total = 0.0
    for steps, row in enumerate(rows[start + 1 : start + 1 + N], 1):
        reached = row[ACHIEVED][0] == place
        total += GAMMA ** (steps - 1) * ((5 if reached else -1) - 100 * row["crashed"])
        if row["crashed"] or (reached and goals_end):
            return total, 0.0, steps
    return total, GAMMA**steps, steps


@pytest.mark.parametrize("storage", ["memory", "compressed"])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize(("goals_end", "says"), [(True, True), (False, True), (True, False), (False, False)])
def test_relabelled_targets_equal_those_worked_by_hand_as_the_ring_wraps(storage, strategy, goals_end, says):
    rng, history = np.random.default_rng(0), []
    streams = [walks(rng, goals_end) for _ in range(ENVS)]

    def tick():
        history.append(list(map(next, streams)))
        rows = [rows[time] for rows, time in history[-1]]
        return {name: np.array([row[name] for row in rows]) for name in rows[0] if name != "crashed"}

    first = tick()
    layout = Layout(columns_of(first, 1), TICKS, ENVS, N + 1)
    store, batch, offsets = HostStore(layout, StorageMode(storage)), layout.batch(np.zeros, 64), set()
    hindsight = Hindsight(store, Goals(goals_end, says), strategy, 1.0)
    store.add(first)
    for more in (15, 1, 1, 9, 40, 2, 7, 7, 7, 7):
        for _ in range(more):
            store.add(tick())
        draws = rng.integers(2**32, size=(4, 64), dtype=np.uint32)
        starts, envs = np.divmod(store.sample(draws[:2], batch)[0], ENVS)
        hindsight.relabel(starts, envs, draws[2:], batch)
        outcomes = Outcomes(*(batch[name][1:] for name in ("reward", "last", "terminal")))
        found = np.stack(jax.vmap(partial(n_step_return, gamma=GAMMA), 1)(outcomes), 1)
        for window in np.flatnonzero(~batch["last"][0]):
            rows, time = history[starts[window]][envs[window]]
            (place, name), stored = batch[DESIRED][0, window], len(history) - (starts[window] - time)
            assert tuple(found[window]) == target_by_hand(rows, time, place, goals_end)
            assert (batch[DESIRED][int(found[window, 2]), window] == (place, name)).all()
            if strategy == "final" and stored < len(rows):
                assert name == -1
                continue
            assert name == rows[0][ACHIEVED][1]
            kept = range(max(0, stored - TICKS) + 1, stored)
            times = {"future": range(time + 1, stored), "final": [len(rows) - 1], "episode": kept}[strategy]
            matches = [each - time for each in times if each < len(rows) and rows[each][ACHIEVED][0] == place]
            assert matches
            offsets |= set(matches) if len(matches) == 1 else set()
    assert max(offsets) > N
    assert (min(offsets) <= 0) == (strategy == "episode")


def test_a_share_of_the_samples_keeps_its_own_goal():
    columns = {ACHIEVED: np.ones((1, 2), np.float32), DESIRED: np.zeros((1, 2), np.float32)}
    columns |= {"reward": np.float32([-1]), **dict.fromkeys(("first", "last", "terminal"), np.zeros(1, bool))}
    layout = Layout(columns_of(columns, 1), 8, 1, 2)
    store, batch = HostStore(layout, StorageMode()), layout.batch(np.zeros, 2000)
    for _ in range(8):
        store.add(columns)
    draws = np.random.default_rng(0).integers(2**32, size=(4, 2000), dtype=np.uint32)
    starts, envs = np.divmod(store.sample(draws[:2], batch)[0], 1)
    Hindsight(store, Goals(True, True), "future", 0.8).relabel(starts, envs, draws[2:], batch)
    assert batch[DESIRED][0].mean() == pytest.approx(0.8, abs=0.03)


def line(rows):
    """A store of one episode, from each row's achieved place, desired place and reward."""
    achieved, desired, reward = np.float32(rows).T
    columns = {ACHIEVED: achieved[:, None, None], DESIRED: desired[:, None, None], "reward": reward[:, None]}
    columns |= dict.fromkeys(("first", "last", "terminal"), np.zeros((len(rows), 1), bool))
    store = HostStore(Layout(columns_of(columns, 2), len(rows), 1, 2), StorageMode())
    for tick in range(len(rows)):
        store.add({name: column[tick] for name, column in columns.items()})
    return store


def relabelled(hindsight, store):
    batch, zero = store.layout.batch(np.zeros, 1), np.zeros(1, int)
    store.read(zero, zero, batch)
    hindsight.relabel(zero, zero, np.zeros((2, 1), np.uint32), batch)
    return batch["reward"][1, 0], batch["terminal"][1, 0]


def test_a_reward_for_the_goal_before_a_swap_is_not_taken_for_a_bonus():
    store = line([(0, 3, 0), (3, 7, 5)])
    assert relabelled(Hindsight(store, Goals(False, True), "future", 1.0), store) == (5, False)


def test_a_dataset_in_which_success_goes_on_tells_the_replay_buffer_too():
    store, demonstration = line([(0, 3, 0), (1, 3, -1)]), line([(0, 3, 0), (3, 3, 5)])
    own, other = (Hindsight(each, Goals(False, False), "future", 1.0) for each in (store, demonstration))
    assert relabelled(own, store) == (5, True)
    own.sources = [own, other]
    assert relabelled(own, store) == (5, False)


def facts_of(name, **settings):
    return probe_env(settings_of("dqn", goal_probe(name), **settings), UserCode(), 1, Heartbeat()).goals


def test_a_method_gets_batches_only_if_it_answers_them_row_by_row():
    assert facts_of("Bits") == GoalFacts(None, ("compute_reward",), 0.0)
    assert facts_of("OneAtATime") == GoalFacts(None, (), 0.0)


@pytest.mark.parametrize(
    ("name", "settings", "problem"),
    [
        ("NeedsInfo", {}, "empty info"),
        ("PaysMore", {}, "not those of compute_reward"),
        ("Bits", {"wrappers": ["gymnasium.wrappers:ClipReward(-1, -0.5)"]}, "ClipReward changes the rewards"),
        ("inverted", {}, "TransformObservation changes the goals"),
    ],
)
def test_rewards_that_cannot_be_recomputed_are_noticed(name, settings, problem):
    assert problem in facts_of(name, **settings).problem


@pytest.mark.slow
def test_the_plan_says_whether_hindsight_is_on_and_asking_in_vain_is_refused():
    def decided(name):
        with agent_here("dqn", goal_probe(name)) as agent:
            return [each.value for each in agent.plan.adjustments if each.key == "replay.her"]

    assert (decided("Bits"), decided("PaysMore")) == (["true"], ["false"])
    for env in (goal_probe("PaysMore"), "CartPole-v1"):
        with raises("not_a_goal_env"):
            agent_here("dqn", env, replay={"her": True})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "more"),
    [
        ("dqn", {"replay.prioritized": True, "algo.n_step": 3, "replay.storage": "compressed"}),
        *((algo, {"env_args.continuous": True}) for algo in ("sac", "td3", "ddpg", "tqc")),
    ],
)
def test_a_run_resumes_exactly_and_differs_from_one_without(algo, more):
    half, whole = (train_here(algo, goal_probe("Bits"), steps=steps, **more) for steps in (201, 300))
    assert hashes(snugrl.resume(half, steps=300).summary) == hashes(whole.summary)
    without = train_here(algo, goal_probe("Bits"), steps=300, **more, replay={"her": False})
    assert hashes(without.summary) != hashes(whole.summary)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_workers_change_nothing():
    inline, served = (snugrl.train("dqn", goal_probe("Bits"), **small("dqn", steps=200, workers=n)) for n in (0, 2))
    assert hashes(inline.summary) == hashes(served.summary)
