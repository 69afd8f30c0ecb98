import re
from dataclasses import replace
from pathlib import Path

import pytest

from snugrl.config.validation import parse_assignments, with_changes
from snugrl.resources.budget import allocate_resources
from snugrl.resources.storage import StoredRun
from snugrl.system import usage
from tests.errors import raises
from tests.helpers import odd, probe, settings_of, small
from tests.resources.machines import GIB, GPU, MIB, dqn, items, machine, plan_of, ppo

DREAMER = settings_of("dreamer", "CartPole-v1", **small("dreamer", replay={"capacity": "1e12"}))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def film(noise, **replay):
    return dqn(odd("stacked_film"), env_args={"noise": noise, "length": 500}, net={"cnn": False}, replay=replay)


def test_the_peak_is_the_sum_of_its_items_with_the_replay_buffer_full():
    plan = plan_of(dqn(steps=10, replay={"capacity": "10M"}), machine())
    assert plan.fits
    # 16 bytes of observation, 4 of reward, 4 of action and 3 flags.
    assert items(plan)["replay"].bytes == pytest.approx(27 * 10**7, abs=1000)
    assert items(plan)["temporaries"].bytes > 0
    assert plan.memory.peak_bytes == sum(item.bytes for item in plan.memory.items)
    assert "this container's cgroup" in str(plan)


