"""What your own algorithm, encoder, mixer or JAX env needs. docs/extending.md is the guide."""

from snugrl.algorithms.base import Algorithm, Batch, Clock, Replay, Rollout
from snugrl.algorithms.common.optim import Optimizer
from snugrl.algorithms.common.returns import masked_mean, starts_transition
from snugrl.config.algorithms import AlgoSettings, NetSettings, OffPolicySettings
from snugrl.envs.param_batch import ParamBatch
from snugrl.envs.spec import Spec
from snugrl.envs.step import Row, Step
from snugrl.experiments.conformance import Conformance, check_algorithm
from snugrl.networks.encoders import as_floats
from snugrl.networks.layers import Conv, Dense
from snugrl.networks.mixers import Mix
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso

__all__ = [
    "AlgoSettings",
    "Algorithm",
    "Batch",
    "Clock",
    "Conformance",
    "Conv",
    "Dense",
    "Mix",
    "NetSettings",
    "Normalizer",
    "OffPolicySettings",
    "Optimizer",
    "ParamBatch",
    "Replay",
    "Rollout",
    "Row",
    "Spec",
    "Step",
    "Torso",
    "as_floats",
    "check_algorithm",
    "masked_mean",
    "starts_transition",
]
