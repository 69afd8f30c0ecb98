"""Replay for your own training loop: NumPy in and out, with no JAX. Only `Buffer` and `Batch` are public."""

from snugrl.replay.buffer import Batch, Buffer

__all__ = ["Batch", "Buffer"]
