"""The Agent: an algorithm, its envs, its buffer and its training loop, in this process.

Importing this module does not import JAX, which reads its threads and devices from variables that an Agent sets first.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from snugrl.config.keys import flatten
from snugrl.config.units import parse_count
from snugrl.errors import FaultError, InputError, SnugError
from snugrl.runs.events import Saved
from snugrl.runs.objects import Location, given_settings, optional_path
from snugrl.runs.plan import Plan
from snugrl.runs.records import read_metrics
from snugrl.runs.results import EvalResult
from snugrl.runs.trust import Consent
from snugrl.runtime.local_run import LocalRun

if TYPE_CHECKING:
    from snugrl.runs.policy import Policy
    from snugrl.runtime.seed_group import SeedGroup
    from snugrl.training.seed_run import SeedRun

T = TypeVar("T")
_FINAL = object()


class Agent:
    """A learner that you hold in your own process: train it for a while, look at it, and train it some more.

    With the same settings and seed it gives the weights of `snugrl.train`, however many calls to `learn` that takes.
    Unlike `train`, it trains one seed, and nothing restarts it if an env hangs or crashes. Use it as a context
    manager, or call `close`.

    Args:
        algo: An algorithm's name, such as `"ppo"`, or a class of your own.
        env: An env's id, a class or function that builds one, or one live instance, with which `envs` is 1.
        config: A YAML file of settings, which `settings` override.
        out: A new run folder to log and checkpoint in, as `train` does. Without it the agent works in a temporary
            folder, which is kept, and named, only if an exception would otherwise lose steps that were not saved.
        trust_code: Allows the code that `config` brings or names, if that lies in a run which you did not make.
        **settings: As for `train`. Groups are dicts: `steps=50_000, algo={"lr": 1e-3}`.

    Raises:
        InputError: A setting or the env is wrong.
        RefusedError: The run does not fit this machine. The message gives settings that would.
    """

    _local: LocalRun | None = None
    """None in a trainer process, where only callbacks hold the agent."""

    def __init__(
        self,
        algo: Any = None,
        env: Any = None,
        /,
        *,
        config: Location | None = None,
        out: Location | None = None,
        trust_code: bool = False,
        **settings: Any,
    ) -> None:
        self._own(
            LocalRun.new(
                given_settings(algo, env, settings), optional_path(config), optional_path(out), Consent(trust_code)
            )
        )

    @classmethod
    def load(
        cls,
        path: Location,
        /,
        *,
        seed: int | None = None,
        step: int | str | None = None,
        out: Location | None = None,
        trust_code: bool = False,
        allow_changes: bool = False,
        **settings: Any,
    ) -> Self:
        """Goes on from a checkpoint, with its optimiser state, replay buffer and episodes. `path` is left as it is.

        Args:
            path: A run folder, from `save` or from `train`.
            seed: Which of the run's seeds. The default is its first.
            step: The step of the checkpoint. The default is the latest.
            out: A new run folder to log and checkpoint in.
            trust_code: Allows the code of a run that you did not make.
            allow_changes: Goes on although the run's code or its config.yaml has been edited.
            **settings: Changes, as for a branch of `resume`. A live env is not stored, so give it again as `env`.
        """
        consent, agent = Consent(trust_code, allow_changes), cls.__new__(cls)
        agent._own(LocalRun.load(Path(path).expanduser(), flatten(settings), seed, step, optional_path(out), consent))
        return agent

    @classmethod
    def _of_group(cls, group: SeedGroup) -> list[Agent]:
        """An agent for each seed of a wave. A trainer process makes these, and its parent keeps the run's records."""
        agents = [cls.__new__(cls) for _ in group.seeds]
        for agent, seed in zip(agents, group.seeds, strict=True):
            agent._join(group, seed)
        return agents

    def _own(self, local: LocalRun) -> None:
        self._local = local
        self._join(local.start(), local.settings.seed)

    def _join(self, group: SeedGroup, seed: int) -> None:
        self._group, self._seed = group, seed
        self._policy: Policy | None = None
        self._policy_version: object = None
        group.runs[seed].hooks.serve(self)

    def learn(self, steps: int | str | None = None) -> Self:
        """Trains, to the end of the update in which it reaches its goal. Ctrl-C stops it, and loses nothing.

        Args:
            steps: How many more env steps. The default is up to the `steps` setting, which calls that add up to it
                do not pass. Going further extends the run, and schedules stay on `algo.schedule_steps`. A stop rule or
                a callback may end the call early, which `stopped_by` then shows.

        Returns:
            This agent.

        Raises:
            RunError: An env, a callback or the learner has failed. `save` still stores the last healthy checkpoint.
        """
        local = self._held("learn")
        with self._working() as run:
            goal, requested = run.stopping.goal_after(None if steps is None else _count(steps))
            if goal > run.stopping.total_steps:
                local.extend(goal)
            run.stopping.aim_at(goal, requested)
            with local.training(self._group):
                run.prepare_to_learn()
                learn_together([self])
        return self

    def set(self, **settings: Any) -> None:
        """Changes hyperparameters from the next step on, and compiles nothing. Checkpoints keep the change.

        Args:
            **settings: Floats under `algo`, or their schedules: `algo={"lr": 1e-4, "clip": "linear(0.2,0.1)"}`.

        Raises:
            InputError: A value is out of range, or a setting cannot change in training. Nothing is changed then.
        """
        changes = flatten(settings)
        with self._working() as run:
            run.set_hyperparameters(changes)

    def call_envs(self, method: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Calls a method of each training env, in workers too, through any wrappers. An attribute is read.

        Args:
            method: Its name.
            *arguments: What it is given.
            **keywords: Likewise.

        Returns:
            The results, one for each env.
        """
        from snugrl.envs.vector.journal import EnvCall

        with self._working() as run:
            return run.call_envs(EnvCall(method, arguments, keywords))

    def stop(self) -> None:
        """From a callback or another thread: has the seed finish after this update, with a final evaluation."""
        self._run.stopping.ask()

    def evaluate(
        self, episodes: int | None = None, *, opponent: Any = None, video: Location | None = None, **settings: Any
    ) -> EvalResult:
        """Scores the current policy on episodes that training never sees. It changes nothing that is learned.

        Args:
            episodes: How many. The default is `eval.episodes`, or 10 if that is 0.
            opponent: In a game, `"random"`, a run folder, or a function of the observation and the legal moves.
            video: An .mp4, .webm or .gif file to record the episodes in.
            **settings: Other evaluation settings, such as `eval={"greedy": False}`, or another `env` or `env_args`.

        Returns:
            What `snugrl eval --json` prints for this policy.
        """
        changes = flatten(settings) | ({} if episodes is None else {"eval.episodes": episodes})
        with self._working() as run:
            group = self._group
            result = group.setup.evaluations.evaluate(run, group.inline_envs, changes, opponent, optional_path(video))
        assert result is not None  # A signal has raised by now.
        return result

    def save(self, path: Location) -> Path:
        """Writes an ordinary run folder, which `Agent.load`, `snugrl.load` and every command can open.

        Args:
            path: A new or empty folder, or one that this agent was loaded from or has saved to before.

        Returns:
            The folder.
        """
        with nullcontext() if self._in_callback else self._held("save").working():
            if run := self._group.runs.get(self.seed):
                run.save_now()
            path = Path(path).expanduser()
            return self._local.save(path) if self._local else self._group.setup.save_seed(self.seed, path)

    def close(self) -> None:
        """Closes the envs and workers, and frees the replay buffer. `policy`, `steps` and `metrics` stay readable."""
        self._close(failing=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._close(failing=error_type is not None)

    def __repr__(self) -> str:
        return f"<Agent: {self.plan.title}, at step {self.steps:,}>"

    @property
    def seed(self) -> int:
        """The seed that it trains with."""
        return self._seed

    @property
    def steps(self) -> int:
        """The env steps that it has trained on."""
        return self._group.steps(self.seed)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics so far, one every `log_every` steps, as in metrics.jsonl."""
        if self._local:
            return self._local.metrics()
        path = self._group.setup.folder.metrics
        return [row for row in read_metrics(path) if row["seed"] == self.seed] if path.exists() else []

    @property
    def stopped_by(self) -> str | None:
        """What has ended its training early: a setting such as `stop.patience`, or `callback`."""
        return self._group.stopped_by(self.seed)

    @property
    def plan(self) -> Plan:
        """What it uses of this machine."""
        return self._group.setup.plan

    @property
    def policy(self) -> Policy:
        """The policy with the current weights. One that you keep does not change as the agent learns."""
        if run := self._group.runs.get(self.seed):
            if self._policy_version != run.version:
                self._policy, self._policy_version = run.policy(like=self._policy), run.version
        elif self._policy_version is not _FINAL:  # It has failed.
            self._policy, self._policy_version = self._held("policy").stored_policy(), _FINAL
        assert self._policy is not None
        return self._policy

    @property
    def state(self) -> Any:
        """A copy of the learner's pytree: its networks, optimiser state and normalisers.

        Assign a pytree of the same structure and shapes to replace it.
        """
        return self._run.copy_state()

    @state.setter
    def state(self, state: Any) -> None:
        with self._working() as run:
            run.replace_state(state)

    @property
    def _run(self) -> SeedRun:
        if self.seed not in self._group.runs:
            message = "This agent is closed, or has failed. To go on from a saved one, use Agent.load."
            raise InputError(message, code="agent_closed")
        return self._group.runs[self.seed]

    @property
    def _in_callback(self) -> bool:
        return self.seed in self._group.runs and self._run.hooks.running

    def _held(self, doing: str) -> LocalRun:
        if self._local is None or self._in_callback:
            raise InputError(
                f"A callback cannot {doing} here. It may use the agent only while one of its methods runs, "
                "and ends the training with agent.stop().",
                code="agent_busy",
            )
        return self._local

    @contextmanager
    def _working(self) -> Iterator[SeedRun]:
        with nullcontext() if self._in_callback else self._held("use its agent").working():
            yield self._run

    def _close(self, *, failing: bool) -> None:
        local = self._held("close its agent")
        with suppress(InputError):  # It may have failed before its first checkpoint.
            self._policy, self._policy_version = self.policy, _FINAL
        local.close(failing=failing)


def learn_together(agents: Sequence[Agent]) -> bool:
    """Trains the agents of one wave to their goals. False if a signal stopped them first, with checkpoints written."""
    group = agents[0]._group
    try:
        return _train(agents)
    except SnugError as fault:
        group.close()
        if group.setup.saves_after(fault):
            traceback.clear_frames(fault.__traceback__)  # They hold the replay buffer.
            with suppress(SnugError), group.retrained() as again:  # The first fault is the one to report.
                if again:
                    _train(Agent._of_group(again))
        raise


def _train(agents: Sequence[Agent]) -> bool:
    """The training loop: a chunk of steps and updates for each seed, and then whatever is due.

    A seed that meets NaN would meet it again on every resume, so the others finish before that is raised. Any other
    fault is raised once all that is healthy has been saved.
    """
    group = agents[0]._group
    link, active = group.setup.link, dict(enumerate(group.runs.values()))
    nonfinite: list[SnugError] = []
    fatal: list[SnugError] = []
    all_saved = True

    def for_each(call: Callable[[int, SeedRun], T]) -> dict[int, T]:
        nonlocal all_saved
        results = {}
        for index, run in list(active.items()):
            try:
                with run.named_in_faults():
                    results[index] = call(index, run)
            except SnugError as fault:
                restarting = group.setup.worker_factory.restarts.allows(fault)
                all_saved &= active.pop(index).rescue(fault, restarting=restarting)
                (nonfinite if isinstance(fault, FaultError) and fault.kind == "nonfinite" else fatal).append(fault)
                if active and not fatal:
                    link.note(f"{fault}\nThe other seeds of its wave go on.")
        return results

    group.stopwatch.lap()
    while active:
        for index, reached_goal in for_each(lambda _, run: run.checkpoint_evaluate_and_log()).items():
            if reached_goal:
                del active[index]
        if fatal or link.stopping():
            for_each(lambda _, run: run.save())
            break
        if chunks := for_each(lambda _, run: run.next_chunk()):
            outcomes = group.wave.advance(chunks)
            for_each(partial(_record, outcomes, group.stopwatch.lap() / len(chunks)))
    if all_saved and link.signalled():
        link.emit(Saved())
    if faults := fatal + nonfinite:
        raise faults[0]
    return not active


def _record(outcomes: dict[int, Any], seconds: float, index: int, run: SeedRun) -> None:
    run.record(outcomes[index], seconds)


def _count(steps: object) -> int:
    with suppress(ValueError):
        if (count := parse_count(steps)) >= 0:
            return count
    raise InputError(f"steps={steps!r}: give a whole number of steps, such as 20_000.", code="bad_steps")
