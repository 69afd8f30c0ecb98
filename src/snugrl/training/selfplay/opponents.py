"""Builds the fixed opponent that a name stands for."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from snugrl.algorithms.build import build_algorithm
from snugrl.config.references import CURRENT, OBJECT_PREFIX, POOL, RANDOM, UserCode, is_code, names_a_run
from snugrl.envs.spec import Spec
from snugrl.envs.user_code import load_object
from snugrl.errors import InputError
from snugrl.runs.checkpoints import STATE
from snugrl.runs.edits import network_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.stored_weights import find_policy, read_spec, read_weights, weight_shapes
from snugrl.system.files import copy_file
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.evaluation import compile_policy
from snugrl.training.selfplay.players import ActingNetwork, NetworkPlayer, Player, RandomPlayer, ScriptedPlayer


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
        self._spec, self._envs, self._code, self._beat, self._note = spec, envs, code, beat, note

    def build(self, name: str, *, number: int = 0, greedy: bool = False) -> Player:
        """Of a run folder it takes the latest policy of seed `number`, modulo its number of seeds."""
        if name == RANDOM:
            return RandomPlayer(self._spec)
        if name in (CURRENT, POOL):
            message = f"{name} is an opponent only in training. Give random, a run folder or file.py:name."
            raise InputError(message, code="unknown_opponent")
        if names_a_run(name):
            return self._load(self._open_run(name), number, greedy=greedy)
        return ScriptedPlayer(name, load_object(name, self._code), self._spec, self._beat)

    def build_from_copy(self, name: str, folder: RunFolder) -> Player:
        """For the run in `folder`, which keeps a copy of another run's policy, since that run may go on or go away."""
        if not names_a_run(name):
            return self.build(name)
        copy = folder.opponents / hashlib.sha256(name.encode()).hexdigest()[:12]
        if not copy.exists():
            source = self._open_run(name)
            settings, staging = source.read_settings(), RunFolder(copy.with_suffix(".partial"))
            policy = find_policy(source, settings, settings.seed, None, self._note).path
            shutil.rmtree(staging.path, ignore_errors=True)
            without_state = shutil.ignore_patterns(f"{STATE}.*")
            shutil.copytree(policy, staging.checkpoints(settings.seed).folder / policy.name, ignore=without_state)
            for file in (source.config, source.provenance, source.spec):
                copy_file(file, staging.path / file.name, private=not file.stat().st_mode & 0o077)
            staging.path.rename(copy)
        return self._load(RunFolder(copy), 0, greedy=False)

    def _open_run(self, name: str) -> RunFolder:
        folder = RunFolder(Path(name))
        if not folder.config.is_file():
            raise InputError(
                f"There is no opponent {name}. Give random, a run folder or file.py:name, or in training also "
                "current or pool.",
                code="unknown_opponent",
            )
        stored, ignored = read_spec(folder), {"max_steps": None, "rules": None}
        if stored.to_json() | ignored != self._spec.to_json() | ignored:
            raise InputError(
                f"The opponent {name} was trained on other spaces.\n  its:  {stored}\n  here: {self._spec}\n"
                "Give a run of the same game.",
                code="spaces_changed",
            )
        return folder

    def _load(self, folder: RunFolder, number: int, *, greedy: bool) -> Player:
        settings, spec = folder.read_settings(), self._spec
        assert spec.players is not None
        seeds = [seed for seed in settings.seed_list if folder.checkpoints(seed).newest_first()] or [settings.seed]
        checkpoint = find_policy(folder, settings, seeds[number % len(seeds)], None, self._note)
        if untrusted := sorted(set(filter(is_code, network_code(settings))) - self._trusted):
            raise InputError(
                f"The opponent {folder.path} needs the code {untrusted[0]}, which this run does not name. "
                "Give a function (obs, mask) that acts by snugrl.load(..., trust_code=True).",
                code="untrusted_code",
            )
        algorithm = build_algorithm(settings, spec, self._code)
        weights = read_weights(checkpoint, weight_shapes(algorithm, spec))
        program, carry = compile_policy(algorithm, weights, spec, self._envs, greedy=greedy)
        return NetworkPlayer(ActingNetwork(program.run, carry, len(spec.players.agents)), jax.tree.leaves(weights))
