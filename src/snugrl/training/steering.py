"""What a user, a callback or a stop rule may do to one seed between two updates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.algorithms.resolve import without_decay
from snugrl.compiling import named_arrays
from snugrl.config.policies import split_policy_key
from snugrl.errors import InputError
from snugrl.training.train_spec import TrainSpec


def checked_state(state: Any, like: Any) -> Any:
    """A user's state as fresh arrays of the dtypes in `like`, or an error that says how it differs."""
    structure: object = jax.tree.structure(like)
    if structure != jax.tree.structure(state):
        message = "The new state has another structure. Start from agent.state, and change its leaves."
        raise InputError(message, code="bad_state")
    for (path, old), new in zip(jax.tree.leaves_with_path(like), jax.tree.leaves(state), strict=True):
        if jnp.shape(new) != old.shape:
            message = f"state{jax.tree_util.keystr(path)} has shape {jnp.shape(new)}. Give it shape {old.shape}."
            raise InputError(message, code="bad_state")
    state = jax.tree.map(lambda old, new: jnp.array(new, old.dtype), like, state)
    if bad := [name for name, array in named_arrays(state).items() if not jnp.isfinite(array).all()]:
        raise InputError(f"The new state has NaN or infinity in {bad[0]}. Give finite values.", code="bad_state")
    return state


class LiveHyperparameters:
    """One seed's hyperparameters as they are now: the run's, with what `Agent.set` has changed."""

    def __init__(self, train_spec: TrainSpec, changes: dict[str, Any]) -> None:
        """It keeps `changes`, which checkpoints store, up to date."""
        self._all, self._algo, self._changes = train_spec.hyperparameters, train_spec.settings.algo, changes
        self.table, self._joint_keys = self._all.table(changes), train_spec.joint_keys

    def change(self, given: Mapping[str, Any]) -> None:
        changes = {key: value.item() if getattr(value, "size", None) == 1 else value for key, value in given.items()}
        if joint := sorted(changes.keys() & self._joint_keys):
            message = f"{joint[0]} must be the same for its whole team. Set {split_policy_key(joint[0])[1]} instead."
            raise InputError(message, code="not_settable")
        settable = {*self._all.values, *self._all.follows.values(), *changes}
        changes = {key: value for key, value in without_decay(changes).items() if key in settable}
        self.table = self._all.table(self._changes | changes)
        self._changes |= changes

    def as_metrics(self, steps: int) -> dict[str, float]:
        """The learning rate, and each other that has a schedule or has been set. Rates are those after their decay."""
        values = {key: float(value) for key, value in self._all.at(self.table, np.float32(steps), np).items()}
        done = min(steps / (self._algo.schedule_steps or steps), 1)
        rates, shown = [key for key in values if key.endswith("algo.lr")], {}
        for key in (key for key in (*rates, *self._all.scheduled, *self._changes) if key in values):
            final = values.get(key.rpartition(".")[0] + ".lr_decay_to", self._algo.lr_decay_to)
            policy, own = split_policy_key(key)
            if own != "algo.lr_decay_to":
                name = ("lr" if own == "algo.lr" else own) + (f"/{policy}" if policy else "")
                shown[name] = values[key] * (1 - done + done * final if own.endswith((".lr", "_lr")) else 1)
        return shown
