"""Pgx."""

import jax
import numpy as np
import pytest

import snugrl
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from tests.envs.vector_envs import jax_vector_env, rollout
from tests.errors import raises
from tests.helpers import settings_of, train_here

pytestmark = pytest.mark.usefixtures("rank_promotion")


def build(name, **env_args):
    return build_env(settings_of("ppo", f"pgx/{name}", env_args=env_args), UserCode(), 0)


def test_seat_0_moves_first_and_wins_whichever_player_pgx_calls_it():
    game, firsts = build("tic_tac_toe"), set()
    for seed in range(6):
        turns = [game.reset(seed)[0], *(game.step(cell)[0] for cell in (0, 3, 1, 4, 2))]
        firsts.add(int(game._state[0][1]))
        assert [turn.mover for turn in turns] == [0, 1, 0, 1, 0, -1]
        assert np.flatnonzero(turns[4].mask).tolist() == [2, 5, 6, 7, 8]
        assert game.payoffs == [1, -1]
    assert firsts == {0, 1}


def test_equal_copies_share_their_compiled_game():
    assert build("tic_tac_toe").jax_game is build("tic_tac_toe").jax_game


def test_an_unknown_name_gets_the_nearest():
    with raises("unknown_env", "connect_four"):
        build("connect4")


@pytest.mark.slow
def test_env_args_reach_the_game():
    assert build("go_9x9", size=5).spec(None).actions.choices == (26,)


@pytest.mark.slow
def test_a_game_for_one_player_is_a_jax_env_with_its_mask():
    envs, spec = jax_vector_env("pgx/2048", 8)
    assert spec.players is None
    assert not rollout(envs, spec, 3).legal.all()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_loaded_policy_takes_what_pgx_gives():
    import pgx

    policy, env = snugrl.load(train_here("ppo", "pgx/tic_tac_toe", steps=32)), pgx.make("tic_tac_toe")
    state = env.init(jax.random.PRNGKey(0))
    while not state.terminated:
        action = policy.act(state.observation, mask=state.legal_action_mask)
        assert state.legal_action_mask[action]
        state = env.step(state, action)
