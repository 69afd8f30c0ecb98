import subprocess
import sys
from pathlib import Path

import pytest

from snugrl.algorithms import registry
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.runs.resuming import is_fixed
from tests.helpers import settings_of


def test_every_folder_with_presets_is_registered():
    folders = {file.parent.name for file in Path(registry.__file__).parent.glob("*/presets.yaml")}
    assert folders == {name.replace("-", "_") for name in ALGORITHMS}


def test_resolving_every_algorithms_settings_imports_neither_jax_nor_numpy():
    program = (
        "import sys\nfrom snugrl.algorithms.resolve import ALGORITHMS, resolve\n"
        "for name, entry in ALGORITHMS.items():\n"
        "    resolve({'algo.name': name, 'env': 'CartPole-v1', 'data': 'a-v0' if entry.abilities.offline else None})\n"
        "assert not {'jax', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("algo", "fixed"), [("ppo", False), ("r2d2", True)])
def test_a_branch_may_change_the_sequence_length_only_without_a_replay_buffer(algo, fixed):
    assert is_fixed("algo.sequence_length", settings_of(algo, "CartPole-v1")) == fixed
