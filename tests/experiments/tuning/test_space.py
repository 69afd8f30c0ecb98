"""Search spaces, and all that is refused before the first trial."""

from pathlib import Path

import pytest

import snugrl
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import resolve_with_reasons
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.keys import flatten
from snugrl.config.references import UserCode
from snugrl.experiments.tuning.checks import checked_points
from snugrl.experiments.tuning.space import Choices, Range, parse_space, space_as_data
from tests.errors import raises
from tests.experiments.tuning.studies import LR, env, record_of
from tests.helpers import data_for


def test_each_form_is_read_and_written_back():
    given = {"a": "log(1e-5, 1e-2)", "b": "Uniform(-1,1)", "c": "int(-2,4k)", "d": [[64], [64, 64], None, "gelu"]}
    space = parse_space(given)
    assert space["a"] == Range("log", 1e-5, 1e-2)
    assert space["b"] == Range("uniform", -1, 1)
    assert space["c"] == Range("int", -2, 4000)
    assert space["d"] == Choices(given["d"])
    assert parse_space(space_as_data(space)) == space


@pytest.mark.parametrize(
    ("search", "more", "code", "named"),
    [
        ({"algo.lrr": "log(1e-4,1e-2)"}, {}, "unknown_setting", "algo.lr"),
        ({"algo.lr": "log(1e-2,1e-4)"}, {}, "invalid_space", "log(0.0001,0.01)"),
        ({"algo.lr": "log(0,1e-2)"}, {}, "invalid_space", "above 0"),
        ({"algo.lr": "log(1,1)"}, {}, "invalid_space", "equal"),
        ({"algo.lr": "log(1,inf)"}, {}, "invalid_space", "finite"),
        ({"algo.lr": "uniform(nan,1)"}, {}, "invalid_space", "finite"),
        ({"algo.lr": "normal(0,1)"}, {}, "invalid_space", "uniform(0.9,1)"),
        ({"algo.lr": 0.1}, {}, "invalid_space", "a list"),
        ({"algo.lr": []}, {}, "invalid_space", "from 1"),
        ({"algo.lr": [1, 1.0]}, {}, "invalid_space", "twice"),
        ({"algo.epochs": "int(1.5,4)"}, {}, "invalid_space", "whole"),
        ({"algo.epochs": "uniform(1,8)"}, {}, "invalid_setting", "int(LOW,HIGH)"),
        ({"algo.gamma": "uniform(0.9,1.1)"}, {}, "invalid_setting", "algo.gamma=1.1"),
        ({"net.activation": ["relu", "rellu"]}, {}, "invalid_setting", "rellu"),
        ({"seed": "int(1,9)"}, {}, "invalid_space", "seed=VALUE"),
        ({"memory": ["1GiB", "2GiB"]}, {}, "invalid_space", "whole study"),
        (LR, {"algo": {"lr": 0.1}}, "duplicate_key", "algo.lr"),
        (LR, {"trials": None}, "invalid_argument", "--time"),
        (LR, {"trials": 0}, "invalid_setting", "--trials"),
        (LR, {"trials": 10**6}, "invalid_setting", "10000"),
        (LR, {"time": "soon"}, "invalid_setting", "90m"),
        (LR, {"scheduler": "hyperband"}, "invalid_setting", "asha"),
        (LR, {"fresh_seeds": 1}, "invalid_setting", "--fresh-seeds"),
        (LR, {"rung": 10**9}, "setting_conflict", "--rung"),
        (LR, {"stop": {"time": "5m"}}, "setting_conflict", "--time"),
        (LR, {"eval": {"episodes": 0}}, "setting_conflict", "--metric"),
        (LR, {"scheduler": "pbt", "time": 60}, "setting_conflict", "no --time"),
        (LR, {"scheduler": "pbt", "rung": 100}, "setting_conflict", "--rung 1563"),
        ({"algo.epochs": [2, 4]}, {"scheduler": "pbt"}, "invalid_space", "algo.lr"),
        (LR, {"seed": 2**32 - 5}, "invalid_setting", "seed="),
        (LR, {"callbacks": [print]}, "not_picklable", "file.py:name"),
        ({"wrappers": [print]}, {}, "invalid_setting", "file.py:name"),
    ],
)
def test_a_bad_search_is_named_before_anything_is_made(search, more, code, named):
    with raises(code, named):
        snugrl.tune("ppo", "CartPole-v1", search=search, **{"trials": 4, **more})
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_misspelt_argument_of_the_env_is_named_before_anything_is_made():
    with pytest.raises(snugrl.InputError, match="pey"):
        snugrl.tune("ppo", env("Dial"), search={"env_args.pey": "uniform(0,1)"}, trials=4)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_algorithm_has_a_valid_space_whose_first_trial_is_its_defaults(algo):
    given = {"algo.name": algo, "env": "Pendulum-v1"} | data_for(algo)
    record = record_of({}, given | {"supervise": False})
    traits = EnvTraits(actions="continuous", action_size=1, obs_size=3)
    defaults = flatten(resolve_with_reasons(given | {"steps": record.steps}, traits).settings.as_dict())
    assert len(checked_points(record, UserCode())) > len(record.space) >= 3
    assert record.start.keys() == record.space.keys()
    for key, value in record.start.items():
        dimension = record.space[key]
        assert value == (defaults[key] or dimension.probes[0])
        assert value in dimension.values if isinstance(dimension, Choices) else dimension.low <= value <= dimension.high


def test_the_first_trial_has_the_defaults_for_the_envs_traits():
    given = {"algo.name": "auto", "env": "tests.stored.envs:Board", "net.recurrent": "none", "steps": "1M"}
    record = record_of({}, given | {"supervise": False})
    assert record.fixed["algo.name"] == "ppo"
    assert record.start["algo.epochs"] == 4


def test_a_setting_that_is_given_is_not_searched_by_default():
    assert "algo.gamma" in record_of({}).space
    assert "algo.gamma" not in record_of({}, {"algo.gamma": 0.5}).space
