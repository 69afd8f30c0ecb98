"""The self-play layer with plain functions in place of compiled networks."""

from pathlib import Path

import jax
import numpy as np

from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.runs.checkpoints import Checkpoints
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.selfplay.league import League
from snugrl.training.selfplay.players import ActingNetwork, RandomPlayer
from snugrl.training.selfplay.seat_env import SeatVectorEnv
from snugrl.training.selfplay.snapshots import SnapshotStore
from tests.helpers import settings_of

SHAPES = [jax.ShapeDtypeStruct((1,), np.float32)]


def games_of(env, envs, **env_args):
    settings = settings_of("ppo", env, envs=envs, env_args=env_args)
    built = [build_env(settings, UserCode(), index) for index in range(envs)]
    spec = built[0].spec(built[0].reset(0)[1])
    return InlineVectorEnv(built, spec, Heartbeat()), spec


def lowest_legal(weights, carry, step, words):
    return carry, {"discrete": np.argmax(step.legal, 1)[:, None].astype(np.int32)}


def seat_env(env, envs, act=lowest_legal, fixed=None, selfplay=(), lost=None, **env_args):
    """Its learner's one weight is the step that it has reached."""
    games, spec = games_of(env, envs, **env_args)
    settings = settings_of("ppo", env, selfplay={"opponents": "random", **dict(selfplay)}).selfplay
    own = ActingNetwork(act, [np.zeros(envs, np.int32)], spec.players)
    archive = SnapshotStore(Checkpoints(Path("snapshots")), SHAPES, (lost if lost is not None else []).append)
    vector_env = SeatVectorEnv(
        games, spec, League(settings, 0, envs, own, fixed or {"random": RandomPlayer(spec)}, archive), 0
    )
    vector_env.league.current = lambda: [np.full(1, vector_env.steps, np.float32)]
    return vector_env, spec


def rows_of(vector_env, spec, ticks, seed=0):
    """The learner's Steps under random play, as [time, envs]."""
    rng, steps = np.random.default_rng(seed), []
    for _ in range(ticks):
        steps.append(jax.tree.map(np.copy, vector_env.current))
        step_envs(vector_env, spec.random_action(rng, vector_env.current))
    return jax.tree.map(lambda *rows: np.stack(rows), *steps)


def rollout(env, envs, ticks, **options):
    vector_env, spec = seat_env(env, envs, **options)
    vector_env.start(0, "env")
    return rows_of(vector_env, spec, ticks), vector_env
