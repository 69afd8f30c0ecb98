"""Times what logging the numbers in `info` costs PPO, and holds it to its target.

    python benchmarks/info.py

Two agents have the PPO workload of speed.py, and only one's env reports numbers. Whole runs differ by more than the
target, so the agents take many short turns, and the figure is the median ratio of two neighbouring turns. The learning
rate is nearly zero: episodes stay short, and it is at an episode's end that `info` is read.
"""

import statistics
import sys
import time
from pathlib import Path

import snugrl

ENV = f"{Path(__file__).with_name('envs.py')}:Informative"
WORKLOAD = {
    "preset": "none",
    "envs": 8,
    "workers": 0,
    "algo": {"batch_size": 256, "lr": 1e-12},
    "eval": {"episodes": 0},
}
TURNS, TURN_STEPS = 200, 4096
TARGET = 0.03


def time_turn(agent: snugrl.Agent) -> float:
    start = time.perf_counter()
    agent.learn(TURN_STEPS)
    return time.perf_counter() - start


def main() -> int:
    settings = WORKLOAD | {"steps": 2 * TURNS * TURN_STEPS, "log_every": TURN_STEPS}
    with (
        snugrl.Agent("ppo", ENV, env_args={"report": False}, **settings) as plain,
        snugrl.Agent("ppo", ENV, env_args={"report": True}, **settings) as logging,
    ):
        costs = []
        for turn in range(TURNS):
            seconds = {agent: time_turn(agent) for agent in ((plain, logging) if turn % 2 else (logging, plain))}
            costs.append(seconds[logging] / seconds[plain] - 1)
        if "info/number7" not in logging.metrics[-1]:
            sys.exit("info.py: the numbers were not logged")
    low, cost, high = statistics.quantiles(costs)
    print(f"Logging info costs {cost:.1%} (quartiles {low:.1%} and {high:.1%}). The target is under {TARGET:.0%}.")
    return int(cost >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
