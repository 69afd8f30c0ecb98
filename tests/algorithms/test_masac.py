"""What MASAC's critics are shown, on a batch that is written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.base import Clock
from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.sac.sac import SAC
from snugrl.networks.actor_critic import Actor, Critics
from tests.helpers import roles, settings_of, small, train_spec_of


@pytest.fixture
def given_to_sac(monkeypatch):
    """Each policy's rows. The speaker played 0.1 and would now play 1; the listener 0.2 and 0.3, and now -1."""

    def rows_of(**settings):
        env_args, seen = {"rules": "signal", "continuous": True}, []
        train_spec = train_spec_of(settings_of("masac", roles("host"), **small("masac", env_args=env_args, **settings)))
        state, batch = (
            train_spec.init(np.uint32([0, 0])),
            jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), train_spec.batch),
        )
        for name, means in (("speaker", [50]), ("listener", [-50, -50])):
            bias, outputs = state[name].weights.actor.output.bias, jnp.float32(means + [-20] * len(means))
            state[name] = jax.tree.map(lambda x, bias=bias, outputs=outputs: outputs if x is bias else x, state[name])
        batch.rows.action["continuous"][:] = [[0.1, 0.9], [0.2, 0.3]]  # The speaker's second is padding.
        batch.rows.step.reward[:], batch.rows.step.alive[:] = [1, 3], True
        batch.rows.step.alive[:, 1, 1] = False

        def update(self, state, windows, clock, key):
            seen.append(windows.rows)
            return state, jnp.zeros(windows.rows.step.last.shape[1]), {}

        monkeypatch.setattr(SAC, "update", update)
        clock = Clock(jnp.zeros(()), jnp.uint32(0))
        train_spec.algorithm.update(state, jax.tree.map(jnp.asarray, batch), clock, jax.random.key(0))
        return seen

    return rows_of


def test_a_critic_learns_the_teammates_replayed_actions_and_bootstraps_from_their_current_ones(given_to_sac):
    speaker, listener = given_to_sac()
    np.testing.assert_allclose(speaker.step.obs["obs.teammates"][:, 0], [[0, 0.2, 0.3], [0, -1, -1]], atol=1e-6)
    np.testing.assert_allclose(listener.step.obs["obs.teammates"][:, 0], [[0.1, 0, 0], [1, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(speaker.step.obs["obs.sampled"][0, 0], [0, -1, -1], atol=1e-6)
    assert not speaker.step.obs["obs.teammates"][:, 1].any(), "a dead teammate's action counts"
    assert (speaker.step.reward[1, 0], listener.step.reward[1, 0]) == (1, 3)


def test_a_team_reward_is_the_mean_over_the_policies(given_to_sac):
    assert [rows.step.reward[1, 0] for rows in given_to_sac(**{"algo.team_reward": True})] == [2, 2]


def test_an_actor_climbs_the_value_beside_its_teammates_current_actions(monkeypatch):
    given = small("masac", env_args={"rules": "signal", "continuous": True})
    train_spec = train_spec_of(settings_of("masac", roles("host"), **given))
    masac, state = train_spec.policies.members["speaker"].algorithm, train_spec.init(np.uint32([0, 0]))["speaker"]
    obs = {"obs.teammates": jnp.float32([0.2]), "obs.sampled": jnp.float32([3])}
    batch = Transitions(obs, *[None] * 5, valid=jnp.array([True]), weight=None)
    monkeypatch.setattr(Actor, "__call__", lambda self, obs: jnp.zeros((1, 2)))
    monkeypatch.setattr(Critics, "__call__", lambda self, obs, action: obs["obs.teammates"][None])
    loss, _ = masac.actor_loss(state.weights.actor, state.learning.critics, batch, jnp.zeros(()), jnp.zeros((1, 1)))
    assert loss == -3
