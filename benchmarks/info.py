"""Times what logging the numbers in `info` costs PPO, and holds it to its target.

    python benchmarks/info.py

Two agents have the PPO workload of speed.py, and only one's env reports numbers. Whole runs differ by more than the
target, so the agents take many short turns, and a figure is the median ratio of two neighbouring turns. `info` is read
at an episode's end, so a second row keeps the episodes short, with a learning rate of nearly zero.
"""

import statistics
import sys
import time
from pathlib import Path

import snugrl

ENV = f"{Path(__file__).with_name('envs.py')}:Informative"
WORKLOAD = {"preset": "none", "envs": 8, "workers": 0, "eval": {"episodes": 0}}
ROWS = {"ppo": ({}, 150), "short episodes": ({"lr": 1e-12}, 200)}
TURN_STEPS = 4096
TARGET = 0.03


def time_turn(agent: snugrl.Agent) -> float:
    start = time.perf_counter()
    agent.learn(TURN_STEPS)
    return time.perf_counter() - start


def measure(algo: dict, turns: int) -> list[float]:
    """For each pair of turns, the share of time that logging adds."""
    settings = WORKLOAD | {
        "algo": {"batch_size": 256, **algo},
        "steps": 2 * turns * TURN_STEPS,
        "log_every": TURN_STEPS,
    }
    with (
        snugrl.Agent("ppo", ENV, env_args={"report": False}, **settings) as plain,
        snugrl.Agent("ppo", ENV, env_args={"report": True}, **settings) as logging,
    ):
        costs = []
        for turn in range(turns):
            seconds = {agent: time_turn(agent) for agent in ((plain, logging) if turn % 2 else (logging, plain))}
            costs.append(seconds[logging] / seconds[plain] - 1)
        if "info/number7" not in logging.metrics[-1]:
            sys.exit("info.py: the numbers were not logged")
    return costs


def main() -> int:
    rows = {name: statistics.quantiles(measure(*row)) for name, row in ROWS.items()}
    for name, (low, cost, high) in rows.items():
        print(f"{name}: info costs {cost:.1%} (quartiles {low:.1%} and {high:.1%}). The target is under {TARGET:.0%}.")
    return int(any(cost >= TARGET for _, cost, _ in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
