"""Reads a hyperparameter file of the RL Baselines3 Zoo, with Stable-Baselines3's defaults for what it leaves out."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugrl.algorithms.registry import ALGORITHMS
from snugrl.config.keys import GROUPS
from snugrl.config.synonyms import SYNONYMS
from snugrl.config.units import parse_count
from snugrl.config.unknown_keys import advice_on
from snugrl.errors import InputError

_ALL = {"n_envs": 1, "gamma": 0.99, "policy": "MlpPolicy", "normalize": False, "policy_kwargs": {}, "env_kwargs": {}}
_ON_POLICY = _ALL | {"ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_OFF_POLICY = _ALL | {"buffer_size": 10**6, "learning_starts": 100, "train_freq": 1, "gradient_steps": 1, "n_steps": 1}
_CONTROL = _OFF_POLICY | {"batch_size": 256, "tau": 0.005}
_DDPG = _CONTROL | {"learning_rate": 1e-3, "noise_type": None, "noise_std": 0.0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _ON_POLICY
    | {"learning_rate": 3e-4, "n_steps": 2048, "batch_size": 64, "n_epochs": 10, "gae_lambda": 0.95}
    | {"clip_range": 0.2, "normalize_advantage": True, "clip_range_vf": None, "target_kl": None},
    "a2c": _ON_POLICY
    | {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "normalize_advantage": False, "use_rms_prop": True}
    | {"rms_prop_eps": 1e-5},
    "dqn": _OFF_POLICY
    | {"learning_rate": 1e-4, "batch_size": 32, "train_freq": 4, "target_update_interval": 10_000}
    | {"exploration_fraction": 0.1, "exploration_initial_eps": 1.0, "exploration_final_eps": 0.05, "max_grad_norm": 10},
    "sac": _CONTROL | {"learning_rate": 3e-4, "ent_coef": "auto", "target_entropy": "auto"},
    "td3": _DDPG | {"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
    "ddpg": _DDPG,
}
# What Stable-Baselines3 does without a key for it.
_IMPLIED: dict[str, dict[str, Any]] = {
    "ppo": {"net.hidden": [64, 64], "net.activation": "tanh", "algo.greedy_action": "mode"},
    "a2c": {"net.hidden": [64, 64], "net.activation": "tanh", "algo.greedy_action": "mode"},
    "dqn": {"net.hidden": [64, 64], "net.activation": "relu", "algo.double": False, "algo.huber_delta": 1.0},
    "sac": {"net.hidden": [256, 256], "net.activation": "relu"},
    "td3": {"net.hidden": [400, 300], "net.activation": "relu"},
    "ddpg": {"net.hidden": [400, 300], "net.activation": "relu"},
}
# With these values they ask for nothing.
_NO_OPS: dict[str, Any] = {"use_sde": False, "sde_sample_freq": -1, "optimize_memory_usage": False}
_NO_OPS |= {"ortho_init": True, "log_std_init": 0, "clip_obs": 10, "frame_stack": 1}
_NO_OPS_BY_ALGO = {"dqn": {"tau": 1}, "sac": {"target_update_interval": 1}}
_OU_DT = 0.01
_OU_CORRELATION = 1 - 0.15 * _OU_DT  # Stable-Baselines3's process has θ = 0.15.
_MAX_EXPRESSION_LENGTH = 2000


def is_zoo_file(data: Mapping[str, Any]) -> bool:
    """Whether `data` is laid out as the Zoo's files are: an entry for each env, and nothing else."""
    entries = all(key not in GROUPS and isinstance(entry, Mapping) for key, entry in data.items())
    return entries and any("n_timesteps" in entry or "policy" in entry for entry in data.values())


