"""Exported policies against loaded ones, over whole episodes of their envs. test_onnx.py runs these offline."""

import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest

import snugrl
from snugrl.compiling import named_arrays
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.runs.checkpoints import POLICY
from snugrl.runs.export import onnx
from snugrl.runs.export import tracing as acting
from snugrl.runs.folder import RunFolder
from snugrl.runs.stored_weights import write_spec
from snugrl.system.files import FORMAT, write_json
from tests.datasets import goal_probe
from tests.errors import raises
from tests.helpers import EXAMPLES, cli, game, odd, settings_of, small, team, train_here, train_spec_of
from tests.stored.keys import require_released_keys

NORMALIZED = {"algo.normalize_obs": True}
PRIVILEGED = goal_probe("Privileged")
REACH, NETWORKS = f"{EXAMPLES / 'own_env.py'}:Reach", EXAMPLES / "own_network.py"


def store_random_run(algo, env, **changes):
    """Stores a run with random weights and moments, which sway its actions more than a short training would."""
    settings = settings_of(algo, env, **small(algo, **changes))
    train_spec, rng, folder = train_spec_of(settings), np.random.default_rng(0), RunFolder(Path("run"))

    def drawn(path, leaf):
        if "variance" in jax.tree_util.keystr(path):
            return rng.uniform(0.05, 0.5, leaf.shape).astype(leaf.dtype)
        scale = 2 / np.sqrt(np.prod(leaf.shape[:-1])) if leaf.ndim > 1 else 0.02
        return np.asarray(rng.normal("scale" in jax.tree_util.keystr(path), scale, leaf.shape), leaf.dtype)

    with folder.created():
        write_json(folder.provenance, {"format": FORMAT})
        folder.write_settings(settings)
        write_spec(folder, train_spec.spec)
        policy = named_arrays(jax.tree.map_with_path(drawn, train_spec.weights))
        folder.checkpoints(0).write("step", {"step": 1, "tick": 1}, [(POLICY, policy)], 1)
    return None if env.startswith("smax/") else build_env(settings, UserCode(), 0)._env


def exported(player=None, policy=None):
    return onnx.export(Path("run"), Path("policy.onnx"), None, None, player, policy)


def by_name(name, value):
    if not isinstance(value, dict | tuple):
        return {name: np.asarray(value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for part, inner in parts for key, leaf in by_name(f"{name}.{part}", inner).items()}


class SideBySide:
    """The exported and the loaded policy, side by side."""

    def __init__(self, player=None, policy=None):
        self.inputs, self.distinct_outputs = exported(player, policy)["inputs"], set()
        self.session = onnxruntime.InferenceSession("policy.onnx")
        self.policy = snugrl.load("run", policy=policy, trust_code=True)

    def reset(self):
        self.policy.reset()
        self.carry = {"carry": np.zeros(self.inputs["carry"]["shape"][1:])} if "carry" in self.inputs else {}

    def require(self, given, expected):
        given = given | self.carry
        batch = {name: np.asarray(given[name], port["dtype"])[None] for name, port in self.inputs.items()}
        names = [each.name for each in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, batch), strict=True))
        self.carry = self.carry and {"carry": outputs["carry_out"][0]}
        for name, value in expected.items():
            np.testing.assert_allclose(outputs[name][0], value, atol=1e-4, strict=value.dtype.kind == "f")
        self.distinct_outputs.add(str(expected))


