"""Dotted keys: flattening settings to them, and naming the one that a mistyped key meant."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from snugrl.errors import InputError

GROUPS = ("algo", "net", "eval", "replay", "selfplay", "wandb", "env_args")

_PEER_NAMES = {
    "workers": "num_workers num_env_runners num_rollout_workers n_workers workers_cpus",
    "device": "num_gpus cuda cuda_idx gpu",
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
    "algo.gamma": "discount",
    "algo.epochs": "n_epochs num_epochs update_epochs num_sgd_iter",
    "algo.batch_size": "minibatch_size sgd_minibatch_size buffer_batch_size",
    "algo.minibatches": "num_minibatches",
    "algo.clip": "clip_range clip_param clip_eps clip_coef ratio_clip",
    "algo.entropy_coef": "ent_coef entropy_coeff entropy_loss_coeff",
    "algo.value_coef": "vf_coef vf_loss_coeff value_loss_coeff",
    "algo.gae_lambda": "lambda lambda_",
    "algo.max_grad_norm": "grad_clip clip_grad_norm",
    "algo.lr_decay_to": "anneal_lr linear_lr_schedule lr_linear_decay",
    "algo.learning_starts": "min_steps_learn num_steps_sampled_before_learning_starts",
    "algo.updates_per_step": "gradient_steps replay_ratio training_intensity",
    "algo.target_every": "target_update_interval target_network_update_freq",
    "algo.epsilon_end": "exploration_final_eps eps_finish",
    "algo.n_step": "n_step_return",
    "algo.double": "double_q double_dqn",
    "algo.mixer_hidden": "mixer_embedding_dim mixer_hypernet_hidden_dim mixing_embed_dim hypernet_embed",
    "algo.orderings": "sample_size",
    "algo.alpha_lr": "lr_alpha",
    "algo.reward_scale": "rew_scale",
    "algo.epsilon_start": "eps_start",
    "algo.exploration_fraction": "eps_decay",
    "net.hidden": "net_arch fcnet_hiddens hidden_sizes hidden_size fc_dim_size gru_hidden_dim",
    "net.recurrent": "use_lstm",
    "selfplay.opponents": "policy_mapping_fn policies policies_to_train",
    "loggers": "tensorboard_log logger logger_config wandb_mode",
    "callbacks": "callback callbacks_class",
    "eval.episodes": "n_eval_episodes evaluation_duration test_num_envs",
    "eval.every": "eval_freq evaluation_interval",
}
_OTHER_UNITS = {
    "train_batch_size": "Divide it by envs for algo.rollout_steps, or with a replay give algo.batch_size.",
    "n_steps": "In snugrl it is algo.rollout_steps. For rlpyt's total, give steps.",
}
_OURS_BY_PEER_NAME = {theirs: ours for ours, names in _PEER_NAMES.items() for theirs in names.split()}


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"algo": {"lr": 1}}` into `{"algo.lr": 1}`. Keys that are already dotted stay."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "algo" and isinstance(value, str):
            entries = {"algo.name": value}
        elif key in GROUPS and value is None:
            entries = {}
        elif key in GROUPS:
            if not isinstance(value, Mapping):
                raise InputError(f"{key} is a group of settings, and got {value!r}. Set one of them: {key}.NAME=VALUE.")
            entries = {f"{key}.{name}": item for name, item in value.items()}
        else:
            entries = {key: value}
        for name, item in entries.items():
            if name in flat:
                raise InputError(f"{name} is given twice. Keep one.")
            flat[name] = item
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        group, dot, name = key.partition(".")
        if dot:
            nested.setdefault(group, {})[name] = value
        else:
            nested[key] = value
    return nested


def unknown_key(key: str, known: Collection[str], others: Collection[str], owner: str) -> InputError:
    """The error for `key`, where `known` are the settings of `owner` and `others` exist only elsewhere."""
    if key in others:
        return InputError(f"{key} does not apply to {owner}. Remove it.")
    name = key.lower().rpartition(".")[2]
    if name in _OTHER_UNITS:
        return InputError(f"{key} is not a setting. {_OTHER_UNITS[name]}")
    if ours := _OURS_BY_PEER_NAME.get(name):
        where = f", which does not apply to {owner}" if ours in others else ""
        return InputError(f"{key} is not a setting. In snugrl it is {ours}{where}.")
    close = [other for other in known if other.rpartition(".")[2] == name]
    close = close or difflib.get_close_matches(key.lower(), known, n=1)
    close = close or difflib.get_close_matches(f"algo.{name}", known, n=1, cutoff=0.8)
    hint = f"Did you mean {close[0]}?" if close else f"The settings of {owner} are: {', '.join(sorted(known))}."
    return InputError(f"{key} is not a setting. {hint}")
