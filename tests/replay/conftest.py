import pytest

from allotrace.replay import fit


@pytest.fixture
def short_sweeps(monkeypatch):
    monkeypatch.setattr(fit, "_SWEEP_SIZES", (2, 2))
