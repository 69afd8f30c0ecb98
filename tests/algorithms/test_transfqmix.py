"""TransfQMIX's networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.transfqmix.networks import Block, EntityEmbedding, RecurrentTransformer, TransformerMixer
from snugrl.errors import InputError
from tests.helpers import settings_of, small, team, train_spec_of

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def normal(*shape):
    return jnp.float32(RNG.normal(size=shape))


def test_a_block_attends_as_jaxs_own_attention_does():
    block, x, tokens = Block(8, 2, KEY), normal(3, 2, 8), normal(3, 5, 8)
    heads = jnp.stack([tokens, tokens], 2)
    attended = jax.nn.dot_product_attention(block.query(x).reshape(3, 2, 2, 8), heads, heads).reshape(3, 2, 16)
    middle = block.norms[0](x + block.output(attended))
    expected = block.norms[1](middle + block.feed_forward[1](jax.nn.relu(block.feed_forward[0](middle))))
    np.testing.assert_allclose(block(x, tokens), expected, atol=1e-5)


def test_the_order_of_entities_of_one_kind_changes_nothing_and_their_kind_does():
    embed, transformer = EntityEmbedding(((2, 2), (1, 2)), 8, KEY), RecurrentTransformer(8, 2, 2, KEY)

    @jax.jit
    def output(x):
        return transformer(jnp.zeros((1, 1, 8)), embed(x[None, None]), jnp.ones((1, 1), bool))

    x = normal(6)
    np.testing.assert_allclose(output(x), output(x[np.array([2, 3, 0, 1, 4, 5])]), atol=1e-5)
    assert np.abs(output(x) - output(x[np.array([0, 1, 4, 5, 2, 3])])).max() > 0.01


def test_the_memory_carries_over_within_an_episode_and_not_into_the_next():
    transformer, tokens = jax.jit(RecurrentTransformer(8, 2, 1, KEY).__call__), normal(1, 1, 3, 8).repeat(3, 0)
    outputs = transformer(normal(1, 1, 8), tokens, jnp.array([[True], [False], [True]]))
    assert np.abs(outputs[1] - outputs[0]).max() > 0.01
    np.testing.assert_allclose(outputs[2], outputs[0], atol=1e-6)


def test_the_teams_value_rises_with_every_agents():
    mixer = TransformerMixer(((1, 5),), 8, RecurrentTransformer(8, 2, 1, KEY), KEY)
    inputs = normal(4, 16, 3, 8), normal(4, 16, 5), jnp.zeros((4, 16), bool)
    assert jax.jit(jax.grad(lambda values: mixer(values, *inputs).sum()))(normal(4, 16, 3)).min() > 0


def test_entities_that_do_not_add_up_to_the_observation_are_refused():
    with pytest.raises(InputError, match="lists 4 values, and an observation has 3"):
        train_spec_of(settings_of("transfqmix", team("host"), **small("transfqmix", **{"algo.entities": [[2, 2]]})))
