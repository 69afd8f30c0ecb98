"""Derives every random stream from (seed, role, indices), so that no two overlap."""

from __future__ import annotations

import hashlib
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Role = Literal[
    "init",
    "act",
    "update",
    "sample",
    "env",
    "eval act",
    "eval env",
    "probe",
    "opponent",
    "snapshot",
    "opponent act",
    "trial",
    "exploit",
    "record",
]


def derive_seed(seed: int, role: Role, *indices: int) -> int:
    """A 64-bit seed for one stream."""
    return int.from_bytes(hashlib.blake2b(repr((seed, role, indices)).encode(), digest_size=8).digest(), "little")


def reset_seed(seed: int, role: Role, env: int, episode: int) -> int:
    """The seed of one episode. It has 31 bits, because simulators hand it on to C ints."""
    return derive_seed(seed, role, env, episode) >> 33


def held_out_seed(seed: int) -> int:
    """The seed for held-out episodes: no evaluation during training has selected a policy on them."""
    return seed + 2**40  # Past every seed that a run can have.


def key_words(seed: int, role: Role, *indices: int) -> NDArray[np.uint32]:
    """The two words of a JAX random key."""
    return np.array([derive_seed(seed, role, *indices)], "<u8").view("<u4")
