"""Times PPO with each number of workers, and holds the scaling and `workers=auto` to their targets.

    python benchmarks/workers.py

All rows get the PPO workload of speed.py on two cores. The choices take turns, and a figure is the median of three.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import snugrl

BURNING = f"{Path(__file__).with_name('envs.py')}:Burning"
ENVS = {
    "8 CartPoles": ("CartPole-v1", 8, 200 * 1024),
    "32 CartPoles": ("CartPole-v1", 32, 256 * 1024),
    "128 CartPoles": ("CartPole-v1", 128, 1024 * 1024),
    "8 of 2 ms a step": (BURNING, 8, 8192),
}
WORKLOAD = {"preset": "none", "cores": 2, "algo": {"batch_size": 256}, "eval": {"episodes": 0}}
CHOICES = (0, 1, 2, "auto")
SCALING_TARGET, AUTO_TARGET = 1.7, 0.9


def measure(env: str, envs: int, steps: int, workers: int | str) -> tuple[float, int]:
    """The steps a second after the first fifth, and the workers that it used."""
    with tempfile.TemporaryDirectory() as scratch:
        run = snugrl.train("ppo", env, envs=envs, steps=steps, workers=workers, out=Path(scratch, "run"), **WORKLOAD)
        first, *_, last = (row for row in run.metrics if row["step"] >= steps / 5)
    return (last["step"] - first["step"]) / (last["time"] - first["time"]), run.summary["workers"]


def main() -> int:
    table = ["| envs | 0 workers | 1 | 2 | auto | auto chose | 2 against 0 | auto against the best |\n|" + " --- |" * 8]
    missed = False
    for name, (env, envs, steps) in ENVS.items():
        rounds = [{workers: measure(env, envs, steps, workers) for workers in CHOICES} for _ in range(3)]
        rates = {workers: statistics.median(each[workers][0] for each in rounds) for workers in CHOICES}
        scaling, auto = rates[2] / rates[0], rates["auto"] / max(rates[workers] for workers in CHOICES[:-1])
        missed |= auto < AUTO_TARGET or (env == BURNING and scaling < SCALING_TARGET)
        chose = ", ".join(str(each["auto"][1]) for each in rounds)
        cells = " | ".join(f"{rate:,.0f}" for rate in rates.values())
        table.append(f"| {name} | {cells} | {chose} | {scaling:.2f} | {auto:.2f} |")
    print("\n".join(table))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
