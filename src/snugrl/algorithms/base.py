"""The interface of an algorithm: pure functions over pytrees, which never see an env, a buffer or a logger."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from snugrl.config.algorithms import OffPolicySettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step

Scalar = float | Float[Array, ""]
"""A hyperparameter. In training it is traced, so that it can change without compiling again."""


class Rollout(NamedTuple):
    """Asks for one on-policy update on each rollout. The batch has one more row, whose action is zero."""

    length: int
    """Steps per env in each rollout."""


class Replay(NamedTuple):
    """Asks for off-policy updates on minibatches of windows, sampled from a replay buffer."""

    window: int
    """Consecutive rows in each sample."""
    batch: int
    """The minibatch size."""
    learning_starts: int
    """Rows in the replay buffer before the first update."""
    updates_per_row: float
    """The update-to-data ratio."""
    ticks: int | None = None
    """Steps per env between bursts of updates. By default, as few as can be."""
    stride: int = 1
    """Windows start every this many rows. A carry that is not empty is stored there."""
    starts: str | None = None
    """Instead, they start at the rows where this extra is true, and no carry is stored."""
    stores_carry: bool = True
    """False for an algorithm that starts each window from its initial carry."""

    @classmethod
    def of(cls, settings: OffPolicySettings) -> Replay:
        """Windows of n-step transitions.

        Args:
            settings: Gives `n_step`, `batch_size`, `learning_starts`, `updates_per_step` and `rollout_steps`.
        """
        s = settings
        return cls(s.window, s.batch_size, s.learning_starts, s.updates_per_step, s.rollout_steps, s.window_stride)

    @property
    def min_rows_per_env(self) -> int:
        """The fewest rows of one env that always hold a whole window."""
        return 2 * self.window - 1 if self.starts else self.window + self.stride - 1


class Batch(NamedTuple):
    """The data of one update: a rollout, or a minibatch from the replay buffer."""

    rows: Row
    """The steps, actions and extras, whose leaves are [time, batch, ...]."""
    carry: Any = ()
    """The carry before each window's first row, as it was when the policy acted."""
    weight: Float[Array, " batch"] | None = None
    """Under prioritized replay, the importance-sampling weight of each window's loss."""


class Clock(NamedTuple):
    """The progress of training, for schedules."""

    steps: Float[Array, ""]
    """Env steps so far."""
    updates: UInt32[Array, ""]
    """Calls of `update` so far. It wraps around."""


@runtime_checkable
class Algorithm(Protocol):
    """The interface of every algorithm, built-in or your own. It is constructed with `(settings, net, spec, envs)`."""

    @property
    def data(self) -> Rollout | Replay:
        """The batches that `update` takes."""

    def describe(self) -> str:
        """Returns a line for the plan on what one gradient step sees."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        """Returns the training state: a pytree of all that training changes.

        Args:
            key: A random key for the initial weights.
            spec: The env's spaces.
        """

    def weights(self, state: Any) -> Any:
        """Picks the part of the state that acting needs, normalisers included. It must compute nothing.

        Args:
            state: The training state.
        """

    def initial_carry(self, batch: int) -> Any:
        """Returns what acting keeps between steps, such as a hidden state: a pytree, which may be empty.

        Args:
            batch: The number of envs, which is the first axis of every leaf.
        """

    def act(
        self, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Any, Arrays, Arrays]:
        """Chooses an action for each env.

        Args:
            weights: From `weights`.
            carry: From the last call, or from `initial_carry`. Reset it where `step.first`.
            step: The current step of each env.
            clock: The progress of training.
            key: A random key for this call.
            greedy: Whether to act deterministically.

        Returns:
            The next carry, the action, and a dict of extras to store with it.
        """

    def update(self, state: Any, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[Any, Any, Arrays]:
        """Learns from one batch.

        Args:
            state: The training state.
            batch: The data that `data` asks for.
            clock: The progress of training.
            key: A random key for this call.

        Returns:
            The next state, each window's absolute TD error (None for a rollout), and a dict of scalar metrics.
        """


@runtime_checkable
class DiscreteAlgorithm(Algorithm, Protocol):
    """An algorithm that can give the probabilities of discrete actions."""

    def probabilities(self, weights: Any, carry: Any, step: Step) -> Float[Array, "*batch mask"]:
        """The probability of each discrete option when a trained policy samples."""


@runtime_checkable
class LaggedAlgorithm(Algorithm, Protocol):
    """An algorithm with a policy lag, so that actors can collect the next rollouts while it learns."""

    def upcoming(self, state: Any) -> Sequence[Any]:
        """The weights for the next rollout, which are those of `weights`, and for each after it that is known."""
