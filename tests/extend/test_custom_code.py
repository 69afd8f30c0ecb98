import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import snugrl
from examples.own_mixer import Shapley
from snugrl import extend
from snugrl.algorithms.resolve import resolve
from snugrl.config.references import UserCode
from snugrl.experiments.commands import with_own_settings
from snugrl.networks.mixers import AlphaNetwork
from tests.errors import raises
from tests.extend import flawed
from tests.helpers import (
    EXAMPLES,
    cli,
    contents,
    game,
    hashes,
    probe,
    rows,
    settings_of,
    small,
    team,
    train_here,
    train_spec_of,
    trained,
    with_fake_gpus,
    words,
)

FLAWED = Path(flawed.__file__)
MUNCHAUSEN, REACH = f"{EXAMPLES / 'own_algorithm.py'}:Munchausen", f"{EXAMPLES / 'own_env.py'}:Reach"
QUICK = {"net.hidden": [16], "algo.learning_starts": 100, "algo.lr": 0.01, "algo.tau": 0.1, "steps": 2000}


def resolved(algo, env="CartPole-v1", **settings):
    given = {"algo.name": algo, "env": env, "supervise": False, **settings}
    return resolve(with_own_settings([given], UserCode())[0])


def line_of(mark):
    return next(n for n, line in enumerate(FLAWED.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))


def test_a_custom_algorithms_settings_are_typed_and_given_ones_beat_its_defaults():
    settings = resolved(MUNCHAUSEN, **{"algo.bonus": "0.5", "algo.batch_size": "1k", "envs": 3})
    algo = settings.as_dict()["algo"]
    assert algo["bonus"] == 0.5
    assert algo["batch_size"] == 1000
    assert algo["temperature"] == 0.03
    assert algo["lr"] == 1e-3
    assert settings.steps == 50_000
    assert settings.envs == 3
    assert settings.replay.capacity == 100_000


@pytest.mark.parametrize(
    ("algo", "settings", "code", "named"),
    [
        (MUNCHAUSEN, {"algo.temperature": -1}, "invalid_setting", "algo.temperature=-1"),
        (MUNCHAUSEN, {"algo.temprature": 1}, "unknown_setting", "algo.temperature?"),
        (MUNCHAUSEN, {"replay.capacity": 5}, "replay_too_small", "replay.capacity=8"),
        (MUNCHAUSEN, {"algo.for_teams": True}, "invalid_setting", "algo.for_teams"),
        (f"{FLAWED}:Reinforce", {}, "invalid_setting", "algo.rollout_steps=VALUE"),
        (f"{FLAWED}:Reinforce", {"algo.rollout_steps": 4, "replay.capacity": 9}, "unknown_setting", "replay.capacity"),
        (f"{FLAWED}:Sum", {}, "invalid_algorithm", "class Settings"),
        (str(FLAWED), {}, "unknown_algorithm", f"{FLAWED}:NAME"),
        ("ppo", {"net.encoder": "resnet"}, "invalid_setting", "file.py:Class"),
    ],
)
def test_bad_settings_of_a_custom_algorithm_are_named(algo, settings, code, named):
    with raises(code, named):
        train_spec_of(resolved(algo, **settings))


