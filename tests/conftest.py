import os
import shutil
import tempfile

import pytest
from jaxtyping import install_import_hook

# Set before JAX is imported. Trainers started by tests inherit them.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Every write to the cache reads all of its entries, so the smallest programs stay out.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.15"
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)
# Compiling is most of a test's time. Those marked `optimised` start trainers with the compiler as users have it.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
_OWN_CACHE = None
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _OWN_CACHE = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="snugrl-tests-")

# Under pytest the named axes in type hints are checked.
install_import_hook(["snugrl.nets", "snugrl.algos"], "beartype.beartype")


def pytest_configure():
    import jax

    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def pytest_unconfigure():
    if _OWN_CACHE:
        shutil.rmtree(_OWN_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("optimised") or request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
