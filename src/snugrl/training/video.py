"""Writes the episodes of an evaluation into a video."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.evaluation_env import EvalEnv
from snugrl.envs.host_env import HostEnv
from snugrl.envs.spec import Spec, image_layout
from snugrl.envs.tracebacks import user_errors
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.env_calls import env_call, open_envs
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from snugrl.errors import InputError
from snugrl.runs.pinning import unpin_paths
from snugrl.runs.resuming import require_video_extra
from snugrl.system.files import create
from snugrl.system.heartbeat import RESET, Heartbeat

_FPS = 15
_SMALLEST_SIDE = 256


def with_rendering(settings: Settings, code: UserCode, beat: Heartbeat, copy: int = 0) -> Settings:
    """With `render_mode` among the env's arguments, if it takes one."""
    wanted = with_changes(settings, {"env_args.render_mode": "rgb_array"})
    with suppress(InputError), open_envs(wanted, code, [copy], beat):
        return wanted
    return settings


def require_frames(settings: Settings, code: UserCode, env: EvalEnv, beat: Heartbeat) -> None:
    """Refuses `eval.video` for an env that has nothing to show."""
    require_video_extra("eval.video")
    if any(map(image_layout, env.spec.obs.values())) or (env.jax_env and env.jax_env.renders):
        return
    if not env.jax_env:
        rendering = with_rendering(settings.for_evaluation(), code, beat)
        with open_envs(rendering, code, [0], beat) as (copy,), env_call(beat, RESET, 0):
            copy.reset(0)
            if np.ndim(_rendered(copy)[0]) in (2, 3):
                return
    raise _nothing_to_record()


def _rendered(env: HostEnv | JaxVectorEnv | None) -> tuple[Any, float | None]:
    with user_errors("Rendering the env", "render_failed"), suppress(NotImplementedError):
        return env.frame() if env else (None, None)
    return None, None


def _nothing_to_record() -> InputError:
    return InputError(
        "The env renders no frames and observes no image, so there is nothing to record. "
        'Give it a render() that returns an array under render_mode="rgb_array", or in JAX a render(state).',
        code="nothing_to_record",
    )


class VideoRecorder:
    """Writes frames into a video file, which appears only once it is whole."""

    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self._path, self._side, self._note = path, path.with_name(f".partial-{path.name}"), note
        self._writer: Any = None

    def __enter__(self) -> VideoRecorder:
        return self

    def __exit__(self, failing: object, *_: object) -> None:
        if self._writer:
            self._writer.close()
            if not failing:
                self._side.replace(self._path)
                self._note(f"Video: {unpin_paths(str(self._path))}")
        self._side.unlink(missing_ok=True)

    def filming(self, envs: VectorEnv, spec: Spec, env: HostEnv | None) -> Any:
        """The same envs, of which the first is filmed."""
        return _Filmed(envs, lambda: self._add(envs, spec, env))

    def _add(self, envs: VectorEnv, spec: Spec, env: HostEnv | None) -> None:
        frame, fps = _rendered(envs if isinstance(envs, JaxVectorEnv) else env)
        if np.ndim(frame) not in (2, 3):
            frame = _observed(spec, envs)
            if self._writer is None:
                self._note("The env renders no frames, so the video shows what the policy observes.")
        frame = np.atleast_3d(np.asarray(frame, np.uint8))
        frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
        zoom = -(-_SMALLEST_SIDE // min(frame.shape[:2]))
        frame = frame.repeat(zoom, 0).repeat(zoom, 1)
        frame = np.ascontiguousarray(frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2])  # Codecs need even sides.
        if self._writer is None:
            codec = {".gif": {"codec": "gif", "pix_fmt_out": "rgb8"}, ".webm": {"codec": "libvpx-vp9"}}
            options = {"fps": fps or _FPS, "macro_block_size": 1, **codec.get(self._path.suffix.lower(), {})}
            create(self._side).close()  # ffmpeg would write through a link of that name.
            ffmpeg = importlib.import_module("imageio_ffmpeg")
            self._writer = ffmpeg.write_frames(str(self._side), frame.shape[1::-1], **options)
            self._writer.send(None)
        self._writer.send(frame)


def _observed(spec: Spec, envs: VectorEnv) -> Any:
    for name, leaf in spec.obs.items():
        if layout := image_layout(leaf):
            image = np.moveaxis(envs.current.obs[name].reshape(-1, *leaf.shape)[0], layout.axes, (0, 1))
            image = image.reshape(*image.shape[:2], -1).astype(float)
            if leaf.dtype == np.uint8 and leaf.high.max() > 1:
                return image[..., -3:] if leaf.shape[-1] == 3 or image.shape[-1] == 3 else image[..., -1]
            # Planes, such as MinAtar's or a board's, each get a shade.
            shades = np.linspace(1, 0.3, image.shape[-1])
            return 255 * np.clip(image * shades, 0, 1).max(-1)
    raise _nothing_to_record()


class _Filmed:
    """A vector env that records a frame after each reset and step."""

    def __init__(self, envs: VectorEnv, film: Callable[[], None]) -> None:
        self._envs, self._film = envs, film

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def start(self, *arguments: Any) -> None:
        self._envs.start(*arguments)
        self._film()

    def step_wait(self) -> Sequence[int]:
        lost = self._envs.step_wait()
        self._film()
        return lost
