"""One case on a device's own kernels, as a figure and a line of text."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from normfuse import backends
from normfuse.tools.check.cases import Case


def outcome_of(case: Case, device: torch.device) -> tuple[float, str]:
    """The largest error, as a share of what is allowed."""
    torch.manual_seed(0)
    try:
        with backends.use_backend(backends.NATIVE[device.type]), _poisoned():
            shares = case.run(device)
    except Exception as error:  # on untried hardware, the other cases are still worth seeing
        return math.inf, f"{type(error).__name__}: {error}"
    worst = max(shares, key=lambda name: shares[name])
    return shares[worst], f"{worst} has {shares[worst]:.3g} times the allowed error"


@contextmanager
def _poisoned() -> Iterator[None]:
    """torch fills fresh memory with NaN. Otherwise it might hold an earlier call's right result."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
