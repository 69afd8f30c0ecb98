"""The constructor and the defaults that the built-in algorithms share. `base.Algorithm` is the interface."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from snugrl.algorithms.common.optim import Optimizer
from snugrl.config.algorithms import AlgoSettings, NetSettings
from snugrl.envs.spec import Spec
from snugrl.networks.encoders import with_net_settings
from snugrl.networks.normalizer import Normalizer

SettingsT = TypeVar("SettingsT", bound=AlgoSettings)


class BaseAlgorithm(Generic[SettingsT]):
    """Holds an algorithm's settings and optimiser. By default it is feed-forward, and acts with `state.weights`."""

    def __init__(self, settings: SettingsT, net: NetSettings, spec: Spec, envs: int) -> None:
        self.settings, self.net, self.spec, self.envs = settings, net, spec, envs
        self.optimizer = Optimizer(settings)

    def optimizer_at(self, lr: Any, **changes: Any) -> Optimizer:
        """Another optimiser, for a network with a learning rate of its own. With None for that, it is `lr`."""
        return Optimizer(self.settings.model_copy(update=changes | ({} if lr is None else {"lr": lr})))

    def weights(self, state: Any) -> Any:
        return state.weights

    def initial_carry(self, batch: int) -> Any:
        return ()

    def init_normalizer(self, spec: Spec) -> Normalizer:
        s = self.settings
        return Normalizer.build(with_net_settings(spec, self.net), obs=s.normalize_obs, reward=s.normalize_reward)
