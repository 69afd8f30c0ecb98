"""Each command still prints the keys that it did. The tests of export and of old runs hold the rest."""

import sys

import pytest

from tests.helpers import cli, odd, small, with_fake_gpus, words
from tests.stored.keys import require_released_keys

pytestmark = pytest.mark.slow
PPO = words(small("ppo", steps=600, envs=2, workers=0))


def printed(*arguments, **options):
    done = cli(arguments[0], "--json", *arguments[1:], **options)
    require_released_keys(arguments[0], done.json)


def test_of_a_run_with_a_finding_and_a_verdict():
    printed("train", "ppo", odd("Slow"), *PPO, "--out", "run")
    printed("resume", "run", "steps=700", "threads=3")
    printed("eval", "run")


def test_of_the_commands_that_train_nothing():
    printed("plan", "dqn", "CartPole-v1", *words(small("dqn")), "device=gpu", env=with_fake_gpus())
    printed("check", odd("Unseeded"))
    printed("doctor", env=with_fake_gpus())
    printed("watch", "--", sys.executable, "-c", "pass")
