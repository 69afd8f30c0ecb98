"""What this process may really use: cores, memory, /dev/shm, disk and GPUs."""

from snugrl.machine.gpus import choose_gpus, jax_has_cuda
from snugrl.machine.limits import inspect_machine
from snugrl.machine.records import Gpu, Limit, Machine

__all__ = ["Gpu", "Limit", "Machine", "choose_gpus", "inspect_machine", "jax_has_cuda"]
