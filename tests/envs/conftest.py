import jax
import pytest


@pytest.fixture(autouse=True)
def _short_checks(monkeypatch):
    """These tests ask `check` about spaces and copies, which show in its first steps."""
    monkeypatch.setattr("snugrl.experiments.check._TICKS", 100)


@pytest.fixture
def rank_promotion():
    """The tests forbid it, and MJX and Jumanji rely on it."""
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")
