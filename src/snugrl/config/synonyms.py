"""What SB3, RLlib, CleanRL and rlpyt call snugrl's hyperparameters, and which of theirs it lacks."""

from __future__ import annotations

_NAMES_ELSEWHERE = {
    "workers": "num_workers num_env_runners num_rollout_workers n_workers workers_cpus",
    "device": "num_gpus cuda cuda_idx gpu",
    "learners": "num_learners",
    "gpu_memory": "num_gpus_per_learner gpu_fraction",
    "env_gpu_memory": "num_gpus_per_worker num_gpus_per_env_runner",
    "cluster": "ray_address address",
    "algo.rho_clip": "vtrace_clip_rho_threshold",
    "cores": "num_cpus n_cpu_core",
    "envs": "num_envs n_envs batch_b num_envs_per_worker num_envs_per_env_runner",
    "steps": "total_timesteps timesteps n_timesteps timesteps_total",
    "seeds": "num_seeds",
    "env": "env_name env_id",
    "env_args": "env_kwargs env_config",
    "replay.capacity": "replay_size buffer_size replay_buffer_size",
    "replay.prioritized": "prioritized_replay",
    "replay.storage": "optimize_memory_usage compress_observations",
    "replay.alpha": "pri_alpha prioritized_replay_alpha",
    "replay.beta": "pri_beta_init prioritized_replay_beta",
    "algo.atoms": "num_atoms n_atoms",
    "algo.burn_in": "warmup_t replay_burn_in",
    "algo.tau": "target_update_tau",
    "algo.policy_every": "policy_delay policy_frequency",
    "algo.target_noise": "target_policy_noise policy_noise",
    "algo.critics": "n_critics twin_q",
    "net.convolutions": "conv_filters",
    "algo.rollout_steps": "num_steps batch_t rollout_fragment_length train_freq",
    "algo.lr": "learning_rate",
    "algo.critic_lr": "lr_critic q_lr vf_lr critic_learning_rate",
    "algo.weight_decay": "wd",
    "algo.adam_eps": "eps adam_epsilon rms_prop_eps",
    "algo.adam_betas": "betas beta1 beta2",
    "algo.target_kl": "max_kl",
    "algo.value_clip": "clip_range_vf clip_vloss clip_vf clip_value vf_clip",
    "algo.log_std_init": "init_log_std initial_log_std",
    "net.critic_hidden": "critic_hidden_dims q_hidden_sizes",
    "net.layer_norm": "use_layernorm use_layer_norm",
    "stop.eval_return": "reward_threshold",
    "stop.patience": "max_no_improvement_evals",
    "stop.time": "time_total_s",
    "algo.gamma": "discount",
    "algo.epochs": "n_epochs num_epochs update_epochs num_sgd_iter",
    "algo.batch_size": "minibatch minibatch_size sgd_minibatch_size buffer_batch_size",
    "algo.minibatches": "num_minibatches",
    "algo.clip": "clip_range clip_param clip_eps clip_coef ratio_clip",
    "algo.entropy_coef": "ent_coef entropy_coeff entropy_loss_coeff entropy entropy_cost",
    "algo.value_coef": "vf_coef vf_loss_coeff value_loss_coeff",
    "algo.gae_lambda": "lambda lambda_ lam",
    "algo.max_grad_norm": "grad_clip clip_grad_norm",
    "algo.lr_decay_to": "anneal_lr linear_lr_schedule lr_linear_decay",
    "algo.learning_starts": "min_steps_learn num_steps_sampled_before_learning_starts",
    "algo.updates_per_step": "gradient_steps replay_ratio training_intensity",
    "algo.target_every": "target_update_interval target_network_update_freq",
    "algo.epsilon_end": "exploration_final_eps eps_finish end_e",
    "algo.n_step": "n_step_return",
    "algo.double": "double_q double_dqn",
    "algo.mixer_hidden": "mixer_embedding_dim mixer_hypernet_hidden_dim mixing_embed_dim hypernet_embed",
    "algo.orderings": "sample_size",
    "algo.alpha_lr": "lr_alpha",
    "algo.reward_scale": "rew_scale",
    "algo.epsilon_start": "eps_start exploration_initial_eps start_e",
    "algo.exploration_fraction": "eps_decay",
    "net.hidden": "net_arch fcnet_hiddens hidden_sizes hidden_size fc_dim_size gru_hidden_dim",
    "net.recurrent": "use_lstm",
    "net.activation": "activation_fn fcnet_activation",
    "algo.action_noise": "noise_std exploration_noise",
    "algo.normalize_obs": "norm_obs observation_filter",
    "algo.normalize_reward": "norm_reward",
    "algo.normalize_advantage": "norm_adv",
    "wrappers": "env_wrapper",
    "policies": "policy_mapping_fn policies_to_train share_policy share_param parameters_sharing",
    "reward_shaping": "rew_shaping_horizon",
    "loggers": "tensorboard_log logger logger_config wandb_mode",
    "callbacks": "callback callbacks_class",
    "eval.episodes": "n_eval_episodes evaluation_duration test_num_envs",
    "eval.every": "eval_freq evaluation_interval",
}
SYNONYMS = {theirs: ours for ours, names in _NAMES_ELSEWHERE.items() for theirs in names.split()}
"""snugrl's setting, by another library's name for it."""

