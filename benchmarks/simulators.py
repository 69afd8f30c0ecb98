"""Times collecting from each JAX suite with learning off, beside a bare loop over the same library.

    python benchmarks/simulators.py [ROW ...]

The bare loop steps the same number of envs under a 64 x 64 MLP that samples, and keeps the rollout. It never resets an
env, normalises nothing and checks nothing. Each rate is the median of three turns, and the two loops take turns.
"""

import statistics
import sys
import time
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.algorithms.resolve import resolve
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.training.fused_loop import FusedPrograms
from snugrl.training.train_spec import TrainSpec

ENVS, TICKS, ROUNDS, HIDDEN, MARK = 64, 128, 4, [64, 64], 0.8


def playground():
    from mujoco_playground import registry

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})

    def observed(state):
        return state.obs, state, state.reward

    def step(key, state, outputs):
        return observed(env.step(state, jnp.clip(outputs + jax.random.normal(key, outputs.shape), -1, 1)))

    return lambda key: observed(env.reset(key))[:2], step, env.action_size


def craftax():
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)

    def step(key, state, logits):
        action_key, key = jax.random.split(key)
        return env.step(key, state, jax.random.categorical(action_key, logits))[:3]

    return env.reset, step, env.num_actions


def jumanji():
    from jumanji import make

    env = make("Snake-v1")

    def observed(state, timestep):
        return timestep.observation.grid.ravel(), state, timestep.reward

    def step(key, state, logits):
        return observed(*env.step(state, jax.random.categorical(key, jnp.where(state.action_mask, logits, -1e9))))

    return lambda key: observed(*env.reset(key))[:2], step, 4


ROWS = {
    "playground/CartpoleBalance": playground,
    "craftax/Craftax-Classic-Symbolic-v1": craftax,
    "jumanji/Snake-v1": jumanji,
}


def bare_loop(reset, step, outputs):
    first = jax.jit(jax.vmap(reset))(jax.random.split(jax.random.PRNGKey(0), ENVS))
    sizes, rng = [first[0].shape[1], *HIDDEN, outputs], np.random.default_rng(0)
    layers = [jnp.float32(rng.normal(0, 0.05, shape)) for shape in pairwise(sizes)]

    @jax.jit
    def rollout(layers, carried, key):
        def tick(carried, key):
            x, state = carried
            for layer in layers[:-1]:
                x = jnp.tanh(x @ layer)
            obs, state, reward = jax.vmap(step)(jax.random.split(key, ENVS), state, x @ layers[-1])
            return (obs, state), (obs, reward)

        return jax.lax.scan(tick, carried, jax.random.split(key, TICKS))

    def run():
        carried = first
        for index in range(ROUNDS):
            carried, _ = jax.block_until_ready(rollout(layers, carried, jax.random.PRNGKey(index)))
        return ROUNDS * TICKS * ENVS

    return run


def fused_loop(name):
    given = {"envs": ENVS, "net.hidden": HIDDEN, "net.cnn": False, "algo.rollout_steps": TICKS}
    settings = resolve({"algo.name": "ppo", "env": name, **given})
    env = build_env(settings, UserCode(), 0)
    programs = FusedPrograms(TrainSpec(settings, env.spec, env, fused=True))
    runner = programs.initial_state(0)

    def run():
        nonlocal runner
        runner, _, stats = programs.chunk.run(runner, None, np.int32(ROUNDS), np.int32(ROUNDS))  # All are idle.
        return int(np.sum(stats.moved))

    return run


def rate(run):
    began = time.perf_counter()
    return run() / (time.perf_counter() - began)


def compare(name, ours, other, mark, turns=3):
    """Prints a row of the table, and tells whether it reaches its mark."""
    rates = [(rate(ours), rate(other)) for _ in range(1 + turns)][1:]  # The first compiles.
    ours, other = map(statistics.median, zip(*rates, strict=True))
    print(f"| `{name}` | {ours:,.0f} | {other:,.0f} | {ours / other:.0%} |", flush=True)
    return ours >= mark * other


def main() -> int:
    print("| env | snugrl | bare loop | ratio |\n| --- | --- | --- | --- |", flush=True)
    held = [compare(name, fused_loop(name), bare_loop(*ROWS[name]()), MARK) for name in sys.argv[1:] or ROWS]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
