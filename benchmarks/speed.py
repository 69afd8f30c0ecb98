"""Times snugrl against Stable-Baselines3, SBX, RLlib, JaxMARL and Rejax on the same workloads, and checks its targets.

JaxMARL's baselines are not in its package. For the qmix row, JAXMARL_CHECKOUT names a checkout of its repository.
"""

import argparse
import compileall
import contextlib
import importlib.util
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

HERE = Path(__file__).resolve().parent
OFFLINE = HERE / "offline"

NAMES = {"snugrl": "snugrl", "sb3": "SB3", "sbx": "SBX", "rllib": "RLlib", "jaxmarl": "JaxMARL", "rejax": "Rejax"}
ROWS = {
    "ppo": ["snugrl", "sb3", "sbx", "rllib"],
    "dqn": ["snugrl", "sb3", "sbx"],
    "sac": ["snugrl", "sb3", "sbx"],
    "pong": ["snugrl", "sb3"],
    "qmix": ["snugrl", "jaxmarl"],
    "selfplay": ["snugrl", "rllib"],
    "fused-ppo": ["snugrl", "rejax"],
    "fused-dqn": ["snugrl", "rejax"],
    "fused-sac": ["snugrl", "rejax"],
    "startup": ["snugrl", "sb3", "sbx", "rllib"],
}
STEPS = {"ppo": 100 * 1024, "dqn": 10_000, "sac": 2000, "pong": 4000, "qmix": 1000 * 208, "startup": 2 * 1024}
STEPS |= {"selfplay": 200_000, "fused-ppo": 1000 * 1024, "fused-dqn": 100_000, "fused-sac": 10_000}
GPU_ROWS = "qmix", "fused-ppo", "fused-dqn", "fused-sac"
RLLIB_STEPS = 15 * 1024
OFFLINE_PEERS = {"rllib", "jaxmarl"}  # They import Ray and W&B.
WARM_UP = 0.2
DEADLINE_SECONDS = 600
PLAIN_DQN = (
    "algo.updates_per_step=0.25 algo.double=false algo.dueling=false algo.n_step=1 algo.exploration_fraction=0.1 "
    "algo.epsilon_end=0.05 replay.capacity=100k"
)
# target_every counts updates: 125 of them are the peers' 500 steps.
WORKLOADS = {
    "ppo": "ppo CartPole-v1 net.hidden=[64,64] envs=8 algo.rollout_steps=128 algo.epochs=4 algo.batch_size=256",
    "dqn": f"dqn CartPole-v1 net.hidden=[64,64] envs=1 {PLAIN_DQN} algo.batch_size=128 algo.learning_starts=1000 "
    "algo.target_every=125",
    "sac": "sac Pendulum-v1 net.hidden=[256,256] envs=1 algo.batch_size=256 algo.updates_per_step=1 "
    "algo.learning_starts=100",
    "pong": f"dqn ALE/Pong-v5 net.hidden=[512] envs=8 {PLAIN_DQN} algo.batch_size=32 algo.learning_starts=400 "
    "algo.target_every=125 algo.lr=1e-4 algo.clip_reward=1 replay.storage=compressed",
    # An episode has 26 steps and 27 rows, so that is one update for each 8 x 26 steps, and 5,000 episodes of replay.
    "qmix": "qmix jaxmarl/MPE_simple_spread_v3 net.hidden=[64] net.recurrent=gru envs=8 algo.batch_size=32 "
    f"algo.mixer_hidden=[32,128] algo.updates_per_step={1 / 216} algo.learning_starts=10k replay.capacity=135k",
    "selfplay": "ppo openspiel/leduc_poker net.hidden=[64,64] envs=64 algo.rollout_steps=32 algo.epochs=4 "
    "algo.batch_size=512 selfplay.opponents=[current,pool] selfplay.snapshot_every=10k",
    "fused-sac": "sac gymnax/Pendulum-v1 net.hidden=[64,64] envs=1 algo.batch_size=100 algo.updates_per_step=1 "
    "algo.learning_starts=100 replay.capacity=100k",
}
WORKLOADS["fused-ppo"] = WORKLOADS["ppo"].replace("CartPole", "gymnax/CartPole")
WORKLOADS["fused-dqn"] = WORKLOADS["dqn"].replace("CartPole", "gymnax/CartPole").replace("envs=1", "envs=4")

