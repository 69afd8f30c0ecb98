"""The errors for unknown keys, and for too many values."""

import random
from pathlib import Path

import pytest
from ruamel.yaml.scanner import Scanner

from snugrl import InputError, plan
from snugrl.algorithms.resolve import keys_of, merge_config, resolve
from snugrl.config.validation import parse_assignments
from tests.errors import raises


def refusal(*arguments, algo="ppo", config=None, code="unknown_setting"):
    with raises(code) as error:
        resolve(merge_config({"algo.name": algo, "env": "CartPole-v1"} | parse_assignments(arguments), config))
    return str(error.value)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac", "dreamer"])
@pytest.mark.parametrize(
    "key",
    """replay.hot algo.vf_clip_param algo.kl_coeff algo.alpha algo.aux_coef algo.q_max algo.td_lambda algo.target_tau
    algo.normalize_value max_steps episodes eval.seed eval.min_steps eval.n_envs net.dropout replay.eta
    algo.value_norm""".split(),  # noqa: SIM905
)
def test_no_setting_is_suggested_that_means_something_else(algo, key):
    message = refusal(f"{key}=1", algo=algo)
    assert message.startswith(f"{key} is not a setting.")
    assert "Did you mean" not in message
    assert "In snugrl it is" not in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("alog.lr", "algo.lr"),
        ("algo.rl", "algo.lr"),
        ("algo.batchsize", "algo.batch_size"),
        ("algo.max-grad-norm", "algo.max_grad_norm"),
        ("algo.normalise_obs", "algo.normalize_obs"),
        ("algo.learing_rate", "algo.lr"),
        ("Steps", "steps"),
        ("gama", "algo.gamma"),
        ("algo.hidden", "net.hidden"),
    ],
)
def test_a_typo_gets_its_setting(typed, meant):
    assert refusal(f"{typed}=1").rstrip("?.").endswith(f" {meant}")


def test_a_dropped_doubled_or_swapped_letter_in_any_longer_setting_gets_a_suggestion():
    rng, known = random.Random(0), keys_of("dqn", {})
    for key in sorted(key for key in known if len(key.rpartition(".")[2]) > 5):
        at = rng.randrange(key.rfind(".") + 2, len(key) - 1)
        start, first, second, end = key[:at], key[at], key[at + 1], key[at + 2 :]
        for typed in (start + second + end, start + first * 2 + second + end, start + second + first + end):
            if typed not in known and "_" not in (first, second):
                assert f" {key}" in refusal(f"{typed}=1", algo="dqn").splitlines()[0]


def test_one_message_answers_every_key():
    lines = refusal("n_envs=2", "learning_rate=0.1", "replay.capacity=5", "target_kl=1").splitlines()
    assert [line.split()[0] for line in lines] == ["n_envs", "learning_rate", "replay.capacity", "target_kl"]
    assert "it is envs" in lines[0]
    assert "it is algo.lr" in lines[1]


def test_the_nested_keys_of_another_librarys_file_are_answered():
    Path("rllib.yaml").write_text("tuned:\n  config: {num_workers: 2, model: {fcnet_hiddens: [8]}}")
    with raises("unknown_setting") as error:
        plan(config="rllib.yaml")
    error.match(r"(?s)num_workers .* it is workers.*fcnet_hiddens .* it is net\.hidden")


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"k{n}: 1\n" for n in range(90_000)),
        "net: {hidden: [" + "1," * 100_000 + "]}",
        pytest.param("env_args:\n" + "".join(f" k{n}: 1\n" for n in range(90_000)), marks=pytest.mark.slow),
        pytest.param("net: {convolutions: [" + "[1,1,1]," * 100_000 + "]}", marks=pytest.mark.slow),
    ],
    ids=["keys", "hidden", "env_args", "convolutions"],
)
def test_a_file_of_too_many_values_is_refused_before_it_is_read_to_its_end(text, monkeypatch):
    scanned, scan = [], Scanner.scan_plain
    monkeypatch.setattr(Scanner, "scan_plain", lambda scanner: scanned.append(1) or scan(scanner))
    Path("big.yaml").write_text(text)
    assert "20,000" in refusal(config=Path("big.yaml"), code="too_many_values")
    assert len(scanned) < 30_000


@pytest.mark.parametrize(("count", "limit"), [(101, "limit is 100"), (100_000, "more than 20,000")])
@pytest.mark.parametrize(("key", "item"), [("net.hidden", 1), ("net.convolutions", [1, 1, 1]), ("wrappers", "a:b")])
def test_too_many_layers_are_refused_from_python(key, item, count, limit):
    with pytest.raises(InputError, match=f"{key}.*{limit}"):
        resolve(merge_config({"algo.name": "ppo", "env": "CartPole-v1", key: [item] * count}, None))