def zoo_settings(data: Mapping[str, Any], given: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The dotted keys of the entry for the `given` env and algorithm. The Zoo names its files after the algorithm."""
    env = _entry_for(data, given.get("env"), path)
    algo = str(given.get("algo.name", path.stem)).strip().lower()
    if algo not in _DEFAULTS:
        keys = (f"  {key}: {_advice(key, 'ppo')}" for key in data[env])
        first = f"{path} is an RL Zoo file, which is read for {', '.join(_DEFAULTS)}. Name one of them first, as in "
        message = "\n".join([f"{first}`snugrl train ppo --config {path}`, or rewrite its keys:", *keys])
        raise InputError(message, code="missing_algorithm")
    translator = _Translator(algo, data[env])
    if translator.unsupported:
        lines = (f"  {key}: {why}" for key, why in translator.unsupported.items())
        message = "\n".join([f"{path} sets what snugrl's {algo} cannot do in the same way, under {env}:", *lines])
        raise InputError(message, code="unsupported_zoo_setting")
    return {"algo.name": algo, "env": env, "preset": "none", **translator.settings}


def _entry_for(data: Mapping[str, Any], env: Any, path: Path) -> str:
    by_name = {name.lower(): name for name in data}
    family = "atari" if str(env).lower().startswith("ale/") else "default"
    wanted = [] if env is None else [str(env).lower(), family, "default"]
    if name := next((by_name[name] for name in wanted if name in by_name), None):
        return name
    if len(data) == 1:
        return next(iter(data))
    lacking = "an entry for each env" if env is None else f"no entry for {env}"
    message = f"{path} is an RL Zoo file with {lacking}. Name one after the algorithm: {', '.join(data):.2000}."
    raise InputError(message, code="missing_env")


def _advice(key: str, algo: str) -> str:
    own = {f"algo.{name}" for name in ALGORITHMS[algo].model_fields}
    others = {f"algo.{name}" for group in ALGORITHMS.values() for name in group.model_fields} - own
    return advice_on(key[:80], own, others, algo) or "snugrl has no such setting. Remove it."


class _Translator:
    """A translator of one entry into `settings`. `unsupported` has a reason for each key with no exact equivalent."""

    def __init__(self, algo: str, entry: Mapping[str, Any]) -> None:
        self._algo, self._entry = algo, _DEFAULTS[algo] | dict(entry)
        self.settings: dict[str, Any] = dict(_IMPLIED[algo])
        self.unsupported: dict[str, str] = {}
        no_ops = _NO_OPS | _NO_OPS_BY_ALGO.get(algo, {})
        for key, value in self._entry.items():
            if key in _DEFAULTS[algo] or key == "n_timesteps":
                try:
                    self.settings |= self._translate(key, value)
                except ValueError as error:
                    self.unsupported[key] = f"{error}."
            elif key not in no_ops or no_ops[key] != value:
                self.unsupported[key] = _advice(key, algo)

    def _translate(self, key: str, value: Any) -> dict[str, Any]:
        off_policy = "buffer_size" in _DEFAULTS[self._algo]
        match key:
            case "learning_rate" if str(value).startswith("lin_"):
                return {"algo.lr": float(value.removeprefix("lin_")), "algo.lr_decay_to": 0}
            case "clip_range" | "clip_range_vf" if str(value).startswith("lin_"):
                return {SYNONYMS[key]: f"linear({float(value.removeprefix('lin_'))},0)"}
            case _ if str(value).startswith(("lin_", "auto_")):
                raise ValueError(f"give a number in place of {value:.40}")
            case "policy" if str(value).lower() not in ("mlppolicy", "multiinputpolicy"):
                raise ValueError("only MlpPolicy and MultiInputPolicy are read. Remove it, and give net.cnn=true")
            case "policy":
                return {"net.cnn": value.lower() == "multiinputpolicy"}
            case "policy_kwargs":
                return self._network(_mapping(value))
            case "env_kwargs":
                return {f"env_args.{name}": item for name, item in _mapping(value).items()}
            case "normalize":
                parts = {"norm_obs": value, "norm_reward": value} if isinstance(value, bool) else _mapping(value)
                self._refuse_all_but(parts, key, ("norm_obs", "norm_reward"))
                return {SYNONYMS[name]: parts.get(name, True) for name in ("norm_obs", "norm_reward")}
            case "n_steps":
                return {"algo.n_step" if off_policy else "algo.rollout_steps": value}
            case "use_rms_prop" | "rms_prop_eps" if "optimizer_class" in _mapping(self._entry["policy_kwargs"]):
                return {}
            case "use_rms_prop":
                return {"algo.optimizer": "rmsprop" if value else "adam"}
            case "noise_type" if value not in (None, "normal", "ornstein-uhlenbeck"):
                raise ValueError("write normal or ornstein-uhlenbeck")
            case "noise_type":
                return {"algo.noise_correlation": _OU_CORRELATION} if value == "ornstein-uhlenbeck" else {}
            case "noise_std":
                scales = {None: 0.0, "ornstein-uhlenbeck": math.sqrt(_OU_DT / (1 - _OU_CORRELATION**2))}
                return {"algo.action_noise": float(value) * scales.get(self._entry["noise_type"], 1.0)}
            case "train_freq" | "gradient_steps" | "target_update_interval":
                return self._schedule(key)
        return {SYNONYMS.get(key, f"algo.{key}"): value}

    def _schedule(self, key: str) -> dict[str, Any]:
        every = self._entry["train_freq"]
        if isinstance(every, list) and every[1:] != ["step"]:
            if key != "train_freq":
                return {}
            raise ValueError("updates follow a number of steps, and not of episodes. Give a number")
        ticks = parse_count(every[0] if isinstance(every, list) else every)
        if (steps := ticks * parse_count(self._entry["n_envs"])) < 1:
            raise ValueError("train_freq and n_envs must be at least 1")
        updates = steps if self._entry["gradient_steps"] == -1 else parse_count(self._entry["gradient_steps"])
        if key == "target_update_interval":
            # Their target network is copied while steps are collected, so at most once for each burst of updates.
            return {"algo.target_every": max(updates, round(parse_count(self._entry[key]) * updates / steps))}
        return {"algo.rollout_steps": ticks, "algo.updates_per_step": updates / steps}

    def _network(self, given: Mapping[str, Any]) -> dict[str, Any]:
        read = ("net_arch", "activation_fn", "n_critics", "optimizer_class", "optimizer_kwargs")
        # Without gSDE, SAC's initial log standard deviation is not read.
        self._refuse_all_but(given, "policy_kwargs", (*read, "log_std_init") if self._algo in ("ppo", "a2c") else read)
        settings = {SYNONYMS["n_critics"]: given["n_critics"]} if "n_critics" in given else {}
        settings |= {"algo.log_std_init": given["log_std_init"]} if given.get("log_std_init") else {}
        if isinstance(widths := given.get("net_arch"), dict):
            critic = widths.get("vf", widths.get("qf"))
            settings |= {"net.hidden": widths.get("pi")} | (
                {} if critic == widths.get("pi") else {"net.critic_hidden": critic}
            )
        elif "net_arch" in given:
            settings["net.hidden"] = widths
        for name, key in (("activation_fn", "net.activation"), ("optimizer_class", "algo.optimizer")):
            settings |= {key: str(given[name]).rpartition(".")[2].lower()} if name in given else {}
        options = _mapping(given.get("optimizer_kwargs"))
        self._refuse_all_but(options, "policy_kwargs.optimizer_kwargs", ("eps", "betas", "weight_decay"))
        return settings | {SYNONYMS.get(name, f"algo.{name}"): value for name, value in options.items()}

    def _refuse_all_but(self, given: Mapping[str, Any], group: str, read: tuple[str, ...]) -> None:
        for name, value in given.items():
            if name not in read and (name not in _NO_OPS or _NO_OPS[name] != value):
                self.unsupported[f"{group}.{name}"] = _advice(name, self._algo)


def _mapping(value: Any) -> dict[str, Any]:
    """The Zoo evaluates such text as Python. Here it is only parsed."""
    if value is None:
        return {}
    if isinstance(value, str) and len(value) <= _MAX_EXPRESSION_LENGTH:
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = _literal(ast.parse(value.strip(), mode="eval").body)
    if not isinstance(value, dict):
        raise ValueError("expected dict(NAME=VALUE, ...) of plain values, since nothing in a config is run")
    return {str(name): item for name, item in value.items()}


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {each.arg: _literal(each.value) for each in keywords}
        case ast.Dict(keys=keys, values=values):
            return {key and _literal(key): _literal(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_literal, items))
        case ast.Attribute() | ast.Name():
            return ast.unparse(node)
    return ast.literal_eval(node)
