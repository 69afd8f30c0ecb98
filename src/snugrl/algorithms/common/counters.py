"""A seed's counters and random streams in one small array, so that a compiled call takes them as one argument.

JAX runs without 64-bit integers, so each is a row of two 32-bit words, the low one first.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32
from numpy.typing import NDArray

from snugrl.algorithms.base import Algorithm, Clock
from snugrl.envs.step import Arrays, Step, aligned_zeros
from snugrl.seeding import derive_seed

TICKS, STEPS, UPDATES, ACT, UPDATE, SAMPLE = range(6)
SHAPE = jax.ShapeDtypeStruct((6, 2), np.uint32)
Counters = UInt32[Array, "6 2"]


def training_counts(seed: int) -> NDArray[np.uint64]:
    return _counts(0, 0, 0, derive_seed(seed, "act"), derive_seed(seed, "update"), derive_seed(seed, "sample"))


def inference_counts(seed: int) -> NDArray[np.uint64]:
    """The counters of a trained policy: its own random stream, and a clock past the end of every schedule."""
    return _counts(0, 2**63, 0, derive_seed(seed, "eval act"), 0, 0)


def _counts(*values: int) -> NDArray[np.uint64]:
    counts: NDArray[np.uint64] = aligned_zeros((len(values),), "<u8")
    counts[:] = values
    return counts


def as_words(counts: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """A view, which follows `counts` as it changes."""
    return counts.view("<u4").reshape(-1, 2)


def as_counts(words: Any) -> NDArray[np.uint64]:
    return np.array(words, "<u4").reshape(-1).view("<u8")


def increment(counters: Counters, row: int, amount: Any) -> Counters:
    """The counters with `amount` added to one row."""
    # As arithmetic on the whole array, it is one kernel. Setting a row would be a copy and a scatter.
    added, low = jnp.where(jnp.arange(len(counters)) == row, jnp.asarray(amount, jnp.uint32), 0), counters[:, 0]
    return jnp.stack([low + added, counters[:, 1] + (low + added < low)], 1)


def read_clock(counters: Counters) -> Clock:
    low, high = counters[STEPS].astype(jnp.float32)
    return Clock(high * 2.0**32 + low, counters[UPDATES, 0])


def stream_key(counters: Counters, stream: int) -> PRNGKeyArray:
    """This tick's or this update's key. Distinct Threefry keys are independent, so no hashing is spent on it."""
    key: PRNGKeyArray = jax.random.wrap_key_data(counters[stream] ^ counters[TICKS if stream == ACT else UPDATES])
    return key


def act_at(
    algorithm: Algorithm, weights: Any, carry: Any, step: Step, counters: Counters, *, greedy: bool
) -> tuple[Any, Arrays, Arrays]:
    """The algorithm's `act`, at the clock and with the key that `counters` give."""
    return algorithm.act(weights, carry, step, read_clock(counters), stream_key(counters, ACT), greedy)


def act_by_env(
    algorithm: Algorithm, weights: Any, carry: Any, step: Step, counters: Counters, first: Any
) -> tuple[Any, Arrays, Arrays]:
    """`act_at` with a key for each env, so that actions do not depend on how envs are split among actors."""

    def one(env: Array, inputs: Any) -> Any:
        key = jax.random.fold_in(stream_key(counters, ACT), env)
        carry, step = jax.tree.map(lambda x: x[None], inputs)
        return jax.tree.map(lambda x: x[0], algorithm.act(weights, carry, step, read_clock(counters), key, False))

    return jax.vmap(one)(first + jnp.arange(len(step.last)), (carry, step))  # type: ignore[no-any-return]
