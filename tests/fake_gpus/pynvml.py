"""NVML for cards of 8 GiB that are not there. FAKE_GPUS lists the MiB that each has free."""

import os
from pathlib import Path
from types import SimpleNamespace

FREE = [int(size) * 2**20 for size in os.environ["FAKE_GPUS"].split(",")]
UUIDS = [f"GPU-{index + 1:08d}-0000-0000-0000-000000000000" for index in range(len(FREE))]


class NVMLError(Exception):
    pass


def _users(index):
    """The process in the file that FAKE_GPU_USERS names holds some of the second card."""
    path = Path(os.environ.get("FAKE_GPU_USERS", "/none"))
    if index != 1 or not path.exists() or not (pid := path.read_text()):
        return []
    path.with_suffix(".read").touch()
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=257 * 2**20)]


def __getattr__(name):
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "999.1",
        "nvmlSystemGetCudaDriverVersion": lambda: 13020,
        "nvmlDeviceGetCount": lambda: len(FREE),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMaxMigDeviceCount": lambda index: 0,
        "nvmlDeviceGetUUID": lambda index: UUIDS[index],
        "nvmlDeviceGetComputeRunningProcesses": _users,
        "nvmlDeviceGetGraphicsRunningProcesses": lambda index: [],
        "nvmlDeviceGetUtilizationRates": lambda index: SimpleNamespace(gpu=3),
        "nvmlDeviceGetName": lambda index: "Fake",
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(total=8 * 2**30, free=FREE[index]),
    }
    if name not in calls:
        raise AttributeError(name)
    return calls[name]