@pytest.mark.parametrize(
    ("name", "code", "named"),
    [
        ("Raises", "user_code_failed", "TypeError"),
        ("Branches", "user_code_failed", "TracerBoolConversionError"),
        ("FlatAction", "invalid_algorithm", "int32 (4,) for action['discrete'], where int32 (4, 1)"),
        ("Computes", "invalid_algorithm", "Computes.weights"),
        ("Shrinks", "invalid_algorithm", "state.target"),
        ("KeepsKey", "invalid_algorithm", "state.optimizer"),
        ("TakesAName", "invalid_algorithm", "'step'"),
        ("FewArguments", "invalid_algorithm", "weights, carry, step, clock, key, greedy"),
        ("Unsummed", "invalid_network", "one float32 number"),
        ("NoUpdate", "invalid_algorithm", "def update"),
        ("Loops", "user_code_failed", "gradient of Loops.apply"),
        ("WrongKey", "user_code_failed", "lidar"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(name, code, named):
    own = f"{FLAWED}:{name}"
    settings = {
        **dict.fromkeys(("Unsummed", "Loops"), lambda: settings_of("qmix", team("host"), algo={"mixer": own})),
        "WrongKey": lambda: settings_of("ppo", REACH, net={"encoder": own}),
    }.get(name, lambda: resolved(own))()
    with raises(code, named, f"{FLAWED}:{line_of(name)}") as raised:
        train_spec = train_spec_of(settings)
        clock = np.zeros((6, 2), "u4"), train_spec.hyperparameters.table()
        jax.eval_shape(train_spec.update, train_spec.state, np.zeros(32), train_spec.batch, None, *clock)
    assert "site-packages" not in str(raised.value)


def test_defaults_name_files_beside_the_class_and_a_folder_named_jax_is_still_the_users():
    Path("jax").mkdir()
    Path("jax/net.py").write_text("class Net:\n    def __init__(self, obs, key): 1 / 0")
    Path("jax/mine.py").write_text(
        "from tests.extend.flawed import Munchausen\nclass Mine(Munchausen): defaults = {'net.encoder': 'net.py:Net'}"
    )
    with raises("user_code_failed", "jax/net.py:2, in __init__"):
        train_spec_of(resolved("jax/mine.py:Mine"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("Munchausen", []),
        ("Impatient", ["time limit"]),
        ("Careless", ["repeats", "forgets", "greedy", "masks", "final rows", "cue", "time limit"]),
        ("Raises", ["interface"]),
    ],
)
def test_the_conformance_check_reports_what_is_broken(name, broken):
    found = extend.check_algorithm(getattr(flawed, name), **QUICK)
    # Whether a careless one learns the delayed reward is chance.
    assert [each for each in found.broken if (name, each) != ("Careless", "delay")] == broken, found
    assert found.ok == (not broken)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "gymnax/CartPole-v1"])
def test_the_example_trains_seeds_and_resumes_exactly_from_a_file_elsewhere(env):
    shutil.copy(EXAMPLES / "own_algorithm.py", "mine.py")
    settings = words(small("dqn", seeds=2, steps=400, checkpoint_every=200, algo={"bonus": 0.5}))
    whole = cli("train", "mine.py:Munchausen", env, *settings, "--out", "whole", "--json").json
    assert len(set(hashes(whole))) == 2
    Path("mine.py").unlink()
    again = cli("resume", "whole", "--from", 200, "--out", "again", "--json").json
    assert hashes(again) == hashes(whole)
    assert rows("again") == rows("whole")
    with raises("untrusted_code", "trust_code=True"):
        snugrl.load("whole")
    assert snugrl.load("whole", trust_code=True).probabilities([0, 0, 0, 0]).sum() == pytest.approx(1)


def test_no_code_runs_without_trust_and_a_bad_branch_leaves_nothing():
    Path("mine.py").write_text("from tests.extend.flawed import Reinforce\nopen('ran', 'w').close()")
    settings = {"steps": 40, "envs": 2, "algo.rollout_steps": 4, "eval.episodes": 0, "supervise": False}
    run = snugrl.train("mine.py:Reinforce", probe("host"), out="run", **settings)
    assert run.metrics[-1]["made"] == run.metrics[-1]["updates"] - 1
    before = contents("run")
    with raises("unknown_setting", "algo.gamma?"):
        snugrl.resume("run", from_step=40, out="branch", algo={"gama": 0.5})
    assert contents("run") == before
    assert not Path("branch").exists()
    Path("mine.py").write_text(Path("mine.py").read_text() + "\n")
    Path("ran").unlink()
    with raises("untrusted_code", "mine.py:Reinforce"):
        snugrl.load("run")
    assert not Path("ran").exists()
    with pytest.warns(UserWarning, match="has changed"):
        policy = snugrl.load("run", trust_code=True)
    assert policy.act([1.0]) in (0, 1)
    assert Path("ran").exists()
    with raises("no_probabilities"):
        policy.probabilities([1.0])


@pytest.mark.slow
def test_classes_given_as_objects_train_teams_and_games():
    settings = {"steps": 40, "envs": 2, "algo.rollout_steps": 4, "eval.episodes": 2, "supervise": False}
    assert snugrl.train(flawed.TeamReinforce, team("fused"), **settings).summary["eval_return"] == 5
    run = train_here(flawed.Munchausen, game("TurnBased"), steps=100)
    assert run.metrics[-1]["updates"] > 0
    assert "rating" in run.metrics[-1]
    assert snugrl.evaluate(run.path, episodes=2, supervise=False)["opponent"] == "random"


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "name"), [("ppo", "InEquinox"), ("sac", "InFlax")])
def test_an_encoder_from_either_library_is_trained(algo, name):
    encoder = {"net.encoder": f"{EXAMPLES / 'own_network.py'}:{name}"}
    train_spec, weights, _ = trained(
        algo, REACH, steps=64, **{k: v for k, v in small(algo, **encoder).items() if k != "eval.episodes"}
    )
    first = train_spec.algorithm.weights(train_spec.init(snugrl.seeding.key_words(0, "init")))
    pairs = zip(jax.tree.leaves_with_path(weights), jax.tree.leaves(first), strict=True)
    moved = [(leaf != old).any() for (path, leaf), old in pairs if "parameters" in jax.tree_util.keystr(path)]
    assert len(moved) >= 4 and all(moved)


