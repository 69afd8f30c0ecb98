"""Builds an env from what the user gave: a library's name for it, their own code, or a live instance."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from snugrl.config.calls import parse_call
from snugrl.config.references import OBJECT_PREFIX, REGISTRATION, Reference, UserCode
from snugrl.config.secrets import expand_variables, map_strings, scrub_secrets
from snugrl.config.settings import NO_ENV, EnvSettings
from snugrl.envs.adapter import EnvBuilder, VectorBuilder
from snugrl.envs.adapters.registry import adapt_env, find_builder, is_env_instance
from snugrl.envs.env_state import EnvState
from snugrl.envs.host_env import HostEnv, wrapper_chain
from snugrl.envs.host_vector import HostVector
from snugrl.envs.importing import import_module, pickled_by_value
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.rng_isolation import RandomState, seeded_globals
from snugrl.envs.tracebacks import user_errors, user_traceback
from snugrl.envs.user_code import load_object, register_envs, use_code
from snugrl.errors import InputError, SnugError

NUM_ENVS = "num_envs"
_BUILD_RANDOM_STATE = RandomState()
_CONFIG_NAMES = ("config", "env_config", "cfg", "env_cfg", "conf", "ctx", "env_ctx", "context", "env_context", "_")


class EnvConfig(dict[str, Any]):
    """`env_args` for a constructor that takes one config dict, with the attributes of RLlib's `EnvContext`.

    Each copy counts as a worker of its own, so that `workers` changes nothing that the env sees.
    """

    worker_index, vector_index, num_workers = 1, 0, 1
    remote = recreated_worker = False

    def __missing__(self, key: str) -> Any:
        """Defaults for the two keys that RLCard's base class looks up."""
        return {"seed": None, "allow_step_back": False}[key]

    def set_defaults(self, defaults: dict[str, Any]) -> None:
        self.update(defaults | self)

    def copy_with_overrides(self, env_config: dict[str, Any] | None = None, **attributes: Any) -> EnvConfig:
        config = EnvConfig(self if env_config is None else env_config)
        vars(config).update(vars(self) | {name: value for name, value in attributes.items() if value is not None})
        return config


def build_env(settings: EnvSettings, code: UserCode, index: int, num_envs: int = 1) -> HostEnv | JaxEnv:
    """Copy number `index` of the env, wrapped and adapted. A live instance is adapted anew, and is never closed.

    A vector env is asked for `num_envs` envs, if what builds it takes that argument.
    """
    if settings.env == NO_ENV:
        raise InputError("This run has no env. Name one, as in env=CartPole-v1.", code="no_env")
    instance = code.unsaved.get(settings.env.removeprefix(OBJECT_PREFIX)) if OBJECT_PREFIX in settings.env else None
    is_live = is_env_instance(instance)
    if is_live and settings.env_args:
        raise InputError(
            f"env_args.{next(iter(settings.env_args))} cannot reach an env that is already built. "
            "Leave out env_args, or give a class or function that builds the env.",
            code="invalid_env_args",
        )
    config = EnvConfig(
        (key, expand_variables(map_strings(value, partial(_fill_index, index=index)), f"env_args.{key}"))
        for key, value in settings.env_args.items()
    )
    config.worker_index, config.num_workers = index + 1, max(getattr(settings, "envs", 1), index + 1)
    try:
        # Every process imports the env's code, and must draw the same numbers there whichever copy comes first.
        with seeded_globals(0, _BUILD_RANDOM_STATE):
            use_code(code)  # A run's own modules and registered ids, which `module:name` may need.
            build = None if is_live else _builder(settings.env, code)
            wrappers = [(load_object(call.name, code), call) for call in map(parse_call, settings.wrappers)]
        with seeded_globals(1 + index, _BUILD_RANDOM_STATE), pickled_by_value():
            resizable = isinstance(build, VectorBuilder) and NUM_ENVS not in config
            config.update({NUM_ENVS: num_envs} if resizable else {})
            built = build(config) if build else instance
            env, params = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
            for wrapper, call in wrappers:
                keywords = {key: _expanded(value) for key, value in call.keywords.items()}
                env = wrapper(env, *map(_expanded, call.arguments), **keywords)
    except SnugError as error:
        error.args = (scrub_secrets(str(error), settings.env_inputs),)
        raise
    except (Exception, SystemExit) as error:
        trace = scrub_secrets(user_traceback(error), settings.env_inputs)
        raise InputError(
            f"Building copy {index} of {settings.env} failed.\n{trace}", code="env_build_failed"
        ) from error
    adapted = adapt_env(env, params, settings.trains_team)
    if isinstance(adapted, JaxEnv) and settings.uses_shaped_reward:
        adapted.use_shaped_reward()
    if isinstance(adapted, JaxEnv):
        adapted.reveal(settings.named_observation_keys)
    if isinstance(adapted, HostVector):
        adapted.resizable = resizable
        if resizable and adapted.num_envs != num_envs:
            message = f"{settings.env} was asked for num_envs={num_envs}, and has {adapted.num_envs}. Pass it on."
            raise InputError(message, code="vector_env_size")
    if isinstance(adapted, HostEnv):
        adapted.owns_env = not is_live
        with user_errors("The env's state_dict, which is first called before any reset,", "user_code_failed"):
            layers = adapted.stateful_layers() if isinstance(adapted, HostVector) else wrapper_chain(adapted)[1:]
            adapted.kept_state = EnvState(layers)
    return adapted


