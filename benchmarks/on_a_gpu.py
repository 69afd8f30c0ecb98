"""Runs all that needs a real GPU, and says how long each part took: `make gpu`.

The tests and the memory rows mostly compile, so they run side by side. The speeds then have the machine to themselves.
The first run also installs the peers. JAXMARL_CHECKOUT is as for speed.py.
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MEMORY_ROWS = "ppo", "ppo-workers", "ppo-fused", "dqn-fused", "sac", "mappo-separate"
TOGETHER = ["-m pytest -q -m gpu -n 4", *(f"benchmarks/memory.py --gpu {row}" for row in MEMORY_ROWS)]
ALONE = ["benchmarks/gpu.py --only cpu,gpu,bfloat16", "benchmarks/speed.py --gpu --repeats 1"]


def run(arguments: str) -> bool:
    began = time.monotonic()
    done = subprocess.run([sys.executable, *arguments.split()], cwd=ROOT, capture_output=True, text=True)
    outcome = f"exit {done.returncode}, {time.monotonic() - began:.0f} s"
    print(f"## python {arguments} ({outcome})\n{done.stdout}{done.stderr * bool(done.returncode)}", flush=True)
    return not done.returncode


def main() -> int:
    began = time.monotonic()
    # Or every test would skip, and pass.
    if not run("-m snugrl plan ppo CartPole-v1 device=gpu"):
        return 2
    with ThreadPoolExecutor(len(TOGETHER)) as threads:
        passed = list(threads.map(run, TOGETHER))
    passed += map(run, ALONE)
    print(f"{sum(passed)} of {len(passed)} parts passed, in {(time.monotonic() - began) / 60:.1f} minutes.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
