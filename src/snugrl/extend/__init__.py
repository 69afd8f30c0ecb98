"""What your own algorithm, encoder or mixer needs. docs/extending.md is the guide."""

from snugrl.algos.algorithm import Algorithm, Batch, Clock, Replay, Rollout
from snugrl.algos.learning import Optimizer
from snugrl.algos.returns import masked_mean, starts_transition
from snugrl.config.algorithms import AlgoSettings, OffPolicySettings
from snugrl.config.settings import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Row, Step
from snugrl.extend.conformance import Conformance, check_algorithm
from snugrl.nets.encoders import as_floats
from snugrl.nets.layers import Conv, Dense
from snugrl.nets.mixers import Mix
from snugrl.nets.normalizer import Normalizer
from snugrl.nets.torso import Torso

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
