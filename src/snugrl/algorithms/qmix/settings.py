"""The hyperparameters and abilities of QMIX and its variants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from snugrl.algorithms.common.settings import QLearningSettings
from snugrl.config.algorithms import Abilities
from snugrl.config.fields import AutoBool, AutoCount, Listed, NonNegative, Positive, PositiveCount, Width

_WINDOW_WITHOUT_TIME_LIMIT = 100


def _check_mixer(name: str) -> str:
    if ":" not in name and name.lower() not in ("none", "vdn", "qmix", "shaq"):
        raise ValueError("expected none, vdn, qmix, shaq or file.py:Class")
    return name if ":" in name else name.lower()


Mixer = Annotated[str, AfterValidator(_check_mixer), BeforeValidator(lambda value: "none" if value is None else value)]


class QMIXSettings(QLearningSettings):
    """The hyperparameters of `qmix`, `iql`, `vdn` and `shaq`."""

    abilities = Abilities(off_policy=True, multi_agent=True, critic=False, actions="discrete")
    fixed_settings = (*QLearningSettings.fixed_settings, "mixer", "mixer_hidden")
    network_settings = (*QLearningSettings.network_settings, "mixer_hidden", "reward_scale")
    constant_settings = (*QLearningSettings.constant_settings, "reward_scale")
    team_settings: ClassVar[tuple[str, ...]] = (
        *("algo.mixer", "algo.mixer_hidden", "algo.gamma", "algo.team_reward", "algo.normalize_reward"),
        *("algo.clip_reward", "algo.reward_scale", "algo.orderings", "algo.alpha_lr"),
    )
    code_settings: ClassVar[tuple[str, ...]] = ("mixer",)

    mixer: Mixer = "qmix"
    """The mixing network: `none`, `vdn`, `qmix`, `shaq` or `file.py:Class`. By default, the algorithm's own."""
    mixer_hidden: Annotated[tuple[Width, ...], Field(min_length=2, max_length=2), Listed] = (32, 128)
    """`[embedding,hypernetwork]`: widths of the mixing network and of its hypernetworks."""
    orderings: Annotated[PositiveCount, Field(lt=2**16)] = 10
    """Orderings of the agents that `shaq` samples for each transition."""
    alpha_lr: NonNegative = 1e-3
    """Learning rate of `shaq`'s α network, or of your own mixer in its place."""
    sequence_length: AutoCount = None
    """Steps in a replayed sequence. `auto` is the env's time limit, or 100 where it declares none."""
    team_reward: AutoBool = None
    """Learn from the mean of all agents' rewards. With `auto` a mixer does, but refuses rivals, and `iql` does not."""
    reward_scale: Positive = 1.0
    """The learner multiplies rewards by this. Reported returns stay raw."""

    _mixer_class: type | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check_team_reward(self) -> QMIXSettings:
        if self.mixer != "none" and self.team_reward is False:
            raise ValueError(f"algo.team_reward: {self.mixer} learns one value for the team. Leave it out, or use iql.")
        return self

    def env_defaults(self, max_steps: int | None) -> dict[str, int]:
        return {} if self.sequence_length else {"algo.sequence_length": max_steps or _WINDOW_WITHOUT_TIME_LIMIT}

    def load_code(self, load: Callable[[str], type]) -> QMIXSettings:
        loaded = self.model_copy()
        loaded._mixer_class = load(self.mixer) if self.training_code else None
        return loaded

    @property
    def learns_one_return(self) -> bool:
        return self.mixer != "none" or bool(self.team_reward)

    @property
    def learns_jointly(self) -> bool:
        return self.mixer != "none"

    @property
    def window(self) -> int:
        return (self.sequence_length or 1) + 1

    @property
    def min_rows_per_env(self) -> int:
        # Windows start at most a window apart.
        return 2 * self.window - 1
