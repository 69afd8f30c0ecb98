"""The work of `snugrl check`: plays an env at random, and reports on its spaces, seeding, speed and memory."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np
import psutil

from snugrl.config.references import UserCode
from snugrl.config.settings import EnvSettings
from snugrl.config.units import format_size
from snugrl.envs.host_vector import DECLARE_MODE
from snugrl.envs.precision import EXACT_INTEGERS, RoundedLeaves, large_integers_message
from snugrl.envs.rng_isolation import env_clock
from snugrl.envs.spec import Spec
from snugrl.envs.step import Step, step_columns
from snugrl.envs.vector.base import VectorEnv, step_envs
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.native import vector_env_over
from snugrl.envs.vector.validation import require_constant, require_separate
from snugrl.errors import Finding, finding
from snugrl.resources.probe import SAME_OBS_NOTE, probe_env
from snugrl.runs.events import Link
from snugrl.system.usage import release_freed_memory, tree_rss

_ROUNDS = 4
_TICKS = 1000
_VECTOR_ENVS = 8
_SECONDS = 1.0
_LEAK_BYTES = 128 * 2**10
_SLOW_STEPS_PER_SECOND = 200


class CheckResult(TypedDict):
    """What `snugrl check --json` prints."""

    status: str
    ok: bool
    env: str
    loop: str
    spaces: dict[str, str]
    steps_per_second: float
    memory: dict[str, int]
    repeats: bool
    random_return: float | None
    notes: list[str]
    findings: list[Finding]


@dataclass
class Rollout:
    """What one stretch of random play from a seed showed."""

    trace: list[bytes] = field(default_factory=list)
    out_of_bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The range that came, for each leaf that left its bounds."""
    large: set[str] = field(default_factory=set)
    """The leaves whose integers went past what float32 holds."""
    steps: int = 0
    seconds: float = 0.0
    returns: list[float] = field(default_factory=list)
    memory: int = 0


def check(settings: EnvSettings, code: UserCode, link: Link) -> CheckResult:
    probe = probe_env(settings, code, 1, link.beat)
    spec = probe.spec
    rounded, resources = RoundedLeaves(), _open_resources()
    count = (probe.vector.num_envs or _VECTOR_ENVS) if probe.vector else 1
    with open_envs(settings, code, range(0 if probe.jax_env else count), link.beat) as envs:
        vector_env: VectorEnv
        if probe.jax_env:
            from snugrl.envs.vector.jax_vector import JaxVectorEnv

            vector_env = JaxVectorEnv(probe.jax_env, 1)
        else:
            vector_env = vector_env_over(envs, spec, link.beat, count)
            rounded = vector_env.rounded
        # The same seed every time: the rounds must match, and whatever they add to memory is kept for nothing.
        rollouts = [_random_rollout(vector_env, spec, settings.seed) for _ in range(_ROUNDS)]
        exclusive = _open_resources() > resources or bool(settings.env_gpu_memory)
    if probe.jax_env:
        rounded.add({name: large_integers_message(name) for name in rollouts[0].large})
    elif not probe.vector:
        require_constant(settings, code, spec, link.beat)
        # A copy that holds a socket, a file or a process may be the only one that can be alive.
        require_separate(settings, code, spec, link.beat, together=not exclusive)

    speed = sum(rollout.steps for rollout in rollouts) / sum(rollout.seconds for rollout in rollouts)
    growth = min(later.memory - earlier.memory for earlier, later in pairwise(rollouts))
    leak = growth // rollouts[-1].steps if growth > _LEAK_BYTES else 0
    findings = [
        ("bounds", f"{name} is declared as {spec.obs[name]}, and values from {low:.4g} to {high:.4g} came. Widen it.")
        for name, (low, high) in rollouts[0].out_of_bounds.items()
    ]
    findings += [("rounding", message) for message in rounded.messages.values()]
    if differs := [tick for rollout in rollouts[1:] if (tick := _first_difference(rollouts[0], rollout)) is not None]:
        message = (
            f"The same seed and actions gave another result {f'at step {min(differs)}' if min(differs) else 'on reset'}"
            ", so runs will not repeat or resume exactly. Call super().reset(seed=seed), draw only from "
            "self.np_random, and keep nothing from one episode to the next."
        )
        findings.append(("seeding", message))
    if leak:
        sizes = f"{format_size(leak)} a step, which is {format_size(leak * 10**6)} over a million steps"
        findings.append(("leak", f"The env keeps {sizes}. Look for a list or cache that only grows."))
    if speed < _SLOW_STEPS_PER_SECOND and not (
        probe.vector and not probe.vector.num_envs
    ):  # More envs may cost nothing.
        hours = f"{1e6 / speed / 3600:.1f} hours"
        findings.append(("slow", f"At {speed:.3g} steps a second, a million steps take {hours} in the env alone."))
    notes = ["The env has the old Gym API, and is adapted."] if probe.old_api else []
    if probe.vector:
        notes.append(f"The speed is that of {count:,} envs together.")
    if getattr(vector_env, "paid_on_reset", False):
        message = (
            f"A step that should only reset gave a reward, which is ignored. If it was a real step: {DECLARE_MODE}"
        )
        findings.append(("autoreset", message))
    if probe.same_obs_for_seats:
        notes.append(SAME_OBS_NOTE)
    if not rollouts[0].returns:
        notes.append(f"No episode ended in {rollouts[0].steps:,} steps of random play.")
    return {
        "status": "finished",
        "ok": not findings,
        "env": settings.env,
        "loop": "fused" if probe.jax_env or probe.jax_game else "host",
        "spaces": spec.describe(),
        "steps_per_second": speed,
        "memory": {"copy_bytes": probe.copy_bytes, "shared_bytes": probe.shared_bytes, "leak_bytes_per_step": leak},
        "repeats": not differs,
        "random_return": float(np.mean(rollouts[0].returns)) if rollouts[0].returns else None,
        "notes": notes,
        "findings": [finding(kind, "env", message) for kind, message in findings],
    }


