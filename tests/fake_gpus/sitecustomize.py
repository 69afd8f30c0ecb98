"""Gives every process the cards of pynvml.py: a CUDA driver that lists them, and a CPU device that poses as one."""

import ctypes
import json
import os
import uuid
from pathlib import Path
from types import SimpleNamespace

from pynvml import UUIDS


class Driver:
    def cuInit(self, flags):
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(UUIDS)).split(",")
        cards = UUIDS[::-1] if os.environ.get("FAKE_CUDA_COUNTS_BACKWARDS") else UUIDS
        self.cards = [cards[int(name)] if name.isdecimal() else name for name in names if name]
        return 0 if self.cards else 100

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.cards)

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal

    def cuDeviceGetUuid(self, raw, device):
        raw.raw = uuid.UUID(self.cards[device.value][4:]).bytes


load = ctypes.CDLL
ctypes.CDLL = lambda name, *rest, **more: Driver() if name == "libcuda.so.1" else load(name, *rest, **more)

if os.environ.get("JAX_PLATFORMS") == "cuda,cpu":
    os.environ["JAX_PLATFORMS"] = "cpu"
    cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    os.environ["JAX_NUM_CPU_DEVICES"] = str(len(cards))
    import jax

    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    total = host if os.environ.get("FAKE_GPU_UNIFIED") else 8 * 2**30
    limit = int(float(os.environ["XLA_CLIENT_MEM_FRACTION"]) * total)
    card = SimpleNamespace(platform="gpu", device_kind="Fake", memory_stats=lambda: {"bytes_limit": limit})
    jax.devices = lambda: [card]
    if os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true":
        with Path(os.environ["FAKE_GPU_LOG"]).open("a") as log:
            for name in cards:
                print(json.dumps({"card": UUIDS.index(name), "limit": limit}), file=log)
