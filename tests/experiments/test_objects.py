import threading

import gymnasium
import pytest

import snugrl
from snugrl.envs.tracebacks import user_traceback
from tests.errors import raises
from tests.helpers import small, train_here


@pytest.mark.slow
def test_an_object_that_cannot_be_pickled_trains_in_this_process_and_is_given_again_to_go_on():
    lock = threading.Lock()

    def make():
        with lock:
            return gymnasium.make("CartPole-v1")

    with raises("not_picklable", "supervise=False"):
        snugrl.train("ppo", make, **small("ppo"))
    train_here("ppo", make, steps=40, out="run")
    for go_on in (snugrl.resume, snugrl.evaluate):
        with raises("object_not_found", f"snugrl.{go_on.__name__}(DIR, env=..., supervise=False)"):
            go_on("run")
    assert snugrl.resume("run", env=make, steps=80).summary["steps"] >= 80
    assert snugrl.evaluate("run", env=make)["eval_return"] > 0


@pytest.mark.parametrize(
    "said", ["Cannot initialize a EGL device display", "gladLoadGL error", "an OpenGL platform library is not loaded"]
)
def test_opengl_that_fails_on_a_machine_with_no_gpu_names_software_rendering(said, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("snugrl.envs.tracebacks._has_gpu", lambda: False)
    text = user_traceback(RuntimeError(said))
    assert "MUJOCO_GL=osmesa" in text
    assert "env_gpu_memory" not in text
