"""What each option adds to a call on one row, where the time is nearly all the host's."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from normfuse import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from normfuse.tools.bench import clocks
from normfuse.tools.bench.results import Race

Call = Callable[[], Any]
_WIDTH = 4096


def races(device: torch.device) -> Iterator[Race]:
    for train in (False, True):
        yield from _races(device, train)


def _races(device: torch.device, train: bool) -> Iterator[Race]:
    x, other, dy, out = torch.randn(4, 1, _WIDTH, device=device).unbind()
    w, b = (1 + torch.randn(2, _WIDTH, device=device) / 8).unbind()
    leaves = x, other, w, b = [t.clone().requires_grad_(train) for t in (x, other, w, b)]
    row = other.detach()[0].requires_grad_(train)

    def plain() -> Any:
        return layer_norm(x, _WIDTH, w, b)

    def gated() -> Any:
        return gated_rms_norm(x, other, w)

    def rms() -> Any:
        return rms_norm(x, _WIDTH, w)

    pairs: dict[str, tuple[Call, Call]] = {
        # In training, a buffer that stayed in the graph would chain each step to the last.
        "out": (plain, lambda: layer_norm(x, _WIDTH, w, b, out=out.detach() if train else out)),
        "save_output": (plain, lambda: layer_norm(x, _WIDTH, w, b, save_output=True)),
        "a gate": (rms, gated),
        "a broadcast residual": (
            lambda: add_rms_norm(x, other, w),
            lambda: add_rms_norm(x, row, w),
        ),
        "a gate under autocast": (rms, gated),
    }

    def step(call: Call) -> Call:
        if not train:
            return call
        return lambda: torch.autograd.grad(call(), [*leaves, row], dy, allow_unused=True)

    for name, (without, with_it) in pairs.items():
        # Autocast stays on for both, because entering it takes longer than a norm.
        with torch.autocast(device.type, enabled="autocast" in name):
            rounds = clocks.wall({"plain": step(without), "option": step(with_it)}, device, 0.02)
        times = statistics.median(b / a for a, b in zip(*rounds.values(), strict=True))
        mode = "forward + backward" if train else "forward"
        yield Race(f"{name}, {mode}", rounds, {"times the baseline": times})
