"""Trains JaxMARL's own QMIX baseline on simple_spread, with the settings that it ships for that env.

Its baselines are not in its package, so JAXMARL_CHECKOUT names a checkout of its repository.
"""

import os
import sys
from pathlib import Path

from common import arguments, log

args = arguments("qmix")
checkout = Path(os.environ["JAXMARL_CHECKOUT"])
baselines = checkout / "baselines" / "QLearning"
sys.path[:0] = [str(checkout), str(baselines)]

import jax  # noqa: E402
import qmix_rnn  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402

config = OmegaConf.to_container(OmegaConf.load(baselines / "config" / "alg" / "ql_rnn_mpe.yaml"))
# It reports only through wandb.log, which is replaced: W&B is never started.
config |= {"TOTAL_TIMESTEPS": args.steps, "TEST_DURING_TRAINING": False, "WANDB_MODE": "offline"}
qmix_rnn.wandb.log = lambda metrics: log(args.metrics, int(metrics["env_step"]))
env, _ = qmix_rnn.env_from_config(config)
jax.block_until_ready(jax.jit(qmix_rnn.make_train(config, env))(jax.random.PRNGKey(0)))
