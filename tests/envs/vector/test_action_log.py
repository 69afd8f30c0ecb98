from dataclasses import replace

import numpy as np
import pytest

from snugrl.envs.vector import action_log
from snugrl.envs.vector.action_log import ActionLog
from snugrl.envs.vector.base import step_envs
from tests.helpers import HERE, pool_of, settings_of

WALKER = f"{HERE / 'resources/sharing_envs.py'}:Walker"
TICK_BYTES = 2 * 17 * 4


def walkers(ticks=0):
    vector_env, rng = pool_of(settings_of("ppo", WALKER, envs=2)), np.random.default_rng(0)
    vector_env.start(0, "env")
    for _ in range(ticks):
        step_envs(vector_env, vector_env._spec.random_action(rng, vector_env.current))
    return vector_env


@pytest.mark.parametrize(("limit", "rows"), [(None, 481), (10**9, 481), (30_000, 481), (1000, 1000), (20, 20)])
def test_the_action_log_of_4096_envs_has_a_cap_in_bytes_and_one_length_for_any_worker_slice(limit, rows):
    spec = replace(walkers()._spec, max_steps=limit)
    assert ActionLog(spec, 4096).length == rows
    assert {ActionLog(spec, share, 4096).length for share in (1, 1365, 2048)} == {rows}


def test_an_episode_past_the_cap_is_reported_and_a_longer_saved_log_is_replayed_whole(monkeypatch):
    saved_without_a_cap = walkers(12).snapshot()
    monkeypatch.setattr(action_log, "_MAX_BYTES", 5 * TICK_BYTES)
    assert walkers().restore(0, walkers(5).snapshot()) == []
    assert walkers().restore(0, walkers(6).snapshot()) == [0, 1]
    resumed = walkers()
    assert resumed.restore(0, saved_without_a_cap) == []
    assert walkers().restore(0, resumed.snapshot()) == []


def logged_episodes(longest, ticks, share_active=1.0):
    """Yields a log after each tick, with the actions of each env's current episode."""
    spec, rng = replace(walkers()._spec, max_steps=None), np.random.default_rng(0)
    log, episodes = ActionLog(spec, 3), [[], [], []]
    for tick in range(1, ticks + 1):
        active = None if share_active == 1 else np.flatnonzero(rng.random(3) < share_active).tolist()
        for env in range(3) if active is None else active:
            episodes[env] = [*episodes[env], tick] if len(episodes[env]) < longest // (env + 1) else []
        log.add({name: column + tick for name, column in spec.zero_action(3).items()}, active, map(len, episodes))
        yield log, episodes


@pytest.mark.parametrize("share_active", [1.0, 0.7])
def test_the_log_keeps_every_current_episode_whole_as_it_grows(share_active):
    for log, episodes in logged_episodes(1100, 2000, share_active):
        (actions,) = log.newest(max(map(len, episodes))).values()
        assert [actions[len(actions) - len(each) :, env, 0].tolist() for env, each in enumerate(episodes)] == episodes


@pytest.mark.parametrize(("longest", "most_rows"), [(4, 8), (400, 800)])
def test_short_episodes_leave_the_rest_of_the_log_unwritten(longest, most_rows):
    *_, (log, _) = logged_episodes(longest, 3000)
    (ring,) = log._ring.values()
    assert len(ring) == 30_000
    assert not ring[most_rows:].any()


def test_a_log_that_is_told_the_lengths_after_each_rollout_keeps_the_episode_whole():
    spec = replace(walkers()._spec, max_steps=None)
    log, rollout, episode = ActionLog(spec, 1), 7, 100
    for end in range(rollout, 300, rollout):
        for tick in range(end - rollout, end):
            log.add({name: column + tick for name, column in spec.zero_action(1).items()}, None, [end % episode])
        (actions,) = log.newest(end % episode).values()
        assert actions[:, 0, 0].tolist() == list(range(end - end % episode, end))