@pytest.mark.parametrize(
    ("algo", "env", "settings", "inputs"),
    [
        ("dqn", "CartPole-v1", NORMALIZED | {"algo.dueling": True}, "obs"),
        ("ppo", odd("stacked_film"), {"env_args": {"shape": [41, 38], "noise": True}}, "obs"),
        ("ppo", odd("Nested"), NORMALIZED, None),
        ("rainbow", odd("Masked"), {"env_args": {"where": "obs", "actions": 30}}, "obs.x mask"),
        ("sac", "Pendulum-v1", NORMALIZED, "obs"),
        ("tqc", "Pendulum-v1", {}, "obs"),
        ("pqn", "CartPole-v1", NORMALIZED, "obs"),
        ("ppo", odd("Masked"), {"env_args": {"where": "info", "actions": 9}, "net.recurrent": "gru"}, "obs mask carry"),
        ("r2d2", odd("Plain"), {}, "obs carry"),
        ("dreamer", REACH, {"env_args.limit": 9}, "obs.camera obs.speed carry"),
        ("ppo", "CartPole-v1", {"net.activation": "gelu", "net.layer_norm": True}, "obs"),
        ("sac", "Pendulum-v1", {"net.activation": "elu", "algo.noise_correlation": 0.5}, "obs"),
        ("dqn", "CartPole-v1", {"net.activation": "silu"}, "obs"),
        ("td3", REACH, {"net.encoder": f"{NETWORKS}:InFlax", "env_args.limit": 9}, "obs.camera obs.speed"),
        ("a2c", PRIVILEGED, {"net.actor_keys": "sensors"}, "obs.sensors.angle obs.sensors.mode"),
        ("sac", PRIVILEGED, {"net.actor_keys": "sensors.angle"}, "obs.sensors.angle"),
        ("bc", "CartPole-v1", {"net.recurrent": "gru"}, "obs carry"),
    ],
    ids=[
        "mlp",
        "cnn",
        "dict",
        "masked",
        "continuous",
        "tqc",
        "pqn",
        "gru",
        "lstm",
        "dreamer",
        "gelu",
        "elu",
        "silu",
        "own encoder",
        "actor keys",
        "actor keys of sac",
        "bc",
    ],
)
def test_a_single_agents_model_acts_as_its_policy(algo, env, settings, inputs):
    env, pair = store_random_run(algo, env, **settings), SideBySide()
    assert inputs in (None, " ".join(pair.inputs))
    for episode in range(4):
        (obs, info), over = env.reset(seed=episode), False
        pair.reset()
        while not over:
            mask, given, expected = info.get("action_mask"), by_name("obs", obs), {}
            if algo in ("dqn", "pqn", "ppo", "r2d2", "bc"):
                expected["probabilities"] = np.float32(pair.policy.probabilities(obs, mask))
            action = pair.policy.act(obs, mask)
            pair.require(given | {"mask": given.get("obs.action_mask", mask)}, expected | by_name("action", action))
            obs, _, terminal, cut, info = env.step(action)
            over = terminal or cut
    assert len(pair.distinct_outputs) > 1


@pytest.mark.parametrize(("algo", "inputs"), [("qmix", ["obs", "carry"]), ("mappo", ["obs"])])
def test_a_team_of_like_agents_has_an_axis_of_them(algo, inputs):
    env, pair = store_random_run(algo, "pettingzoo/mpe/simple_spread-v4"), SideBySide()
    assert list(pair.inputs) == inputs
    for episode in range(2):
        obs = env.reset(seed=episode)[0]
        pair.reset()
        while env.agents:
            action = pair.policy.act(obs)
            pair.require({"obs": np.stack(list(obs.values()))}, {"action": np.array(list(action.values()))})
            obs = env.step(action)[0]
    assert len(pair.distinct_outputs) > 1


@pytest.mark.parametrize(
    ("algo", "env_args"), [("transfqmix", {}), ("masac", {"continuous_actions": True}), ("pqn", {})]
)
def test_one_policy_of_several_is_exported_for_its_own_agents(algo, env_args):
    env = store_random_run(algo, "pettingzoo/mpe/simple_speaker_listener-v4", env_args=env_args)
    pair, obs = SideBySide(policy="listener"), env.reset(seed=0)[0]
    assert pair.inputs["obs"]["shape"] == ["batch", 1, 11]
    pair.reset()
    while env.agents:
        action = pair.policy.act(obs)
        pair.require({"obs": obs["listener_0"][None]}, {"action": np.array([action["listener_0"]])})
        obs = env.step(action | {"speaker_0": env.action_space("speaker_0").sample()})[0]


