from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugrl import InputError
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import keys_of, merge_config, resolve, resolve_with_reasons, settings_for_env, validate
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.keys import flatten
from snugrl.config.validation import parse_assignments, with_changes
from snugrl.config.yaml_file import dump_yaml
from snugrl.runs.resuming import resumed_settings
from tests.errors import raises
from tests.helpers import data_for


def read(*arguments, algo="ppo", env="CartPole-v1", config=None):
    return resolve(merge_config({"algo.name": algo, "env": env} | parse_assignments(arguments), config))


def file_of(text):
    path = Path("my cönfig.yaml")
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_arguments_beat_the_file_which_beats_the_preset_which_beats_the_defaults():
    config = file_of("algo: {epochs: 7, gamma: 0.5}")
    algo = read("algo.gamma=0.25", config=config).algo
    assert algo.gamma == 0.25
    assert algo.epochs == 7
    assert algo.rollout_steps == 256
    assert algo.clip == 0.2


def test_no_preset_leaves_each_algorithms_own_defaults():
    assert read("preset=none").algo.rollout_steps == 128
    a2c = read("preset=none", algo="a2c").algo
    assert a2c.rollout_steps == 5
    assert a2c.epochs == 1
    assert a2c.clip is None


def test_a_recurrent_net_gets_a_recurrent_preset():
    assert read("net.recurrent=GRU").algo.sequence_length == 16
    assert read().algo.sequence_length is None
    assert read("net.recurrent=gru", "algo.rollout_steps=100").algo.sequence_length is None


def test_dreamers_critic_follows_an_actor_rate_that_is_given():
    given = {"algo.name": "dreamer", "env": "CartPole-v1"}
    assert resolve(given).algo.critic_lr == 1e-3
    assert resolve(given | {"algo.actor_lr": 1e-5}).algo.critic_lr is None


def test_a_file_from_a_windows_editor_reads_like_a_clean_one():
    text = "algo:\n  name: PPO\n  lr: 3e-4\nenv: CartPole-v1\nsteps: 1e6\ndevice: CPU\n"
    made = resolve(merge_config({}, file_of(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())))
    assert made == read("algo.lr=0.0003", "steps=1_000_000", "device=cpu")


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_resolved_settings_read_back_unchanged(algo):
    data = (f"data={name}" for name in data_for(algo).values())
    made = read("memory=1.5g", "env_args.name='1e3'", "algo.max_grad_norm=none", *data, algo=algo)
    assert resolve(merge_config({}, file_of(dump_yaml(made.as_dict())))) == made
    assert made.memory == 1536 * 2**20
    assert made.env_args == {"name": "1e3"}
    assert made.algo.max_grad_norm is None


def test_a_file_named_in_a_config_is_found_beside_it():
    Path("lab").mkdir()
    Path("lab/env.py").touch()
    Path("lab/run.yaml").write_text("algo: ppo\nenv: env.py:make")
    assert resolve(merge_config({}, Path("lab/run.yaml"))).env == f"{Path('lab/env.py').resolve()}:make"


