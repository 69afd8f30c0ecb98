"""The base class of callbacks that steer a run."""

from __future__ import annotations

from typing import Any

from snugrl.runs.results import EvalResult

HOOKS = ("on_metrics", "on_episode", "on_evaluation")


class Callback:
    """Watches a run and steers it. Override any of its methods, and give it in `callbacks`.

    Each method is given the seed's `Agent` between two updates. It may call `agent.stop`, `set`, `call_envs`,
    `evaluate` and `save`, and read or assign `agent.state`. Each seed has a copy of the callback.
    """

    def on_metrics(self, agent: Any, row: dict[str, Any]) -> None:
        """Is called before each row of metrics is written.

        Args:
            agent: The agent.
            row: The row. Keys that are added to it are logged too.
        """

    def on_episode(self, agent: Any, episode: dict[str, Any]) -> None:
        """Is called for each training episode, soon after it has ended.

        Args:
            agent: The agent.
            episode: Its `step`, `env`, `episode_return` and `episode_length`, the numbers in its last `info`, and
                `success` and `won`, which are None where the env does not say.
        """

    def on_evaluation(self, agent: Any, result: EvalResult) -> None:
        """Is called after each of the run's own evaluations.

        Args:
            agent: The agent.
            result: As `Agent.evaluate` gives it.
        """

    def state_dict(self) -> Any:
        """Returns what each checkpoint keeps of this callback: plain data and arrays."""

    def load_state_dict(self, state: Any) -> None:
        """Is called when the run goes on from a checkpoint.

        Args:
            state: What `state_dict` gave there.
        """


def has_hooks(value: Any) -> bool:
    """Whether an object or a class is a `Callback`, or has one of its methods."""
    return any(callable(getattr(value, name, None)) for name in HOOKS)


def overrides(callback: Any, name: str) -> bool:
    """Whether this method of a callback does anything."""
    method = getattr(callback, name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, name)
