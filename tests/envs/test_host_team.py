"""Multi-agent envs, on the host and in JAX: on probes, and on PettingZoo and JaxMARL."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.envs.spec import Spec
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from tests.errors import raises
from tests.helpers import LOOPS, pool_of, settings_of, team, train_spec_of

pytestmark = pytest.mark.usefixtures("rank_promotion")


def rollout(env, ticks, **env_args):
    """The spec, the steps of random play in one env as arrays over time, and the episodes."""
    settings = settings_of("ippo", env, envs=1, env_args=env_args)
    built = build_env(settings, UserCode(), 0)
    vector_env = JaxVectorEnv(built, 1) if hasattr(built, "tick") else pool_of(settings)
    spec = built.spec if hasattr(built, "tick") else built.spec(built.reset(0)[1])
    rng, steps = np.random.default_rng(0), []
    vector_env.start(0, "env")
    for _ in range(ticks):
        steps.append(jax.tree.map(lambda x: x[0].copy(), vector_env.current))
        step_envs(vector_env, spec.random_action(rng, vector_env.current))
    return spec, jax.tree.map(lambda *rows: np.stack(rows), *steps), vector_env.finished


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("terminates", [False, True])
def test_a_death_and_an_ending_have_the_same_flags_in_both_libraries(loop, terminates):
    _, steps, episodes = rollout(team(loop), 5, length=3, death=1, terminates=terminates)
    assert steps.alive.tolist() == [[1, 1], [1, 0], [1, 0], [not terminates, 0], [1, 1]]
    assert steps.dead[1].tolist() == [False, True]
    assert steps.dead[3, 0] == terminates
    assert steps.reward.tolist() == [[0, 0], [1, 1], [1, 0], [1, 0], [0, 0]]
    assert steps.last.tolist() == [0, 0, 0, 1, 0]
    assert steps.terminal.tolist() == [0, 0, 0, terminates, 0]
    assert [(episode.total_reward, episode.length) for episode in episodes] == [(2.0, 3)]


def test_heterogeneous_agents_that_come_and_go_keep_their_own_spaces():
    spec, steps, episodes = rollout(team("Comers"), 40)
    assert steps.alive[:5].tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 1, 1], [0, 1, 1]]
    assert steps.obs["obs.kind1.x"][:5, :, 0].tolist() == [[0, time, 0] for time in range(5)]
    assert steps.obs["obs.kind2"][:5, 2].tolist() == [0, 0, 2, 3, 4]
    assert steps.legal[0].tolist() == [[1, 1, 0, 0, 1, 0, 0], [1, 0, 1, 0, 1, 0, 0], [1, 1, 0, 0, 1, 1, 1]]
    assert [episode.total_reward for episode in episodes] == pytest.approx([(1 + 4 + 2) / 3] * 8)
    assert Spec.from_json(spec.to_json()).to_json() == spec.to_json()


@pytest.mark.parametrize(
    ("flaw", "code", "named"),
    [
        ("stranger", "unknown_agent", ["Agent who"]),
        ("blind", "missing_observation", ["Agent late"]),
        ("late mask", "missing_mask", ["Agent late", "first reset"]),
        ("stuck", "empty_mask", ["Agent steady"]),
        ("shape", "observation_mismatch", ["Agent early", "(3,)"]),
    ],
)
def test_an_env_that_breaks_the_parallel_api_is_told_which_agent(flaw, code, named):
    with raises(code, *named):
        rollout(team("Comers"), 3, flaw=flaw)


@pytest.mark.parametrize(
    ("algo", "env", "code", "fix"),
    [
        ("ppo", team("Comers"), "needs_multi_agent_algorithm", "ippo, mappo, iql"),
        ("qmix", "CartPole-v1", "needs_single_agent_algorithm", "ppo or dqn"),
        ("vdn", "pettingzoo/mpe/simple_spread-v3", "unknown_env", "mpe/simple_spread-v4"),
        ("vdn", "smax/2s3y", "unknown_env", "2s3z"),
    ],
)
def test_the_wrong_kind_of_env_or_name_gets_the_right_one(algo, env, code, fix, capfd):
    with raises(code, fix):
        train_spec_of(settings_of(algo, env))
    assert capfd.readouterr().out == ""


def test_a_q_learner_refuses_an_agent_with_continuous_actions():
    with raises("needs_discrete_actions", "mappo"):
        train_spec_of(settings_of("qmix", team("Comers"), env_args={"continuous": True}))


@pytest.mark.parametrize(
    ("env", "length", "state"),
    [
        ("pettingzoo/mpe/simple_spread-v4", 25, 54),
        pytest.param("jaxmarl/MPE_simple_spread_v3", 26, 0, marks=pytest.mark.slow),
    ],
)
def test_every_mpe_ending_is_a_time_limit_with_its_own_final_observation(env, length, state):
    spec, steps, (episode,) = rollout(env, length + 2)
    assert spec.max_steps == length
    assert episode.length == length
    assert spec.team.state_size == state
    assert episode.won is None
    assert steps.last[length]
    assert not steps.terminal.any()
    assert steps.alive.all()
    # A reset puts the agents at rest, and these two values are a velocity.
    assert steps.obs["obs"][length, :, :2].any()
    assert not steps.obs["obs"][length + 1, :, :2].any()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "terminal"), [("switch_riddle", True), ("coin_game", False)])
def test_games_whose_max_steps_misleads_end_as_their_rules_say(name, terminal):
    _, steps, episodes = rollout(f"jaxmarl/{name}", 400)
    assert episodes[0].length > 0
    assert set(steps.terminal[steps.last].tolist()) == {terminal}


@pytest.mark.slow
def test_smax_is_won_only_with_no_enemy_and_some_ally_left():
    env = build_env(settings_of("qmix", "smax/2s3z"), UserCode(), 0)
    assert env.spec.team.state_size == 120
    assert env.spec.max_steps == 101
    assert env.spec.actions.choices == (10,)
    # Allies, then enemies: all, a dead ally, a win with losses, a loss, and nobody. Then all at the time limit.
    alive = np.array([[1] * 10, [0] + [1] * 9, [0, 1] + [0] * 8, [0] * 5 + [1] * 5, [0] * 10, [1] * 10], bool)
    keys = jax.random.split(jax.random.key(0), len(alive))
    stop = {"discrete": jnp.full((len(alive), 5, 1), 4)}

    @jax.jit
    def one_step():
        first = env.reset(keys)
        inner = first.state.inner
        changes = {
            "unit_alive": alive,
            "unit_health": inner.state.unit_health * alive,
            "step": jnp.array([0] * 5 + [100]),
        }
        state = first.state._replace(inner=inner.replace(state=inner.state.replace(**changes)))
        return env.tick(state, first.step.last, stop, keys, None)[0]

    step = (output := jax.tree.map(np.asarray, one_step())).step
    assert output.won.tolist() == [0, 0, 1, 0, 0, 0]
    assert step.last.tolist() == [0, 0, 1, 1, 1, 1]
    assert step.terminal.tolist() == [0, 0, 1, 1, 1, 0]
    assert step.alive[1].tolist() == [0, 1, 1, 1, 1]
    assert np.flatnonzero(step.legal[1, 0]).tolist() == [4]
