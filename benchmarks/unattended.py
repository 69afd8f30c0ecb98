"""Plants leaks, delays and kills in real runs, and checks what the supervisor reports and does.

    python benchmarks/unattended.py [ROW ...]

Memory is the summed PSS of the command's process tree, read from outside about 20 times a second.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from memory import ENVS, MIB, tree_pss

TROUBLES = Path(__file__).with_name("troubles.py")
BUDGET = 1536 * MIB
PPO = "preset=none eval.episodes=0"
LEAK_LINE = next(n for n, line in enumerate(TROUBLES.read_text().splitlines(), 1) if line.endswith("# The leak."))


def start(arguments: str, out: Path) -> subprocess.Popen:
    command, *rest = arguments.split()
    words = [sys.executable, "-m", "snugrl", command, "--out", str(out), "--json", *rest]
    return subprocess.Popen(words, stdout=out.with_suffix(".json").open("w"), stderr=out.with_suffix(".log").open("w"))


def result_of(process: subprocess.Popen, out: Path) -> dict:
    return json.loads(out.with_suffix(".json").read_text()) | {"exit": process.returncode}


def run(arguments: str, out: Path, *, measure: bool = False) -> dict:
    process, peak = start(arguments, out), 0
    root = psutil.Process(process.pid)
    while measure and process.poll() is None:
        peak = max(peak, tree_pss(root))
        time.sleep(0.05)
    process.wait()
    return result_of(process, out) | {"peak": peak}


def steps_of(out: Path) -> list[int]:
    return [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def leak(settings: str, source: str, line: bool, out: Path) -> tuple[bool, str]:
    done = run(
        f"train ppo {TROUBLES}:Leaky {PPO} memory={BUDGET}B max_restarts=0 log_every=100 {settings}", out, measure=True
    )
    leaks, steps = [each for each in done["findings"] if each["kind"] == "leak"], steps_of(out)
    named = bool(leaks) and {each["source"] for each in leaks} == {source}
    named &= line == any(f"troubles.py:{LEAK_LINE}" in each["message"] for each in leaks[:1])
    passed = (
        done["exit"] == 0 and named and done["restarts"] > 0 and done["peak"] <= BUDGET and steps == sorted(set(steps))
    )
    return (
        passed,
        f"exit {done['exit']}, {done['restarts']} restarts, peak {done['peak'] / MIB:,.0f} MiB. "
        f"{leaks[:1] and leaks[0]['message']}",
    )


def too_fast(out: Path) -> tuple[bool, str]:
    done = run(f"train ppo {TROUBLES}:Leaky {PPO} memory={BUDGET}B workers=0 env_args.rate=500", out, measure=True)
    passed = done["exit"] == 4 and done["code"] == "env_leak" and "pid" in done["error"]
    return passed, f"exit {done['exit']}, peak {done['peak'] / MIB:,.0f} MiB. {done['error']}"


HEALTHY = (
    "ppo CartPole-v1 steps=500k eval.every=50k checkpoint_every=50k",
    "impala CartPole-v1 steps=200k workers=2",
    f"dqn {ENVS}:Pixels envs=8 net.hidden=[64] steps=30k replay.capacity=30k algo.updates_per_step=0.005",
    "rainbow ALE/Enduro-v5 steps=30k replay.storage=memory algo.updates_per_step=0.002 eval.episodes=0",
    "r2d2 gymnax/Breakout-MinAtar envs=64 steps=200k replay.capacity=200k algo.updates_per_step=0.002",
    "sac HalfCheetah-v5 envs=8 steps=100k algo.updates_per_step=0.01",
    "qmix pettingzoo/mpe/simple_spread-v4 steps=150k",
    "ppo rlcard/leduc-holdem steps=60k net.hidden=[512,512] selfplay.opponents=pool selfplay.pool_size=100",
)


def healthy(out: Path) -> tuple[bool, str]:
    runs = [run(f"train {each}", out.with_name(f"run-{n}")) for n, each in enumerate(HEALTHY)]
    found = [
        (each, done.get("error"), done["findings"])
        for each, done in zip(HEALTHY, runs, strict=True)
        if done["exit"] or done["findings"]
    ]
    return not found, str(found or f"no false alarm in {len(runs)} runs")


def cost(out: Path) -> tuple[bool, str]:
    """Runs differ by more than 2%, so it also gives the parent's CPU time, which bounds the loss."""
    rates, shares = {True: [], False: []}, []
    for turn in range(10):
        supervised, folder = turn % 2 == 0, out.with_name(f"run-{turn}")
        process = start(f"train ppo CartPole-v1 {PPO} steps=400k workers=0 supervise={supervised}", folder)
        cpu_times = []
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                if supervised and 5 < len(steps_of(folder)) < 95:
                    cpu_times.append((time.monotonic(), sum(psutil.Process(process.pid).cpu_times()[:2])))
            time.sleep(0.5)
        rates[supervised].append(result_of(process, folder)["steps_per_second"])
        shares += [(cpu_times[-1][1] - cpu_times[0][1]) / (cpu_times[-1][0] - cpu_times[0][0])] if cpu_times else []
    ratio, share = statistics.median(rates[True]) / statistics.median(rates[False]), statistics.median(shares)
    spread = f"{min(rates[True] + rates[False]):,.0f} to {max(rates[True] + rates[False]):,.0f} steps/s"
    return ratio > 0.98, f"{ratio:.3f} of the unsupervised rate (runs {spread}); the parent takes {share:.1%} of a core"


