import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.common.returns import (
    Outcomes,
    gae,
    lambda_returns,
    masked_mean,
    n_step_return,
    running_return,
    v_trace,
)
from snugrl.envs.step import Step

VALUES = jnp.array([2.0, 4, 8, 16])


def outcomes(reward, last=(), terminal=()):
    flags = [jnp.array([index in ends for index in range(len(reward))]) for ends in (last, terminal)]
    return Outcomes(jnp.array(reward, float), *flags)


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        # The errors are 1 + 2 - 2 = 1, 2 + 4 - 4 = 2 and 3 + 8 - 8 = 3, and gamma * lambda is a quarter.
        ({}, [1 + 2.75 / 4, 2 + 3 / 4, 3]),
        ({"last": [1]}, [1 + 2 / 4, 2, 3]),
        ({"last": [1], "terminal": [1]}, [1 - 2 / 4, -2, 3]),
    ],
    ids=["running", "truncated", "terminated"],
)
def test_gae_on_worked_numbers(ends, expected):
    values = jnp.array([2.0, 4, 8, 16])
    assert gae(outcomes([1, 2, 3], **ends), values, gamma=0.5, lam=0.5).tolist() == expected


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ({}, (1 + 2 + 4, 0.125, 3)),
        ({"last": [1]}, (1 + 2, 0.25, 2)),
        ({"last": [1], "terminal": [1]}, (1 + 2, 0, 2)),
        ({"last": [0, 2], "terminal": [2]}, (1, 0.5, 1)),
    ],
    ids=["running", "truncated", "terminated", "the next episode terminates"],
)
def test_n_step_returns(ends, expected):
    assert tuple(map(float, n_step_return(outcomes([1, 4, 16], **ends), gamma=0.5))) == expected


def test_a_lost_life_ends_a_return_although_the_episode_goes_on():
    no, lost = jnp.zeros(4, bool), jnp.array([False, False, True, False])
    found = Outcomes.of(Step({}, jnp.array([0.0, 1, 2, 3]), no, no, lost), None)
    assert gae(found, VALUES, gamma=0.5, lam=0.5).tolist() == [1 - 2 / 4, -2, 3]
    assert tuple(map(float, n_step_return(found, gamma=0.5))) == (1 + 1, 0, 2)


def test_the_running_return_starts_again_with_each_episode():
    assert running_return(outcomes([1, 1, 0, 1], last=[1]), jnp.float32(4), gamma=0.5).tolist() == [3, 2.5, 0, 1]


def test_masked_rows_count_for_nothing_even_if_they_are_nan():
    x = jnp.array([1.0, jnp.nan, 3.0])
    assert masked_mean(x, jnp.array([True, False, True])) == 2
    assert masked_mean(x, jnp.zeros(3, bool)) == 0


@pytest.mark.parametrize(
    ("ends", "corrections", "expected"),
    [
        # The errors are 1, 2 and 3. The ratios give rho = 2, 1/2, 3/2 and, with lambda, c = 1/2, 1/4, 1/2.
        ({}, [2 + (1 + 4.5 / 8) / 4, 1 + 4.5 / 8, 4.5], [2 * (1 + (1 + 4.5 / 8) / 2), (2 + 4.5 / 2) / 2, 4.5]),
        ({"last": [1]}, [2 + 1 / 4, 1, 4.5], [2 * (1 + 1 / 2), 1, 4.5]),
        ({"last": [1], "terminal": [1]}, [2 - 1 / 4, -1, 4.5], [2 * (1 - 1 / 2), -1, 4.5]),
    ],
    ids=["running", "truncated", "terminated"],
)
def test_v_trace_on_worked_numbers(ends, corrections, expected):
    ratios = jnp.log(jnp.array([4, 0.5, 1.5]))
    target, advantage = v_trace(
        outcomes([1, 2, 3], **ends), VALUES, ratios, gamma=0.5, lam=0.5, rho_clip=2.0, trace_clip=1.0
    )
    assert (target - VALUES[:-1]).tolist() == pytest.approx(corrections)
    assert advantage.tolist() == pytest.approx(expected)


def test_on_its_own_actions_v_trace_is_the_lambda_return():
    observed = outcomes([1, 2, 3], last=[1])
    target, _ = v_trace(observed, VALUES, jnp.zeros(3), gamma=0.9, lam=0.7, rho_clip=1.0, trace_clip=1.0)
    assert (target - VALUES[:-1]).tolist() == pytest.approx(gae(observed, VALUES, gamma=0.9, lam=0.7).tolist())


def test_lambda_returns_on_worked_numbers():
    rewards, discounts, values = (jnp.array(x)[:, None] for x in ([1.0, 2.0], [0.5, 0.9], [10.0, 20.0]))
    # The last is 2 + 0.9 x 20, and the first 1 + 0.5 x (0.25 x 10 + 0.75 x 20).
    np.testing.assert_allclose(lambda_returns(rewards, discounts, values, 0.75)[:, 0], [9.75, 20])
