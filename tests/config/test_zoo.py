"""Hyperparameter files of the RL Baselines3 Zoo."""

from pathlib import Path

import numpy as np
import pytest

from snugrl.algorithms.resolve import merge_config, resolve
from snugrl.config.keys import flatten
from tests.errors import raises

PPO = """
Acrobot-v1: &acrobot
  n_envs: 4
  n_timesteps: !!float 5e4
  policy: 'MlpPolicy'
  n_steps: 32
  learning_rate: lin_2e-3
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  use_sde: False
  policy_kwargs: "dict(activation_fn=nn.ReLU,
                       net_arch=dict(pi=[16, 8], vf=[16, 8]))"
Pendulum-v1:
  <<: *acrobot
  use_sde: True
  frame_stack: 4
  policy_kwargs: "dict(ortho_init=False)"
Smooth-v0:
  <<: *acrobot
  clip_range_vf: 0.5
  clip_range: lin_0.2
  target_kl: 0.01
  policy_kwargs: "dict(log_std_init=-2, net_arch=dict(pi=[16], vf=[8]), activation_fn=nn.ELU,
                       optimizer_class=th.optim.AdamW, optimizer_kwargs=dict(eps=1e-8, weight_decay=0.1))"
"""


def read(text, name="zoo.yml", **given):
    Path(name).write_text(text)
    return flatten(resolve(merge_config(flatten(given), Path(name))).as_dict())


def test_an_entry_is_read_with_the_defaults_of_stable_baselines3_and_under_the_arguments():
    expected = {"envs": 4, "steps": 50_000, "algo.rollout_steps": 32, "algo.lr": 2e-3, "algo.lr_decay_to": 0}
    expected |= {"algo.normalize_obs": True, "algo.normalize_reward": False, "net.hidden": [16, 8]}
    expected |= {"net.activation": "relu", "algo.epochs": 10, "algo.batch_size": 64, "algo.gamma": 0.5}
    assert read(PPO, "ppo.yml", env="Acrobot-v1", algo={"gamma": 0.5}).items() >= expected.items()


def test_one_message_names_all_that_has_no_faithful_equivalent():
    with raises("unsupported_zoo_setting") as error:
        read(PPO, algo="ppo", env="Pendulum-v1")
    named = {line.split()[0].rstrip(":") for line in str(error.value).splitlines()[1:]}
    assert named == {"use_sde", "frame_stack", "policy_kwargs.ortho_init"}


def test_the_settings_of_the_networks_and_the_optimiser_are_read():
    expected = {"algo.clip": "linear(0.2,0)", "algo.value_clip": 0.5, "algo.target_kl": 0.01, "algo.log_std_init": -2}
    expected |= {"net.hidden": [16], "net.critic_hidden": [8], "net.activation": "elu", "algo.optimizer": "adamw"}
    expected |= {"algo.adam_eps": 1e-8, "algo.weight_decay": 0.1}
    assert read(PPO, "ppo.yml", env="Smooth-v0").items() >= expected.items()


def test_ornstein_uhlenbeck_noise_has_the_spread_that_stable_baselines3_reaches():
    from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

    made = read("Pendulum-v1: {n_timesteps: 9, noise_type: ornstein-uhlenbeck, noise_std: 0.5}", algo="td3")
    np.random.seed(0)
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(2000), np.full(2000, 0.5))
    *_, before, last = (noise() for _ in range(2500))
    assert made["algo.action_noise"] == pytest.approx(last.std(), rel=0.05)
    assert made["algo.noise_correlation"] == pytest.approx(np.corrcoef(before, last)[0, 1], abs=3e-4)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("n_envs: 2, train_freq: 4, target_update_interval: 800", (4, 0.125, 100)),
        ("train_freq: [256, step], gradient_steps: 128, target_update_interval: 10", (256, 0.5, 128)),
        ("n_envs: 2, gradient_steps: -1", (4, 1, 10_000)),
    ],
)
def test_the_schedule_of_updates_is_converted_to_our_units(entry, expected):
    made = read(f"CartPole-v1: {{n_timesteps: 9, {entry}}}", algo="dqn")
    assert (made["algo.rollout_steps"], made["algo.updates_per_step"], made["algo.target_every"]) == expected


@pytest.mark.parametrize("algo", ["ppo", "a2c", "dqn", "sac", "td3", "ddpg"])
def test_the_only_entry_names_the_env(algo):
    assert read("Pendulum-v1: {n_timesteps: 9}", algo=algo)["env"] == "Pendulum-v1"


@pytest.mark.parametrize(
    ("given", "code", "named"),
    [
        ({"algo": "ppo"}, "missing_env", ["Acrobot-v1, Pendulum-v1"]),
        ({"algo": "ppo", "env": "CartPole-v1"}, "missing_env", ["CartPole-v1"]),
        (
            {"algo": "impala", "env": "Acrobot-v1"},
            "missing_algorithm",
            ["n_envs", "is envs", "n_timesteps", "is steps"],
        ),
    ],
)
def test_a_file_that_does_not_say_what_to_train_is_refused(given, code, named):
    with raises(code, *named):
        read(PPO, **given)


def test_no_code_in_a_zoo_file_runs():
    with raises("unsupported_zoo_setting", "policy_kwargs"):
        read("""A-v0: {n_timesteps: 9, policy_kwargs: "dict(net_arch=open('ran', 'w'))"}""", algo="ppo")
    assert not Path("ran").exists()


def test_a2cs_own_optimiser_gives_way_to_one_that_is_named():
    entry = "policy_kwargs: 'dict(optimizer_class=torch.optim.AdamW, optimizer_kwargs=dict(eps=1e-8))'"
    made = read(f"CartPole-v1: {{n_timesteps: 9, {entry}}}", algo="a2c")
    assert (made["algo.optimizer"], made["algo.adam_eps"]) == ("adamw", 1e-8)
