"""Which agents a setting of `policies` gives to which policy."""

import pytest

from snugrl.algorithms.policies.groups import Roster, policy_groups, require_shareable, sides_of
from snugrl.envs.spaces import make_leaf
from snugrl.envs.spec import Spec
from snugrl.envs.team import Team
from snugrl.errors import InputError
from tests.helpers import settings_of

TAG = {"adversary_0": 16, "adversary_1": 16, "agent_0": 14}


def team_of(sizes, continuous=()):
    def member(agent, size):
        actions = (
            make_leaf("Box", "float32", 2, -1, 1) if agent in continuous else make_leaf("Discrete", "int64", (), 0, 4)
        )
        return Spec(make_leaf("Box", "float32", size, -1, 1), actions)

    return Spec.of_team(Team(tuple(sizes), tuple(member(*each) for each in sizes.items())), 25)


def groups(sizes, policies="auto", **settings):
    found = policy_groups(settings_of("ippo", "any.py:Env", policies=policies, **settings), team_of(sizes))
    return {group.name: list(group.agents) for group in found}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (TAG, {"adversary": [0, 1], "agent": [2]}),
        ({"red_0": 4, "blue_0": 4, "red_1": 4}, {"red": [0, 2], "blue": [1]}),
        ({0: 4, 1: 4}, {"agent": [0, 1]}),
        ({"agent_0": 4, "agent_1": 5, "agent_2": 5}, {"agent-0": [0], "agent-1": [1, 2]}),
        ({f"junction {letter}": 4 for letter in "abcdefghi"}, {"junction_a": list(range(9))}),
        ({f"agent_{size}": size for size in range(1, 10)}, {"shared": list(range(9))}),
    ],
    ids=["roles", "roles alone", "numbers", "spaces alone", "too many roles", "too many spaces"],
)
def test_auto_shares_a_network_among_agents_of_the_same_role_and_spaces(sizes, expected):
    assert groups(sizes) == expected


def test_auto_shares_one_network_under_an_encoder_that_was_written_for_the_whole_team():
    assert groups(TAG, net={"encoder": "mine.py:Encoder"}) == {"shared": [0, 1, 2]}


def test_shared_separate_and_named_policies():
    assert groups(TAG, "shared") == {"shared": [0, 1, 2]}
    assert groups(TAG, "separate") == {"adversary_0": [0], "adversary_1": [1], "agent_0": [2]}
    assert groups(TAG, {"prey": {"agents": "agent_*"}, "adversary": {}}) == {"adversary": [0, 1], "prey": [2]}
    assert groups({0: 4, 1: 4}, {"a": {"agents": [1]}, "b": {"agents": [0]}}) == {"b": [0], "a": [1]}


@pytest.mark.parametrize(
    ("policies", "problem"),
    [
        ({"a": {"agents": ["*"]}, "b": {"agents": ["prey*"]}}, r"b matches no agent with 'prey\*'"),
        ({"a": {"agents": ["*"]}, "b": {"agents": ["agent_0"]}}, "agent_0 is in both a and b"),
        ({"a": {"agents": ["agent_0"]}}, "No policy has adversary_0, adversary_1"),
        ({"prey": {}, "adversary": {}}, "prey lists no agents"),
    ],
)
def test_a_wrong_assignment_is_refused_with_the_agents_names(policies, problem):
    with pytest.raises(InputError, match=problem) as error:
        groups(TAG, policies)
    assert error.value.code == "invalid_policies"
    assert "adversary_0, adversary_1, agent_0" in str(error.value)


def test_too_many_separate_policies_are_refused():
    with pytest.raises(InputError, match="33 policies"):
        groups(dict.fromkeys(range(33), 4), "separate")


def test_one_network_for_discrete_and_continuous_actions_is_refused():
    spec = team_of(TAG, continuous=["agent_0"])
    require_shareable(settings_of("ippo", "any.py:Env"), spec)
    with pytest.raises(InputError, match=r"agent_0 acts in Box.* and adversary_0 acts in Discrete") as error:
        require_shareable(settings_of("ippo", "any.py:Env", policies="shared"), spec)
    assert error.value.code == "unshareable_spaces"


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        ("shared", {"adversary_0": (0,), "adversary_1": (1,), "agent_0": (2,)}),
        ("auto", {"adversary": (0, 1), "agent": (2,)}),
        (
            {"adversary_0": {}, "adversary_1": {"team": "allies"}, "agent_0": {"team": "allies"}},
            {"adversary_0": (0,), "allies": (1, 2)},
        ),
    ],
)
def test_the_sides_are_the_teams_or_else_the_policies_or_else_the_agents(policies, expected):
    spec = team_of(TAG)
    assert sides_of(policy_groups(settings_of("ippo", "any.py:Env", policies=policies), spec), spec.team) == expected


def test_a_policys_return_is_the_mean_over_its_agents():
    roster = Roster.of(settings_of("ippo", "any.py:Env"), team_of(TAG))
    assert roster.by_policy({0: 1.0, 1: 4.0, 2: -7.0}) == {"adversary": 2.5, "agent": -7.0}
    assert roster.by_agent({0: 1.0, 1: 4.0, 2: -7.0}) == {"adversary_0": 1.0, "adversary_1": 4.0, "agent_0": -7.0}
