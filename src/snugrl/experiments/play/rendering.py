"""Builds an env so that it shows itself: in its own window, or as text where there is no screen."""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.host_env import HostEnv, wrapper_chain
from snugrl.envs.tracebacks import user_errors
from snugrl.envs.vector.env_calls import open_envs
from snugrl.errors import InputError
from snugrl.system.heartbeat import Heartbeat

_TEXT_FPS = 4


@contextmanager
def open_rendering(
    settings: Settings, code: UserCode, beat: Heartbeat, run: Path, *, jax_env: bool
) -> Iterator[list[HostEnv]]:
    """One copy of the env of `run`, under the first of the render modes `human` and `ansi` that can be shown."""

    def refusal(cause: str) -> InputError:
        fix = f"To record it instead:  snugrl eval {shlex.quote(str(run))} --video agent.mp4"
        return InputError(f"{settings.env} cannot be shown: {cause}\n{fix}", code="nothing_to_show")

    if jax_env:
        raise refusal("a JAX env has no window and no text rendering.")
    with open_envs(settings, code, [0], beat) as (plain,):
        declared, built_with = _declared_modes(plain), _render_mode(plain)
    mode = "human" if "human" in declared and _has_screen() else "ansi"
    if mode not in declared:
        lack = 'there is no screen, and it has no "ansi"' if "human" in declared else 'it has no "human" or "ansi"'
        raise refusal(f'{lack} in metadata["render_modes"].')
    if mode != built_with:
        settings = with_changes(settings, {"env_args.render_mode": mode, "envs": 1})
    with ExitStack() as stack:
        try:
            envs = stack.enter_context(open_envs(settings, code, [0], beat))
        except InputError as error:
            raise refusal(f'it has to take the argument render_mode="{mode}".\n{error}') from error
        if _render_mode(envs[0]) != mode:
            raise refusal(f'it ignores the argument render_mode="{mode}". Keep that as self.render_mode.')
        yield envs


def show_frame(env: HostEnv) -> None:
    """Prints a text rendering. An env with a window draws as it steps, and at its own pace."""
    if _render_mode(env) != "ansi":
        return
    with user_errors("Rendering the env", "render_failed"):
        text, fps = env.frame()
    text = text.getvalue() if hasattr(text, "getvalue") else text  # Gymnasium allows a StringIO.
    if not isinstance(text, str):
        message = f'Under render_mode="ansi", render() returned a {type(text).__name__}. Return a string.'
        raise InputError(message, code="render_failed")
    print(text, flush=True)
    if sys.stdout.isatty():
        time.sleep(1 / (fps or _TEXT_FPS))


def _has_screen() -> bool:
    return bool(sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _declared_modes(env: HostEnv) -> set[str]:
    declarations = (getattr(layer, "metadata", None) or {} for layer in wrapper_chain(env))
    return {mode for metadata in declarations for mode in metadata.get("render_modes") or ()}


def _render_mode(env: HostEnv) -> str | None:
    return next(filter(None, (getattr(layer, "render_mode", None) for layer in wrapper_chain(env))), None)
