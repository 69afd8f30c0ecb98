"""Starts a new run from another's weights and normalisers, with a fresh optimiser."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from snugrl.algorithms.policies.groups import PolicyGroup, policy_groups
from snugrl.algorithms.policies.resolving import naming_policy
from snugrl.compiling import leaf_names
from snugrl.config.keys import flatten
from snugrl.config.policies import NETWORK
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, add_prefix, strip_prefix
from snugrl.errors import InputError
from snugrl.runs.checkpoints import POLICY, STATE, Checkpoint, Checkpoints
from snugrl.runs.init_from import SourceRun
from snugrl.runs.stored_policies import read_spec
from snugrl.runs.stored_weights import find_policy
from snugrl.training.clones import CRITIC_PARTS, for_successor
from snugrl.training.train_spec import TrainSpec

INIT = "init"
"""The kind of checkpoint in which a run keeps what it starts from, since the other run may go on or go away."""
_ALWAYS_FRESH = re.compile(r"optimizer|opt_state|running_return|reward_pairs")
_REWARD_SCALE = "normalizer/returns"
# If the weights still fit under another value of these, they act the same.
_MAY_DIFFER = (
    *("algo.normalize_obs", "algo.normalize_reward", "algo.clip_reward", "algo.reward_scale", "algo.critics"),
    *("algo.mixer_hidden", "net.shared", "net.critic_hidden", "net.cnn"),
)


class WarmStart:
    """Reads what each policy of a new run starts from."""

    def __init__(self, train_spec: TrainSpec, note: Callable[[str], None]) -> None:
        settings, spec, state = train_spec.settings, train_spec.spec, train_spec.state
        self._parts: dict[str | None, PolicyStart] = {}
        for group in policy_groups(settings, spec) or [PolicyGroup("this run", ())]:
            member = train_spec.policies and train_spec.policies.members[group.name]
            own = member.settings if member else settings
            if own.init_from and group.own.acts == NETWORK:
                agents = {str(spec.group.agents[index]) for index in group.agents} if spec.group else set()
                source = SourceRun.named(own.init_from).for_policy(group.name, agents.__contains__)
                if member:
                    parts = member.algorithm, member.view.spec, state[group.name]
                    self._parts[group.name] = PolicyStart(source, own, *parts, note)
                else:
                    self._parts[None] = PolicyStart(source, own, train_spec.algorithm, spec, state, note)

    def read(self, seed: int) -> tuple[Arrays, str]:
        """The arrays that a seed starts from, by their names in its state, and an account of them."""
        arrays, accounts = dict[str, Any](), []
        for name, part in self._parts.items():
            with naming_policy(name) if name else nullcontext():
                own, account = part.read(seed)
            arrays |= add_prefix(name, own) if name else own
            accounts.append(f"The policy {name} has {account}" if name else account)
        return arrays, " ".join(accounts)

    def store(self, seed: int, checkpoints: Checkpoints) -> None:
        arrays, account = self.read(seed)
        checkpoints.write(INIT, {"seed": seed, "step": 0, "tick": 0, "account": account}, [(POLICY, arrays)], 1)


class PolicyStart:
    """Maps a stored policy's arrays onto the `state` of a new one, by their names."""

    def __init__(
        self, source: SourceRun, settings: Settings, algorithm: Any, spec: Spec, state: Any, note: Callable[[str], None]
    ) -> None:
        self._source, self._settings, self._note = source, settings, note
        self._names, (self._shapes, structure) = leaf_names(state), jax.tree.flatten(state)
        indices = algorithm.weights(jax.tree.unflatten(structure, range(len(self._shapes))))
        self._weights = dict(zip(leaf_names(indices), jax.tree.leaves(indices), strict=True))
        """The place in the state of each of the policy's arrays."""
        parts = jax.tree.leaves(jax.tree.unflatten(structure, range(len(self._shapes))), is_leaf=_is_optimizer_state)
        self._fresh = {*jax.tree.leaves(list(filter(_is_optimizer_state, parts)))}
        self._fresh |= {index for index, name in enumerate(self._names) if _ALWAYS_FRESH.search(name)}
        self._originals: list[int] = []
        """For each leaf, the first that `init` gives the same array: a target network begins as a copy."""

        def find_copies(key: Any) -> None:
            leaves, first = jax.tree.leaves(algorithm.init(key, spec)), dict[int, int]()
            self._originals = [first.setdefault(id(leaf), index) for index, leaf in enumerate(leaves)]

        jax.eval_shape(find_copies, jax.random.key(0))

    def read(self, seed: int) -> tuple[Arrays, str]:
        """The arrays that a seed starts from, by their names in its state, and an account of them."""
        source, checkpoint = self._source, self._checkpoint(seed)
        policy, has_state = checkpoint.read(POLICY), f"{STATE}.safetensors" in checkpoint.manifest["files"]
        if has_state and (damage := checkpoint.damage(only=STATE)):
            raise InputError(f"init_from: {damage} Pick another step.", code="damaged_checkpoint")
        state = strip_prefix("state", checkpoint.read(STATE)) if has_state else {}
        if source.policy:
            policy, state = (strip_prefix(source.policy, arrays) for arrays in (policy, state))
        may_lack: tuple[str, ...] = ()
        if source.settings.algo.abilities.offline:
            policy = for_successor(policy, {name: self._shapes[index] for name, index in self._weights.items()})
            state, may_lack = {name: x for name, x in state.items() if not name.startswith("target/")}, CRITIC_PARTS
        for name in sorted(self._weights.keys() | policy.keys(), key=lambda name: (name not in policy, name)):
            if _REWARD_SCALE not in name and not name.startswith(may_lack):
                self._require_fit(name, policy.get(name), self._weights.get(name))
        self._require_same_meaning()

        loaded = {index: policy[name] for name, index in self._weights.items() if name in policy}
        for index, (name, shape) in enumerate(zip(self._names, self._shapes, strict=True)):
            if name in state and index not in loaded and shape.dtype.kind == "f" and index not in self._fresh:
                loaded[index] = self._require_fit(name, state[name], index)
        copied = {self._originals[index]: array for index, array in loaded.items()}
        for index, original in enumerate(self._originals):
            if original in copied and index not in self._fresh:
                loaded.setdefault(index, copied[original])

        arrays = {self._names[index]: array for index, array in sorted(loaded.items())}
        fresh = [
            name for name, shape in zip(self._names, self._shapes, strict=True) if name not in arrays and shape.size
        ]
        origin = f"{source.folder.path}#{source.policy}" if source.policy else source.folder.path
        account = (
            f"init_from: {origin}, seed {checkpoint.manifest['seed']} at step {checkpoint.step:,}. "
            f"Loaded {sum(array.size for array in arrays.values()):,} values: {_parts(arrays, fresh)}. "
            f"Fresh: {_parts(fresh, arrays) or 'nothing'}."
        )
        return arrays, account

    def _checkpoint(self, seed: int) -> Checkpoint:
        """Of the same seed if the source has it. Otherwise its seeds take turns."""
        folder, step, settings, _ = self._source
        started = [each for each in settings.seed_list if folder.checkpoints(each).newest_first()] or [settings.seed]
        chosen = seed if seed in started else started[(seed - self._settings.seed) % len(started)]
        try:
            return find_policy(folder, settings, chosen, step, self._note)
        except InputError as error:
            raise InputError(f"init_from: {error}", code=error.code) from None

    def _require_fit(self, name: str, array: Any, index: int | None) -> Any:
        shapes = None if array is None else array.shape, None if index is None else self._shapes[index].shape
        if shapes[0] != shapes[1]:
            there, here = ("is missing" if shape is None else f"has shape {shape}" for shape in shapes)
            team = None if self._source.policy else read_spec(self._source.folder).team
            is_padded = team and (max(team.obs_groups) or not team.same_action_space)
            raise InputError(
                f"init_from: {name} {there} in {self._source.folder.path}, and {here} in this run. Start from a run "
                "whose env has spaces of the same sizes and whose algorithm has the same networks, and leave the "
                "settings under net. and algo.normalize_obs to be taken from it."
                + " Its unlike agents shared one network, which fits only under policies=shared." * bool(is_padded)
                + " A clone goes into an actor-critic. Give a Q-learner its dataset as data instead."
                * self._source.settings.algo.abilities.offline,
                code="weights_do_not_fit",
            )
        return array

    def _require_same_meaning(self) -> None:
        own, has_critic = flatten(self._settings.as_dict()), self._source.settings.algo.abilities.critic
        may_differ = _MAY_DIFFER if has_critic else (*_MAY_DIFFER, "net.critic_keys")
        for key, value in self._source.network_settings().items():
            if own.get(key, value) != value and key not in may_differ:
                raise InputError(
                    f"init_from: {self._source.folder.path} has {key}={value}, and under {own[key]} its weights would "
                    f"compute something else. Give {key}={value}.",
                    code="weights_do_not_fit",
                )