def test_in_a_team_the_encoder_sees_one_agents_own_observation():
    Path("net.py").write_text(
        "class Net:\n    def init(self, key, obs): return obs[0]\n"
        "    def apply(self, scale, obs): return scale * obs.reshape(3)[:2]"
    )
    train_spec = train_spec_of(settings_of("mappo", team("host"), net={"encoder": "net.py:Net"}))
    # Its 2 features and the agent's number, and for the critic the state.
    assert [torso.layers[0].weight.shape[0] for torso in train_spec.weights.net.torsos] == [4, 7]


@pytest.mark.slow
def test_a_mixer_that_sums_is_vdn_and_loads_without_trust():
    own = train_here("qmix", team("fused"), steps=200, algo={"mixer": f"{FLAWED}:Sum"})
    built_in = train_here("vdn", team("fused"), steps=200)
    weights = [snugrl.load(run.path)._weights for run in (own, built_in)]
    for one, other in zip(*weights, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def test_the_flax_mixer_is_shaqs():
    key, settings = jax.random.key(0), settings_of("shaq", team("host"), **small("shaq")).algo
    alive, greedy = np.array([True, True, False, True]), np.array([False, True, False, False])
    mix = extend.Mix(np.float32([1, -2, 0, 4]), np.float32([0.5, -1]), alive, greedy, key)
    rng = np.random.default_rng(0)
    alpha = jax.eval_shape(lambda: AlphaNetwork(2, settings.mixer_hidden, key))
    alpha = jax.tree.map(lambda x: jax.numpy.asarray(rng.normal(size=x.shape), x.dtype), alpha)
    net, mixer = alpha.net, Shapley(settings)
    # Flax numbers an output layer before its hidden one. The built-in biases have fewer layers.
    layers = [layer for part in (net.first, net.second) for layer in (part.output, part.hidden)]
    layers += [net.first_bias, net.second_bias.output, net.second_bias.hidden]
    parameters = {"params": {f"Dense_{n}": {"kernel": x.weight, "bias": x.bias} for n, x in enumerate(layers)}}
    weights = jax.jit(alpha.__call__)(*mix[:3], jax.random.uniform(key, (settings.orderings, 4)))
    due = (np.where(greedy, 1, weights) * mix.values).sum()
    assert jax.jit(mixer.apply)(parameters, mix) == pytest.approx(due, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lr", [0, 0.01])
def test_the_flax_mixer_learns_at_alphas_rate(lr):
    settings = small("shaq", algo={"mixer": f"{EXAMPLES / 'own_mixer.py'}:Shapley", "alpha_lr": lr}, steps=100)
    del settings["eval.episodes"]
    train_spec, state, _ = trained("shaq", team("fused"), whole_state=True, **settings)
    first = train_spec.init(snugrl.seeding.key_words(0, "init"))
    pairs = zip(*map(jax.tree.leaves, (state.mixer, first.mixer)), strict=True)
    assert any((one != other).any() for one, other in pairs) == bool(lr)


@pytest.mark.slow
def test_the_example_env_passes_its_check_and_trains_with_a_part_of_a_gpu():
    assert snugrl.check(REACH, supervise=False)["ok"]
    settings = words(small("ppo", steps=64, workers=1, device="cpu", env_gpu_memory="1GiB"))
    done = cli("train", "ppo", REACH, *settings, "--json", env=with_fake_gpus("8000"))
    assert done.json["status"] == "finished", done.err
    assert "GPU 0" in done.err
