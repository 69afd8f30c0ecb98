"""The work of `snugrl record`: plays a run's policy, and writes its episodes as a Minari dataset."""

from __future__ import annotations

import re
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from snugrl.algorithms.build import build_algorithm
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.evaluation_env import probe_eval_env
from snugrl.envs.spaces import Leaf, Space, assemble
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.envs.step import Arrays, step_columns
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.native import vector_env_over
from snugrl.errors import InputError
from snugrl.replay.dataset import require_minari
from snugrl.runs.events import Link
from snugrl.runs.folder import RunFolder
from snugrl.runs.results import RecordResult
from snugrl.runs.stored_policies import read_spec
from snugrl.runs.stored_weights import find_policy, read_weights, weight_shapes
from snugrl.seeding import derive_seed
from snugrl.training.evaluation import EvalProgress, Evaluator

_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def record_run(
    folder: RunFolder, settings: Settings, code: UserCode, link: Link, seed: int | None, step: Any, out: str
) -> RecordResult | None:
    """None if a signal came first, and then nothing is written."""
    require_minari("record")
    trained, seed = read_spec(folder), settings.require_seed(seed, folder.path)
    if trained.group:
        message = f"{settings.env} has several agents, and a Minari dataset holds the episodes of one."
        raise InputError(message, code="not_recordable")
    target, dataset_id = _destination(out)
    checkpoint = find_policy(folder, settings, seed, step, link.note)
    env, algorithm = probe_eval_env(settings, code, trained, link.beat), build_algorithm(settings, trained, code)
    weights = read_weights(checkpoint, weight_shapes(algorithm, trained))
    evaluator, copies = Evaluator(settings, env, algorithm, weights), settings.for_evaluation()
    with (
        _new_dataset(target, dataset_id, env.spec, copies) as storage,
        open_envs(copies, code, range(0 if env.jax_env else evaluator.envs), link.beat) as built,
    ):
        envs = evaluator.jax_envs or vector_env_over(built, env.spec, link.beat, evaluator.envs)
        recorder = EpisodeRecorder(envs, env.spec, evaluator.limit, lambda episode: storage.update_episodes([episode]))
        # Seeds of its own, so that no evaluation of what is learned from it starts where it did.
        scores = evaluator.score(weights, recorder, derive_seed(seed, "record") >> 32, EvalProgress(link))  # type: ignore[arg-type]
        if scores is None:
            return None
        Path(storage.data_path).parent.rename(target)
    if scores.cut:
        link.note(evaluator.cut_note(scores))
    return RecordResult(
        status="finished",
        out=str(target),
        dataset_id=dataset_id,
        seed=seed,
        step=checkpoint.step,
        episodes=len(scores.returns),
        steps=sum(scores.lengths),
        mean_return=statistics.fmean(scores.returns),
    )


class EpisodeRecorder:
    """A vector env that hands over each episode of its active envs, once it has ended or has `limit` steps."""

    def __init__(self, envs: VectorEnv, spec: Spec, limit: int, keep: Callable[[Any], None]) -> None:
        self._envs, self._spec, self._limit, self._keep = envs, spec, limit, keep
        self._rows: dict[int, list[Arrays]] = {}
        self._active: Sequence[int] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def step_async(self, action: Arrays, active: Sequence[int]) -> None:
        self._active = active
        for env in active:
            self._rows.setdefault(env, []).append(self._row(env, action))
        self._envs.step_async(action, active)

    def step_wait(self) -> Sequence[int]:
        lost = self._envs.step_wait()
        for env in self._active:
            if self._envs.current.last[env] or len(self._rows[env]) == self._limit:
                self._keep(self._episode([*self._rows.pop(env), self._row(env, {})]))
        return lost

    def _row(self, env: int, action: Arrays) -> Arrays:
        return {name: column[env].copy() for name, column in (step_columns(self._envs.current) | action).items()}

    def _episode(self, rows: list[Arrays]) -> Any:
        from minari.data_collector import EpisodeBuffer

        spec, columns = self._spec, {name: np.stack([row[name] for row in rows if name in row]) for name in rows[0]}
        names = iter(spec.obs)
        observations = assemble(_recorded(spec.observed_space), lambda leaf: columns[next(names)].astype(leaf.dtype))
        terminated = columns["terminal"][1:] & columns["last"][1:]
        return EpisodeBuffer(
            observations=observations,
            actions=spec.actions.for_batch({name: columns[name] for name in spec.zero_action()}),
            rewards=columns["reward"][1:],
            terminations=terminated,
            truncations=(np.arange(1, len(rows)) == len(rows) - 1) & ~terminated,
            infos={MASK_KEY: columns["legal"]} if spec.mask else {},
        )


def _destination(out: str) -> tuple[Path, str]:
    """The dataset's folder and id. A name in the form of an id goes among Minari's local datasets."""
    from minari.storage import get_dataset_path

    is_id = _ID.fullmatch(out) and not Path(out.partition("/")[0]).exists()
    target = (get_dataset_path(out) if is_id else Path(out).expanduser()).absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Give --out a new name.", code="bad_output_file")
    name = re.sub(r"[^-\w]", "_", target.name)
    return target, out if is_id else name if _ID.fullmatch(name) else f"{name}-v0"


@contextmanager
def _new_dataset(target: Path, dataset_id: str, spec: Spec, settings: Settings) -> Iterator[Any]:
    """Minari's storage in a folder beside `target`, which is removed unless it has been moved."""
    import minari
    from minari.dataset.minari_storage import MinariStorage

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.", code="bad_output_file") from None
    try:
        (staging / "dataset").mkdir()
        spaces = _as_gymnasium(_recorded(spec.observed_space)), _as_gymnasium(spec.action_space)
        is_plain = not (settings.wrappers or settings.env_args or settings.env.startswith("ALE/"))
        env_spec = gymnasium.registry.get(settings.env) if is_plain else None
        storage = MinariStorage.new(staging / "dataset" / "data", *spaces, env_spec, jpeg_encoding=False)
        about = {"algorithm_name": Path(settings.algo.name).name, "minari_version": minari.__version__}
        storage.update_metadata({"dataset_id": dataset_id, **about})
        yield storage
    finally:
        shutil.rmtree(staging)


def _recorded(space: Space) -> Space:
    """Without the keys that hold nothing that a network can read, such as a text."""
    if isinstance(space, dict):
        return {key: _recorded(part) for key, part in space.items() if not isinstance(part, Leaf) or part.size}
    return tuple(map(_recorded, space)) if isinstance(space, tuple) else space


def _as_gymnasium(space: Space) -> Any:
    spaces = gymnasium.spaces
    if isinstance(space, dict):
        return spaces.Dict([(key, _as_gymnasium(part)) for key, part in space.items()])
    if isinstance(space, tuple):
        return spaces.Tuple(map(_as_gymnasium, space))
    dtype: Any = space.dtype
    if space.kind == "Box":
        return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), space.shape, dtype)
    if space.kind == "Discrete":
        return spaces.Discrete(space.options[0], start=int(space.low))
    if space.kind == "MultiBinary":
        return spaces.MultiBinary(space.shape)
    return spaces.MultiDiscrete(space.options.reshape(space.shape), dtype, start=space.low.astype(dtype))
