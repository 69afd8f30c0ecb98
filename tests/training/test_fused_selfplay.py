"""Self-play inside the fused loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snugrl
from snugrl.algorithms.common import counters as count
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.envs.vector.jax_vector import start_envs, tick_envs
from snugrl.seeding import key_words
from snugrl.system.files import read_json
from snugrl.training.fused_selfplay import SelfPlayEnv
from tests.helpers import HERE, hashes, settings_of, train_here

SCRIPTED = f"{HERE / 'training' / 'pgx_probes.py'}:Scripted"


def by_weight(weights, carry, step, counters, table):
    return carry, {"discrete": jnp.full((len(carry), 1), weights, jnp.int32)}, {}


def by_turns(weights, carry, step, counters, table):
    turns = jnp.where(step.first, 0, carry) + 1
    return turns, {"discrete": turns[:, None]}, {}


def played(ticks, envs=3, act=by_weight, opponents="current", **env_args):
    """The learner's Steps and statistics, as [time, envs]. It plays 0. Its weight is 1 in the pool, and 2 now."""
    selfplay = {"opponents": opponents, "snapshot_every": 10**6}
    settings = settings_of("ppo", SCRIPTED, envs=envs, env_args=env_args, selfplay=selfplay)
    hosted = build_env(settings, UserCode(), 0)
    env = SelfPlayEnv(hosted.jax_game, hosted.spec(None), settings, act, jnp.int32(0), jnp.zeros(envs, jnp.int32))
    counters = jnp.asarray(count.as_words(count.training_counts(0)))

    def tick(batch, _):
        action = {"discrete": jnp.zeros((envs, 1), jnp.int32)}
        batch, stats = tick_envs(env.against(jnp.int32(2), counters, None), batch, action)
        return batch, (batch.step, stats)

    def run():
        batch = start_envs(env, envs, key_words(0, "env"))
        batch = batch._replace(pool=env.snapshot(batch.pool, jnp.int32(1), counters))
        return jax.lax.scan(tick, batch, length=ticks)[1]

    return jax.tree.map(np.asarray, jax.jit(run)())


def rows_of(steps, env):
    """Each row's seat, move and reward, and F, T or L if it is first, terminal or otherwise last."""
    kinds = np.select([steps.first, steps.terminal, steps.last], ["F", "T", "L"], "")[:, env]
    return list(zip(*steps.obs["obs"][:, env, :2].T.tolist(), steps.reward[:, env].tolist(), kinds, strict=True))


@pytest.mark.parametrize(("truncates", "end"), [(False, "T"), (True, "L")])
def test_the_learner_takes_each_seat_and_is_paid_once_for_all_up_to_its_next_turn(truncates, end):
    steps, stats = played(9, truncates=truncates)
    seats = [
        [(0, 0, 0, "F"), (0, 1, 1, ""), (0, 5, 2 + 3 + 4 + 5, ""), (0, 5, 6, end)],
        [(1, 2, 0, "F"), (1, 4, 30 + 40, ""), (1, 4, 50 + 60, end)],
        [(2, 3, 0, "F"), (2, 3, 400 + 500 + 600, end)],
    ]
    assert rows_of(steps, 0) == seats[0] + seats[1] + seats[2]
    assert rows_of(steps, 1) == seats[1] + seats[2] + seats[0]
    assert stats.won[:, 0][steps.last[:, 0]].tolist() == [False, False, True]
    assert stats.total_reward[:, 0][steps.last[:, 0]].tolist() == [21, 210, 2100]
    assert (steps.legal.all(-1) == steps.terminal).all()


def test_a_game_that_ends_before_the_learner_moves_writes_no_row():
    steps, _ = played(6, movers=[0, 1])
    assert [row[0] for row in rows_of(steps, 0)] == [0, 0, 1, 1, 0, 0]


def test_each_opponent_gets_its_share_and_keeps_its_game():
    steps, _ = played(3, envs=1500, opponents={"current": 0.2, "pool": 0.5, "random": 0.3}, movers=[0, 1, 0, 1])
    answers = steps.obs["obs"][:2, 1::3, 2]  # What seat 0 played before each of the turns of seat 1.
    assert answers.max() == 8
    shares = [(answers == weight).all(0).mean() for weight in (2, 1)]
    assert shares == pytest.approx([0.2, 0.5], abs=0.06)


def test_each_seat_of_the_opponent_has_its_own_hidden_state_which_a_new_game_clears():
    steps, _ = played(30, act=by_turns, movers=[0, 1, 2, 0, 2, 1, 2, 0, 2])
    seat, move, answer = steps.obs["obs"][~steps.last].T
    assert set(zip(move[seat == 2], answer[seat == 2], strict=True)) == {(2, 1), (4, 2), (6, 2), (8, 3)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "more"), [("ppo", {}), ("ppo", {"net.recurrent": "gru", "selfplay.tell_seats": True}), ("dqn", {})]
)
def test_a_run_resumes_exactly_with_its_pool(algo, more):
    more |= {"selfplay.snapshot_every": 40, "selfplay.pool_size": 2, "eval.every": 100, "net.cnn": False}
    half, whole = (train_here(algo, "pgx/tic_tac_toe", steps=steps, **more) for steps in (101, 200))
    assert read_json(whole.path / "plan.json")["loop"] == "fused"
    assert hashes(snugrl.resume(half, steps=200).summary) == hashes(whole.summary)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_seed_of_a_wave_trains_as_it_would_alone():
    both, alone = (train_here("ppo", "pgx/tic_tac_toe", steps=100, **more) for more in ({"seeds": 2}, {"seed": 1}))
    assert hashes(both.summary)[1:] == hashes(alone.summary)
    assert both.summary["seeds"][1]["eval_return"] == alone.summary["seeds"][0]["eval_return"]


@pytest.mark.slow
def test_a_scripted_opponent_takes_the_host_loop_and_the_plan_says_so():
    opponents = {"selfplay.opponents": lambda obs, mask: int(np.argmax(mask))}
    with snugrl.Agent("ppo", "pgx/tic_tac_toe", envs=2, steps=64, eval={"episodes": 2}, **opponents) as agent:
        assert agent.plan.loop == "host"
        assert any("not compiled in" in note for note in agent.plan.notes)
        assert agent.learn().steps >= 64
