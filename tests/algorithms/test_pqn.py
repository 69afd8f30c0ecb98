import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.base import Batch
from snugrl.envs.step import Row
from tests.algorithms.batches import KEY, clock, initialized


@pytest.mark.parametrize(
    ("lam", "ending", "legal", "returns"),
    [
        # Q-values are [1, 4] everywhere, γ is 1/2, and the three steps pay 2, 6 and 10.
        (0, None, None, [4, 8, 12]),
        (1, None, None, [8, 12, 12]),
        (0.5, None, None, [5.5, 10, 12]),
        (0.5, None, [True, False], [4.46875, 8.875, 10.5]),
        # The episode ends on the third row, which then starts no transition.
        (0.5, "last", None, [5, 8]),
        (0.5, "terminal", None, [4.5, 6]),
    ],
)
def test_the_targets_are_lambda_returns_of_the_best_legal_values(lam, ending, legal, returns):
    algo = {"gamma": 0.5, "q_lambda": lam, "rollout_steps": 3, "epochs": 1, "minibatches": 1, "lr": 1e-3}
    train_spec, state = initialized("pqn", lambda s: (s.weights.net.head.output.bias,), ([1, 4],), envs=1, algo=algo)
    step = train_spec.spec.zero_step(4, 1)
    step.reward[1:, 0], step.last[2], step.terminal[2] = [2, 6, 10], bool(ending), ending == "terminal"
    step = step._replace(legal=legal and np.tile(legal, (4, 1, 1)))
    batch = jax.tree.map(jnp.asarray, Batch(Row(step, train_spec.spec.actions.zeros(4, 1), {})))
    after, _, metrics = jax.jit(train_spec.algorithm.update)(state, batch, clock(), KEY)
    assert metrics["loss"] == pytest.approx(np.mean((np.array(returns) - 1) ** 2) / 2)
    assert metrics["value"] == 1
    assert after.weights.net.head.output.bias.tolist() == pytest.approx([1.001, 4])
