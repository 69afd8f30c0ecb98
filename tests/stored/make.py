"""Stores a small run of each family in tests/stored/format-N, with what its policy does: python -m tests.stored.make

Run it once, when the format's version goes up. It keeps the runs that are there, since every later release must open
those as they are.
"""

import contextlib
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import snugrl
from snugrl.replay import Buffer
from snugrl.system.files import FORMAT, read_json
from tests.helpers import cli, rows, small, words

HERE = Path(__file__).parent
SPREAD, TEAM = "pettingzoo/mpe/simple_spread-v4", ("agent_0", "agent_1", "agent_2")
BOARD, LEDGER, RIVALS = (f"tests.stored.envs:{name}" for name in ("Board", "Ledger", "Rivals"))
SPEAKER, ROLES = "jaxmarl/MPE_simple_speaker_listener_v4", {"speaker_0": (3,), "listener_0": (11,)}
MIXED = {
    "policies": {
        "speaker": {},
        "listener": {"algo": {"name": "dqn", "learning_starts": 20}, "replay": {"capacity": 40}},
    }
}
NORMALIZED = {"algo.normalize_obs": True, "algo.normalize_reward": True}
KITCHEN = {"net.cnn": False, "net.hidden": [2], "eval.max_steps": 20}
FILM = {
    "replay.storage": "compressed",
    "net.cnn": False,
    "net.hidden": [2],
    "env_args.shape": [16, 16],
    "algo.atoms": 5,
}
# algorithm, env, the shape of an observation, settings
RUNS = {
    "ppo": ("ppo", "CartPole-v1", (4,), {"net.recurrent": "gru", "algo.normalize_obs": True, "seeds": 2}),
    "centred": ("ppo", "CartPole-v1", (4,), {"algo.normalize_advantage": "center", "algo.entropy_coef": 0.1}),
    "gaussian": ("ppo", "Pendulum-v1", (3,), {"algo.lr": 0.1}),
    "impala": ("impala", "CartPole-v1", (4,), {"log_episodes": True}),
    "rainbow": ("rainbow", "tests.odd_envs:stacked_film", (4, 16, 16), FILM),
    "r2d2": ("r2d2", "gymnax/CartPole-v1", (4,), {}),
    "sac": ("sac", "Pendulum-v1", (3,), {}),
    "td3": ("td3", "Pendulum-v1", (3,), {}),
    "tqc": ("tqc", "Pendulum-v1", (3,), {"algo.quantiles": 5, "algo.noise_correlation": 0.8}),
    "pqn": ("pqn", "CartPole-v1", (4,), {"algo.noise_correlation": 0.9, **NORMALIZED}),
    "dreamer": ("dreamer", "CartPole-v1", (4,), {}),
    "shaq": ("shaq", SPREAD, (18,), {"replay.capacity": 110}),
    "mappo": ("mappo", SPREAD, (18,), {}),
    "selfplay": ("ppo", "openspiel/kuhn_poker", (11,), {"selfplay.snapshot_every": 60, "eval.every": 200}),
    "own": ("examples.own_algorithm:Munchausen", "CartPole-v1", (4,), {}),
    "python": (None, None, (4,), {}),
    "images": ("ppo", BOARD, (9, 9, 1), {"net.convolutions": [[2, 4, 2], [2, 2, 1]], **NORMALIZED}),
    "integers": ("dqn", LEDGER, (3,), NORMALIZED),
    "integers-dreamer": ("dreamer", LEDGER, (3,), {"algo.normalize_obs": True}),
    "rainbow-support": ("rainbow", LEDGER, (3,), {"net.hidden": [2]}),
    "roles": ("mappo", SPEAKER, ROLES, {}),
    "roles-mixed": ("ippo", SPEAKER, ROLES, {**MIXED, "selfplay.opponents": "pool", "selfplay.pool_size": 2}),
    "roles-masac": ("masac", SPEAKER, ROLES, {"env_args.action_type": "Continuous", "replay.capacity": 40}),
    "roles-transfqmix": ("transfqmix", SPEAKER, ROLES, {"replay.capacity": 110, "net.hidden": [4]}),
    "kitchen": ("ippo", "jaxmarl/overcooked", dict.fromkeys(TEAM[:2], (4, 5, 26)), KITCHEN),
    "rivals-ippo": ("ippo", RIVALS, (3,), NORMALIZED),
    "rivals-qmix": ("qmix", RIVALS, (3,), {"algo.sequence_length": 3, "algo.team_reward": True, **NORMALIZED}),
}
# What the fixed observations are multiplied by, where the space is not a few floats or pixels.
WHOLE = {LEDGER: [4, 100, 5000], RIVALS: [4, 100, 5000], BOARD: 1000, None: 100}


