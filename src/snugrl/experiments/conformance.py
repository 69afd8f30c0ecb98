"""`check_algorithm`: tests an algorithm against the rules that training relies on, and trains it on probe envs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.algorithms.base import DiscreteAlgorithm
from snugrl.algorithms.common import counters as count
from snugrl.algorithms.custom import complete_settings
from snugrl.algorithms.resolve import absolute_paths, resolve
from snugrl.compiling import shapes_of
from snugrl.config.keys import flatten
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_team import HostTeam
from snugrl.envs.user_code import load_class
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.errors import FaultError, InputError
from snugrl.experiments.probe_envs import GAMMA, RULES, Probe, TeamProbe
from snugrl.runs.export.ports import Ports
from snugrl.runs.export.tracing import TracedPolicy
from snugrl.runs.objects import pack_objects
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.host_learner import HostPrograms
from snugrl.training.programs import Programs
from snugrl.training.train_spec import TrainSpec

_STEPS = 4000
_EPISODES = 20
_SAMPLES = 32


@dataclass
class Conformance:
    """The result of `check_algorithm`. Printing it gives a line for each check."""

    passed: list[str] = field(default_factory=list)
    """The names of the checks that passed."""
    broken: dict[str, str] = field(default_factory=dict)
    """What is wrong, by the check's name."""

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.broken

    def __str__(self) -> str:
        broken = [f"BROKEN  {name}: {problem}" for name, problem in self.broken.items()]
        return "\n".join([*(f"ok      {name}" for name in self.passed), *broken])


def check_algorithm(algorithm: Any, /, *, continuous: bool = False, **settings: Any) -> Conformance:
    """Tests an algorithm's interface, and that it learns three probe envs, in this process.

    Args:
        algorithm: A class, a `file.py:Class`, or the name of a built-in algorithm.
        continuous: Whether the probes have one action from -1 to 1, in place of 3 discrete ones with a mask.
        **settings: Those of `snugrl.train`. Each probe is trained on for `steps`, 4,000 by default.

    Returns:
        The checks that passed, and what is wrong in each of the others.

    Raises:
        InputError: If the class cannot be loaded, or a setting is wrong.
    """
    fixed = {"algo.name": algorithm, "env": "probe", "algo.gamma": GAMMA, "eval.episodes": _EPISODES}
    given, code = pack_objects({"steps": _STEPS, **flatten(settings), **fixed}, None)
    given, result = absolute_paths(given, Path.cwd()), Conformance()
    if ":" in given["algo.name"]:
        given |= complete_settings(load_class(given["algo.name"], code), given)
    resolved = resolve(given)
    if resolved.replay:
        resolved = with_changes(resolved, {"replay.storage": "memory"})
    with jax.enable_x64(False), Heartbeat() as heartbeat:
        try:
            suite = _Checks(resolved, code, continuous, heartbeat)
        except InputError as error:
            return Conformance(broken={"interface": str(error)})
        checks: dict[str, Callable[[], str | None]] = {
            "repeats": suite.repeats,
            "forgets": suite.forgets,
            "greedy": suite.greedy,
            **({} if continuous else {"masks": suite.masks}),
            "final rows": suite.final_rows,
            "seeds": suite.seeds,
            **{rule: partial(suite.learns, rule) for rule in RULES},
        }
        result.passed.append("interface")
        for name, check in checks.items():
            try:
                problem = check()
            except (InputError, FaultError) as error:
                problem = str(error)
            if problem:
                result.broken[name] = problem
            else:
                result.passed.append(name)
    return result


def _differ(one: Any, other: Any) -> bool:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return not all(np.allclose(a, b, rtol=1e-6, atol=1e-9) for a, b in pairs)


