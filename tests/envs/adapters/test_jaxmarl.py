"""JaxMARL's own envs that need more than the usual reading, against the library itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.errors import InputError
from tests.helpers import settings_of

KEYS = jax.random.split(jax.random.key(0), 1)
pytestmark = pytest.mark.slow

pytestmark = pytest.mark.usefixtures("rank_promotion")


def built(name, **settings):
    return build_env(settings_of("ippo", f"jaxmarl/{name}", **settings), UserCode(), 0)


def stepped(env, output, actions):
    return env.tick(output.state, output.step.last, {"discrete": jnp.array(actions)[None, :, None]}, KEYS, None)[0]


def test_overcookeds_shaped_reward_lies_beside_the_true_one():
    env = built("overcooked", env_args={"layout": "cramped_room"})
    tick, output, rng, shaped = jax.jit(lambda *each: stepped(env, *each)), env.reset(KEYS), np.random.default_rng(0), 0
    for _ in range(300):
        output = tick(output, rng.integers(6, size=2))
        assert output.step.shaping[0].tolist() == [output.info[f"shaped_reward/agent_{n}"][0] for n in (0, 1)]
        assert output.step.reward[0, 0] in (0, 20)
        shaped += output.step.shaping.sum()
    assert shaped > 0
    assert built("overcooked", reward_shaping=0).spec.zero_step().shaping is None
    with pytest.raises(InputError, match="Overcooked has no layout"):
        built("overcooked", env_args={"layout": "kitchen"})


@pytest.mark.parametrize("name", ["storm_2p", "storm", "storm_np"])
def test_each_storm_agent_gets_its_own_observation_and_its_own_action(name):
    import jaxmarl

    env, theirs = built(name), jaxmarl.make(name)
    output = jax.jit(lambda: stepped(env, env.reset(KEYS), [1, 0]))()
    obs = jax.jit(lambda: theirs.step_env(KEYS[0], theirs.reset(KEYS[0])[1], jnp.array([1, 0]))[0])()
    views = {"storm": lambda: obs["observations"], "storm_2p": lambda: [each["observation"] for each in obs]}
    ours = output.step.obs.get("obs", output.step.obs.get("obs.observation"))[0]
    np.testing.assert_array_equal(ours, views.get(name, lambda: obs)())


@pytest.mark.exhaustive
def test_only_the_hanabi_player_whose_turn_it_is_has_a_choice():
    assert sorted((jax.jit(built("hanabi").reset)(KEYS).step.legal[0].sum(-1) > 1).tolist()) == [False, True]
