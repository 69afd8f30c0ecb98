from dataclasses import replace

import pytest

from snugrl.resources.storage import StoredRun
from tests.errors import raises
from tests.helpers import EXAMPLES, probe, settings_of, small, team
from tests.resources.machines import GIB, GPU, dqn, items, machine, plan_of


def seeds(capacity="20M", **settings):
    """20M rows take 286 MiB."""
    return dqn(probe("fused"), **{"seeds": 10, "replay.capacity": capacity, **settings})


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("on", "asked", "width", "why"),
    [
        (machine(cores=16, memory=8 * GIB), {}, 10, "all fit"),
        (machine(cores=2), {}, 2, "one for each core"),
        (machine(cores=16), {"memory": "1.5GiB"}, 3, "more do not fit in memory"),
        (machine(cores=16), {"memory": "0.9GiB"}, 1, "more do not fit in memory"),
        (machine(cores=2, memory=8 * GIB), {"seeds_per_wave": 7}, 5, "shared evenly"),
    ],
)
def test_a_cpus_wave_is_as_wide_as_its_cores_and_memory_allow(on, asked, width, why):
    plan = plan_of(seeds(**asked), on)
    assert plan.fits
    assert plan.loop == "fused"
    assert plan.seeds_per_wave == width
    assert why in next(each.why for each in plan.adjustments if each.key == "seeds_per_wave")
    for name in ("replay", "learner", "temporaries"):
        assert items(plan)[name].bytes == width * items(plan)[name].bytes_per_seed > 0
    assert items(plan)["replay"].bytes_per_seed == 15 * 20_000_000


@pytest.mark.slow
def test_a_gpus_wave_is_planned_against_its_free_memory_and_kept_on_resume():
    on = machine(memory=8 * GIB, gpus=(GPU,))
    plan = plan_of(seeds(), on)
    assert plan.seeds_per_wave == 3
    assert items(plan)["replay"].where == "gpu"
    assert "vmapped" in str(plan)
    assert plan.gpus[0].planned_bytes <= GPU.free_bytes < plan.gpus[0].planned_bytes + 15 * 20_000_000
    roomy = replace(on, gpus=(replace(GPU, free_bytes=8 * GIB),))
    assert plan_of(seeds(), roomy, stored=StoredRun(0, True, {}, 3)).seeds_per_wave == 3
    too_large = plan_of(seeds("100M"), on)
    assert too_large.fits
    assert too_large.loop == "host"
    assert too_large.seeds_per_wave == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_compilers_figures_narrow_a_wave_that_shapes_alone_would_allow():
    plan = plan_of(seeds(1000, **{"algo.batch_size": 400_000, "net.hidden": [64]}), machine(gpus=(GPU,)))
    temporaries = items(plan)["temporaries"].bytes_per_seed
    assert plan.fits
    assert 1 < plan.seeds_per_wave < 10
    assert 10 * temporaries > GPU.free_bytes


def test_a_replay_buffer_must_always_hold_an_episode_of_the_envs_own_length():
    settings = settings_of("vdn", team("host"), **small("vdn", env_args={"length": 100}))
    with raises("invalid_setting", "replay.capacity=402", "algo.sequence_length"):
        plan_of(settings, machine())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_users_mixer_is_itemised_for_each_seed_and_runs_in_waves():
    def planned(width):
        own = {"mixer": f"{EXAMPLES / 'own_mixer.py'}:Shapley", "mixer_hidden": [width, width]}
        return plan_of(settings_of("shaq", team("fused"), **small("shaq", seeds=10, algo=own)), machine(cores=2))

    narrow, wide = planned(4), planned(256)
    assert wide.seeds_per_wave == 2
    assert items(wide)["learner"].bytes == 2 * items(wide)["learner"].bytes_per_seed
    assert items(wide)["learner"].bytes_per_seed > items(narrow)["learner"].bytes_per_seed + 3 * 4 * 256**2
