"""Each policy's settings, from the run's and its own."""

from pathlib import Path

import pytest

from snugrl.algorithms.policies.resolving import policy_settings
from snugrl.algorithms.resolve import given_keys, merge_config, resolve, settings_for_env, validate
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.keys import flatten
from snugrl.config.validation import parse_assignments
from snugrl.errors import InputError
from snugrl.runs.resuming import require_learning, resumed_settings
from snugrl.runs.trust import code_references


def typed(algo, words):
    return {"algo.name": algo, "env": "any.py:Env", **parse_assignments(words.split(" | "))}


def test_a_policy_has_the_runs_settings_under_its_own():
    settings = resolve(
        typed("ippo", "algo.clip=0.3 | policies={a: {algo: {lr: 0.01}}, b: {}} | policies.b.net.hidden=[8]")
    )
    a, b = (policy_settings(settings, name) for name in "ab")
    assert (a.algo.lr, a.algo.clip, a.net.hidden) == (0.01, 0.3, settings.net.hidden)
    assert (b.algo.lr, b.algo.clip, b.net.hidden) == (settings.algo.lr, 0.3, (8,))


def test_another_algorithm_has_its_own_defaults_which_the_run_stores():
    settings = resolve(typed("ippo", "algo.lr=0.5 | net.hidden=[8] | policies={a: {}, b: {algo: dqn}}"))
    alone = resolve(typed("dqn", f"steps={settings.steps} | envs={settings.envs} | net.hidden=[8]"))
    stored = validate(flatten(settings.as_dict()))
    assert stored == settings
    assert stored.policies["b"].algo["lr"] == alone.algo.lr
    own = policy_settings(stored, "b")
    assert (own.algo, own.net, own.replay) == (alone.algo, alone.net, alone.replay)


def test_a_stored_run_of_two_algorithms_takes_another_precision():
    stored = flatten(resolve(typed("ippo", "policies={a: {}, b: {algo: dqn}}")).as_dict())
    assert policy_settings(resolve(stored | {"net.precision": "bfloat16"}), "b").net.precision == "bfloat16"


def test_policies_share_the_runs_replay_buffer_only_if_they_sample_alike():
    alike = resolve(typed("iql", "replay.capacity=5000 | policies={a: {algo: {lr: 0.01}}, b: {}}"))
    assert alike.replay.capacity == 5000
    assert not alike.policies["a"].replay
    given = typed("iql", "replay.capacity=5000 | policies={a: {algo: {batch_size: 4}}, b: {}, c: {algo: ippo}}")
    for apart in (first := resolve(given), settings_for_env(first, given_keys(given), EnvTraits("team")).settings):
        assert apart.replay is None
        assert [policy.replay.get("capacity") for policy in apart.policies.values()] == [5000, 5000, None]


def test_a_policy_gets_the_rules_for_the_env_once_that_is_built():
    given = typed("ippo", "policies={a: {}, b: {algo: sac}} | policies.b.replay.capacity=5000")
    small, large = (
        settings_for_env(resolve(given), given_keys(given), EnvTraits("team", obs_size=size)).settings
        for size in (4, 400)
    )
    assert policy_settings(small, "b").net.hidden == (128, 128)
    assert policy_settings(large, "b").net.hidden == (256, 256)
    assert policy_settings(large, "b").replay.capacity == 5000


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("policies=several", "expected auto, shared, separate"),
        ("policies={a: 3}", "policies.a is a group of settings"),
        ("policies={a b: {}}", "cannot name a policy"),
        ("policies={a: {agent: [x]}}", "Did you mean policies.a.agents"),
        ("policies={a: {algo: {learning_rate: 1}}}", "In the policy a: .*In snugrl it is algo.lr"),
        ("policies={a: {algo: {lr: -1}}}", "In the policy a: algo.lr=-1"),
        ("policies={a: {algo: mine.py:Mine}}", "not a built-in algorithm"),
        ("policies={a: {}, b: {algo: impala}}", "actors run one policy"),
        ("policies={a: {}, b: {acts: greedy}}", "expected network, random or file.py:name"),
        ("policies={a: {}, b: {acts: random, net: {hidden: 8}}}", "has no network"),
        ("policies={a: {train: false}, b: {acts: random}}", "none would learn"),
        ("policies={a: {}, b: {algo: {rollout_steps: 7}}}", "rollout_steps is .* in a, 7 in b"),
        ("policies={a: {}, b: {algo: iql, replay: {storage: disk}}}", "replay buffer of its own"),
        ("policies=separate | policies.a.train=true", "policies is both"),
    ],
)
def test_wrong_policies_are_refused_before_any_env_is_built(words, problem):
    with pytest.raises(InputError, match=problem):
        resolve(typed("ippo", words))


