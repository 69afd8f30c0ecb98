"""Trains one of JaxMARL's IPPO scripts with the settings that it ships, and scores the final policy on 100 episodes.

    python benchmarks/peers/score_jaxmarl.py overcooked|hanabi STEPS SEED

It prints the mean return of greedy and of sampled actions. JAXMARL_CHECKOUT names a checkout of its repository.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import jaxmarl
from omegaconf import OmegaConf

EPISODES, LONGEST_EPISODE = 100, 400
name, steps, seed = sys.argv[1], int(float(sys.argv[2])), int(sys.argv[3])
scripts = Path(os.environ["JAXMARL_CHECKOUT"], "baselines", "IPPO")
sys.path.insert(0, str(scripts))
# The scripts use these to read their command line and to log. W&B is never started.
sys.modules |= {"wandb": Mock(), "hydra": Mock()}
script = importlib.import_module(f"ippo_ff_{name}")
config = OmegaConf.to_container(OmegaConf.load(scripts / "config" / f"ippo_ff_{name}.yaml"))
config |= {"TOTAL_TIMESTEPS": steps, "ENV_KWARGS": {}}  # Overcooked's default layout is cramped_room.

began = time.perf_counter()
runner = jax.block_until_ready(jax.jit(script.make_train(config))(jax.random.PRNGKey(seed)))["runner_state"]
seconds, learner, env = time.perf_counter() - began, runner[0][0] if name == "hanabi" else runner[0], jaxmarl.make(name)


def policy(obs, state):
    rows = jnp.stack([obs[agent].ravel() for agent in env.agents])
    if name == "hanabi":
        legal = env.get_legal_moves(state)
        rows = rows, jnp.zeros(len(rows)), jnp.stack([legal[agent] for agent in env.agents])
    return learner.apply_fn(learner.params, rows)[0]


def episode_return(key, greedy):
    def step(carried, key):
        obs, state, ended = carried
        act_key, env_key = jax.random.split(key)
        actions = policy(obs, state).mode() if greedy else policy(obs, state).sample(seed=act_key)
        obs, state, rewards, dones, _ = env.step(env_key, state, dict(zip(env.agents, actions, strict=True)))
        return (obs, state, ended | dones["__all__"]), jnp.where(ended, 0, rewards[env.agents[0]])

    first, *keys = jax.random.split(key, LONGEST_EPISODE + 1)
    return jax.lax.scan(step, (*env.reset(first), False), jnp.stack(keys))[1].sum()


keys = jax.random.split(jax.random.PRNGKey(seed + 1), EPISODES)
score = jax.jit(jax.vmap(episode_return, (0, None)), static_argnums=1)
scores = {"greedy": float(score(keys, True).mean()), "sampled": float(score(keys, False).mean())}
print(json.dumps({"env": name, "steps": steps, "seed": seed, **scores, "seconds": round(seconds)}))