@pytest.mark.parametrize(
    ("settings", "on", "key"),
    [
        (dqn(replay={"capacity": "1e12"}), machine(), "replay.capacity"),
        slow(dqn(probe("fused"), replay={"capacity": "1e12"}), machine(), "replay.capacity"),
        (dqn(replay={"capacity": "30M"}), machine(disk=GIB // 2), "replay.capacity"),
        slow(dqn(algo={"batch_size": "2e7"}), machine(), "algo.batch_size"),
        (dqn(net={"hidden": [40_000, 40_000]}), machine(), "net.hidden"),
        slow(ppo(algo={"rollout_steps": "1e9"}), machine(), "algo.rollout"),
        slow(dqn(probe("fused"), device="gpu", replay={"capacity": "1e9"}), machine(gpus=(GPU,)), "replay.capacity"),
        (film(noise=True, capacity="10M"), machine(disk=GIB), "replay.capacity"),
        slow(DREAMER, machine(), "replay.capacity"),
    ],
    ids=["replay", "device replay", "disk", "batch", "net", "rollout", "gpu", "no room to spill", "sequences"],
)
def test_every_suggestion_of_a_refusal_fits(settings, on, key):
    plan = plan_of(settings, on)
    assert not plan.fits
    assert plan.suggestions[-1][0].startswith(key)
    for suggestion in plan.suggestions:
        assert " ".join(suggestion) in plan.error
        assert plan_of(with_changes(settings, parse_assignments(suggestion)), on).fits


@pytest.mark.slow
def test_temporaries_that_do_not_fit_are_named_with_the_largest_batch_that_does():
    settings = dqn(net={"hidden": [1024]}, algo={"batch_size": "1M"}, eval={"episodes": 0})
    plan = plan_of(settings, machine())
    batch = int(re.search(r"temporaries are what does not fit. The largest batch that does is (\d+)", plan.error)[1])
    assert plan.suggestions == [[f"algo.batch_size={batch}"]]
    # A suggestion keeps a little to spare.
    fits = [
        plan_of(with_changes(settings, {"algo.batch_size": int(batch * more)}), machine()).fits for more in (1, 1.05)
    ]
    assert fits == [True, False]


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("settings", "storage", "said"),
    [
        (film(noise=False, capacity="1M"), "memory", "1,000,000 rows x 1,0[45]. B, each frame stored once$"),
        (film(noise=False, capacity="10M"), "compressed", "rows x .. B, each frame stored once, compressed$"),
        (film(noise=True, capacity="10M"), "disk", "do not compress; up to .* GiB more on the disk$"),
        (dqn(probe("fused")), "device", "150 rows x 15 B$"),
    ],
    ids=lambda value: value if str(value).isalpha() else "",
)
def test_auto_takes_the_fastest_storage_mode_that_fits_and_says_why(settings, storage, said):
    plan = plan_of(settings, machine())
    assert plan.fits
    assert [(each.key, each.value) for each in plan.adjustments] == [("replay.storage", storage)]
    assert f"replay.storage={storage}: " in str(plan)
    assert re.search(said, items(plan)["replay"].detail)
    if storage == "disk":
        assert plan.memory.peak_bytes > 0.95 * plan.memory.budget_bytes
        # The checkpoint holds all ten gigabytes, and the spill all but what is in memory.
        assert 18 * GIB < plan.disk.planned_bytes < 20 * GIB


def test_a_storage_mode_that_is_asked_for_is_used_or_refused():
    assert not plan_of(film(noise=False, capacity="10M", storage="memory"), machine()).fits
    assert items(plan_of(film(noise=True, capacity="1M", storage="disk"), machine()))["replay"].bytes < 20 * MIB


def test_a_replay_buffer_too_large_for_the_gpu_moves_to_the_host_unless_it_has_begun_there():
    settings, on = dqn(probe("fused"), replay={"capacity": "100M"}), machine(memory=8 * GIB, gpus=(GPU,))
    plan = plan_of(settings, on)
    assert plan.fits
    assert plan.loop == "host"
    assert items(plan)["replay"].where == "host"
    assert "The device has no room for it" in plan.adjustments[0].why
    assert not plan_of(settings, on, stored=StoredRun(1, True, {})).fits
    with raises("fixed_setting", "replay.storage=memory"):
        plan_of(with_changes(settings, {"replay.storage": "memory"}), on, stored=StoredRun(1, True, {}))


def test_checkpoints_that_lie_close_together_need_less_disk():
    settings, on = dqn(steps="1e9", replay={"capacity": "30M"}), machine(disk=int(1.2 * GIB))
    assert plan_of(settings, on).suggestions[0] == ["checkpoint_every=1500000"]


def test_the_capacity_that_is_suggested_is_close_to_the_largest():
    settings, on = dqn(replay={"capacity": "1e9"}), machine()
    largest = parse_assignments(plan_of(settings, on).suggestions[0])["replay.capacity"]
    assert not plan_of(with_changes(settings, {"replay.capacity": int(largest * 1.15)}), on).fits


def test_a_budget_below_the_machines_suggests_raising_it_and_a_started_run_only_that():
    settings, on = dqn(memory="1GiB", replay={"capacity": "30M", "storage": "memory"}), machine()
    raised, smaller = plan_of(settings, on).suggestions
    assert smaller[0].startswith("replay.capacity=")
    assert plan_of(with_changes(settings, parse_assignments(raised)), on).fits
    assert [len(each) for each in plan_of(settings, on, stored=StoredRun(1, False, {})).suggestions] == [1]


def test_a_machine_too_small_for_anything_says_so_and_names_what_holds_its_memory(monkeypatch):
    monkeypatch.setattr(usage, "biggest_programs", lambda *_: [("browser", 7, 9 * GIB), ("shell", 8, MIB)])
    plan = plan_of(dqn(), machine(memory=50 * MIB))
    assert not plan.fits
    assert plan.suggestions == []
    assert "browser (pid 7) 9.0 GiB." in plan.error
    assert "No setting makes it fit" in plan.error


def test_a_gpu_holds_the_learner_and_a_host_envs_replay_stays_on_the_host():
    on = machine(gpus=(replace(GPU, index=0, uuid="GPU-a", free_bytes=GIB), GPU))
    plan = plan_of(dqn(), on)
    assert plan.device == "gpu"
    assert plan.processes[0].gpu == 1
    assert plan.gpus[0].free_bytes == 2 * GIB
    assert items(plan)["learner"].where == "gpu"
    assert items(plan)["replay"].where == "host"
    environment = allocate_resources(dqn(), Path(), on, cuda=True).environment()
    assert environment["JAX_PLATFORMS"] == "cuda,cpu"
    assert environment["CUDA_VISIBLE_DEVICES"] == "GPU-b"


def test_copies_for_evaluation_are_listed_and_with_one_env_there_are_none():
    assert plan_of(dqn(odd("Plain"), eval={"every": 10}), machine()).processes[0].envs == 4
    assert plan_of(dqn(odd("Plain"), eval={"every": 10}, envs=1), machine()).processes[0].envs == 1


@pytest.mark.slow
def test_a_million_atari_steps_fit_in_2_gib_as_they_are():
    plan = plan_of(settings_of("dqn", "ALE/Pong-v5", preset="auto", replay={"capacity": "1M"}), machine())
    assert plan.fits
    assert {each.key: each.value for each in plan.adjustments}["replay.storage"] == "compressed"
    assert items(plan)["replay"].bytes < 500 * 10**6
