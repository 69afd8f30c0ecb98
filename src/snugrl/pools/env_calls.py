"""Building, calling and closing host envs, each call under the deadline and named when it fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from snugrl import heartbeat
from snugrl.config.references import UserCode
from snugrl.config.settings import EnvSettings
from snugrl.envs.factory import build_env
from snugrl.envs.host_env import HostEnv
from snugrl.envs.user_code import user_traceback
from snugrl.errors import FaultError, InputError, SnugError
from snugrl.heartbeat import Heartbeat


def env_failure(error: BaseException, call: int, index: int) -> SnugError:
    """What to raise for an exception from a call to env `index`."""
    where = f"Env {index}, in {heartbeat.CALLS[call]}"
    if isinstance(error, InputError):
        return InputError(f"{where}: {error}")
    if isinstance(error, SnugError):
        return error
    message = f"{where}, raised {type(error).__name__}.\n{user_traceback(error)}"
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
    try:
        yield env
    except BaseException:
        # The fault that is already on its way says more than a failure to close a broken env.
        with suppress(SnugError), env_call(beat, heartbeat.CLOSE, index):
            env.close()
        raise
    with env_call(beat, heartbeat.CLOSE, index):
        env.close()


@contextmanager
def open_envs(settings: EnvSettings, code: UserCode, indices: range, beat: Heartbeat) -> Iterator[list[HostEnv]]:
    """Builds copies of a host env, and closes them all afterwards."""
    with ExitStack() as stack:
        envs = []
        for index in indices:
            with env_call(beat, heartbeat.BUILD, index):
                env = build_env(settings, code, index)
            assert isinstance(env, HostEnv)
            envs.append(stack.enter_context(closing_env(env, beat, index)))
        yield envs
