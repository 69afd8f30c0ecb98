"""Small studies for tests."""

from pathlib import Path

import snugrl
from snugrl.config.references import UserCode
from snugrl.experiments.tuning.checks import new_record
from snugrl.experiments.tuning.record import TuneOptions
from tests import tuning_envs
from tests.helpers import small

LR = {"algo.lr": "log(1e-4,1e-2)"}
QUICK = {"finalists": 1, "fresh_seeds": 2}


def env(name):
    return f"{Path(tuning_envs.__file__)}:{name}"


def record_of(search=LR, given=None, **options):
    given = {"algo.name": "ppo", "env": "CartPole-v1", "steps": 600, **(given or {})}
    return new_record(given, None, search, TuneOptions.of({"trials": 8, **options}), UserCode())


def tune(name, search=LR, algo="ppo", out="study", **more):
    given = {key: value for key, value in small(algo, steps=600).items() if key not in search}
    return snugrl.tune(algo, name, search=search, out=out, **given | QUICK | more)
