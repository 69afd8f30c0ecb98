"""Times collecting from vector envs and Atari with learning off, beside a bare loop over the same library.

    python benchmarks/vector_envs.py [ROW ...]

The bare loop samples from a network of the same shape, steps the library's own vector env, and keeps the rollout. It
normalises and checks nothing, and keeps no episodes. Each rate is the median of five turns, which the two alternate.
`selfplay` instead compares whole training on Connect Four, in Pgx and in OpenSpiel.
"""

import sys
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from simulators import compare

import snugrl
from snugrl.algorithms.resolve import resolve
from snugrl.config.references import UserCode
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.native import vector_env_over
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.programs import Programs
from snugrl.training.train_spec import TrainSpec

TICKS, HIDDEN = 128, [64, 64]
NATURE = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]


def numpy_cartpole(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point")


def sync_cartpole(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, "sync")


def same_step_cheetah(num_envs):
    """The wrapper keeps snugrl from stepping the envs one by one."""
    envs = gymnasium.make_vec("HalfCheetah-v5", num_envs, "sync", {"autoreset_mode": "SameStep"})
    return gymnasium.vector.VectorWrapper(envs)


def pool(name, num_envs):
    import envpool

    return envpool.make(name, "gymnasium", num_envs=num_envs)


def breakout(num_envs):
    import ale_py  # noqa: F401

    return gymnasium.make_vec("ALE/Breakout-v5", num_envs)


# The env for snugrl, the same for the bare loop, the number of envs, the rollouts in a turn, and the mark.
ROWS = {
    "numpy-cartpole": (None, numpy_cartpole, 64, 40, 0.8),
    "sync-cartpole": (None, sync_cartpole, 64, 10, 0.8),
    "same-step-cheetah": (None, same_step_cheetah, 16, 8, 0.8),
    "envpool-cartpole": ("envpool/CartPole-v1", partial(pool, "CartPole-v1"), 64, 40, 0.8),
    "envpool-cheetah": ("envpool/HalfCheetah-v5", partial(pool, "HalfCheetah-v5"), 16, 16, 0.8),
    "envpool-breakout": ("envpool/Breakout-v5", partial(pool, "Breakout-v5"), 8, 8, 0.8),
    "ale-breakout": ("ALE/Breakout-v5", breakout, 8, 16, 0.85),
}


def bare_loop(envs, rollouts):
    obs, rng, space = envs.reset()[0], np.random.default_rng(0), envs.single_action_space
    is_image, is_discrete = obs.ndim == 4, not space.shape
    channels = pairwise([4, *(layer[0] for layer in NATURE)])
    kernels = [(size, size, *pair) for (_, size, _), pair in zip(NATURE, channels, strict=True)] * is_image
    sizes = [*([3136, 512] if is_image else [obs.shape[1], *HIDDEN]), space.n if is_discrete else space.shape[0]]
    weights = [[jnp.float32(rng.normal(0, 0.02, shape)) for shape in shapes] for shapes in (kernels, pairwise(sizes))]

    @jax.jit
    def act(weights, x, tick):
        x = jnp.moveaxis(x, 1, -1) / 255 if is_image else x
        for kernel, (_, _, stride) in zip(weights[0], NATURE, strict=False):
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", dimension_numbers=layout))
        x, key = x.reshape(len(x), -1), jax.random.key(tick)
        for layer in weights[1][:-1]:
            x = jnp.tanh(x @ layer)
        x = x @ weights[1][-1]
        return jax.random.categorical(key, x) if is_discrete else jnp.clip(x + jax.random.normal(key, x.shape), -1, 1)

    kept = [np.zeros((TICKS, *x.shape), x.dtype) for x in (obs, act(weights, obs, 0), *np.zeros((3, len(obs))))]
    resets_take_a_step = envs.metadata["autoreset_mode"].value == "NextStep"

    def run():
        nonlocal obs
        ends = 0
        for rollout in range(rollouts):
            for tick in range(TICKS):
                kept[0][tick] = obs
                kept[1][tick] = action = np.asarray(act(weights, obs, rollout * TICKS + tick))
                obs, kept[2][tick], kept[3][tick], kept[4][tick], _ = envs.step(action)
            ends += np.count_nonzero(kept[3] + kept[4])
        return rollouts * TICKS * len(obs) - ends * resets_take_a_step

    return run


def host_loop(stack, name, envs, rollouts):
    hidden = [512] if "Breakout" in name else HIDDEN
    given = {"envs": envs, "net.hidden": hidden, "algo.rollout_steps": TICKS, "eval.episodes": 0}
    settings = resolve({"algo.name": "ppo", "env": name, **given})
    built = stack.enter_context(open_envs(settings, UserCode(), range(envs), Heartbeat()))
    spec = built[0].spec(built[0].reset(0)[1])
    loop = Programs(TrainSpec(settings, spec)).loop(0, vector_env_over(built, spec, Heartbeat(), envs))
    loop._update = loop._buffer.closed  # Ends the rollout, and learns nothing from it.
    loop.start()

    def run():
        before = loop.position.steps
        loop.advance(rollouts, 3600)
        return loop.position.steps - before

    return run


def training(stack, env, **settings):
    agent = stack.enter_context(snugrl.Agent("ppo", env, steps=2_000_000, eval={"episodes": 0}, **settings))

    def run():
        before = agent.steps
        return agent.learn(30_000).steps - before

    return run


def main() -> int:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # As in a trainer. It is quicker for both loops.
    held = []
    print("| row | snugrl | beside it | ratio |\n| --- | --- | --- | --- |", flush=True)
    for row in sys.argv[1:] or [*ROWS, "selfplay"]:
        with ExitStack() as stack:
            if row == "selfplay":
                host = training(stack, "openspiel/connect_four")
                held.append(compare("pgx-defaults", training(stack, "pgx/connect_four"), host, 2, turns=5))
                compare("pgx-4-epochs", training(stack, "pgx/connect_four", algo={"epochs": 4}), host, 2, turns=5)
                continue
            name, make, envs, rollouts, mark = ROWS[row]
            ours = host_loop(stack, name or f"{Path(__file__)}:{make.__name__}", envs, rollouts)
            held.append(compare(row, ours, bare_loop(make(envs), rollouts), mark, turns=5))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
