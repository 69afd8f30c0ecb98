"""Which adapter takes a name or an object."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import pytest

from snugrl.envs.adapters import registry
from snugrl.envs.host_env import HostEnv
from tests.game_probes import Pennies
from tests.odd_envs import Plain
from tests.training.selfplay.games import games_of

SOURCE = """
import gymnasium, rlcard
from rlcard.envs.leducholdem import LeducholdemEnv

def keywords(**config):
    return gymnasium.make("CartPole-v1", **config)

def marked():
    env = gymnasium.make("CartPole-v1")
    env.action_spaces = env.possible_agents = [0]
    return env

def cards(config):
    env = LeducholdemEnv(config)
    env.action_space = env.actions
    return env
"""


@pytest.mark.parametrize(
    ("name", "arguments", "seats"),
    [("keywords", {"max_episode_steps": 5}, 0), ("marked", {}, 0), ("cards", {"game_num_players": 3}, 3)],
)
def test_an_envs_library_is_recognised_by_its_whole_api(name, arguments, seats):
    Path("mine.py").write_text(SOURCE)
    players = games_of(f"mine.py:{name}", 1, **arguments)[1].players
    assert len(players.agents if players else ()) == seats


def test_questions_about_names_import_no_numpy_gymnasium_or_jax():
    program = (
        "import sys\nfrom snugrl.envs.adapters import registry as r\n"
        "r.is_game_name('rlcard/uno'), r.canonical_name('Pong-v4'), r.library_packages(), r.user_registrations()\n"
        "r.is_env_instance(lambda: None)\nassert not {'numpy', 'gymnasium', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("name", "is_game"),
    [("RLCard/uno", True), ("pettingzoo/classic/go-v5", True), ("pettingzoo/mpe/x", False), ("rlcard/a.py:b", False)],
)
def test_a_game_is_known_by_its_prefix(name, is_game):
    assert registry.is_game_name(name) == is_game


@pytest.mark.parametrize("name", ["Pong-v4", "PongNoFrameskip-v0", "ale_py:ALE/Pong-v5"])
def test_every_id_of_an_atari_game_has_one_canonical_name(name):
    assert registry.canonical_name(name) == "ale/pong-v5"


def test_an_id_that_only_looks_like_ataris_keeps_its_name():
    assert registry.canonical_name("Hopper-v4") == "hopper-v4"


class CallablePlain(Plain):
    def __call__(self):
        raise AssertionError


@pytest.mark.parametrize("value", [Plain(), CallablePlain(), Pennies(), (Plain(), object())])
def test_a_live_env_is_an_instance(value):
    assert registry.is_env_instance(value)


@pytest.mark.parametrize("value", [None, "CartPole-v1", Plain, gymnasium.make, (1, 2)])
def test_a_name_class_or_function_is_no_instance(value):
    assert not registry.is_env_instance(value)


@pytest.mark.parametrize("extra", [{"action_size": 2}, {"action_spec": Mock()}, {"static_env_params": 0}])
def test_a_gymnasium_env_with_an_attribute_of_a_jax_library_stays_on_the_host(extra):
    assert isinstance(registry.adapt_env(type("Changed", (Plain,), extra)(), None, False), HostEnv)


def test_an_id_that_the_user_registered_comes_before_a_librarys_prefix():
    registration = gymnasium.envs.registration.EnvSpec("playground/Maze-v0", lambda: gymnasium.make("CartPole-v1"))
    assert registry.find_builder(registration.id, registration)({}).action_space.n == 2
