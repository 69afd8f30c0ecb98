"""All that reads an older format: of a run's settings and `code/`, of a sweep, and of a pickled `Buffer`.

Where a release changes a network, a normaliser or a default, the old choice stays available as a setting. A stored run
is given that setting here, so that it acts and resumes as it did.
"""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections import namedtuple
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_FORMAT_1_NET = {"padding": False, "scale_integers": True, "normalizer": "plain"}
_FORMAT_1 = {f"net.{name}": value for name, value in _FORMAT_1_NET.items()} | {"greedy_policy": True}
_FORMAT_1 |= {"policies": "shared", "reward_shaping": 0.0}
_FORMAT_1_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "dqn": {"algo.huber_delta": 1.0},
    "rainbow": {"algo.huber_delta": 1.0},
    "dreamer": {"algo.two_hot_mean": "symlog"},
    **{name: {"algo.greedy_action": "mode"} for name in ("ppo", "a2c", "pg", "impala", "ippo", "mappo")},
}


def migrated_settings(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The dotted keys of a config.yaml of format `version`, with what that format implied made explicit."""
    if version > 1:
        return dict(stored)
    has_buffer = any(key.startswith("replay.") for key in stored)
    stored = {"replay.her": False, **stored} if has_buffer else stored
    return _FORMAT_1 | _FORMAT_1_BY_ALGORITHM.get(str(stored.get("algo.name")), {}) | dict(stored)


def migrated_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's arrays. Format 1 kept only a JAX team's mean return, which stands in for each agent's."""
    added = {}
    for envs in ("envs", "pool/batch"):
        if (reward := saved.get(f"{envs}/step/reward")) is not None and reward.ndim == 2:
            added[f"{envs}/tally/returns"] = saved[f"{envs}/tally/total_reward"][:, None].repeat(reward.shape[1], 1)
    return added | dict(saved)


def limits_config_values(version: int) -> bool:
    """Whether a config.yaml of this format keeps to the limit on keys and values. Format 1 had none."""
    return version > 1


def stores_all_modules(version: int) -> bool:
    """Whether a `code/` of this format has every module of the user's. Format 1 had only the files in its settings."""
    return version > 1


def is_format_1_sweep(threads: int | None) -> bool:
    """Tells by the `threads` of its sweep.json. Such a sweep made every run's folder first, and has no `code/`."""
    return not threads


# A pickle names each class and function by the module that defined it. These are the modules that have moved, and
# then the names that have changed or have left their module, by their old path under `snugrl.`.
_MOVED_MODULES = {
    "algos.algorithm": "snugrl.extend",
    "algos.learning": "snugrl.extend",
    "algos.returns": "snugrl.extend",
    "api.public": "snugrl",
    "extend.conformance": "snugrl.extend",
    "nets.encoders": "snugrl.networks.encoders",
    "nets.layers": "snugrl.networks.layers",
    "nets.mixers": "snugrl.networks.mixers",
    "nets.normalizer": "snugrl.networks.normalizer",
    "nets.spikes": "snugrl.networks.spikes",
    "nets.torso": "snugrl.networks.torso",
    "planner.plan": "snugrl.runs.plan",
    "replay.buffer": "snugrl.replay",
    "runs.policy": "snugrl",
}
_MOVED_NAMES = {
    "config.settings.NetSettings": ("snugrl.extend", "NetSettings"),
    "nets.cells.Gru": ("snugrl.networks.torso", "GRU"),
    "nets.cells.Lstm": ("snugrl.networks.torso", "LSTM"),
    "nets.encoders.CategoryEncoder": ("snugrl.networks.encoders", "OneHotEncoder"),
}
# The records in which a `Buffer` was pickled. It is plain data now.
_BUFFER_RECORDS = {"replay.pieces": ("Piece", "kind start stop arrays"), "replay.stacks": ("Stack", "outer depth")}


def define_old_buffer_records() -> None:
    """Lets a user's own `pickle.load` find the records inside a `Buffer` that an earlier release pickled."""
    for path, (name, fields) in _BUFFER_RECORDS.items():
        module = ModuleType(f"snugrl.{path}")
        vars(module)[name] = namedtuple(name, fields)
        sys.modules.setdefault(module.__name__, module)


def load_pickle(data: bytes) -> Any:
    """Loads an object from a run's `code/`, whichever release pickled it."""
    unpickler = _Unpickler(io.BytesIO(data))
    loaded = unpickler.load()
    for part in unpickler.memo.copy().values():
        _upgrade(part)
    return loaded


class _Unpickler(pickle.Unpickler):
    """An unpickler that looks for snugrl's classes and functions where they are now."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_if_present
        if module.startswith("snugrl."):
            path = module.removeprefix("snugrl.")
            module, name = _MOVED_NAMES.get(f"{path}.{name}") or (_MOVED_MODULES.get(path, module), name)
        return super().find_class(module, name)


def _import_if_present(name: str) -> ModuleType:
    """With a function that uses `snugrl` and any attribute `.nets`, cloudpickle lists `snugrl.nets`, and so on."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("snugrl."):
            raise
        return ModuleType(name)


def _upgrade(part: Any) -> None:
    """Gives a loaded instance, or a user's subclass, the attributes that its class has gained since it was pickled."""
    is_class = isinstance(part, type)
    bases = [base for base in (part if is_class else type(part)).__mro__ if str(base.__module__).startswith("snugrl.")]
    if not bases or part is bases[0]:
        return
    names = {base.__name__ for base in bases}
    if hasattr(bases[0], "model_fields"):
        _add_missing_fields(part, bases[0], _FORMAT_1_NET if "NetSettings" in names else {})
    elif not is_class and "ImageEncoder" in names:
        vars(part).setdefault("padding", (0,) * len(part.shape))
    elif not is_class and "Torso" in names:
        vars(part).setdefault("norms", None)


def _add_missing_fields(part: Any, model: Any, old_defaults: Mapping[str, Any]) -> None:
    """`part` is an instance or a subclass of the pydantic `model`. A subclass is pickled with its inherited fields."""
    optional = {name: field for name, field in model.model_fields.items() if not field.is_required()}
    fields = {name: old_defaults.get(name, field.get_default()) for name, field in optional.items()}
    private = {name: attribute.get_default() for name, attribute in model.__private_attributes__.items()}
    if isinstance(part, type):
        known = {**part.model_fields, **part.__private_attributes__}  # type: ignore[attr-defined]
        for name in (fields | private).keys() - known.keys():
            setattr(part, name, (fields | private)[name])
    elif type(part) is model:
        vars(part).update(fields | vars(part))
        object.__setattr__(part, "__pydantic_private__", private | (part.__pydantic_private__ or {}) or None)
