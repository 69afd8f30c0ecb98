"""`snugrl settings`, and the shell's completion of algorithms and keys."""

import json

import pytest

from snugrl.algorithms.catalog import algorithm_settings, find_settings
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import keys_of, resolve
from snugrl.cli.main import run as command
from snugrl.config.validation import parse_assignments
from tests.errors import raises
from tests.helpers import data_for
from tests.stored.keys import require_released_keys


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_setting_is_listed_with_the_default_that_a_run_gets(algo):
    listed, given = algorithm_settings(algo), {"algo.name": algo, "env": "Any-v0", "preset": "none"} | data_for(algo)
    assert {each.key for each in listed} == keys_of(algo, {})
    assert [each.key for each in listed if not each.description] == []
    # Naming one of self-play's would make the env a game.
    typed = [f"{key}={default}" for key, default, _ in listed if default and not key.startswith("selfplay.")]
    assert resolve(parse_assignments(typed) | given) == resolve(given)


def test_the_command_prints_defaults_and_descriptions(capfd):
    assert command(["settings", "PPO"]) == 0
    text = capfd.readouterr().out
    assert "\nalgo.gamma=0.99\n    Discount factor" in text
    assert "replay.capacity" not in text
    assert command(["settings", "--search", "buffer_size", "--json"]) == 0
    require_released_keys("settings", printed := json.loads(capfd.readouterr().out))
    first = printed["settings"][0]
    assert first["key"] == "replay.capacity"
    assert first["default"] == "varies"
    assert "dqn" in first["algorithms"]
    assert "ppo" not in first["algorithms"]


@pytest.mark.parametrize(
    ("word", "key"),
    [
        ("ent_coef", "algo.entropy_coef"),
        ("Learning-Rate", "algo.lr"),
        ("discount factor", "algo.gamma"),
        ("envs", "envs"),
    ],
)
def test_a_search_gives_the_exact_name_first(word, key):
    assert find_settings("ppo", word)["settings"][0]["key"] == key


@pytest.mark.parametrize(
    ("word", "named"), [("n_steps", "algo.rollout_steps"), ("buffer_size", "does not apply"), ("gamam", "algo.gamma")]
)
def test_a_word_that_is_no_setting_of_the_algorithm_gets_advice(word, named):
    assert named in find_settings("ppo", word)["advice"]


def test_an_unknown_algorithm_is_refused():
    with raises("unknown_algorithm", "ppo"):
        find_settings("pop", None)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("train dr", ["dreamer"]),
        ("settings dr", ["dreamer"]),
        ("train ppo s", []),
        ("train ppo CartPole-v1 algo.ga", ["algo.gae_lambda=", "algo.gamma="]),
        ("sweep dqn CartPole-v1 algo.ga", ["algo.gamma=", "algo.gamma=VALUE"]),
        ("train ppo CartPole-v1 net.activation = t", []),
        ("train --config a.yaml replay.ca", ["replay.capacity=", "replay.capacity=VALUE"]),
        ("resume runs/a max_r", ["max_restarts=", "max_restarts=VALUE"]),
    ],
)
def test_the_shell_completes_algorithms_and_their_keys(line, offered, monkeypatch, capfd):
    monkeypatch.setenv("_SNUGRL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"snugrl {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    with pytest.raises(SystemExit):
        command(["--help"])
    assert capfd.readouterr().out.split() == offered