def test_a_seat_with_its_own_policy_is_exported():
    train_here("ppo", "openspiel/kuhn_poker", policies="separate", steps=64, out="run", **{"algo.lr": 0.1})
    pair, obs, mask = SideBySide(player=1), np.eye(11)[1], np.ones(2, bool)
    first, second = (np.float32(pair.policy.probabilities(obs, mask, player=seat)) for seat in (0, 1))
    assert abs(first[0] - second[0]) > 0.01
    pair.reset()
    pair.require({"obs": obs, "mask": mask}, {"probabilities": second})


@jax.numpy_rank_promotion("allow")
def test_smax_has_masks_for_each_agent():
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

    store_random_run("qmix", "smax/3m", **{"algo.sequence_length": 5})
    pair, env = SideBySide(), HeuristicEnemySMAX(scenario=map_name_to_scenario("3m"), see_enemy_actions=True)
    (obs, state), done = env.reset(key := jax.random.key(0)), {"__all__": False}
    pair.reset()
    while not done["__all__"]:
        masks, key = env.get_avail_actions(state), jax.random.split(key)[0]
        action = pair.policy.act({agent: obs[agent] for agent in env.agents}, masks)
        seen, legal, expected = (np.stack([each[agent] for agent in env.agents]) for each in (obs, masks, action))
        pair.require({"obs": seen, "mask": legal}, {"action": expected})
        obs, state, _, done, _ = env.step(key, state, action)
    assert len(pair.distinct_outputs) > 1


def test_unlike_agents_have_names_of_their_own_and_absent_ones_are_zeros():
    env, pair = (
        store_random_run("ippo", team("Comers"), **{"env_args.continuous": True, "net.recurrent": "lstm"}),
        SideBySide(),
    )
    blank, obs = {name: np.zeros(port["shape"][1:]) for name, port in pair.inputs.items()}, env.reset()[0]
    pair.reset()
    for _ in range(4):
        action, given = pair.policy.act(obs), by_name("obs", obs)
        pair.require(blank | given | {"mask.steady": given["obs.steady.action_mask"]}, by_name("action", action))
        obs = env.step(action)[0]


def test_a_game_whose_seats_are_told_apart_is_exported_by_seat():
    greedy = {"episodes": 0, "greedy": True}
    train_here("ppo", game("TurnBased"), steps=30, out="run", selfplay={"tell_seats": True}, eval=greedy)
    with raises("unknown_agent", "player"):
        exported()
    pair, rng = SideBySide("1"), np.random.default_rng(0)
    pair.reset()
    for view in rng.normal(size=(20, 3)):
        obs = {"view": view, "action_mask": rng.permutation([0, 1, 1, 1])}
        pair.require(
            {"obs.view": view, "mask": obs["action_mask"]}, {"action": np.array(pair.policy.act(obs, player=1))}
        )
    assert len(pair.distinct_outputs) > 2


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_after_self_play_the_model_samples_by_the_probabilities_that_it_gives(algo):
    store_random_run(algo, "openspiel/leduc_poker", **{"algo.epsilon_end": 0.5} if algo == "dqn" else {})
    obs, mask = np.float32(np.arange(30) % 3 == 0), np.array([False, True, True])
    assert not exported()["greedy"]
    assert list(exported()["inputs"]) == ["obs", "mask"]
    batch = {"obs": np.tile(obs, (4000, 1)), "mask": np.tile(mask, (4000, 1))}
    action, probabilities = onnxruntime.InferenceSession("policy.onnx").run(["action", "probabilities"], batch)
    np.testing.assert_allclose(probabilities[0], snugrl.load("run").probabilities(obs, mask), atol=1e-5)
    assert 0.02 < probabilities[0, 1] < 0.98
    assert action.min() == 1
    standard_error = float(np.sqrt(probabilities[0, 1:].prod() / 4000))
    assert np.mean(action == 1) == pytest.approx(float(probabilities[0, 1]), abs=5 * standard_error)


