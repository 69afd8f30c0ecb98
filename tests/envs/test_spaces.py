import json

import numpy as np
import pytest
from gymnasium import spaces

from snugrl import InputError
from snugrl.envs.actions import ActionLayout
from snugrl.envs.observations import ObservationWriter
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import Spec, image_layout
from tests.odd_envs import ACTIONS, OBSERVATIONS


def layout_of(space):
    return ActionLayout(read_space(space, "action"))


def written(space, raw):
    spec = Spec(read_space(space, "obs"), read_space(spaces.Discrete(2), "action"))
    batch = spec.zero_step(1).obs
    ObservationWriter(spec, batch).write(raw, 0)
    return {name: array[0].tolist() for name, array in batch.items()}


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


def test_a_spec_survives_strict_json():
    spec = Spec(read_space(OBSERVATIONS, "obs"), read_space(ACTIONS, "action"), "info", 7)
    again = Spec.from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False)))
    assert (str(again), again.max_steps) == (str(spec), 7)
    assert again.obs["obs.depth"].high.max() == np.inf


@pytest.mark.parametrize(
    "leaf", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)], ids=type
)
def test_a_leaf_without_a_fixed_shape_is_named(leaf):
    with pytest.raises(InputError, match=rf"obs\.inner\.1 is {type(leaf).__name__}"):
        read_space(spaces.Dict(inner=spaces.Tuple((spaces.Discrete(2), leaf))), "obs")


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((84, 84, 3), np.uint8, ("channels last", (0, 1))),
        ((4, 84, 84), np.uint8, ("channels first", (1, 2))),
        ((3, 60, 80), np.float32, ("channels first", (1, 2))),
        ((10, 10, 4), np.float32, ("channels last", (0, 1))),
        ((8, 8, 111), np.uint8, ("channels last", (0, 1))),
        ((64, 48), np.float32, ("one channel", (0, 1))),
        ((4, 60, 80, 3), np.uint8, ("stacked, channels last", (1, 2))),
        ((8, 17), np.float32, None),
        ((3, 3, 2), np.uint8, None),
        ((128,), np.uint8, None),
    ],
)
def test_image_layouts_are_recognised(shape, dtype, expected):
    assert image_layout(read_space(spaces.Box(0, 1, shape, dtype), "obs")) == expected


def test_harmless_casts_pass():
    assert written(spaces.Box(0, 9, (2,)), [1, 2.5]) == {"obs": [1, 2.5]}
    assert written(spaces.Box(0, 9, (2,), np.uint8), np.array([1.0, 2.0])) == {"obs": [1, 2]}
    assert written(spaces.Box(0, 9, (1,)), 3) == {"obs": [3]}
    assert written(spaces.Tuple((spaces.Discrete(2),)), [True]) == {"obs.0": 1}


@pytest.mark.parametrize(
    ("space", "raw", "expected"),
    [
        (spaces.Box(0, 1, (3,)), np.zeros(1, np.float32), r"shape \(1,\) came"),
        (spaces.Box(0, 1, (3,)), {"a": np.zeros(2, np.uint8)}, r"came: +Dict\(\{'a': Box\(0, 255, \(2,\), uint8\)"),
        (spaces.Box(0, 1, (1,)), None, "NoneType came"),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([0.5, 1]), "cannot hold"),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([256, 1]), "cannot hold"),
        (spaces.Dict(a=spaces.Discrete(3)), {"a": 3}, r"obs\.a is declared as Discrete\(3\), and 3 came"),
        (spaces.Dict(a=spaces.Discrete(3)), {"b": 1}, r"obs\.a is declared, and is missing"),
    ],
)
def test_a_mismatch_gives_the_key_what_was_declared_and_what_came(space, raw, expected):
    with pytest.raises(InputError, match=expected):
        written(space, raw)


def test_masks_are_read_flat_or_nested():
    layout = layout_of(spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2), c=spaces.Box(0, 1)))
    flat = [1, 0, 0, 1, 1, 0, 1, 1, 1]
    nested = {"a": (np.int8([1, 0]), np.int8([0, 1, 1])), "b": np.int8([1, 2]), "c": None}
    assert layout.read_mask(flat).tolist() == layout.read_mask(nested).tolist() == list(map(bool, flat))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [([1, 1, 1], "has 3 entries"), ([1, 1, 0, 0], "allows no action"), ([0, -np.inf, 0, 0], "other than 0 and 1")],
)
def test_a_bad_mask_is_an_error(mask, expected):
    with pytest.raises(InputError, match=expected):
        layout_of(spaces.MultiDiscrete([2, 2])).read_mask(mask)