@pytest.mark.parametrize(
    ("algo", "argument", "code", "named"),
    [
        ("ppo", "num_workers=2", "unknown_setting", "it is workers"),
        ("ppo", "num_gpus=1", "unknown_setting", "it is device"),
        ("ppo", "n_steps=5", "unknown_setting", "it is algo.rollout_steps"),
        ("dqn", "BUFFER_SIZE=5", "unknown_setting", "it is replay.capacity"),
        ("dqn", "replay_size=5", "unknown_setting", "it is replay.capacity"),
        ("ppo", "lr=0.1", "unknown_setting", "algo.lr?"),
        ("ppo", "algo.gama=0.1", "unknown_setting", "algo.gamma?"),
        ("ppo", "replay.capacity=5", "unknown_setting", "replay.capacity does not apply to ppo"),
        ("dqn", "replay.capacity=1.5", "invalid_setting", "replay.capacity=1.5"),
        ("dqn", "replay.capacity=1", "invalid_setting", "at least replay.capacity="),
        ("dqn", "net.recurrent=gru", "invalid_setting", "r2d2 or ppo"),
        ("ppo", "algo.gamma=1.5", "invalid_setting", "algo.gamma=1.5"),
        ("ppo", "algo.lr=true", "invalid_setting", "algo.lr=True"),
        ("ppo", "algo.lr=.nan", "invalid_setting", "algo.lr="),
        ("ppo", "steps=0", "invalid_setting", "steps=0"),
        ("ppo", "net.hidden=[]", "invalid_setting", "net.hidden="),
        ("ppo", "net=3", "invalid_setting", "net.NAME=VALUE"),
        ("ppo", "device=tpu", "invalid_setting", "auto, cpu, gpu"),
        ("ppo", "steps", "invalid_assignment", "KEY=VALUE"),
        ("sarsa", "steps=1", "unknown_algorithm", "ppo, a2c"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(algo, argument, code, named):
    with raises(code, named):
        read(argument, algo=algo)


def test_a_key_given_both_nested_and_dotted_is_a_duplicate():
    with raises("duplicate_key", "algo.lr"):
        read(config=file_of("algo: {lr: 0.1}\nalgo.lr: 0.2"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(sorted(keys_of("dqn", {}) | keys_of("ppo", {}) | {"algo", "replay", "env_args"})),
    VALUES,
    st.booleans(),
)
def test_any_value_is_read_or_refused_clearly(key, value, dqn):
    try:
        made = resolve({"algo.name": "dqn" if dqn else "ppo", "env": "CartPole-v1"} | flatten({key: value}))
    except InputError as error:
        assert str(error)
    else:
        assert validate(flatten(made.as_dict())) == made


def test_extending_a_run_moves_no_schedule():
    longer = resumed_settings(read("steps=1000"), {"steps": "5k", "memory": "1g"}, branching=False)
    assert longer.steps == 5000
    assert longer.algo.schedule_steps == 1000
    assert longer.log_every == 10
    assert longer.memory == 2**30


def test_resuming_refuses_by_name_what_would_change_the_experiment():
    stored = read()
    with raises("fixed_setting", "net.hidden", "algo.lr", "--from STEP"):
        resumed_settings(stored, {"net.hidden": [3], "algo.lr": 0.5, "envs": stored.envs}, branching=False)
    assert resumed_settings(stored, {"algo.lr": 0.5}, branching=True).algo.lr == 0.5


@pytest.mark.parametrize(("given", "stored"), [("0.25", 0.25), ("1", 1.0), ("2GiB", 2**31), ("1.5g", 3 * 2**29)])
def test_a_part_of_a_gpu_is_a_fraction_or_a_size_and_reads_back_the_same(given, stored):
    settings = resolve(parse_assignments(["algo=ppo", "env=x", f"gpu_memory={given}", f"env_gpu_memory={given}"]))
    for part in (settings.gpu_memory, with_changes(settings, {}).env_gpu_memory):
        assert part == stored
        assert type(part) is type(stored)


@pytest.mark.parametrize("word", ["gpu_memory=2", "gpu_memory=0", "env_gpu_memory=true", "cluster=x", "device=gpu:0,0"])
def test_devices_that_make_no_sense_are_errors_by_key(word):
    with raises("invalid_setting", word.partition("=")[0]):
        resolve(parse_assignments(["algo=ppo", "env=x", word]))


def test_workers_raise_envs_only_when_that_is_not_set():
    settings, reasons, _ = resolve_with_reasons({"algo.name": "ppo", "env": "x", "workers": 12})
    assert settings.envs == 12
    assert list(reasons) == ["envs"]
    assert resolve({"algo.name": "ppo", "env": "x", "workers": 3}).envs == 8


def test_a_run_that_was_extended_before_it_turned_out_to_be_a_game_keeps_its_first_schedules():
    given = {"algo.name": "ppo", "env": "game.py:Game", "steps": 10_000}
    game = settings_for_env(with_changes(resolve(given), {"steps": 30_000}), given, EnvTraits("game")).settings
    assert (game.steps, game.algo.schedule_steps) == (30_000, 10_000)
    assert (game.selfplay.snapshot_every, game.eval.every) == (100, 1000)
