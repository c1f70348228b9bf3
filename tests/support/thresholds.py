"""The sizes from which `accelerate` fuses."""

import pytest

from normfuse.accelerate.plan import limits


def lift_limits(monkeypatch):
    for name in ("IN_TRAINING", "IN_EVAL", "DROPPED", "UNDROPPED", "ON_GPU"):
        monkeypatch.setattr(limits, f"_FEWEST_{name}", 1)


@pytest.fixture
def at_any_size(monkeypatch):
    """Fuse inputs that are too small for it to pay."""
    lift_limits(monkeypatch)
