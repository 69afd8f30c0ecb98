"""Makes datasets with Minari's own tools."""

import warnings
from pathlib import Path

import minari
import numpy as np
from gymnasium.spaces import Box, Discrete
from minari.data_collector import EpisodeBuffer

from tests.helpers import HERE


def goal_probe(name):
    return f"{HERE / 'goal_probes.py'}:{name}"


def collected(env, episodes, choose, name="taught-v0", **options):
    """The folder of a dataset in which `choose(env)` acts."""
    collector = minari.DataCollector(env, record_infos=True, **options)
    env.action_space.seed(0)
    for seed in range(episodes):
        collector.reset(seed=seed)
        while not any(collector.step(choose(env))[2:4]):
            pass
    with warnings.catch_warnings(action="ignore"):
        return str(Path(collector.create_dataset(name).storage.data_path).parent)


def episode(number, steps=3, terminates=True, **changes):
    """Its observation at step t is [number, t], and its action t % 2."""
    time = np.arange(steps + 1)
    fields = {
        "observations": np.stack([0 * time + number, time], 1).astype(np.float32),
        "actions": time[:-1] % 2,
        "rewards": 10.0 * number + time[1:],
        "terminations": (time[1:] == steps) & terminates,
        "truncations": np.zeros(steps, bool),
        "infos": {},
    }
    return EpisodeBuffer(**fields | changes)


def from_episodes(episodes, name="made-v0", **spaces):
    spaces = {"observation_space": Box(0, 99, (2,)), "action_space": Discrete(2)} | spaces
    with warnings.catch_warnings(action="ignore"):
        return str(Path(minari.create_dataset_from_buffers(name, episodes, **spaces).storage.data_path).parent)
