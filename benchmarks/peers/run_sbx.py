"""Trains SBX on a benchmark workload."""

import jax
import sbx
from common import arguments, tune_torch
from run_sb3 import train

if __name__ == "__main__":
    # SBX waits for every small call's result, so handing the call to another thread only adds delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Its buffers are SB3's, which go through PyTorch.
    tune_torch()
    train(sbx, arguments("ppo", "dqn", "sac"))
