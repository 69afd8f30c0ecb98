import gc
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from jaxtyping import install_import_hook

# Set before JAX is imported. Trainers started by tests inherit them.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Every write to the cache reads all of its entries, so the smallest programs stay out.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.08"
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)
# Compiling is most of a test's time. Those marked `optimised` start trainers with the compiler as users have it.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
# Inner test runs inherit the flags.
_QUICK_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):
    # XLA's older code generator takes a third of the time. Later releases lack it, and abort on its flag.
    _QUICK_FLAGS += " --xla_cpu_use_fusion_emitters=false"
_USERS_FLAGS = os.environ.get("XLA_FLAGS", "").replace(_QUICK_FLAGS, "").strip()
os.environ["XLA_FLAGS"] = f"{_QUICK_FLAGS} {_USERS_FLAGS}".strip()
_OWN_CACHE = None
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _OWN_CACHE = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="snugrl-tests-")
# This process shares its programs with the trainers that have a thread for each core.
if not (_CACHE := Path(os.environ["JAX_COMPILATION_CACHE_DIR"])).match("snugrl/threads-*"):
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE / "snugrl" / f"threads-{os.cpu_count()}")
# Runs are signed with a key that is kept there.
_STATE = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="snugrl-state-")

# Under pytest the named axes in type hints are checked.
_SOURCE = Path(__file__).parents[1] / "src"
_WITH_AXES = [
    ".".join(file.relative_to(_SOURCE).with_suffix("").parts)
    for package in ("networks", "algorithms")
    for file in (_SOURCE / "snugrl" / package).rglob("*.py")
    if "jaxtyping" in file.read_text()
]
install_import_hook(_WITH_AXES, "beartype.beartype")


def pytest_configure():
    import jax

    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)  # Lowering is quicker without them.


def pytest_unconfigure():
    shutil.rmtree(_STATE, ignore_errors=True)
    if _OWN_CACHE:
        shutil.rmtree(_OWN_CACHE, ignore_errors=True)


def _no_skip_in_ci(report):
    """CI has all that the tests need but a GPU, so a skip there would hide a part that nothing has tested."""
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if in_ci and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"This test may not skip in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _no_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip_in_ci((yield))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A slow test's cases after its first are `exhaustive`, unless they are marked `every_case`."""
    seen = set()
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("every_case"):
            if (function := (item.path, item.originalname)) in seen:
                item.add_marker("exhaustive")
            seen.add(function)


def pytest_runtest_setup():
    """Each run collects garbage several times, which takes seconds once JAX's caches of earlier tests have grown."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path.with_name(f"{tmp_path.name}-minari")))
    if request.node.get_closest_marker("optimised") or request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
        monkeypatch.setenv("XLA_FLAGS", _USERS_FLAGS)


@pytest.fixture
def rank_promotion():
    """Allows it, for the env libraries that rely on it."""
    import jax

    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")