Samples = dict[str, dict[str, list[float]]]  # line of the table -> contender -> a figure per repeat


class Line(NamedTuple):
    title: str
    against: str | None  # the peer that the target names, or None for the best one
    target: str
    bound: float


LINES = {
    "ppo": Line("PPO, steps/s", None, "at least 4x the best", 4),
    "dqn": Line("DQN, steps/s", None, "at least 5x the best", 5),
    "sac": Line("SAC, steps/s", None, "at least 1.4x the best", 1.4),
    "pong": Line("DQN on Pong, steps/s", None, "at least 1.5x", 1.5),
    "qmix": Line("QMIX, steps/s", None, "at least 1.6x", 1.6),
    "selfplay": Line("self-play on Leduc, learner's moves/s", None, "at least 10x", 10),
    "fused-ppo": Line("fused PPO, steps/s", None, "at least 1.5x", 1.5),
    "fused-dqn": Line("fused DQN, steps/s", None, "at least 1.5x", 1.5),
    "fused-sac": Line("fused SAC, steps/s", None, "at least 1.5x", 1.5),
    "warm": Line("start to first update, warm cache, s", "sb3", "at most SB3's", 1),
    "cold": Line("start to first update, cold cache, s", "sbx", "under SBX's", 1),
}


class Run(NamedTuple):
    startup: float
    rows: list[dict]

    def rate(self) -> float:
        steady = [row for row in self.rows if row["step"] >= WARM_UP * self.rows[-1]["step"]]
        if len(steady) < 2:
            fail("too few rows of metrics to take a rate from")
        return (steady[-1]["step"] - steady[0]["step"]) / (steady[-1]["time"] - steady[0]["time"])


def fail(message: str) -> NoReturn:
    print(f"speed.py: {message}", file=sys.stderr)
    sys.exit(2)  # 1 means a missed target


def peer_python(who: str) -> Path:
    return HERE.parent / (".venv-rejax" if who == "rejax" else ".venv-peers") / "bin" / "python"


def install_peer(who: str, *, gpu: bool = False) -> None:
    python = peer_python(who)
    venv, pins = python.parents[1], HERE / "peers" / f"requirements{'-rejax' if who == 'rejax' else ''}.txt"
    installed = venv / "installed.txt"
    cuda = ["jax[cuda13]"] * gpu
    wanted = pins.read_text() + "".join(cuda)
    if installed.exists() and installed.read_text() == wanted:
        return
    print(f"Installing {pins.name} into {venv}", file=sys.stderr)
    for command in [sys.executable, "-m", "venv", venv], [python, "-m", "pip", "install", "-qr", pins, *cuda]:
        if subprocess.run(command, stdout=sys.stderr).returncode:
            fail(f"could not install {pins}")
    installed.write_text(wanted)


def end_session(leader: subprocess.Popen) -> None:
    """Kills what is left of a run; by session, since Ray's workers leave the process group."""
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader.pid:
                os.kill(pid, signal.SIGKILL)
    leader.wait()


def run(who: str, algo: str, steps: int, *extra: str, cache: str | None = None, gpu: bool = False) -> Run:
    """Trains one contender to the end, and times its first row of metrics from outside."""
    with tempfile.TemporaryDirectory() as folder:
        metrics, output = Path(folder, "run", "metrics.jsonl"), Path(folder, "output.txt")
        env = os.environ | {"JAX_PLATFORMS": "cuda,cpu" if gpu else "cpu"}
        env |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        for name in "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE", "RAY_ADDRESS":
            env.pop(name, None)
        if who == "snugrl":
            settings = f"{WORKLOADS[algo]} preset=none steps={steps} workers=0 eval.episodes=0"
            settings += " device=gpu" if gpu else " device=cpu"
            command = [sys.executable, "-m", "snugrl", "train", *settings.split(), *extra]
            command += ["--out", metrics.parent, "--json"]
            env["JAX_COMPILATION_CACHE_DIR"] = cache or str(Path(folder, "cache"))
        else:
            metrics.parent.mkdir()
            command = [peer_python(who), HERE / "peers" / f"run_{who}.py", algo, str(steps), metrics]
            # The peers leave logs, results and tokens in these.
            env |= {"HOME": folder, "TMPDIR": folder}
        if who in OFFLINE_PEERS:
            command.insert(0, OFFLINE)

        with output.open("w") as sink:
            start = time.perf_counter()
            process = subprocess.Popen(command, env=env, stdout=sink, stderr=sink, start_new_session=True)
        try:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                if time.perf_counter() - start > DEADLINE_SECONDS:
                    raise subprocess.TimeoutExpired(command, DEADLINE_SECONDS)
                time.sleep(0.01)
            startup = time.perf_counter() - start
            problem = process.wait(DEADLINE_SECONDS) and f"exited with status {process.returncode}"
        except subprocess.TimeoutExpired:
            problem = f"ran past {DEADLINE_SECONDS} s"
        finally:
            end_session(process)
        if problem or not metrics.exists():
            fail(f"{NAMES[who]} on {algo} {problem or 'wrote no metrics'}:\n{output.read_text()[-3000:]}")
        return Run(startup, [json.loads(row) for row in metrics.read_text().splitlines()])


