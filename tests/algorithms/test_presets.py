from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

import snugrl
from snugrl.algorithms.presets import read_presets
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import follows_traits, given_keys, resolve, resolve_with_reasons, settings_for_env
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.units import parse_count
from snugrl.config.validation import with_changes
from snugrl.resources.suggestions import _shrink
from snugrl.runs.folder import RunFolder
from snugrl.runs.objects import pack_objects
from snugrl.runtime.choosing import env_traits
from tests.errors import raises
from tests.helpers import HERE, cli, data_for, hashes, settings_of

IMAGES = EnvTraits(observation="image", obs_size=4096)
OWN = {"algo.name": "ppo", "env": "any.py:Env"}
BOARD = f"{HERE / 'stored' / 'envs.py'}:Board"


def where_it_holds(preset):
    """Settings and traits that meet its conditions."""
    values = {
        name: parse_count(wanted.get("from") or parse_count(wanted["under"]) - 1)
        if isinstance(wanted, dict)
        else wanted
        for name, wanted in preset.when.items()
    }
    given = {"net.recurrent": "gru"} if values.pop("recurrent", False) else {}
    given |= {"steps": values.pop("budget")} if "budget" in values else {}
    given |= {"data": "any-v0"} if values.pop("data", False) else {}
    given |= {"algo.critic_warmup": 1000} if values.pop("warmup", False) else {}
    return given, EnvTraits(**values)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_rule_and_preset_gives_valid_settings_where_it_applies(algo):
    own = read_presets(algo)
    for preset in own.rules + own.named:
        given, traits = where_it_holds(preset)
        given |= data_for(algo)
        for env in preset.envs or ["any.py:Env"]:
            resolved = resolve_with_reasons({"algo.name": algo, "env": env.replace("*", "1"), **given}, traits)
            assert preset.scope in [each.scope for each in resolved.presets]
            assert resolved.settings.algo.lr_decay_to > 0


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_what_is_known_only_once_the_env_is_built_changes_only_hyperparameters(algo):
    """The parent has read the other settings by then. A game is resolved anew."""
    of_the_env = {each.name for each in fields(EnvTraits)} - {"agents"}
    for rule in (rule for rule in read_presets(algo).rules if of_the_env & rule.when.keys()):
        assert all(map(follows_traits, rule.settings.keys() - {"rollout_size"}))


@pytest.mark.parametrize("said", [{}, {"selfplay.opponents": "auto"}])
def test_a_board_game_gets_its_opponents_once_its_board_is_seen(said):
    before = resolve(flat := {"algo.name": "ppo", "env": "openspiel/any"} | said)
    after = settings_for_env(before, given_keys(flat), EnvTraits(agents="game", observation="image", obs_size=126))
    assert "random" not in before.selfplay.opponents
    assert after.settings.selfplay.opponents["random"] == 0.2


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_no_algorithm_depends_on_an_envs_units_or_on_a_classic_envs_name(algo):
    unknown = settings_of(algo, "any.py:Env", preset="auto", **data_for(algo))
    assert unknown.algo.normalize_obs
    assert unknown.algo.normalize_reward or algo == "bc"
    for env in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "LunarLander-v3", "HalfCheetah-v5"):
        assert with_changes(settings_of(algo, env, preset="auto", **data_for(algo)), {"env": unknown.env}) == unknown


