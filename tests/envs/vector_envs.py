"""Opens vector envs over the everyday envs as a run does."""

from contextlib import contextmanager

import jax
import numpy as np

import snugrl
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from snugrl.envs.vector.native import vector_env_over
from snugrl.system.heartbeat import Heartbeat
from tests.helpers import HERE, settings_of


def everyday(name):
    return f"{HERE / 'envs' / 'everyday_envs.py'}:{name}"


@contextmanager
def open_vector_env(env, indices=range(1), algo="ppo", **env_args):
    settings = settings_of(algo, env, env_args=env_args)
    with open_envs(settings, UserCode(), indices, Heartbeat()) as envs:
        spec = envs[0].spec(envs[0].reset(0)[1])
        vector_env = vector_env_over(envs, spec, Heartbeat(), len(indices))
        vector_env = InlineVectorEnv(envs, spec, Heartbeat(), indices[0]) if indices[0] else vector_env
        vector_env.start(0, "env")
        yield vector_env, spec


def rollout(vector_env, spec, ticks, action=None):
    """The Steps of always taking one action, by default the first, as [time, envs]."""
    steps = []
    for _ in range(ticks):
        step_envs(vector_env, action or spec.zero_action(len(vector_env.current.last)))
        steps.append(jax.tree.map(np.copy, vector_env.current))
    return jax.tree.map(lambda *rows: np.stack(rows), *steps)


def steps_of(env, ticks, indices=range(1), algo="ppo", **env_args):
    with open_vector_env(env, indices, algo, **env_args) as (vector_env, spec):
        return rollout(vector_env, spec, ticks)


def learned_value(env, **env_args):
    """What PPO makes of a first observation, if each step of this single env pays 1 and the discount is 0.8."""
    algo = {"gamma": 0.8, "gae_lambda": 0, "lr": 0.03, "lr_decay_to": 0.05, "rollout_steps": 10, "minibatches": 1}
    settings = {"preset": "none", "envs": 4, "steps": 4000, "net.hidden": [8], "eval.episodes": 0, "algo": algo}
    settings |= {"env_args": env_args, "wrappers": ["gymnasium.wrappers:ClipReward(1, 1)"]}
    first = build_env(settings_of("ppo", env, env_args=env_args), UserCode(), 0).reset(0)[0]
    with snugrl.Agent("ppo", env, **settings) as agent:
        return agent.learn().policy.value(first)


def jax_probe(name):
    return f"{HERE / 'envs' / 'jax_probes.py'}:{name}"


def jax_vector_env(env, envs=1, wrappers=(), **env_args):
    env = build_env(settings_of("ppo", env, env_args=env_args, wrappers=wrappers), UserCode(), 0)
    vector_env = JaxVectorEnv(env, envs)
    vector_env.start(0, "env")
    return vector_env, env.spec
