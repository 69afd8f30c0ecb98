"""Times PPO on MinAtar's Breakout with one learner and with two, on the CPU.

    python benchmarks/learners.py

Each cell is an `Agent` in a process of its own. They take turns, and a ratio is the median over three such rounds.
"""

import statistics
import sys

from gpu import start_cell

NETWORKS = {"the preset's MLP": "breakout-mlp", "a CNN": "ppo-breakout"}
CHOICES = "learners=1 threads=1", "learners=1", "learners=2"
TARGET = 1.3


def main() -> int:
    table, missed = [f"| network | {' | '.join(CHOICES)} | 2 against 1 |\n|{' --- |' * 5}"], False
    for name, row in NETWORKS.items():
        rounds = []
        for _ in range(3):
            cells = [start_cell(row, f"device=cpu {choice}", {}) for choice in CHOICES]
            if [cell.stdout.readline() for cell in cells] != ["ready\n"] * len(cells):
                return 2
            rounds.append([float(cell.communicate("\n")[0]) for cell in cells])
        ratio = statistics.median(two / one for _, one, two in rounds)
        missed |= ratio < TARGET
        rates = " | ".join(f"{statistics.median(column):,.0f}" for column in zip(*rounds, strict=True))
        table.append(f"| {name} | {rates} | {ratio:.2f} |")
    print("\n".join(table))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
