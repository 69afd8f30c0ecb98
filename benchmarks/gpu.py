"""Times each workload on this machine's CPU and on its GPU.

    python benchmarks/gpu.py [ROW ...] [--only COLUMN,...]

The GPU has four columns: as snugrl uses it, without the deterministic kernels, with matrix products in full float32
in place of TensorFloat-32, and with net.precision=bfloat16.

Every cell is an `Agent` in a process of its own. They all compile and warm up at once, and are then timed one at a
time. A figure is the median of three turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

from speed import WORKLOADS

import snugrl
from snugrl.config.validation import parse_assignments

PPO = "algo.rollout_steps=128 algo.epochs=4 algo.minibatches=4"
BREAKOUT = "ppo gymnax/Breakout-MinAtar net.cnn=true net.hidden=[128]"
MLP = "net.cnn=false net.activation=relu net.hidden=[64,64] algo.epochs=4"
# The workload, and the steps that take it past its first update.
ROWS = {
    "ppo": (WORKLOADS["ppo"], 1024),
    "dqn": (WORKLOADS["dqn"], 1100),
    "sac": (WORKLOADS["sac"] + " replay.capacity=100k", 150),
    "pong": (WORKLOADS["pong"], 480),
    "qmix": (WORKLOADS["qmix"], 11_000),
    "selfplay": (WORKLOADS["selfplay"], 4000),
    "ppo-fused-8": (f"ppo gymnax/CartPole-v1 net.hidden=[64,64] envs=8 {PPO}", 1024),
    "ppo-fused-128": (f"ppo gymnax/CartPole-v1 net.hidden=[64,64] envs=128 {PPO}", 16_384),
    "ppo-fused-2048": (f"ppo gymnax/CartPole-v1 net.hidden=[64,64] envs=2048 {PPO}", 262_144),
    "ppo-breakout": (f"{BREAKOUT} envs=256 {PPO}", 32_768),
    "breakout-mlp": (f"ppo gymnax/Breakout-MinAtar {MLP} envs=64 algo.rollout_steps=128 algo.minibatches=8", 8192),
    "dqn-fused": (WORKLOADS["fused-dqn"], 1100),
    "dreamer": ("dreamer Pendulum-v1 envs=1 algo.learning_starts=1100 replay.capacity=100k", 1104),
}
COLUMNS = {
    "cpu": ("device=cpu", {}),
    "gpu": ("device=gpu", {}),
    "nondeterministic": ("device=gpu", {"XLA_FLAGS": "--xla_gpu_deterministic_ops=false"}),
    "float32": ("device=gpu", {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}),
    "bfloat16": ("device=gpu net.precision=bfloat16", {}),
}
TURN_SECONDS = 0.4


def time_turn(agent: snugrl.Agent, steps: int) -> tuple[int, float]:
    before, start = agent.steps, time.perf_counter()
    agent.learn(steps)
    return agent.steps - before, time.perf_counter() - start


def serve(row: str, settings: str) -> None:
    """Says when it has warmed up, waits for a line, and prints its rate."""
    answers, sys.stdout = sys.stdout, sys.stderr  # Some env libraries print.
    workload, warm_up = ROWS[row]
    algo, env, *words = f"{workload} preset=none steps=1e9 workers=0 eval.episodes=0 {settings}".split()
    with snugrl.Agent(algo, env, **parse_assignments(words)) as agent:
        agent.learn(warm_up)
        print("ready", file=answers, flush=True)
        input()
        steps = 4
        while (turn := time_turn(agent, steps))[1] < TURN_SECONDS:
            steps = 2 * turn[0]
        turns = [turn, time_turn(agent, turn[0]), time_turn(agent, turn[0])]
        print(statistics.median(steps / seconds for steps, seconds in turns), file=answers, flush=True)


def start_cell(row: str, settings: str, variables: dict[str, str]) -> subprocess.Popen:
    command = [sys.executable, __file__, "--serve", row, settings]
    return subprocess.Popen(
        command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--only", default=",".join(COLUMNS), help="columns, out of %(default)s")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve)
        return 0
    rows, columns = arguments.rows or list(ROWS), arguments.only.split(",")
    if unknown := set(rows) - set(ROWS) | set(columns) - set(COLUMNS):
        parser.error(f"there is no row or column {', '.join(sorted(unknown))}")

    cells = {(row, column): start_cell(row, *COLUMNS[column]) for row in rows for column in columns}
    ready = {key for key, cell in cells.items() if cell.stdout.readline() == "ready\n"}
    print(f"| steps a second | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}", flush=True)
    for row in rows:
        rates = [cells[row, column].communicate("\n")[0] if (row, column) in ready else "" for column in columns]
        shown = (f"{float(rate):,.0f}" if rate else "failed" for rate in rates)
        print(f"| {row} | {' | '.join(shown)} |", flush=True)
    return int(any(cell.wait() for cell in cells.values()))


if __name__ == "__main__":
    sys.exit(main())