def test_an_argument_replaces_a_files_policies_in_the_other_form():
    Path("named.yaml").write_text("policies: {a: {}, b: {acts: beside.py:act}}")
    Path("word.yaml").write_text("policies: separate")
    assert merge_config({"policies": "shared"}, Path("named.yaml")) == {"policies": "shared"}
    assert merge_config({"policies.a.agents": ["*"]}, Path("word.yaml")) == {"policies.a.agents": ["*"]}


def test_the_code_that_a_policy_names_needs_trust_like_any_other():
    words = "policies={a: {algo: {mixer: m.py:M}, net: {encoder: e.py:E}}, b: {acts: s.py:act}}"
    settings = resolve(typed("qmix", words))
    named = {f"{Path(file).resolve()}:{name}" for file, name in (("m.py", "M"), ("e.py", "E"), ("s.py", "act"))}
    assert named < set(settings.code_names)
    assert named < set(code_references(flatten(settings.as_dict())))


def test_a_branch_may_change_a_policys_floats_and_nothing_else_of_it():
    stored = resolve(typed("ippo", "policies={a: {}, b: {}}"))
    branched = resumed_settings(stored, {"policies.a.algo.lr": 0.5}, branching=True)
    assert policy_settings(branched, "a").algo.lr == 0.5
    for change in ({"policies.a.train": False}, {"policies.a.net.hidden": [4]}, {"policies.a.agents": ["x"]}):
        with pytest.raises(InputError, match="cannot change once it has started"):
            resumed_settings(stored, change, branching=True)


def test_the_runs_replay_settings_reach_every_buffer_that_has_none_of_its_own():
    words = "replay.capacity=5000 | replay.prioritized=true | policies={a: {}, b: {replay: {capacity: 3000}}}"
    for algo, more in (("qmix", ""), ("ippo", " | policies.a.algo=dqn | policies.b.algo=iql")):
        buffers = [policy.replay for policy in resolve(typed(algo, words + more)).policies.values()]
        assert [(each["capacity"], each["prioritized"]) for each in buffers] == [(5000, True), (3000, True)]
    tuned = resolve(typed("qmix", "env=jaxmarl/MPE_simple_tag_v3 | policies={a: {}, b: {replay: {prioritized: true}}}"))
    assert [policy.replay["capacity"] for policy in tuned.policies.values()] == [135_000, 135_000]
    with pytest.raises(InputError, match=r"would reach no policy of this run\. Give policies.a.replay.capacity"):
        resolve(flatten(tuned.as_dict()) | {"replay.capacity": 5000})


def test_a_value_that_is_only_written_another_way_needs_no_buffer_of_its_own():
    assert resolve(
        typed("qmix", "algo.learning_starts=1000 | policies={a: {}, b: {algo: {learning_starts: 1k}}}")
    ).replay


def test_a_run_is_not_extended_past_where_one_policys_learning_rate_is_0():
    stored = resolve(typed("ippo", "steps=1000 | algo.lr_decay_to=1 | policies={a: {}, b: {algo: {lr_decay_to: 0}}}"))
    with pytest.raises(InputError, match="falls to 0 at step 1,000"):
        require_learning(stored, resumed_settings(stored, {"steps": 5000}, branching=False), {}, "")
    stretched = resumed_settings(stored, {"steps": 5000, "algo.schedule_steps": 5000}, branching=False)
    require_learning(stored, stretched, {}, "")
    assert policy_settings(stretched, "b").algo.schedule_steps == 5000
