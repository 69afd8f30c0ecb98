"""The verdict, on worked numbers."""

import pytest

from snugrl.runs.plan import Adjustment, Plan, Process
from snugrl.runs.verdict import VerdictSchedule, find_bottleneck
from tests.helpers import settings_of

SPILLS = Adjustment(key="replay.storage", value="disk", why="")


def verdict(seconds, *, envs=8, busy=None, ticks=1, **fields):
    trainer = Process(role="trainer", envs=envs, threads=1, gpu=None)
    plan = Plan.model_construct(**{"cores": 4, "loop": "host", "device": "cpu", "processes": [trainer]} | fields)
    return find_bottleneck(seconds, ticks, plan, settings_of("ppo", "CartPole-v1", envs=envs), busy)


@pytest.mark.parametrize(
    ("seconds", "options", "words", "gain"),
    [
        ({"env": 80, "learner": 20}, {}, "80% of the time goes to the env: workers=4 would make it about 2.5", 2.5),
        # Each of 50,000 ticks would spend 0.55 ms on messages.
        ({"env": 80, "learner": 20}, {"ticks": 50_000}, "workers=4", 100 / 67.5),
        ({"env": 70, "learner": 30}, {"busy": 5.9, "cores": 8}, "about 1.4", 100 / (30 + 350 / 8)),
        ({"env": 80, "learner": 20}, {"busy": 0.2}, "workers=8", 100 / 30),
        ({"env": 40, "saved": 40, "learner": 20}, {"workers": 2, "cores": 2}, "8 cores would make it about 2.0", 2),
        ({"env": 80, "learner": 20}, {"envs": 1}, "envs=2 workers=2, which changes the experiment", 100 / 60),
        ({"env": 80, "learner": 20}, {"envs": 1, "cores": 1}, "nothing but faster cores", 100 / 60),
        ({"env": 10, "saved": 10, "transport": 60, "learner": 30}, {"workers": 2}, "workers=0", 2),
        ({"env": 25, "learner": 75, "compiling": 900}, {}, "a GPU would make it at most 4.0", 4),
        ({"env": 25, "learner": 75}, {"device": "gpu"}, "a faster GPU", 4),
        ({"env": 40, "inference": 60}, {}, "twice the envs", 100 / 70),
        ({"env": 10, "logging": 90}, {}, "log_every", 10),
        ({"env": 40, "replay": 60}, {"adjustments": [SPILLS]}, "enough memory", 2.5),
        (dict.fromkeys(("inference", "env", "learner", "logging"), 25) | {"inference": 26}, {}, "nothing is worth", 1),
    ],
)
def test_the_verdict_names_a_change_and_its_speedup(seconds, options, words, gain):
    found = verdict(seconds, **options)
    assert words in found.message, found
    assert found.gain == pytest.approx(gain, rel=1e-3), found


def test_the_verdict_is_shown_once_during_a_run_and_again_when_it_changes():
    schedule, shown_at = VerdictSchedule(), []
    for time in range(200):
        found = verdict({"env": 80, "learner": time})
        if schedule.due(time) and schedule.has_changed(found):
            shown_at.append(time)
    assert shown_at == [10, 160]
