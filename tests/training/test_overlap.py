"""Updates that run while envs step and batches are sampled."""

import threading
from functools import partial

import numpy as np
import pytest

from snugrl import RunError
from snugrl.compiling import named_arrays
from snugrl.training import background
from snugrl.training.background import Background
from snugrl.training.programs import Programs
from tests.helpers import new_loop, odd, probe, run_to, settings_of, small, train_spec_of


def programs_of(env, **settings):
    settings = small("dqn", eval={"episodes": 0}, algo={"updates_per_step": 1.5}, **settings)
    return Programs(train_spec_of(settings_of("dqn", env, **settings)))


@pytest.mark.parametrize("prioritized", [False, True])
def test_overlapping_changes_no_bit(monkeypatch, prioritized):
    programs = programs_of(probe("host"), env_args={"rules": "sums"}, replay={"prioritized": prioritized})
    update, threads, samples_ahead = programs.training.update, set(), programs.train_spec.samples_ahead
    assert samples_ahead != prioritized

    def noted(*arguments):
        threads.add(threading.current_thread())
        return update.run(*arguments)

    def trained(*, overlaps):
        monkeypatch.setattr(background, "_MIN_SECONDS", 0.0 if overlaps else np.inf)
        programs.train_spec.samples_ahead = overlaps and samples_ahead
        loop = new_loop(programs)
        loop.start()
        run_to(loop, programs, 60)  # Past the random words that are drawn at once, and around the buffer.
        return loop.position, named_arrays(loop.state)

    programs.training.update = update._replace(run=noted)
    position, expected = trained(overlaps=False)
    assert position.updates > 128
    assert threads == {threading.current_thread()}
    np.testing.assert_equal(trained(overlaps=True), (position, expected))
    assert len(threads) == 2


def test_an_update_that_is_under_way_when_an_env_fails_is_kept(monkeypatch):
    monkeypatch.setattr(background, "_MIN_SECONDS", 0.0)
    programs = programs_of(odd("Faulty"), env_args={"fault": "raise", "at": 30})
    loop = new_loop(programs)
    loop.start()
    with pytest.raises(RunError):
        run_to(loop, programs, 1000)
    schedule = programs.train_spec.schedule
    assert loop.position.updates == (loop.rollback.ticks + 1 - schedule.idle_rounds) * schedule.updates > 0
    assert np.isfinite(list(loop.metrics().values())).all()


def test_a_thread_is_used_only_where_both_sides_take_long():
    calls, slow = Background(may_use_thread=True), partial(threading.Event().wait, 0.002)

    def where(call, other_seconds):
        return calls.start(lambda: (call(), threading.current_thread())[1], other_seconds)()

    here = threading.current_thread()
    assert where(slow, 1.0) is here  # Its time is not known yet.
    assert where(slow, 1e-5) is here
    assert where(slow, 1.0) is not here
