"""Building, calling and closing host envs, each call under the deadline and named when it fails."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from snugrl.config.references import UserCode
from snugrl.config.settings import EnvSettings
from snugrl.envs.factory import build_env
from snugrl.envs.host_env import HostEnv, wrapper_chain
from snugrl.envs.host_vector import HostVector
from snugrl.envs.rng_isolation import isolated_rng
from snugrl.envs.tracebacks import user_traceback
from snugrl.errors import FaultError, InputError, SnugError
from snugrl.system import heartbeat
from snugrl.system.heartbeat import Heartbeat

_SINGLE_COPY_HINT = (
    "If the env holds something that only one copy can, such as a port or a file, set envs=1. "
    "Or give each copy its own with {index} in env_args, as in env_args.port=500{index}."
)


def env_failure(error: BaseException, call: int, index: int) -> SnugError:
    """What to raise for an exception from a call to env `index`."""
    where = f"Env {index}, in {heartbeat.CALLS[call]}"
    if isinstance(error, InputError):
        return InputError(f"{where}: {error}", code=error.code)
    if isinstance(error, SnugError):
        return error
    message = f"{where}, raised {type(error).__name__}.\n{user_traceback(error)}"
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        message += f"\n{_SINGLE_COPY_HINT}"
    return FaultError(message, kind="crash", source="env", retry=True)


@contextmanager
def env_call(beat: Heartbeat, call: int, index: int) -> Iterator[None]:
    """Puts a call to the user's env under the deadline, and names it if it fails."""
    beat.enter(call, index)
    try:
        yield
    except (Exception, SystemExit) as error:
        if call == heartbeat.BUILD:
            raise
        raise env_failure(error, call, index) from error
    finally:
        beat.leave()


@contextmanager
def closing_env(env: HostEnv, beat: Heartbeat, index: int) -> Iterator[HostEnv]:
    """Gives the env its own state of the global random generators, and closes it afterwards."""
    with isolated_rng(env):
        try:
            yield env
        except BaseException:
            # The fault that is already on its way says more than a failure to close a broken env.
            with suppress(SnugError), env_call(beat, heartbeat.CLOSE, index):
                env.close()
            raise
        with env_call(beat, heartbeat.CLOSE, index):
            if not env.owns_env and not env.trained_on:  # A live env that was only probed or evaluated on.
                env.kept_state.load(env.kept_state.initial)
            env.close()


@contextmanager
def open_envs(
    settings: EnvSettings, code: UserCode, indices: Sequence[int], beat: Heartbeat, others: Sequence[HostEnv] = ()
) -> Iterator[list[HostEnv]]:
    """Builds copies of a host env, and closes them all afterwards. None may be one of `others`, which are open.

    One vector env serves for them all, and may have more envs than were asked for. `vector_env_over` takes either form.
    """
    with ExitStack() as stack:
        envs, owners = [], {id(layer): index for index, env in enumerate(others) for layer in wrapper_chain(env)}
        for index in indices:
            try:
                with env_call(beat, heartbeat.BUILD, index):
                    env = build_env(settings, code, index, len(indices))
            except InputError as error:
                # The probe has built one copy alone. Among workers, copy 0 can be the one that comes second.
                if index or getattr(settings, "envs", 1) > 1:
                    error.args = (f"{error}\n{_SINGLE_COPY_HINT}",)
                raise
            assert isinstance(env, HostEnv)
            built = env.singles() if isinstance(env, HostVector) and env.replays else [env]
            envs += [stack.enter_context(closing_env(each, beat, number)) for number, each in enumerate(built, index)]
            for number, each in enumerate(built, index):
                for layer in wrapper_chain(each):
                    if owners.setdefault(id(layer), number) != number:
                        raise shared_env_error(settings, (owners[id(layer)], number), layer)
            if isinstance(env, HostVector):
                if env.num_envs < len(indices):
                    raise vector_size_error(settings, env.num_envs, len(indices))
                break
        yield envs[: len(indices)]


def vector_size_error(settings: EnvSettings, has: int, wanted: int) -> InputError:
    return InputError(
        f"{settings.env} is a vector env of {has:,} envs, and this needs {wanted:,}. Use envs={has}, or build it "
        "in a function that takes num_envs, and leave that out of env_args.",
        code="vector_env_size",
    )


def nonfinite_error(env: int, what: str, when: str) -> FaultError:
    message = (
        f"Env {env} returned {what}, {when}. Nothing was learned from it. "
        "Fix the env, or clip in a wrapper. In float32, a value past 3.4e38 is infinite."
    )
    return FaultError(message, kind="nonfinite", source="env")


def shared_env_error(settings: EnvSettings, copies: tuple[int, int], shared: object) -> InputError:
    return InputError(
        f"Copies {copies[0]} and {copies[1]} of {settings.env} share one {type(shared).__name__} object, so each "
        "would step the other's episode. Build a new env on every call, or set envs=1.",
        code="shared_env",
    )