def measure(rows: list[str], contenders: list[str], repeats: int, *, gpu: bool) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(list))

    def record(line: str, who: str, figure: float) -> None:
        samples[line][who].append(figure)
        print(
            f"{len(samples[line][who])}/{repeats} {NAMES[who]}: {LINES[line].title} {shown(line, figure)}",
            file=sys.stderr,
        )

    for _ in range(repeats):
        runs = {}
        with tempfile.TemporaryDirectory() as cache:
            # Start-up comes first, while the cache is empty; a peer's is then read off its PPO run, if it has one.
            if "startup" in rows and "snugrl" in contenders:
                for line in "cold", "warm":
                    record(line, "snugrl", run("snugrl", "ppo", STEPS["startup"], "log_every=1", cache=cache).startup)
            for algo in (row for row in rows if row != "startup"):
                for who in (who for who in contenders if who in ROWS[algo]):
                    steps = RLLIB_STEPS if who == "rllib" else STEPS[algo]
                    runs[algo, who] = run(who, algo, steps, cache=cache, gpu=gpu)
                    record(algo, who, runs[algo, who].rate())
        for who in (who for who in contenders if who in ROWS["startup"][1:] and "startup" in rows):
            record("cold", who, (runs.get(("ppo", who)) or run(who, "ppo", STEPS["startup"])).startup)
            # No peer keeps a compile cache by default, so one figure stands in both lines.
            samples["warm"][who] = samples["cold"][who]
    return samples


def judge(line: str, samples: dict[str, list[float]]) -> dict:
    """Takes the medians and compares them; `holds` is None where a contender that the target needs was left out."""
    medians = {who: statistics.median(figures) for who, figures in samples.items()}
    peers = {who: figure for who, figure in medians.items() if who != "snugrl"}
    _, against, target, bound = LINES[line]
    best = ratio = holds = None
    if peers and "snugrl" in medians:
        best = (min if against else max)(peers, key=peers.__getitem__)
        ratio = medians["snugrl"] / peers[best]
        if against in peers:
            limit = bound * peers[against]
            holds = medians["snugrl"] <= limit if line == "warm" else medians["snugrl"] < limit
        elif not against:
            holds = ratio >= bound
    return {"samples": samples, "medians": medians, "best_peer": best, "ratio": ratio, "target": target, "holds": holds}


def shown(line: str, figure: float) -> str:
    return f"{figure:.2f}" if LINES[line].against else f"{figure:,.0f}"


def versions(contenders: list[str]) -> dict[str, dict[str, str]]:
    found = {}
    if "snugrl" in contenders:
        found["snugrl"] = {name: metadata.version(name) for name in ("snugrl", "jax", "gymnasium")}
    for venv in sorted({peer_python(who).parents[1] for who in contenders if who != "snugrl"}):
        path = [str(folder) for folder in venv.glob("lib/*/site-packages")]
        names = "stable-baselines3", "sbx-rl", "ray", "rejax", "torch", "jax", "gymnasium"
        found[venv.name] = {name: d.version for name in names for d in metadata.distributions(name=name, path=path)}
    return found


