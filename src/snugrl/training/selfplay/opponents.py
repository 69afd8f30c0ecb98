"""Builds the fixed opponent that a name stands for."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from snugrl.algorithms.build import build_algorithm
from snugrl.compiling import Program
from snugrl.config.references import CURRENT, OBJECT_PREFIX, POOL, RANDOM, UserCode, is_code, names_a_run
from snugrl.envs.script import Script
from snugrl.envs.spec import Spec
from snugrl.envs.user_code import load_object
from snugrl.errors import InputError
from snugrl.runs.branching import split_step
from snugrl.runs.checkpoints import STATE
from snugrl.runs.edits import network_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.stored_policies import read_spec
from snugrl.runs.stored_weights import find_policy, read_weights, weight_shapes
from snugrl.system.files import copy_file
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.evaluation import compile_policy
from snugrl.training.selfplay.players import ActingNetwork, NetworkPlayer, Player, RandomPlayer, ScriptedPlayer


class StoredPolicy(NamedTuple):
    """One seed of a run, ready to act."""

    act: Program
    carry: Any
    weights: list[Any]
    spec: Spec


class Opponents:
    """A factory of fixed opponents: random play, the policy of a stored run, or the user's function."""

    def __init__(
        self,
        spec: Spec,
        envs: int,
        code: UserCode,
        beat: Heartbeat,
        note: Callable[[str], None],
        trusted: Sequence[str] = (),
    ) -> None:
        """Another run may need only the `trusted` code, which this one runs anyway."""
        self._trusted = {name for name in trusted if not name.startswith(OBJECT_PREFIX)}
        self.spec, self._envs, self._code, self._beat, self._note = spec, envs, code, beat, note

    def build(self, name: str, *, number: int = 0, greedy: bool = False) -> Player:
        """Of a run folder it takes the latest policy of seed `number`, modulo its number of seeds."""
        if name == RANDOM:
            return RandomPlayer(self.spec)
        if name in (CURRENT, POOL):
            message = f"{name} is an opponent only in training. Give random, a run folder or file.py:name."
            raise InputError(message, code="unknown_opponent")
        if names_a_run(name):
            return self._player(*self._open_run(name), number, greedy=greedy)
        return ScriptedPlayer(self.script(name), self.spec, self._beat)

    def script(self, name: str) -> Script:
        assert self.spec.group is not None
        return Script(f"The opponent {name}", load_object(name, self._code), self.spec.group)

    def every_seed(self, name: str, env: Spec, *, greedy: bool) -> dict[str, StoredPolicy]:
        """A run's policies, by their names in a table."""
        loaded = self._load(*self._open_run(name), env, None, greedy=greedy)
        return {f"{name}, seed {seed}": stored for seed, stored in loaded.items()}

    def build_from_copy(self, name: str, folder: RunFolder) -> Player:
        """For the run in `folder`, which keeps a copy of another run's policy, since that run may go on or go away."""
        if not names_a_run(name):
            return self.build(name)
        copy = folder.opponents / hashlib.sha256(name.encode()).hexdigest()[:12]
        if not copy.exists():
            source, step = self._open_run(name)
            settings, staging = source.read_settings(), RunFolder(copy.with_suffix(".partial"))
            policy = find_policy(source, settings, settings.seed, step, self._note).path
            shutil.rmtree(staging.path, ignore_errors=True)
            without_state = shutil.ignore_patterns(f"{STATE}.*")
            shutil.copytree(policy, staging.path / policy.relative_to(source.path), ignore=without_state)
            for file in (source.config, source.provenance, source.spec):
                copy_file(file, staging.path / file.name, private=not file.stat().st_mode & 0o077)
            staging.path.rename(copy)
        return self._player(RunFolder(copy), split_step(name)[1], 0, greedy=False)

    def _open_run(self, name: str) -> tuple[RunFolder, int | str | None]:
        path, step = split_step(name)
        folder = RunFolder(path)
        if not folder.config.is_file():
            raise InputError(
                f"There is no opponent {name}. Give random, a run folder or file.py:name, or in training also "
                "current or pool.",
                code="unknown_opponent",
            )
        if not (stored := read_spec(folder)).plays_like(self.spec):
            raise InputError(
                f"The opponent {name} was trained on other spaces.\n  its:  {stored}\n  here: {self.spec}\n"
                "Give a run of the same game.",
                code="spaces_changed",
            )
        return folder, step

    def _player(self, folder: RunFolder, step: int | str | None, number: int, *, greedy: bool) -> Player:
        (stored,) = self._load(folder, step, read_spec(folder), number, greedy=greedy).values()
        assert stored.spec.players is not None
        return NetworkPlayer(ActingNetwork(stored.act.run, stored.carry, stored.spec.players), stored.weights)

    def _load(
        self, folder: RunFolder, step: int | str | None, env: Spec, number: int | None, *, greedy: bool
    ) -> dict[int, StoredPolicy]:
        """The policy of every seed, or of one, compiled for the Steps of `env`."""
        settings, spec = folder.read_settings(), read_spec(folder)
        seeds = [seed for seed in settings.seed_list if folder.checkpoints(seed).newest_first()] or [settings.seed]
        seeds = seeds if number is None else [seeds[number % len(seeds)]]
        checkpoints = {seed: find_policy(folder, settings, seed, step, self._note) for seed in seeds}
        if untrusted := sorted(set(filter(is_code, network_code(settings))) - self._trusted):
            raise InputError(
                f"The opponent {folder.path} needs the code {untrusted[0]}, which this run does not name. "
                "Give a function (obs, mask) that acts by snugrl.load(..., trust_code=True).",
                code="untrusted_code",
            )
        algorithm = build_algorithm(settings, spec, self._code)
        shapes = weight_shapes(algorithm, spec)
        compiled = compile_policy(algorithm, shapes, env if env.team else spec, self._envs, greedy=greedy)
        return {
            seed: StoredPolicy(*compiled, jax.tree.leaves(read_weights(checkpoint, shapes)), spec)
            for seed, checkpoint in checkpoints.items()
        }