def initial_weights(checkpoints: Checkpoints) -> Callable[[Any], Any] | None:
    """A function that puts what `WarmStart` has stored for a seed into its initial state, if anything was stored."""
    if not (stored := checkpoints.newest_first(INIT)):
        return None
    if damage := stored[0].damage(only=POLICY):
        message = f"{damage} Delete {stored[0].path}, and init_from is read again."
        raise InputError(message, code="damaged_checkpoint")
    arrays = stored[0].read(POLICY)

    def edit(state: Any) -> Any:
        leaves, structure = jax.tree.flatten(state)
        named = zip(leaf_names(state), leaves, strict=True)
        return jax.tree.unflatten(structure, [jnp.array(arrays[n], x.dtype) if n in arrays else x for n, x in named])

    return edit


def _is_optimizer_state(node: Any) -> bool:
    return type(node).__module__.startswith("optax")


def _parts(names: Iterable[str], others: Iterable[str]) -> str:
    """The names, each cut to as few levels as tell it from all `others`."""
    taken = {"/".join(parts[:n]) for parts in (other.split("/") for other in others) for n in range(1, len(parts) + 1)}
    found = []
    for parts in (name.split("/") for name in names):
        least = 2 if parts[0] in ("weights", "learning") else 1
        prefixes = ("/".join(parts[:n]) for n in range(min(least, len(parts)), len(parts) + 1))
        found.append(next(prefix for prefix in prefixes if prefix not in taken))
    return ", ".join(dict.fromkeys(found))