def hardware(*, gpu: bool) -> str:
    cpu = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = psutil.virtual_memory().total / 2**30
    used = f"{cores} cores, {memory:.0f} GiB, {'a' if gpu else 'no'} GPU used"
    return f"{cpu}, {used}; {platform.system()}, Python {platform.python_version()}"


def markdown(report: dict) -> str:
    table = [["workload", *NAMES.values(), "snugrl / best peer", "target", "holds"], ["---"] * (len(NAMES) + 4)]
    for line, result in report["results"].items():
        figures = [shown(line, result["medians"][who]) if who in result["medians"] else "" for who in NAMES]
        ratio = f"{result['ratio']:.2f}x {NAMES[result['best_peer']]}" if result["best_peer"] else ""
        holds = {True: "yes", False: "**no**", None: "not checked"}[result["holds"]]
        table.append([LINES[line].title, *figures, ratio, result["target"], holds])
    notes = [
        f"Median of {report['repeats']}. Rates leave out the first {WARM_UP:.0%} of a run's steps.",
        f"Steps a run: {', '.join(f'{row} {steps:,}' for row, steps in STEPS.items())}; RLlib {RLLIB_STEPS:,}.",
        "The compile cache is snugrl's; the peers keep none by default.",
        *(
            f"Versions, {side}: {', '.join(f'{name} {version}' for name, version in found.items())}."
            for side, found in report["versions"].items()
        ),
        f"Hardware: {report['hardware']}.",
    ]
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in table), "", *(f"- {note}" for note in notes)])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Exits 1 if a target is missed, 2 if it cannot measure."
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median; 3 by default")
    parser.add_argument("--only", default=",".join(NAMES), help="contenders, out of %(default)s")
    parser.add_argument("--gpu", action="store_true", help=f"on a GPU, which only {', '.join(GPU_ROWS)} may be")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the rates here")
    args = parser.parse_args()
    for asked, known in (args.rows, ROWS), (args.only.split(","), NAMES):
        if unknown := set(asked) - set(known):
            parser.error(f"{min(unknown)!r} is not one of {', '.join(known)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    for file in (file for file in (args.json, args.plot) if file and not file.parent.is_dir()):
        parser.error(f"there is no folder {file.parent}")
    rows = [row for row in ROWS if row in (args.rows or (GPU_ROWS if args.gpu else ROWS))]
    if args.gpu and (on_cpu := set(rows) - set(GPU_ROWS)):
        parser.error(f"the peers of {min(on_cpu)} run on the CPU")
    contenders = [who for who in NAMES if who in args.only.split(",") and any(who in ROWS[row] for row in rows)]
    if not contenders:
        parser.error(f"{args.only} does not take part in {', '.join(rows)}")

    # Runs have their own sessions, so they end with us only if these signals unwind the stack.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if OFFLINE_PEERS & set(contenders) and subprocess.run([OFFLINE, "true"]).returncode:
        fail("RLlib and JaxMARL run only in such a namespace; leave them out with --only snugrl,sb3,sbx,rejax")
    if "jaxmarl" in contenders and not Path(os.environ.get("JAXMARL_CHECKOUT", ""), "baselines").is_dir():
        fail("set JAXMARL_CHECKOUT to a checkout of FLAIROx/JaxMARL, or leave jaxmarl out of --only")
    if "snugrl" in contenders:
        if not (package := importlib.util.find_spec("snugrl")):
            fail(f"snugrl is not installed for {sys.executable}")
        # pip compiled everything else, but an editable install has no bytecode until it has run.
        compileall.compile_dir(package.submodule_search_locations[0], quiet=2)
    for who in (who for who in contenders if who != "snugrl"):
        install_peer(who, gpu=args.gpu)
        compileall.compile_dir(HERE / "peers", quiet=2)

    samples = measure(rows, contenders, args.repeats, gpu=args.gpu)
    report = {
        "results": {line: judge(line, samples[line]) for line in LINES if line in samples},
        "repeats": args.repeats,
        "steps": STEPS | {"ppo_rllib": RLLIB_STEPS},
        "versions": versions(contenders),
        "hardware": hardware(gpu=args.gpu),
    }
    print(markdown(report))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if args.plot:
        from plot import plot

        plot(report, LINES, args.plot)
    return int(any(result["holds"] is False for result in report["results"].values()))


if __name__ == "__main__":
    sys.exit(main())
