"""The host's time for a call on a GPU, measured on the stand-in driver, which launches nothing."""

import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normfuse import backends
from normfuse.tools.bench import clocks, peers
from normfuse.tools.bench.grids import Cell
from normfuse.tools.bench.results import OURS, Race
from normfuse.tools.bench.stand_in import DEVICES, Launch, StandInDriver
from normfuse.tools.check.cases import OPERANDS

_CPU = torch.device("cpu")
_OPERATIONS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "gate_after")


class _OnlyAllocates(torch.autograd.Function):
    """A step's outputs and gradients, with nothing in them."""

    @staticmethod
    def forward(ctx: Any, outputs: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        return tuple([torch.empty_like(tensors[0]) for _ in range(outputs)])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        return None, *[torch.empty_like(tensor) for tensor in ctx.saved_tensors]


def races(quick: bool) -> list[Race]:
    """For a process of its own, whose CPU tensors then go to Triton as a GPU's would."""
    os.environ["TRITON_INTERPRET"] = "0"
    driver = StandInDriver(DEVICES["sm_90"]).install()
    backends.NATIVE["cpu"] = "triton"
    return [race for name in _OPERATIONS[: 1 if quick else None] for race in _races(name, driver)]


def _races(operation: str, driver: StandInDriver) -> list[Race]:
    cell = Cell(operation, "bfloat16", 4, 1024)  # so small that the allocator's time is the least
    case, ours = cell.case(), peers.ours(cell)
    arguments, incoming = case.build(_CPU)
    tensors = [arguments[name] for name in OPERANDS[case.function] if name in arguments]
    grads = [grad for grad in incoming if grad is not None]

    def step(function: Callable[..., Any], *first: int) -> Callable[[], object]:
        return lambda: torch.autograd.grad(function(*first, *tensors), tensors, grads)

    launches: list[Launch] = []
    driver.record = launches.append
    step(ours)()
    driver.record = None
    if len(launches) != 3:  # forward, backward, and the sum of the partials
        raise RuntimeError(f"{operation} made {len(launches)} launches, expected 3")

    with torch.no_grad():
        forward = {"empty_like": lambda: torch.empty_like(tensors[0]), OURS: lambda: ours(*tensors)}
        found = [_race(f"{operation}, forward", forward)]
    training = {"allocating": step(_OnlyAllocates.apply, len(grads)), OURS: step(ours)}
    return [*found, _race(f"{operation}, forward + backward", training)]


def _race(name: str, calls: clocks.Calls) -> Race:
    rounds = clocks.wall(calls, _CPU, 0.02)
    times = statistics.median(b / a for a, b in zip(*rounds.values(), strict=True))
    return Race(name, rounds, {"times the baseline": times})
