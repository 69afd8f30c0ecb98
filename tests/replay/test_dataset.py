"""Reading Minari's datasets into a store."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from snugrl.envs.spaces import read_space
from snugrl.envs.spec import Spec
from snugrl.replay.dataset import Dataset
from snugrl.replay.dataset_store import DatasetStore
from snugrl.replay.layout import Layout, columns_of
from snugrl.replay.storage_modes import StorageMode
from tests.datasets import collected, episode, from_episodes
from tests.errors import raises
from tests.goal_probes import Assorted


def rows_of(path):
    dataset = Dataset.open(path)
    return list(dataset.episodes(dataset.spec, range(len(dataset.lengths))))


def test_an_episode_gets_a_row_more_than_it_has_steps_and_one_that_just_stops_is_truncated():
    ended, stopped = rows_of(from_episodes([episode(0), episode(1, 2, terminates=False)]))
    assert stopped["obs"].tolist() == [[1, 0], [1, 1], [1, 2]]
    assert stopped["reward"].tolist() == [0, 11, 12]
    assert stopped["discrete"][:-1].tolist() == [[0], [1]]
    assert stopped["first"].tolist() == stopped["last"].tolist()[::-1] == [True, False, False]
    assert not stopped["terminal"].any()
    assert ended["terminal"].tolist() == [False, False, False, True]


def test_every_kind_of_space_and_a_mask_are_read_from_what_minari_collected():
    (rows,) = rows_of(collected(Assorted(), 1, Assorted.teach))
    cue = rows["obs.cue"][0]
    assert rows["obs.more.0"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert rows["discrete"][:-1].tolist() == [[1, cue], [2, cue], [0, cue], [1, cue]]
    assert rows["continuous"][:-1].ravel().tolist() == [cue - 0.5] * 4
    assert rows["legal"].argmin(1).tolist() == [0, 1, 2, 0, 1]


def test_a_dataset_is_found_by_its_id_and_by_either_folder():
    path = from_episodes([episode(0)], "robot/made-v0")
    assert {Dataset.open(name).folder for name in ("robot/made-v0", path, f"{path}/data")} == {Path(path, "data")}
    with raises("dataset_not_found", "minari download"):
        Dataset.open("robot/other-v0")


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"rewards": np.array([0, np.nan, 0])}, "rewards holds NaN or infinity at step 1"),
        ({"observations": np.full((4, 2), 1e300)}, "observations holds NaN or infinity at step 0"),
        ({"observations": np.zeros((3, 2))}, "observations is float64 (3, 2), and should be (4, 2)"),
        ({"actions": np.array([0, 1, 2])}, "actions is outside Discrete(2) at step 2"),
        ({"actions": np.array([0, 0.5, 1])}, "actions is outside Discrete(2) at step 1"),
        ({"terminations": np.array([False, True, True])}, "terminations is true at step 1"),
        ({"infos": {"action_mask": np.eye(2, dtype=bool)[[0, 0, 0, 0]]}}, "action_mask forbids the action of step 1"),
        ({"infos": {"other": np.zeros(4)}}, "infos.action_mask is"),
    ],
)
def test_a_broken_episode_is_refused_with_its_number_and_field(changes, field):
    masks = {"infos": {"action_mask": np.ones((4, 2), bool)}}
    path = from_episodes([episode(0, **masks), episode(1, **masks | changes)])
    with raises("invalid_dataset", "episode 1 ", field):
        rows_of(path)


def test_a_file_that_is_cut_short_is_refused():
    file = Path(path := from_episodes([episode(0)]), "data", "main_data.hdf5")
    file.write_bytes(file.read_bytes()[:2000])
    with raises("invalid_dataset", "cannot be read"):
        rows_of(path)


@pytest.mark.parametrize(
    ("observations", "actions", "field"),
    [(Box(0, 1, (3,)), Discrete(2), "observations"), (Box(0, 1, (2,)), Discrete(3), "actions")],
)
def test_spaces_that_do_not_fit_are_refused_and_other_bounds_on_observations_are_not(observations, actions, field):
    dataset = Dataset.open(from_episodes([episode(0)]))
    fitting = Spec(read_space(Box(-np.inf, 1, (2,), np.float64), "obs"), read_space(Discrete(2), "action"))
    dataset.require_fit(fitting, "the env", needs_masks=True)
    with raises("dataset_mismatch", f"episode 0 on, {field} is"):
        dataset.require_fit(Spec(read_space(observations, "obs"), read_space(actions, "")), "env", needs_masks=True)


def test_the_env_that_a_dataset_names_is_never_built():
    file = Path(path := from_episodes([episode(0)]), "data", "metadata.json")
    named = gymnasium.envs.registration.EnvSpec("Any-v0", "os:mkdir", kwargs={"path": "built"})
    metadata = json.loads(file.read_text()) | {"env_spec": named.to_json()}
    file.write_text(json.dumps(metadata))
    assert len(rows_of(path)) == 1
    file.write_text(json.dumps({key: value for key, value in metadata.items() if key != "action_space"}))
    with raises("invalid_dataset", "does not store its spaces"):
        rows_of(path)
    assert not Path("built").exists()


def store_of(path, mode, held_out=0.2):
    dataset = Dataset.open(path)
    layout = Layout(columns_of(rows_of(path)[0], 1), 1, 1, 2)
    return DatasetStore(dataset, dataset.spec, layout, mode, Path(), held_out, lambda: None), layout


@pytest.mark.parametrize("mode", [StorageMode(), StorageMode("compressed"), StorageMode("disk", cap_bytes=1)])
def test_every_step_is_sampled_with_the_next_and_held_out_episodes_only_apart(mode):
    data, layout = store_of(from_episodes([episode(number) for number in range(10)]), mode)
    batch, draws = layout.batch(np.zeros, 1000), np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype="u4")
    for held_out, numbers in ((False, [0, 1, 3, 4, 5, 6, 8, 9]), (True, [2, 7])):
        data.sample(draws, batch, held_out=held_out)
        obs, next_obs = batch["obs"][:, ~batch["last"][0]]
        assert {*map(tuple, obs.tolist())} == {(number, time) for number in numbers for time in range(3)}
        np.testing.assert_array_equal(next_obs, obs + [0, 1])  # noqa: RUF005


def test_a_changed_dataset_is_noticed_and_a_moved_one_is_the_same():
    path = from_episodes([episode(0), episode(1)])
    saved = store_of(path, StorageMode())[0].snapshot()
    store_of(str(shutil.copytree(path, Path("copy").absolute())), StorageMode())[0].require_same(saved)
    with raises("dataset_changed"):
        store_of(from_episodes([episode(0), episode(2)], "other-v0"), StorageMode())[0].require_same(saved)
