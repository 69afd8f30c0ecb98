"""Trains RLlib on the PPO workloads, and only where loopback is the whole network."""

import socket
import sys

from common import arguments, log, tune_torch


def main() -> None:
    args = arguments("ppo", "selfplay")
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        sys.exit(
            f"Not starting Ray: it asks cloud metadata addresses at start-up, and could use {', '.join(others)}. "
            "Run this script through benchmarks/offline."
        )

    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    tune_torch()
    model = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8, rollout_fragment_length=128)
        .learners(num_learners=0)
        .rl_module(model_config=model)
        # The loss and step size of the other peers, which have no KL term.
        .training(train_batch_size_per_learner=1024, num_epochs=4, minibatch_size=256, use_kl_loss=False)
        .training(lr=3e-4, lambda_=0.95, clip_param=0.2, vf_loss_coeff=0.5, grad_clip=0.5)
        .debugging(seed=0, log_sys_usage=False)
    )
    if args.algo == "selfplay":
        from leduc import Leduc

        # Its batch counts both seats' moves. This many give the learner about the transitions in snugrl's 2,048 rows.
        config.environment(Leduc).env_runners(num_envs_per_env_runner=64, rollout_fragment_length="auto")
        config.training(train_batch_size_per_learner=2816, minibatch_size=512)
        config.multi_agent(
            policies={"learner", "opponent"},
            policy_mapping_fn=lambda agent, *_, **__: agent,
            policies_to_train=["learner"],
        )
    try:
        ray.init(address="local", include_dashboard=False)
        algo = config.build_algo()
        step = 0
        while step < args.steps:
            result = algo.train()
            step = int(result["num_env_steps_sampled_lifetime"])
            if args.algo == "selfplay":
                step = int(result["env_runners"]["num_module_steps_sampled_lifetime"]["learner"])
                algo.get_module("opponent").set_state(algo.get_module("learner").get_state())
            log(args.metrics, step)
        algo.stop()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
