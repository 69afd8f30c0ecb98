"""Action layouts and action masks."""

import numpy as np
import pytest
from gymnasium import spaces

from snugrl.envs.actions import ActionLayout
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import Spec
from snugrl.envs.team import Team
from tests.errors import raises
from tests.odd_envs import ACTIONS


def layout_of(space):
    return ActionLayout(read_space(space, "action"))


def spec_of(actions):
    return Spec(read_space(spaces.Discrete(2), "obs"), read_space(actions, "action"))


def test_the_limits_are_where_the_env_clips_a_policys_output():
    boxes = [spaces.Box(*bounds, (1,)) for bounds in [(2, 6), (3, np.inf), (-np.inf, 4), (-np.inf, np.inf), (2, 2)]]
    others = spaces.Discrete(2), spaces.Box(0, 1, ()), spaces.Box(0, 4, (1,), np.int32)
    low, high = spec_of(spaces.Tuple([*boxes, *others])).action_limits.tolist()
    assert low == pytest.approx([-1, 0, -1e30, -1e30, 0, -1, -1e30])
    assert high == pytest.approx([1, 1e30, 4, 1e30, 0, 1, 1e30])


def test_unlike_agents_have_the_widest_of_their_own_limits():
    actions = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(0, np.inf, (2,)), spaces.Box(5, 9, (1,)), spaces.Discrete(2)
    team = Team(tuple("abcd"), tuple(map(spec_of, actions)))
    for spec in Spec.of_team(team, None), Spec.of_game(team, None):
        assert spec.action_limits == pytest.approx(np.array([[-1e30, 0], [1e30, 1e30]]))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(1),
        spaces.Discrete(4, start=-2),
        spaces.Discrete(4, dtype=np.uint8),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-3, 2]], dtype=np.int16),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.Box(-0.1, 0.3, ()),
        spaces.Box(-0.1, 0.3, (2, 3), np.float64),
        spaces.Box(-0.1, 0.3, (2,), np.float16),
        spaces.Box(2, 2, (1,)),
        spaces.Box(3, np.inf, (2,)),
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Box(0, 1, (2,), bool),
        spaces.Tuple((spaces.Dict(), spaces.Discrete(2))),
        ACTIONS,
    ],
    ids=str,
)
def test_whatever_a_policy_emits_is_a_valid_env_action(space):
    layout = layout_of(space)
    action = layout.random(np.random.default_rng(0), 50, None)
    if layout.continuous:
        action["continuous"] *= 3
    assert all(space.contains(each) for each in layout.for_envs(action))


def test_minus_one_to_one_spans_a_bounded_box():
    layout = layout_of(spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf])))
    raw = np.float32([[-1, -7], [0, 0], [0.5, 7], [4, 0]])
    assert np.array(layout.for_envs({"continuous": raw})).tolist() == [[0, -7], [5, 0], [7.5, 7], [10, 0]]


def test_masks_are_read_flat_or_nested():
    layout = layout_of(spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2), c=spaces.Box(0, 1)))
    flat = [1, 0, 0, 1, 1, 0, 1, 1, 1]
    nested = {"a": (np.int8([1, 0]), np.int8([0, 1, 1])), "b": np.int8([1, 2]), "c": None}
    assert layout.read_mask(flat).tolist() == layout.read_mask(nested).tolist() == list(map(bool, flat))


@pytest.mark.parametrize(
    ("mask", "code", "named"),
    [
        ([1, 1, 1], "invalid_mask", "3 entries"),
        ([1, 1, 0, 0], "empty_mask", "at least one"),
        ([0, -np.inf, 0, 0], "invalid_mask", "0 and 1"),
    ],
)
def test_a_bad_mask_is_an_error(mask, code, named):
    with raises(code, named):
        layout_of(spaces.MultiDiscrete([2, 2])).read_mask(mask)
