import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import psutil
import pytest

import snugrl
from tests.errors import raises
from tests.helpers import finish, hashes, small, wait_for

SETTINGS = small("ppo")


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_its_own_class_and_resumes_without_it():
    Path("random.py").write_text("raise SystemExit('the working directory shadowed the standard library')")
    Path("scripts").mkdir()
    Path("scripts/script.py").write_text(
        "import gymnasium, snugrl\n"
        "class Doubled(gymnasium.RewardWrapper):\n    def reward(self, reward):\n        return 2 * reward\n"
        "make = lambda: gymnasium.make('CartPole-v1', max_episode_steps=5)\n"
        f"run = snugrl.train('ppo', make, wrappers=[Doubled], steps=100, out='run', **{SETTINGS})\n"
        "print(run.summary['eval_return'])"
    )
    assert subprocess.check_output([sys.executable, "scripts/script.py"], text=True) == "10.0\n"
    resumed = snugrl.resume("run", steps=200)
    assert hashes(snugrl.train(config="run/config.yaml").summary) == hashes(resumed.summary)


def test_an_id_registered_by_the_caller_reaches_the_trainer(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", lambda: gymnasium.make("CartPole-v1"), max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
    assert snugrl.check("Mine-v0")["random_return"] == 3


def test_what_cannot_be_handed_over_is_explained():
    lock = threading.Lock()
    with raises("live_env", "lambda"):
        snugrl.train("ppo", gymnasium.make("CartPole-v1"))
    with raises("not_picklable", "supervise=False"):
        snugrl.train("ppo", lambda: lock)


@pytest.mark.slow
def test_a_plan_that_does_not_fit_is_returned_and_not_raised():
    plan = snugrl.plan("ppo", "CartPole-v1", memory="100MiB", **SETTINGS)
    assert not plan.fits
    assert str(plan).startswith("This run needs")
    in_a_notebook = []
    plan._repr_pretty_(SimpleNamespace(text=in_a_notebook.append), cycle=False)
    assert in_a_notebook == [str(plan)]


@pytest.mark.slow
def test_ctrl_c_ends_the_callers_loop_once_the_checkpoint_is_written():
    endless = SETTINGS | {"steps": 1e9, "log_every": 9}
    script = f"import snugrl\nfor out in 'ab':\n    snugrl.train('ppo', 'CartPole-v1', out=out, **{endless})"
    process = subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    wait_for(Path("a/metrics.jsonl").exists)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt: Stopped with a checkpoint" in finish(process).err
    assert snugrl.load("a").step > 0
    assert not Path("b").exists()


def train_ten_times():
    """What the process holds before and after, and the growth of its memory."""

    def held():
        gc.collect()
        return len(me.children(recursive=True)), me.num_fds(), me.num_threads(), signal.getsignal(signal.SIGINT)

    me = psutil.Process()
    snugrl.train("ppo", "CartPole-v1", steps=50, **SETTINGS)
    before, memory = held(), me.memory_info().rss
    for _ in range(10):
        snugrl.train("ppo", "CartPole-v1", steps=50, **SETTINGS)
    return before, held(), me.memory_info().rss - memory


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ten_trainings_leave_the_process_as_it_was():
    # In a new process, since the memory of this one depends on the tests that it has run.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        before, after, growth = pool.submit(train_ten_times).result()
    assert after == before
    assert growth < 5 * 2**20
