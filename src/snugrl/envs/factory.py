"""Builds an env from what the user named."""

from __future__ import annotations

import dataclasses
import difflib
import importlib.util
import re
import warnings
from typing import TYPE_CHECKING, Any

import gymnasium

from snugrl.config.references import OBJECT_PREFIX, REGISTRATION, Reference, UserCode
from snugrl.config.settings import EnvSettings
from snugrl.envs.atari import Atari
from snugrl.envs.host_env import HostEnv
from snugrl.envs.user_code import import_module, load_object, user_traceback
from snugrl.errors import InputError, SnugError

if TYPE_CHECKING:
    from snugrl.envs.gymnax_env import JaxEnv


def build_env(settings: EnvSettings, code: UserCode, index: int) -> HostEnv | JaxEnv:
    """Copy number `index` of the env, wrapped and adapted."""
    arguments = {name: _numbered(value, index) for name, value in settings.env_args.items()}
    try:
        env, params = _construct(settings.env, arguments, code), None
        if isinstance(env, tuple) and len(env) == 2:
            env, params = env
        for wrapper in settings.wrappers:
            env = load_object(wrapper, code)(env)
    except SnugError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Building copy {index} of {settings.env} failed.\n{user_traceback(error)}") from error
    if hasattr(env, "default_params"):
        from snugrl.envs.gymnax_env import JaxEnv

        return JaxEnv(env, env.default_params if params is None else params)
    return HostEnv(env)


def _numbered(value: Any, index: int) -> Any:
    """`value` with `{index}` filled in. What then reads as a whole number becomes one, so `500{index}` is a port."""
    if isinstance(value, str) and "{index}" in value:
        text = value.replace("{index}", str(index))
        return int(text) if text.isdecimal() else text
    if isinstance(value, dict):
        return {key: _numbered(item, index) for key, item in value.items()}
    return [_numbered(item, index) for item in value] if isinstance(value, list) else value


def _construct(name: str, arguments: dict[str, Any], code: UserCode) -> Any:
    if name.lower().startswith("gymnax/") and ":" not in name:
        return _gymnax(name.partition("/")[2], arguments)
    if name.endswith(".py"):
        raise InputError(f"{name} is a file. Add the class or function that builds the env: {name}:NAME.")
    module, _, rest = name.rpartition(":")
    if name.startswith(OBJECT_PREFIX) or Reference.parse(name) or (module and hasattr(import_module(module), rest)):
        factory = load_object(name, code)
        if not callable(factory):
            raise InputError(f"{name} is a {type(factory).__name__}. Name a class or function that builds the env.")
        return factory(**arguments)
    return _gymnasium(rest, arguments, code)


def _gymnasium(name: str, arguments: dict[str, Any], code: UserCode) -> Any:
    if name.upper().startswith("ALE/"):
        gymnasium.register_envs(_require("ale_py", "atari", name))
        if game := _same_name(name, gymnasium.registry):
            return Atari(game, arguments)
    registered = load_object(OBJECT_PREFIX + REGISTRATION, code) if REGISTRATION in code.objects else None
    known = _same_name(name, gymnasium.registry) or name
    entry = str(getattr(gymnasium.registry.get(known), "entry_point", ""))
    if library := re.match(r"gymnasium\.envs\.(box2d|mujoco)\.", entry):
        _require({"box2d": "Box2D", "mujoco": "mujoco"}[library[1]], library[1], name)
    if spec := registered or gymnasium.registry.get(known):
        # A pool never steps before it resets, so the wrapper that checks for it would only cost time.
        spec = dataclasses.replace(spec, order_enforce=False)
    try:
        # snugrl checks every step itself, with errors that say more.
        return gymnasium.make(spec or known, disable_env_checker=True, **arguments)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise InputError(f"Gymnasium has no env {name!r}. {error}\nFor your own env, write file.py:name.") from None
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot build {name!r}: {error}") from None


def _gymnax(name: str, arguments: dict[str, Any]) -> tuple[Any, Any]:
    gymnax = _require("gymnax", "jaxenvs", f"gymnax/{name}")
    known = _same_name(name, gymnax.registered_envs)
    if known is None:
        close = difflib.get_close_matches(name, gymnax.registered_envs) or gymnax.registered_envs
        raise InputError(f"gymnax has no env {name!r}. Choose among: {', '.join(close)}.")
    # gymnax splits its options between the constructor and the parameters.
    _, defaults = gymnax.make(known)
    env, params = gymnax.make(known, **{key: value for key, value in arguments.items() if not hasattr(defaults, key)})
    return env, params.replace(**{key: value for key, value in arguments.items() if hasattr(defaults, key)})


def _same_name(name: str, known: Any) -> str | None:
    return name if name in known else next((other for other in known if other.lower() == name.lower()), None)


def _require(module: str, extra: str, env: str) -> Any:
    if importlib.util.find_spec(module) is None:
        raise InputError(f'{env} needs the {extra} extra. In the snugrl checkout, run: pip install ".[{extra}]"')
    with warnings.catch_warnings():
        # Box2D's bindings warn while they load, and crash if a filter turns that into an exception.
        warnings.simplefilter("ignore", DeprecationWarning)
        return import_module(module)