def test_sampled_continuous_actions_are_spread_as_the_policys_are():
    store_random_run("sac", "Pendulum-v1", **{"eval.greedy": False})
    exported()
    obs, policy = np.float32([0.1, 0.2, 0.3]), snugrl.load("run")
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": np.tile(obs, (4000, 1))})
    expected = np.array([policy.act(obs) for _ in range(4000)])
    assert expected.std() > 0.3
    assert (action.mean(), action.std()) == pytest.approx((expected.mean(), expected.std()), abs=0.15)


@pytest.mark.parametrize(
    ("algo", "env", "outputs"),
    [
        ("rainbow", "CartPole-v1", ["action"]),
        ("dreamer", "CartPole-v1", ["action", "carry_out", "probabilities"]),
        ("iql", "pettingzoo/mpe/simple_speaker_listener-v4", None),
    ],
)
def test_other_ways_of_sampling_pass_the_parity_check(algo, env, outputs):
    store_random_run(algo, env, **{"eval.greedy": False})
    found = exported()["outputs"]
    assert list(found) == outputs or found["probabilities.speaker_0"]["shape"] == ["batch", 3]


def test_integers_past_32_bits_do_not_wrap():
    Path("ledger.py").write_text(
        "import gymnasium as gym\ndef make():\n    space = gym.spaces.Box(0, 2**40, (4,), 'int64')\n"
        "    return gym.wrappers.TransformObservation(gym.make('CartPole-v1'), lambda x: (x > 0).astype(int), space)"
    )
    store_random_run("ppo", "ledger.py:make")
    pair = SideBySide()
    pair.reset()
    for obs in 2**32 * np.eye(4, dtype=np.int64):
        pair.require({"obs": obs}, {"probabilities": np.float32(pair.policy.probabilities(obs))})
    assert len(pair.distinct_outputs) > 1


def test_a_custom_algorithm_on_a_jax_env_is_exported():
    train_here(f"{EXAMPLES / 'own_algorithm.py'}:Munchausen", "gymnax/CartPole-v1", steps=40, out="run")
    pair = SideBySide()
    pair.reset()
    for obs in np.random.default_rng(0).normal(size=(30, 4)):
        pair.require({"obs": obs}, {"action": np.array(pair.policy.act(obs))})
    assert len(pair.distinct_outputs) == 2


def test_a_model_that_acts_otherwise_is_not_written(monkeypatch):
    store_random_run("dqn", "CartPole-v1")
    Path("policy.onnx").write_text("an earlier one")
    original = acting.TracedPolicy.__call__
    monkeypatch.setattr(acting.TracedPolicy, "__call__", lambda self, obs: original(self, -obs))
    with raises("export_mismatch", kind=snugrl.RunError):
        exported()
    assert Path("policy.onnx").read_text() == "an earlier one"


def test_the_serving_example_plays_the_model_that_the_command_wrote():
    train_here("ppo", "CartPole-v1", steps=300, out="run", **NORMALIZED, net={"recurrent": "gru"})
    done = cli("export", "run", "policy.onnx", "--json")
    assert done.json["outputs"]["action"] == {"shape": ["batch"], "dtype": "int64"}
    assert "WARN" not in done.err
    require_released_keys("export", done.json)
    hidden = "import sys, runpy; sys.modules.update(jax=None, snugrl=None); "
    hidden += "runpy.run_path(sys.argv.pop(1), None, '__main__')"
    printed = subprocess.check_output(
        [sys.executable, "-c", hidden, EXAMPLES / "serve.py", "policy.onnx", "CartPole-v1"]
    )
    env, policy, steps, over = gymnasium.make("CartPole-v1"), snugrl.load("run"), 0, False
    obs = env.reset(seed=0)[0]
    while not over:
        (obs, _, over, *_), steps = env.step(policy.act(obs)), steps + 1
    assert float(printed) == steps