class _Checks:
    """The checks. Each returns what is wrong, or None."""

    def __init__(self, settings: Settings, code: UserCode, continuous: bool, heartbeat: Heartbeat) -> None:
        self._settings, self._code, self._continuous, self._heartbeat = settings, code, continuous, heartbeat
        env = self._env("cue")
        self._spec = env.spec(env.reset(0)[1])
        self._train_spec = train_spec = self._new_train_spec()
        self._programs, self._algorithm = Programs(train_spec), train_spec.algorithm
        self._counters: Any = count.as_words(count.inference_counts(0))
        self._state = train_spec.init(np.zeros(2, np.uint32))
        self._weights = self._algorithm.weights(self._state)
        self._act = jax.jit(partial(count.act_at, self._algorithm), static_argnames="greedy")
        vector_env = self._vector_env("cue", settings.envs)
        vector_env.start(0, "env")
        self._step = jax.tree.map(np.array, vector_env.current)
        self._carry = self._algorithm.initial_carry(settings.envs)

    def repeats(self) -> str | None:
        def traced(train_spec: TrainSpec) -> list[Any]:
            table = train_spec.hyperparameters.table()
            act = train_spec.weights, train_spec.carry, train_spec.step, count.SHAPE, table
            update = train_spec.state, train_spec.sums, train_spec.batch, train_spec.priorities, count.SHAPE, table
            calls = (train_spec.init, (np.zeros(2, np.uint32),)), (train_spec.act, act), (train_spec.update, update)
            return [jax.jit(function).lower(*arguments).as_text() for function, arguments in calls]

        for name, one, other in zip(
            ("init", "act", "update"), traced(self._train_spec), traced(self._new_train_spec()), strict=True
        ):
            if one != other:
                return f"{name} is another program each time it is compiled. Sample only with the key that it is given."
        return None

    def forgets(self) -> str | None:
        stale = jax.tree.map(jnp.ones_like, self._carry)
        if _differ(*(self._act_at_start(carry, self._step, 0, greedy=False) for carry in (self._carry, stale))):
            return "act keeps its carry across episodes. Clear it where step.first."
        return None

    def greedy(self) -> str | None:
        """Tracing raises what export would."""
        TracedPolicy(self._algorithm, self._weights, Ports(self._spec, None), greedy=True)
        return None

    def masks(self) -> str | None:
        for option in range(3):
            step = self._step._replace(legal=np.broadcast_to(np.arange(3) == option, self._step.legal.shape))
            for sample in range(_SAMPLES):
                if (self._act_at_start(self._carry, step, sample, greedy=sample == 0)[1]["discrete"] != option).any():
                    return f"act chose an action that step.legal forbids, with greedy={sample == 0}."
            if isinstance(self._algorithm, DiscreteAlgorithm):
                probs = jax.jit(self._algorithm.probabilities)(self._weights, self._carry, step)
                if not np.allclose(probs, step.legal, atol=1e-4):
                    return "probabilities does not give probability 1 to the only legal action."
        return None

    def final_rows(self) -> str | None:
        """Episodes of one step, in two batches that differ only in the actions that were never played."""
        batch = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), self._train_spec.batch)
        step, rng = batch.rows.step, np.random.default_rng(0)
        step.last[:] = step.terminal[:] = np.indices(step.last.shape).sum(0) % 2
        step.first[:], step.reward[step.last] = ~step.last, 1
        step.obs["obs"][:] = rng.random(step.obs["obs"].shape)
        for flags in (each for each in (step.legal, step.alive) if each is not None):
            flags[:] = True
        priorities = self._train_spec.priorities and np.ones(self._train_spec.priorities.shape, np.float32)
        assert isinstance(self._programs.training, HostPrograms)
        update, results = self._programs.training.update.run, []
        counters, table = count.as_words(count.training_counts(0)), self._train_spec.hyperparameters.table()
        for unplayed in (0, 1):
            for action in batch.rows.action.values():
                action[step.last] = unplayed
            copy, state = jax.tree.map(np.array, batch), [jnp.array(leaf) for leaf in jax.tree.leaves(self._state)]
            for _ in range(2):  # A last layer that starts at zero lets no gradient through at first.
                state = update(state, jnp.array(self._train_spec.sums), copy, priorities, counters, table)[0]
            results.append(state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results)):
            return "update gave NaN or infinity."
        if _differ(*results):
            return "update learns from the action on an episode's final row. Count only rows where ~step.last."
        return None

    def seeds(self) -> str | None:
        """On a GPU, every function is vmapped over seeds."""
        train_spec = self._train_spec
        given = self._step, self._counters, train_spec.hyperparameters.table()
        step, counters, table = jax.tree.map(jnp.asarray, given)

        def both(_: Any, state: Any, batch: Any, priorities: Any) -> Any:
            acted = train_spec.act(self._algorithm.weights(state), self._carry, step, counters, table)
            return acted, train_spec.update(state, jnp.asarray(train_spec.sums), batch, priorities, counters, table)

        shapes = train_spec.state, train_spec.batch, train_spec.priorities
        shapes = shapes_of(shapes, 2)
        jax.eval_shape(jax.vmap(both), np.zeros(2), *shapes)
        return None

    def learns(self, rule: str) -> str | None:
        (best, problem), programs, settings = RULES[rule], self._programs, self._settings
        loop = programs.loop(settings.seed, self._vector_env(rule, settings.envs))
        loop.start()
        while loop.position.steps < settings.steps:
            loop.advance(1, np.inf)
        assert programs.evaluator
        vector_env = self._vector_env(rule, programs.evaluator.envs)
        scores = programs.evaluator.score(self._algorithm.weights(loop.state), vector_env, 0, lambda: False)
        if scores and scores.mean != best:
            return f"{problem} It scored {scores.mean:g} for the best policy's {best:g}, in {settings.steps:,} steps."
        return None

    def _act_at_start(self, carry: Any, step: Any, sample: int, *, greedy: bool) -> Any:
        # At step 0, where exploration is at its highest.
        return self._act(self._weights, carry, step, count.as_words(count.training_counts(sample)), greedy=greedy)

    def _new_train_spec(self) -> TrainSpec:
        return TrainSpec(self._settings, self._spec, code=self._code)

    def _env(self, rule: str) -> HostEnv:
        if self._settings.trains_team:
            return HostTeam(TeamProbe(rule, self._continuous))
        return HostEnv(Probe(rule, self._continuous))

    def _vector_env(self, rule: str, envs: int) -> InlineVectorEnv:
        return InlineVectorEnv([self._env(rule) for _ in range(envs)], self._spec, self._heartbeat)