@pytest.mark.parametrize(
    ("observations", "actions", "traits"),
    [
        (Box(0, 1, (2, 3)), Discrete(4), EnvTraits(obs_size=6)),
        (Box(0, 255, (8, 8, 3), np.uint8), Box(-1, 1), EnvTraits("one", "continuous", 1, "image", 192)),
        (Box(0, 1, (8,)), Box(-np.inf, np.inf), EnvTraits(actions="other", action_size=1)),
        (Box(0, 1, (8,)), MultiDiscrete([10, 10, 10]), EnvTraits(actions="other")),
        (Box(0, 1, (8,)), Tuple([Discrete(2), Box(-1, 1)]), EnvTraits(actions="other", action_size=1)),
    ],
)
def test_traits_are_read_from_the_spaces(observations, actions, traits):
    class Env(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            return observations.sample(), {}

    given, code = pack_objects({"env": Env, "supervise": False}, None)
    assert env_traits(given, code) == traits


@pytest.mark.parametrize(
    ("given", "rollout_steps"),
    [({}, 256), ({"envs": 1}, 2048), ({"envs": 1024}, 32), ({"workers": 16}, 128), ({"steps": "49k"}, 64)],
)
def test_a_rollout_keeps_its_size_with_any_number_of_envs(given, rollout_steps):
    assert resolve(OWN | given).algo.rollout_steps == rollout_steps


@pytest.mark.parametrize(("steps", "minibatches"), [(16, 1), (256, 4), (4096, 16)])
def test_a_short_rollout_that_is_given_is_cut_into_fewer_minibatches(steps, minibatches):
    assert resolve(OWN | {"envs": 1, "algo.rollout_steps": steps}).algo.minibatches == minibatches


def test_a_suggestion_of_fewer_envs_holds_the_rollouts_length():
    settings = resolve(OWN | {"algo.name": "pqn"})
    change = _shrink(settings, "envs", 0.25, None)
    assert resolve(OWN | {"algo.name": "pqn"} | change).algo.rollout_steps == settings.algo.rollout_steps


@pytest.mark.parametrize(("first", "same"), [("tanh", False), ("silu", True)])
def test_a_setting_that_a_second_command_leaves_out_is_compared_with_the_envs_default(first, same):
    given = {"net.hidden": [4], "steps": 20, "supervise": False, "eval.episodes": 0, "out": "run", "resume": True}
    snugrl.train("ppo", "Walker2d-v5", **given, **{"net.activation": first})
    with nullcontext() if same else raises("folder_taken", "another net.activation"):
        assert snugrl.train("ppo", "Walker2d-v5", **given).summary["status"] == "finished"


def test_each_default_is_credited_to_the_last_rule_that_sets_it_and_never_one_that_was_given():
    resolved = resolve_with_reasons(OWN | {"steps": "10k", "algo.lr": "linear(1e-2,0)"})
    chosen = [key for preset in resolved.presets for key in preset.settings]
    assert len(chosen) == len(set(chosen))
    assert not {"algo.lr", "algo.lr_decay_to"} & set(chosen)
    assert resolved.presets[-1].settings == {"algo.rollout_steps": 64, "algo.minibatches": 4}
    assert "under 50,000 steps" in resolved.presets[-1].scope


def test_the_built_env_changes_the_defaults_once_and_never_what_was_given():
    given = OWN | {"net.activation": "elu"}
    adapted = settings_for_env(resolve(given), given, IMAGES)
    assert adapted.settings.net.hidden == (256,)
    assert adapted.settings.net.activation == "elu"
    assert settings_for_env(adapted.settings, given, IMAGES) == adapted


def test_a_run_that_other_defaults_laid_out_keeps_them():
    stored = with_changes(resolve(OWN), {"algo.lr": 0.123})
    assert settings_for_env(stored, OWN, IMAGES).settings == stored


@pytest.mark.slow
def test_a_run_stores_and_shows_its_envs_defaults_and_the_same_command_goes_on_with_them():
    command = ["train", "ppo", BOARD, "net.convolutions=[[2,4,2]]", "workers=0", "--resume", "--json", "--out"]
    first = cli(*command, "run", "steps=1000")
    assert "Defaults for one agent, a feed-forward network, images: " in first.err
    assert RunFolder(Path("run")).read_settings().net.hidden == (256,)
    longer = cli(*command, "run", "steps=2000")
    assert longer.code == 0, longer.err
    assert hashes(longer.json) == hashes(cli(*command, "whole", "steps=2000", "algo.schedule_steps=1000").json)
    assert hashes(cli("train", "--config", "whole/config.yaml", "--json").json) == hashes(longer.json)


@pytest.mark.parametrize("algo", ["ippo", "mappo"])
def test_only_the_cooperative_particle_tasks_share_their_rewards(algo):
    assert settings_of(algo, "jaxmarl/MPE_simple_spread_v3", preset="auto").algo.team_reward
    assert not settings_of(algo, "jaxmarl/MPE_simple_tag_v3", preset="auto").algo.team_reward


def test_rewards_are_clipped_only_on_atari_and_a_range_that_is_given_is_in_the_envs_units():
    assert settings_of("rainbow", "ALE/Pong-v5", preset="auto").algo.clip_reward == 1
    own = settings_of("rainbow", "any.py:Env", preset="auto", algo={"v_min": 0, "v_max": 500}).algo
    assert own.clip_reward is None
    assert not own.normalize_reward


def test_advantages_are_normalised_centred_or_left_alone():
    assert resolve(OWN | {"algo.normalize_advantage": "Center"}).algo.normalize_advantage == "center"
    assert resolve(OWN | {"algo.normalize_advantage": False}).algo.normalize_advantage is False
    assert resolve(OWN | {"algo.normalize_advantage": "yes"}).algo.normalize_advantage is True
    with raises("invalid_setting", "expected true, false or center"):
        resolve(OWN | {"algo.normalize_advantage": "centred"})


def test_the_automatic_support_needs_normalised_rewards():
    with raises("invalid_setting", "algo.v_min=LOW"):
        settings_of("rainbow", "CartPole-v1", preset="auto", algo={"normalize_reward": False})


def test_a_wrapper_may_change_the_units_of_an_env_that_has_a_preset():
    bare, wrapped = (
        settings_of("qmix", "smax/3m", preset="auto", wrappers=each).algo for each in ([], ["any.py:wrap"])
    )
    assert not bare.normalize_reward
    assert wrapped.normalize_obs
    assert wrapped.normalize_reward
    assert wrapped.target_every == bare.target_every


@pytest.mark.parametrize(("env", "clip"), [("PongNoFrameskip-v4", 1), ("spaceinvaders-V4", 1), ("Hopper-v4", None)])
def test_the_atari_presets_know_the_older_ids_in_any_letter_case(env, clip):
    assert settings_of("ppo", env, preset="auto").algo.clip_reward == clip
