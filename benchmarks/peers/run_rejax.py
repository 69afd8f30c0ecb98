"""Trains Rejax on a benchmark workload, in one compiled program that reports where it would evaluate."""

import jax
import rejax
from common import arguments, log

REPLAY = {"buffer_size": 100_000, "num_epochs": 1}
SETTINGS = {
    "fused-ppo": {"env": "CartPole-v1", "num_envs": 8, "num_steps": 128, "num_epochs": 4, "num_minibatches": 4},
    "fused-dqn": REPLAY
    | {"env": "CartPole-v1", "num_envs": 4, "batch_size": 128, "fill_buffer": 1000, "target_update_freq": 500}
    | {"polyak": 0.0, "ddqn": False},
    "fused-sac": REPLAY | {"env": "Pendulum-v1", "num_envs": 1, "batch_size": 100, "fill_buffer": 100},
}

args = arguments(*SETTINGS)
name = args.algo.removeprefix("fused-")
algorithm = rejax.get_algo(name).create(
    **SETTINGS[args.algo],
    agent_kwargs={"activation": "tanh" if name == "ppo" else "relu"},
    total_timesteps=args.steps,
    eval_freq=args.steps // 100,
    skip_initial_evaluation=True,
)


def report(_, state, __):
    jax.debug.callback(lambda step: log(args.metrics, int(step)), state.global_step)
    return ()


jax.block_until_ready(jax.jit(algorithm.replace(eval_callback=report).train)(jax.random.PRNGKey(0)))
