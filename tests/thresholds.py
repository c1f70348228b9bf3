"""The sizes from which `accelerate` fuses."""

import pytest

from normfuse.accelerate import limits


def lift_limits(monkeypatch):
    def pays(block, shape, on_cpu, function, dropout_p):
        return function.startswith("gelu") or (function in ("identity", "relu") and dropout_p > 0)

    monkeypatch.setattr(limits, "activation_pays", pays)
    monkeypatch.setattr(limits, "_FEWEST_IN_TRAINING", 1)
    monkeypatch.setattr(limits, "_FEWEST_IN_EVAL", 1)


@pytest.fixture
def at_any_size(monkeypatch):
    """Fuse inputs that are too small for it to pay."""
    lift_limits(monkeypatch)
