"""The sizes from which `accelerate` fuses."""

import pytest

from normfuse.accelerate import fusions


@pytest.fixture
def at_any_size(monkeypatch):
    """Fuse inputs that are too small for it to pay."""

    def pays(x, width, function, dropout_p):
        return function not in ("identity", "relu") or dropout_p > 0

    monkeypatch.setattr(fusions, "activation_pays", pays)
    monkeypatch.setattr(fusions, "_FEWEST_IN_TRAINING", 0)
    monkeypatch.setattr(fusions, "_FEWEST_IN_EVAL", 0)
