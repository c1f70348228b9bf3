"""A model beside its accelerated copy."""

import copy
import statistics
from collections.abc import Callable

import torch
from rich.table import Table
from torch import Tensor, nn

from normfuse import accelerate, backends, report
from normfuse.bench import clocks
from normfuse.tables import table


def compare(
    stock: nn.Module, run: Callable[[nn.Module], Tensor], device: torch.device
) -> tuple[Table, Table]:
    """What `accelerate` changes, and the difference in the output and the time of `run`."""
    fast = accelerate(copy.deepcopy(stock))
    # Forced, so that a norm that the kernels did not serve would raise.
    with torch.no_grad(), backends.use_backend(backends.NATIVE[device.type]):
        expected, got = run(stock), run(fast)
        rounds = clocks.wall(
            {"before": lambda: run(stock), "after": lambda: run(fast)}, device, 0.3
        )
    ratios = [before / after for before, after in zip(*rounds.values(), strict=True)]
    rows = [
        ("largest output difference", f"{(got - expected).abs().max():.1e}"),
        ("largest output", f"{expected.abs().max():.2f}"),
        *((f"time {when}", f"{statistics.median(r) * 1e3:.2f} ms") for when, r in rounds.items()),
        ("speed-up", f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"),
    ]
    return report(fast).__rich__(), table("Against the original", ("measure", "value"), rows)
