"""Runs self-play with two workers for half an hour, and checks that its memory stays flat and within the plan.

    python benchmarks/growth.py [--minutes N]

The peak is of the summed PSS of the command's process tree, read once a second. Growth leaves out the pages of files,
such as libraries, which the kernel drops and reads again as it likes. It is from the median of the run's second tenth,
by when the pool is full, to that of its last. The speed in those two is given too, and should be level.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from memory import MIB, tree_pss

RUN = (
    "ppo rlcard/leduc-holdem workers=2 steps=50M selfplay.opponents=[current,pool] selfplay.snapshot_every=2k "
    "selfplay.sampling=hardest log_every=2k eval.every=40k"
)
MAX_GROWTH = 0.01


def speeds(metrics: Path) -> tuple[float, float]:
    """Steps a second in the second and the last tenth of the rows."""
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    tenth = len(rows) // 10
    spans = (rows[tenth], rows[2 * tenth]), (rows[-tenth], rows[-1])
    return tuple((last["step"] - first["step"]) / (last["time"] - first["time"]) for first, last in spans)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    end, sizes, peak = time.monotonic() + 60 * parser.parse_args().minutes, [], 0
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "snugrl", "train", *RUN.split(), "--out", scratch, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        while time.monotonic() < end and process.poll() is None:
            root = psutil.Process(process.pid)
            sizes.append(tree_pss(root, "Pss_Anon") + tree_pss(root, "Pss_Shmem"))
            peak = max(peak, tree_pss(root))
            time.sleep(1)
        process.terminate()
        summary = json.loads(process.communicate()[0])
        snapshots = len(list(Path(scratch).glob("checkpoints/*/snapshots/pool-*")))
        early_speed, late_speed = speeds(Path(scratch, "metrics.jsonl"))
    if summary["status"] != "interrupted":
        sys.exit(f"The run ended early: {summary.get('error', summary['status'])}")
    tenth, planned = len(sizes) // 10, summary["memory"]["planned_bytes"]
    early, late = statistics.median(sizes[tenth : 2 * tenth]), statistics.median(sizes[-tenth:])
    print(
        f"{summary['steps']:,} steps and {snapshots:,} snapshots: {early / MIB:,.1f} MiB, then {late / MIB:,.1f} MiB "
        f"({late / early - 1:+.2%}). Peak {peak / MIB:,.0f} MiB, planned {planned / MIB:,.0f} MiB. "
        f"{early_speed:,.0f} steps a second, then {late_speed:,.0f}. "
        f"Findings: {[finding['kind'] for finding in summary['findings']] or 'none'}."
    )
    return int(late / early - 1 >= MAX_GROWTH or peak > planned or bool(summary["findings"]))


if __name__ == "__main__":
    sys.exit(main())
