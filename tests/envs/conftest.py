import pytest


@pytest.fixture(autouse=True)
def _short_checks(monkeypatch):
    """These tests ask `check` about spaces and copies, which show in its first steps."""
    monkeypatch.setattr("snugrl.experiments.check._TICKS", 100)
