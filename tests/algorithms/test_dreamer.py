import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snugrl
from snugrl import extend
from snugrl.algorithms.dreamer.layers import ImageDecoder, ImageEncoder, conv_transpose
from tests.algorithms.batches import KEY
from tests.errors import raises
from tests.helpers import hashes, odd, probe, settings_of, small, train_here, train_spec_of, trained

LEARNS = {"net.hidden": [32], "algo.lr": 5e-3, "algo.actor_lr": 2e-3, "algo.batch_size": 8, "algo.bins": 41}
LEARNS |= {"algo.memory_size": 16, "algo.latents": 4, "algo.horizon": 3, "algo.learning_starts": 200}


def test_conv_transpose_matches_jaxs():
    conv, x = extend.Conv(3, 4 * 2, 2, 1, KEY), jax.random.normal(KEY, (1, 3, 5, 3))
    # Tap i of the kernel of 2, for pixel a of a block, is tap 2 i + 1 - a of the kernel of 4.
    kernel = conv.weight.reshape(2, 2, 3, 2, 2, 2)[:, :, :, ::-1, ::-1].transpose(0, 3, 1, 4, 2, 5).reshape(4, 4, 3, 2)
    np.testing.assert_allclose(
        jax.jit(conv_transpose)(conv, x), jax.lax.conv_transpose(x, kernel, (2, 2), "SAME"), atol=1e-5
    )


@pytest.mark.parametrize(("shape", "features"), [((64, 64, 3), 4 * 4 * 16), ((84, 84, 4), 6 * 6 * 16), ((5, 7, 1), 24)])
def test_images_of_any_size_come_back_at_that_size(shape, features):
    def both(x):
        code = ImageEncoder(shape, 2, KEY)(x)
        return code, ImageDecoder(features, shape, 2, KEY)(code)

    assert [each.shape for each in jax.eval_shape(both, jnp.zeros((3, *shape)))] == [(3, features), (3, *shape)]


def test_dreamer_stores_no_hidden_state_in_the_replay_buffer():
    assert train_spec_of(settings_of("dreamer", "CartPole-v1", **small("dreamer"))).layout.row_bytes == 27


@pytest.mark.parametrize("setting", [{"algo.n_step": 3}, {"net.recurrent": "gru"}])
def test_a_setting_that_dreamer_would_ignore_is_refused(setting):
    with raises("invalid_setting", *setting):
        settings_of("dreamer", "CartPole-v1", **setting)


@pytest.mark.slow
def test_dreamer_conforms_with_continuous_actions():
    found = extend.check_algorithm("dreamer", continuous=True, **small("dreamer", **LEARNS, steps=2200))
    assert found.ok, found


@pytest.mark.slow
@pytest.mark.exhaustive
def test_dreamer_learns_under_masks_in_the_fused_loop():
    game = {"rules": "forbidden", "length": 2, "terminates": True, "masked": True}
    settings = small("dreamer", **LEARNS, steps=2400, env_args=game)
    del settings["eval.episodes"]
    returns = [episode.total_reward for episode in trained("dreamer", probe("fused"), **settings)[2]]
    assert np.mean(returns[:60]) < 0.35
    assert np.mean(returns[-100:]) > 0.47


@pytest.mark.slow
@pytest.mark.exhaustive
def test_dreamer_recalls_a_cue():
    game = {"rules": "recall", "length": 2, "terminates": True}
    settings = small("dreamer", **LEARNS, steps=7000, env_args=game)
    settings |= {"algo.sequence_length": 8, "algo.schedule_steps": 12_000, "replay.capacity": 1000}
    del settings["eval.episodes"]
    # With no hidden state it would get 0.5.
    assert np.mean([each.total_reward for each in trained("dreamer", probe("fused"), **settings)[2][-100:]]) > 0.85


@pytest.mark.slow
def test_dreamer_fits_images_and_resumes_exactly():
    settings = {"env_args.shape": [8, 8], "replay.prioritized": True, "algo.lr": 0.01, "log_every": 50}
    whole = train_here("dreamer", odd("Film"), steps=400, checkpoint_every=200, **settings)
    losses = [row["obs_loss"] for row in whole.metrics]
    assert losses[-1] < losses[0] / 4
    assert hashes(snugrl.resume(whole.path, from_step=200, out="again").summary) == hashes(whole.summary)