def _expanded(argument: Any) -> Any:
    """A wrapper's argument with its variables read. Any other keeps its tuples."""
    return expand_variables(argument, "wrappers") if "${env:" in repr(argument) else argument


def _fill_index(text: str, index: int) -> str | int:
    """`text` with `{index}` filled in. What then reads as a whole number becomes one, so `500{index}` is a port."""
    filled = text.replace("{index}", str(index))
    return int(filled) if filled != text and filled.isdecimal() else filled


def _builder(name: str, code: UserCode) -> Callable[[EnvConfig], Any]:
    """Imports all that the env needs, and returns the function that builds a copy."""
    if name.endswith(".py"):
        message = f"{name} is a file. Add the class or function that builds the env: {name}:NAME."
        raise InputError(message, code="invalid_reference")
    module, _, rest = name.rpartition(":")
    if name.startswith(OBJECT_PREFIX) or Reference.parse(name) or (module and hasattr(import_module(module), rest)):
        factory = load_object(name, code)
        if not callable(factory):
            message = f"{name} is a {type(factory).__name__}. Name a class or function that builds the env."
            raise InputError(message, code="not_callable")
        build: EnvBuilder = partial(_call_factory, factory)
        return VectorBuilder(build) if NUM_ENVS in _signature(factory).parameters else build
    registration = load_object(OBJECT_PREFIX + REGISTRATION, code) if REGISTRATION in code.objects else None
    register_envs(code)
    # It is the training env's, and evaluation may have another.
    build = find_builder(name, registration if getattr(registration, "id", name) == name else None)
    return build if isinstance(build, VectorBuilder) else lambda config: build(dict(config))


def _signature(factory: Any) -> inspect.Signature:
    with suppress(ValueError, TypeError):  # Not everything that can be called has a signature.
        return inspect.signature(factory)
    return inspect.Signature()


def _call_factory(factory: Any, config: Any) -> Any:
    """Passes `env_args` as keywords, or as one dict if the first parameter asks for a config."""
    signature = _signature(factory)
    first = next((each for each in signature.parameters.values() if each.kind.name.startswith("POSITIONAL")), None)
    if not first or first.name in config or not (first.name in _CONFIG_NAMES or "EnvContext" in str(first.annotation)):
        return factory(**config)
    if not _binds(signature, config):
        return factory(config)
    try:
        return factory(**config)
    except AttributeError as error:
        # Given no arguments, an env gets its own default, unless it turns out to need more than that.
        if error.obj is not first.default or not hasattr(EnvConfig, error.name or ""):
            raise
    return factory(config)


def _binds(signature: inspect.Signature, keywords: dict[str, Any]) -> bool:
    with suppress(TypeError):
        return signature.bind(**keywords) is not None
    return False