def observation(env, shape, turn):
    obs = np.sin(turn + np.arange(np.prod(shape))).reshape(shape)
    if env in WHOLE:
        return (obs**2 * WHOLE[env]).astype(np.int32)
    return (255 * obs**2).astype(np.uint8) if obs.ndim > 1 else obs


def behaviour(folder):
    """What the policy does over three fixed observations: its action, or its chances where it has any."""
    (algo, env, shape, _), policy, seen = RUNS[folder.name], snugrl.load(folder, trust_code=True), []
    for turn in range(3):
        by_agent = isinstance(shape, dict)
        obs = (
            {agent: observation(env, own, turn) for agent, own in shape.items()}
            if by_agent
            else observation(env, shape, turn)
        )
        obs = dict.fromkeys(TEAM, obs) if env in (SPREAD, RIVALS) else obs
        mask = [True, True] if folder.name == "selfplay" else None
        chances = None if env == "Pendulum-v1" or algo == "masac" else policy.probabilities(obs, mask)
        for result in filter(lambda each: each is not None, (chances, policy.act(obs, mask))):
            seen += np.hstack(list(result.values()) if isinstance(result, dict) else [result]).tolist()
    return seen


def store(name, target):
    algo, env, _, settings = RUNS[name]
    common = {"steps": 120, "log_every": 40, "checkpoint_keep": 1, "threads": 1, "workers": 0, "supervise": False}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if algo:
            snugrl.train(algo, env, out=name, **small(algo, **common, **settings))
        else:
            subprocess.run([sys.executable, "-", name], input=(HERE / "from_python.txt").read_bytes(), check=True)
        shutil.copytree(name, target, ignore=shutil.ignore_patterns("report.html", ".*"))
    without_paths(target, scratch)
    for file in target.glob("code/*.pkl"):
        # A pickled function names its source file. Dots of the same length keep the pickle whole.
        for prefix in (sys.prefix, sys.base_prefix, str(HERE.parents[1])):
            file.write_bytes(file.read_bytes().replace(prefix.encode(), b"." * len(prefix.encode())))
    target.with_suffix(".json").write_text(json.dumps(behaviour(target)) + "\n")


def store_next_row(stored):
    """The last row of metrics after 60 more steps, which holds later releases to learning as this one does."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        run = Path(shutil.copytree(stored, stored.name))
        snugrl.resume(run, steps=read_json(run / "summary.json")["steps"] + 60, trust_code=True)
        stored.with_suffix(".resumed.json").write_text(json.dumps(rows(run)[-1]) + "\n")


def store_study(target):
    options = ["--search", "algo.lr=log(1e-3,1e-2)", "--trials", 1, "--finalists", 1, "--fresh-seeds", 2]
    store_search(target, "tune", *options)


def store_sweep(target):
    store_search(target, "sweep", "--vary", "algo.lr=[0.01]")


def store_search(target, command, *options):
    settings = words(small("ppo", steps=120, log_every=40, checkpoint_keep=1, threads=1, workers=0))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        assert cli(command, "ppo", "CartPole-v1", *settings, *options, "--out", target.name).code == 0
        shutil.copytree(target.name, target, ignore=shutil.ignore_patterns("report.html", ".*"))
    without_paths(target, scratch)


def without_paths(target, scratch):
    """Under the paths that are left there is no file, so a run goes on with its own copies of its code."""
    for file in (file for pattern in ("*.*", "*/*.*") for file in target.glob(pattern)):
        if file.suffix in (".json", ".jsonl", ".txt", ".yaml"):
            text = file.read_text().replace(f"{scratch}/", "").replace(scratch, "/scratch")
            file.write_text(text.replace(str(HERE.parents[1]), "/checkout"))


def store_buffer(target):
    """Step n shows n, pays n and leads to n + 1. Step 30 has by far the highest priority."""
    buffer = Buffer(40, prioritized=True, storage="compressed", seed=0)
    for n in range(60):
        before, after = ({"picture": np.full((32, 32), each, np.uint8)} for each in (n, n + 1))
        buffer.add(before, 0, n, after, False, False)
    batch = buffer.sample(1000)
    buffer.update_priorities(batch.ids, np.where(batch.reward == 30, 5000.0, 1.0))
    if target.suffix == ".pkl":
        target.write_bytes(pickle.dumps(buffer))
    else:
        buffer.save(target)


if __name__ == "__main__":
    sys.argv[0] = "make.py"  # A run records its command, and this one's path is of no use elsewhere.
    for name in RUNS:
        if not (target := HERE / f"format-{FORMAT}" / name).exists():
            store(name, target)
        if not target.with_suffix(".resumed.json").exists():
            store_next_row(target)
    others = {"sweep": store_sweep, "study": store_study, "buffer": store_buffer, "buffer.pkl": store_buffer}
    for name, make in others.items():
        if not (target := HERE / f"format-{FORMAT}" / name).exists():
            make(target)