UNIT_NOTES = {
    "algo.updates_per_step": "It counts gradient updates for each env step.",
    "algo.target_every": "It counts gradient updates.",
    "algo.lr_decay_to": "It is the share of algo.lr that is left at the end.",
    "algo.critics": "It is their number.",
    "algo.adam_betas": "It is the pair of them.",
    "algo.value_clip": "It is the range by which a value may move.",
    "envs": "It counts the copies of all workers together.",
}
"""Said with a setting whose value cannot simply be copied from another library's."""

_ADVICE_BY_NAMES = {
    "train_batch_size": "Divide it by envs for algo.rollout_steps, or with a replay buffer give algo.batch_size.",
    "n_steps": "In snugrl it is algo.rollout_steps. For n-step returns give algo.n_step, and for rlpyt's total, steps.",
    "normalize": "In snugrl it is algo.normalize_obs and algo.normalize_reward.",
    "policy_kwargs": "In snugrl they are net.hidden, net.critic_hidden, net.activation and algo.log_std_init.",
    "policy": "The network follows from the env's observations. For a recurrent one, give net.recurrent.",
    "frame_stack n_stack": "Stack frames in one of wrappers, or give net.recurrent. Atari games come stacked.",
    "max_episode_steps": "For a Gymnasium id, give env_args.max_episode_steps.",
    "vf_clip_param": "RLlib caps the squared error. The nearest is algo.value_clip, which clips how far a value moves.",
    "kl_target kl_coeff kl_coef use_kl_loss desired_kl": (
        "snugrl has no KL penalty and no adaptive learning rate. algo.target_kl ends a rollout's updates early."
    ),
    "use_her n_sampled_goal goal_selection_strategy replay_buffer_class replay_buffer_kwargs": (
        "For hindsight replay, give replay.her, replay.her_strategy and replay.her_share. There is no other buffer."
    ),
    "use_sde sde_sample_freq use_sde_at_warmup": (
        "snugrl has no state-dependent exploration. For smooth exploration, give algo.noise_correlation=0.8."
    ),
    "noise noise_type": "In snugrl it is algo.action_noise, with algo.noise_correlation for Ornstein-Uhlenbeck noise.",
    "optimizer_kwargs optimizer_class": (
        "In snugrl they are algo.optimizer, algo.adam_eps, algo.adam_betas and algo.weight_decay."
    ),
    "momentum": "snugrl's RMSProp has no momentum. For Adam's, give algo.adam_betas.",
    "machine": "Only `snugrl plan` takes it, as an argument. A run uses the machine that it is started on.",
    "ortho_init": "The initial weights cannot be set. Remove it.",
    "clip_obs": "Normalised observations are always clipped at 10. Remove it.",
}
ADVICE = {theirs: advice for names, advice in _ADVICE_BY_NAMES.items() for theirs in names.split()}
"""For names that no one setting stands for."""