def verdicts(out: Path) -> tuple[bool, str]:
    planted = {
        "env": f"{ENVS}:Burning steps=8k workers=0",
        "learner": "CartPole-v1 steps=20k algo.epochs=400",
        "logging": f"CartPole-v1 steps=50k log_every=1k loggers={TROUBLES}:slow_logger",
    }
    runs = {part: run(f"train ppo {each} {PPO}", out.with_name(part)) for part, each in planted.items()}
    return all(done["bottleneck"] == part for part, done in runs.items()), " ".join(
        done["verdict"]["message"] for done in runs.values()
    )


def predicted_gain(env: str, out: Path) -> tuple[bool, str]:
    before = run(f"train ppo {env} {PPO} steps=8k workers=0", out)
    verdict = before["verdict"]
    after = run(f"train ppo {env} {PPO} steps=8k {' '.join(verdict['changes'])}", out.with_name("after"))
    gain = after["steps_per_second"] / before["steps_per_second"]
    return bool(verdict["changes"]) and abs(
        gain / verdict["gain"] - 1
    ) <= 0.25, f"{verdict['message']} Measured: {gain:.2f}."


def soak(out: Path, kills: int = 50) -> tuple[bool, str]:
    settings = f"train ppo {TROUBLES}:Leaky {PPO} env_args.rate=0 env_args.delay=0.001 workers=2"
    settings += " steps=60k log_every=1 algo.rollout_steps=32"
    unbroken, shared = run(settings, out.with_name("unbroken")), set(Path("/dev/shm").iterdir())
    process = start(f"{settings} checkpoint_every=500 max_restarts={kills}", out)
    rng, seen, killed, reached = random.Random(0), set(), [], 0
    while len(killed) < kills and process.poll() is None:
        time.sleep(rng.uniform(0, 0.5))
        with suppress(psutil.Error, OSError, ValueError, IndexError):
            tree = psutil.Process(process.pid).children(recursive=True)
            seen |= set(tree)
            if (step := steps_of(out)[-1]) > reached:  # So that each kill finds a run that has recovered from the last.
                role = rng.choice(["snugrl.runtime.trainer_main", "snugrl.runtime.processes.worker_main"])
                rng.choice([each for each in tree if role in each.cmdline()]).kill()
                killed.append(role)
                reached = step + 500
    process.wait()
    done = result_of(process, out)
    left = psutil.wait_procs(seen, 5)[1]
    left = [each for each in left if each.status() != psutil.STATUS_ZOMBIE] + list(
        set(Path("/dev/shm").iterdir()) - shared
    )
    same = done["seeds"] == unbroken["seeds"] and steps_of(out) == steps_of(out.with_name("unbroken"))
    return done["exit"] == 0 and len(killed) == kills and same and not left, (
        f"{killed.count('snugrl.runtime.trainer_main')} trainers and "
        f"{killed.count('snugrl.runtime.processes.worker_main')} workers killed, "
        f"{done['restarts']} restarts; rows and weights as unbroken: {same}; left behind: {left or 'nothing'}"
    )


ROWS = {
    "leak-env": partial(leak, "workers=0 steps=60k", "env", True),
    "leak-native": partial(leak, "workers=0 steps=60k env_args.native=true", "env", False),
    "leak-workers": partial(leak, "workers=2 steps=70k", "env", True),
    "leak-callback": partial(
        leak, f"workers=0 steps=60k env_args.rate=0 callbacks={TROUBLES}:LeakyCallback", "callback", True
    ),
    "leak-logger": partial(
        leak, f"workers=0 steps=60k env_args.rate=0 loggers={TROUBLES}:LeakyLogger", "logger", False
    ),
    "too-fast": too_fast,
    "healthy": healthy,
    "cost": cost,
    "verdicts": verdicts,
    "promise-busy": partial(predicted_gain, f"{ENVS}:Burning"),
    "promise-waiting": partial(predicted_gain, f"{TROUBLES}:Leaky env_args.rate=0"),
    "soak": soak,
}


def main(rows: dict, description: str) -> int:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; all by default")
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows or rows:
            (folder := (arguments.out or Path(scratch)) / name).mkdir(parents=True)
            passed, found = rows[name](folder / "run")
            failed |= not passed
            print(f"{name}: {'passed' if passed else 'FAILED'}: {found}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(ROWS, __doc__))
