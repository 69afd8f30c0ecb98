"""Builds an env ahead of its run, where the algorithm depends on it: for `snugrl train auto ENV`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugrl.algorithms.auto import choose_algorithm, continuing, is_auto
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import resolve, resolve_env
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.keys import is_set
from snugrl.config.local_modules import collect_sources
from snugrl.config.references import UserCode
from snugrl.config.settings import EnvSettings
from snugrl.envs.importing import imports_restored
from snugrl.errors import InputError
from snugrl.resources.budget import allocate_resources
from snugrl.runs.events import Link
from snugrl.runs.folder import RunFolder
from snugrl.runs.init_from import source_of
from snugrl.runtime.session import Session

_CHOICE_DEPENDS_ON = ("env", "steps", "algo.schedule_steps", "net.recurrent")
_LIMITS = ("device", "cores", "threads", "gpu_memory", "learners", "seeds")


@dataclass(frozen=True)
class TraitsJob:
    """Reads an env's traits."""

    settings: EnvSettings
    code: UserCode

    def run(self, link: Link) -> dict[str, Any]:
        from snugrl.resources.probe import read_traits

        return vars(read_traits(self.settings, self.code, link.beat))


def with_algorithm(
    flats: Sequence[Mapping[str, Any]], code: UserCode, out: Path | None = None, *, here: bool = False
) -> list[dict[str, Any]]:
    """Each set of dotted keys, with an algorithm in place of `auto`. A run that has begun in `out` keeps its own.

    With `here`, the env is built in this process.
    """
    found: dict[str, EnvTraits] = {}

    def choose(flat: Mapping[str, Any]) -> str:
        # Only a built-in one, since a folder's own class is code that the user has not named.
        if (
            out
            and RunFolder(out).config.exists()
            and (stored := RunFolder(out).read_settings().algo.name) in ALGORITHMS
        ):
            return stored
        has_data = is_set(flat, "data")
        if (source := source_of(flat)) and source.settings.algo.built_in:
            return continuing(source.settings.algo, has_data=has_data)
        if is_set(flat, "cluster"):
            message = "auto builds the env on this machine, and with `cluster` it may not be here. Name an algorithm."
            raise InputError(message, code="setting_conflict")
        settings = resolve({key: flat[key] for key in _CHOICE_DEPENDS_ON if key in flat} | {"algo.name": "ppo"})
        if (env := repr(_env_keys(flat))) not in found:
            found[env] = env_traits({**flat, "supervise": False} if here else flat, code)
        return choose_algorithm(found[env], settings, has_data=has_data)

    return [{**flat, "algo.name": choose(flat)} if is_auto(flat) else dict(flat) for flat in flats]


@imports_restored()
def env_traits(flat: Mapping[str, Any], code: UserCode) -> EnvTraits:
    """Builds the env that these dotted keys name, in a process of its own unless they say `supervise=false`."""
    env = resolve_env(_env_keys(flat))
    # Without a child, a JAX env starts JAX here for good, so it needs the variables that the run will have.
    limits = {key: flat[key] for key in _LIMITS if key in flat}
    resources = allocate_resources(resolve(_env_keys(flat) | limits | {"algo.name": "ppo"}), Path("runs"))
    with Session().opened() as session:
        return EnvTraits(
            **session.answer(TraitsJob(env, collect_sources(env.code_names, code)), resources.environment())
        )


def _env_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    names = EnvSettings.model_fields.keys() - {"seed"}
    return {key: value for key, value in flat.items() if key.partition(".")[0] in names}
