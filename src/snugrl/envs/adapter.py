"""The interface that each env library implements, in one file of `adapters/`."""

from __future__ import annotations

import difflib
import importlib.util
import io
import sys
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_game import GameTree
from snugrl.envs.importing import import_module
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.lazy import gymnasium
from snugrl.envs.spec import MaskSource, Spec
from snugrl.errors import InputError, needs_extra

EnvBuilder = Callable[[dict[str, Any]], Any]
"""Builds one of a library's own envs from `env_args`."""


@dataclass(frozen=True)
class VectorBuilder:
    """An EnvBuilder of a vector env, which gets the number of envs as `num_envs` among its arguments."""

    build: EnvBuilder

    def __call__(self, env_args: dict[str, Any]) -> Any:
        return self.build(env_args)


class Adapter:
    """One env library: the names and objects that it takes, and how they become a HostEnv or a JaxEnv.

    Most libraries set the attributes, and define `make`, `takes` and `adapt`.
    """

    prefixes: tuple[str, ...] = ()
    """It takes the names that start with one of these, as in `gymnax/`. In lower case."""
    game_prefixes: tuple[str, ...] = ()
    """The names that start with one of these are games, which train by self-play."""
    extra = ""
    """The extra of snugrl that installs the library."""
    packages: tuple[str, ...] = ()
    """The distributions whose versions a run records."""
    mask_source: MaskSource | None = None
    """The `Spec.mask` of its envs, if the library has a form of its own, which `policy_input` reads."""

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        """Builds the library's own env for `LIBRARY/NAME`."""
        raise NotImplementedError

    def takes(self, env: Any) -> bool:
        """Whether `env` has this library's API. Judge by its attributes, since the library may not be installed."""
        return False

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> HostEnv | JaxEnv:
        """Adapts an env that it `takes`.

        Args:
            env: The env, inside the user's wrappers.
            params: The second half of an `(env, params)` pair, or None.
            trains_team: Whether the algorithm is multi-agent. None if there is no algorithm, as in `check`.
        """
        raise NotImplementedError

    def builder(self, name: str, registration: Any) -> EnvBuilder | None:
        """None if the name is not its own. `registration` is the caller's own entry for it, from `registrations`."""
        library, _, rest = name.partition("/")
        if ":" not in name and not registration and name.lower().startswith(self.prefixes):
            return partial(self.make, library.lower(), rest)
        return None

    def canonical_name(self, name: str) -> str:
        """The usual spelling of a lower-case name, if the library has several for one env."""
        return name

    def registrations(self) -> dict[str, Any]:
        """The envs that the user's code has registered with the library in this process, by name."""
        return {}

    def register(self, name: str, registration: Any) -> None:
        """Repeats one of `registrations` in another process."""

    def policy_input(self, spec: Spec, obs: Any, mask: Any) -> tuple[Any, Any]:
        """An observation and a mask for a loaded policy, from the forms in which the library gives them."""
        return obs, mask

    def game_tree(self, rules: str) -> GameTree | None:
        """The whole tree of the game with these `Spec.rules`, if it is the library's and small enough to list."""
        return None

    def require(self, module: str, env: str, extra: str = "") -> Any:
        """Imports a module that `env` needs, or names the extra that installs it."""
        if importlib.util.find_spec(module) is None:
            raise InputError(needs_extra(env, extra or self.extra), code="missing_extra")
        with warnings.catch_warnings():
            # Box2D's bindings warn while they load, and crash if a filter turns that into an exception.
            warnings.simplefilter("ignore", DeprecationWarning)
            return import_silently(module)


def import_silently(module: str) -> Any:
    """JaxMARL prints as it loads, and halfway puts the interpreter's first streams in place of the current ones."""
    before = {name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__")}
    vars(sys).update(dict.fromkeys(("stdout", "__stdout__"), io.StringIO()))
    try:
        return import_module(module)
    finally:
        vars(sys).update(before)


@cache
def as_gymnasium_env(kind: type) -> Any:
    """Wrappers insist on this base class. It is added late, so that importing an adapter does not import Gymnasium."""
    return type(kind.__name__, (kind, gymnasium.Env), {})


def match_name(name: str, known: Collection[str]) -> str | None:
    """`name` as `known` spells it, ignoring case."""
    return name if name in known else next((other for other in known if other.lower() == name.lower()), None)


def require_name(name: str, known: Collection[str], complaint: str, code: str = "unknown_env") -> str:
    """Like `match_name`, but refuses an unknown name and suggests the closest ones."""
    if match := match_name(name, known):
        return match
    choices = ", ".join(difflib.get_close_matches(name, known) or sorted(known))
    raise InputError(f"{complaint} {name!r}. Choose among: {choices}.", code=code)
