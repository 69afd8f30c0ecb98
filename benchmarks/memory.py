"""Compares the plan with the peak measured from outside, with the replay buffer full and the compile cache cold.

    python benchmarks/memory.py [ROW ...] [--gpu]

The peak is the largest summed PSS of the command's process tree, read about 50 times a second. Each row trains, then
resumes for a few more steps with the cache that the first run left. Both must hold: measured <= planned <= 1.2 x
measured + 100 MiB, and within any `memory` that the row sets.

With --gpu the rows train on a GPU, and what NVML says that the tree holds there must be within the plan as well.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from snugrl.config.units import parse_size

MIB = 2**20
ENVS = Path(__file__).with_name("envs.py")
TEN_SEEDS = (
    "seeds=10 replay.capacity=300k net.hidden=[256] algo.batch_size=32 algo.orderings=10 algo.mixer_hidden=[64,256] "
    "memory=4GiB algo.learning_starts=300k"
)
# algorithm, env, steps, other settings
ROWS = {
    "ppo": ("ppo", "CartPole-v1", 30_000, "preset=none envs=8 algo.rollout_steps=128 algo.batch_size=256"),
    "ppo-lstm": ("ppo", "CartPole-v1", 10_000, "net.recurrent=lstm net.hidden=[256]"),
    "ppo-pixels": ("ppo", f"{ENVS}:Pixels", 2_000, "net.hidden=[512] algo.epochs=1 eval.episodes=2"),
    "ppo-heavy-envs": ("ppo", f"{ENVS}:Heavy", 10_000, "workers=0 eval.every=5000 eval.episodes=4"),
    "ppo-fused": ("ppo", "gymnax/Breakout-MinAtar", 30_000, "seeds=2 net.cnn=true"),
    "ppo-workers": ("ppo", f"{ENVS}:Heavy", 10_000, "workers=4 eval.every=5000 eval.episodes=4"),
    "ppo-craftax": ("ppo", "craftax/Craftax-Classic-Symbolic-v1", 20_000, "envs=256 algo.rollout_steps=32"),
    "ppo-playground": ("ppo", "playground/CartpoleBalance", 200_000, "envs=2048 algo.rollout_steps=32"),
    "ppo-learners": ("ppo", "gymnax/Breakout-MinAtar", 30_000, "learners=2 net.cnn=true"),
    "impala": ("impala", "CartPole-v1", 30_000, "workers=2"),
    "impala-atari": ("impala", "ALE/Pong-v5", 4_000, "envs=8 workers=4 algo.lag=2 eval.episodes=2"),
    "dqn": ("dqn", "CartPole-v1", 10_000, "replay.capacity=10k"),
    "dqn-pixels": (
        "dqn",
        f"{ENVS}:Pixels",
        40_400,
        "envs=8 net.hidden=[512] algo.batch_size=32 replay.capacity=40k algo.learning_starts=40k eval.episodes=2",
    ),
    "dqn-fused": (
        "dqn",
        "gymnax/Breakout-MinAtar",
        402_000,
        "envs=64 seeds=2 replay.capacity=400k algo.learning_starts=400k algo.updates_per_step=0.015625",
    ),
    "dqn-learners": (
        "dqn",
        "gymnax/Breakout-MinAtar",
        402_000,
        "envs=64 learners=2 replay.capacity=400k algo.learning_starts=400k algo.updates_per_step=0.015625",
    ),
    "dqn-pong": ("dqn", "ALE/Pong-v5", 1_002_000, "replay.capacity=1e6 memory=2GiB algo.learning_starts=1M"),
    "dqn-spill": (
        "dqn",
        f"{ENVS}:Pixels",
        100_400,
        "envs=8 net.hidden=[512] algo.batch_size=32 replay.capacity=100k algo.learning_starts=100k memory=1GiB",
    ),
    "rainbow-atari": ("rainbow", "ALE/Seaquest-v5", 20_200, "replay.capacity=20k algo.learning_starts=20k"),
    "r2d2-atari": (
        "r2d2",
        "ALE/Breakout-v5",
        21_000,
        "envs=8 algo.batch_size=8 replay.capacity=20k algo.learning_starts=20k replay.storage=compressed",
    ),
    "r2d2-fused": (
        "r2d2",
        "gymnax/Breakout-MinAtar",
        202_000,
        "envs=64 replay.capacity=200k algo.learning_starts=200k algo.updates_per_step=0.015625",
    ),
    "sac": ("sac", "HalfCheetah-v5", 100_400, "envs=8 replay.capacity=100k algo.learning_starts=100k"),
    "tqc": ("tqc", "HalfCheetah-v5", 100_400, "envs=8 replay.capacity=100k algo.learning_starts=100k"),
    "pqn": ("pqn", "gymnax/Breakout-MinAtar", 100_000, "envs=128"),
    "td3-fused": ("td3", "gymnax/Pendulum-v1", 5_000_000, "envs=1000 replay.capacity=5M algo.updates_per_step=0.001"),
    "ddpg": ("ddpg", "Pendulum-v1", 3_000, "replay.capacity=3k"),
    "dreamer-atari": (
        "dreamer",
        "ALE/Pong-v5",
        10_600,
        "memory=4GiB replay.capacity=10k algo.learning_starts=10k algo.updates_per_step=0.002",
    ),
    # The buffer is full by about 293,000 steps, since an episode's last observation is a row too.
    "shaq-smax": ("shaq", "smax/2s3z", 295_000, TEN_SEEDS),
    "qmix-smax": ("qmix", "smax/2s3z", 295_000, TEN_SEEDS),
    "mappo-smax": ("mappo", "smax/2s3z", 50_000, "seeds=2"),
    "mappo-separate": ("mappo", "smax/2s3z", 50_000, "policies=separate"),
    "qmix-roles": ("qmix", "pettingzoo/mpe/simple_speaker_listener-v4", 11_000, "replay.capacity=10k workers=0"),
    "ppo-against-dqn": (
        "ippo",
        "jaxmarl/MPE_simple_tag_v3",
        410_000,
        "policies.adversary.net.hidden=[256,256] policies.agent.algo=dqn policies.agent.algo.learning_starts=400k "
        "policies.agent.replay.capacity=400k selfplay.opponents=[current,pool] algo.epochs=1",
    ),
    "vdn-host": ("vdn", "pettingzoo/mpe/simple_spread-v4", 11_000, "replay.capacity=10k workers=0"),
    # Past policies are read when they are drawn, so the games must be short for the pool to fill.
    "ppo-selfplay": (
        "ppo",
        "openspiel/leduc_poker",
        30_000,
        "workers=0 envs=16 selfplay.opponents=pool net.hidden=[256,256]",
    ),
}
PPO_MAX_BYTES = 450 * MIB


def tree_pss(root: psutil.Process, field: str = "Pss") -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(OSError, StopIteration):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                total += 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
    return total


def tree_gpu_bytes(root: psutil.Process) -> int:
    with suppress(psutil.Error):
        pids = {process.pid for process in root.children(recursive=True)}
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        users = (user for handle in gpus for user in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        return sum(user.usedGpuMemory for user in users if user.pid in pids)
    return 0


def measure(arguments: list[str], scratch: Path, gpu: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """The measured and the planned peak of one command, on the host and on the GPU."""
    command = [sys.executable, "-m", "snugrl", *arguments, f"device={'gpu' if gpu else 'cpu'}", "--json"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(scratch / "cache")}
    with (scratch / "answer").open("w+") as answer:
        process = subprocess.Popen(command, stdout=answer, stderr=subprocess.DEVNULL, env=environment)
        root, peak, gpu_peak = psutil.Process(process.pid), 0, 0
        while process.poll() is None:
            peak, gpu_peak = max(peak, tree_pss(root)), max(gpu_peak, tree_gpu_bytes(root) if gpu else 0)
            time.sleep(0.02)
        answer.seek(0)
        summary = json.load(answer)
    if process.returncode:
        sys.exit(summary["error"])
    gpus = json.loads((scratch / "run" / "plan.json").read_text())["gpus"]
    return (peak, summary["memory"]["planned_bytes"]), (gpu_peak, sum(each["planned_bytes"] for each in gpus))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--gpu", action="store_true", help="train on a GPU, and measure its memory too")
    arguments = parser.parse_args()
    names, gpu = arguments.rows or list(ROWS), arguments.gpu
    if gpu:
        pynvml.nvmlInit()
    if unknown := set(names) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")

    print("| row | train: measured | planned | resume: measured | planned | holds |\n|" + " --- |" * 6, flush=True)
    missed = False
    for name in names:
        algo, env, steps, settings = ROWS[name]
        with tempfile.TemporaryDirectory() as scratch:
            run = f"{scratch}/run"
            train = ["train", algo, env, f"steps={steps}", *settings.split(), "eval.max_steps=200", "--out", run]
            first = measure(train, Path(scratch), gpu)
            # A run ends on a whole round, which may lie thousands of steps past its total.
            steps_done = max(seed["steps"] for seed in json.loads(Path(run, "summary.json").read_text())["seeds"])
            second = measure(["resume", run, f"steps={steps_done + 1000}"], Path(scratch), gpu)
            peaks, gpu_peaks = zip(first, second, strict=True)
        holds = all(measured <= planned <= 1.2 * measured + 100 * MIB for measured, planned in peaks)
        budgets = [parse_size(word.partition("=")[2]) for word in settings.split() if word.startswith("memory=")]
        holds &= all(measured <= budget for measured, _ in peaks for budget in budgets)
        holds &= name != "ppo" or gpu or peaks[0][0] <= PPO_MAX_BYTES
        lines = {name: (peaks, holds)}
        if gpu:
            lines[f"{name}, GPU"] = gpu_peaks, all(0 < measured <= planned for measured, planned in gpu_peaks)
        for title, (pairs, passed) in lines.items():
            missed |= not passed
            cells = " | ".join(f"{size / MIB:,.0f} MiB" for pair in pairs for size in pair)
            print(f"| {title} | {cells} | {'yes' if passed else '**no**'} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