def _open_resources() -> int:
    process = psutil.Process()
    return process.num_fds() + len(process.children())


def _random_rollout(vector_env: VectorEnv, spec: Spec, seed: int) -> Rollout:
    rollout, rng = Rollout(), np.random.default_rng(seed)
    vector_env.start(seed, "probe")
    before = vector_env.steps
    while len(rollout.trace) < _TICKS and rollout.seconds < _SECONDS:
        step = vector_env.current
        rollout.trace.append(hashlib.sha1(b"".join(x.tobytes() for x in step_columns(step).values())).digest()[:6])
        for name, value in _observed(spec, step):
            leaf = spec.obs[name]
            # Bounds are rounded as the values were, so that a value at its bound stays inside.
            with np.errstate(over="ignore"):
                low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
            if leaf.kind == "Box" and leaf.dtype.kind in "iu" and np.abs(value, dtype=float).max() > EXACT_INTEGERS:
                rollout.large.add(name)
            if ((value < low) | (value > high)).any():
                known = rollout.out_of_bounds.get(name, (np.inf, -np.inf))
                rollout.out_of_bounds[name] = min(known[0], float(value.min())), max(known[1], float(value.max()))
        action, began = spec.random_action(rng, step), env_clock()
        step_envs(vector_env, action)
        rollout.seconds += env_clock() - began
    rollout.steps = vector_env.steps - before
    rollout.returns = [episode.total_reward for episode in vector_env.finished]
    vector_env.finished.clear()
    release_freed_memory()
    rollout.memory = tree_rss(os.getpid())
    return rollout


def _observed(spec: Spec, step: Step) -> list[tuple[str, Any]]:
    """The first env's observation, without padding: of a team, each live agent's own leaves."""
    if spec.players:
        names = spec.players.names(step.mover[0]).values() if step.mover[0] >= 0 else ()
        return [(name, step.obs[name][0]) for name in names]
    if spec.team is None:
        return [] if step.terminal[0] else [(name, array[0]) for name, array in step.obs.items()]
    live = np.flatnonzero(step.alive[0]).tolist()
    return [(name, step.obs[name][0, agent]) for agent in live for name in spec.team.names(agent).values()]


def _first_difference(a: Rollout, b: Rollout) -> int | None:
    return next((tick for tick, pair in enumerate(zip(a.trace, b.trace, strict=False)) if pair[0] != pair[1]), None)
