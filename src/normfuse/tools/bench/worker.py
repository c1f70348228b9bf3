"""One process's share of the grid: `prepare` compiles a cell, and `measure` later times it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import backends
from normfuse.tools import machine
from normfuse.tools.bench import bytes_alone, clocks, peers
from normfuse.tools.bench.grids import OPERATIONS, Cell
from normfuse.tools.bench.results import BYTES, COPIES, OURS, Measurement
from normfuse.tools.check.oracle import excesses

_prepared: dict[Cell, dict[str, peers.Function]] = {}


def start(device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    machine.join_dry_run()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default one


def prepare(cell: Cell, device: torch.device, names: Sequence[str]) -> dict[str, str]:
    """Run every contender once. Returns the peers that failed, with the reasons."""
    tensors, grads = _tensors(cell, device)
    functions = _prepared[cell] = {OURS: peers.ours(cell)}
    expected = _warm_up(OURS, functions[OURS], tensors, grads)
    failures = {}
    tolerance = 0.2 if OPERATIONS[cell.operation].quantized else 0.1  # float8 steps by an eighth
    for name in names:
        try:
            function = peers.PEERS[name].make(cell)
            if function is None:
                continue
            y = _warm_up(name, function, tensors, grads)
            if cell.operation != "dropout" and not torch.allclose(y, expected, tolerance, 0.1):
                raise ValueError("its result is wrong")
            functions[name] = function
        except Exception as error:  # a peer's limits must not end the run
            failures[f"{name} on {cell}"] = f"{type(error).__name__}: {error}".splitlines()[0]
    del tensors, grads, expected
    torch.cuda.empty_cache()
    return failures


def measure(cell: Cell, device: torch.device, turn: float) -> list[Measurement]:
    """Check normfuse's results against float64, then time it beside its peers."""
    case, operation = cell.case(), OPERATIONS[cell.operation]
    with backends.use_backend(backends.NATIVE[device.type]):
        shares = excesses(case.callee, *case.build(device))
    if max(shares.values()) > 1:
        raise ArithmeticError(f"normfuse is inaccurate on {cell}: {shares} of the allowed error")

    functions = _prepared.pop(cell)
    if yardstick := bytes_alone.for_cell(cell):
        functions[BYTES] = yardstick
    tensors, grads = _tensors(cell, device)
    own_threads = [name for name, peer in peers.PEERS.items() if peer.own_threads]
    measurements = []

    def time(mode: str, traffic: int, calls: clocks.Calls) -> None:
        moved = traffic * cell.input_bytes + (cell.rows * cell.width if case.quantized else 0)
        source = torch.ones(moved // 8, device=device)
        target = torch.empty_like(source)
        copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
        calls = {**calls, **dict(zip(COPIES, copies, strict=True))}
        if device.type == "cuda":
            measurements.append(Measurement(cell, mode, "kernel", moved, clocks.kernel(calls)))
        if mode != "backward":
            rounds = clocks.wall(calls, device, turn, own_threads)
            measurements.append(Measurement(cell, mode, "wall", moved, rounds))

    with torch.no_grad():
        calls = {name: _inference(name, function, tensors) for name, function in functions.items()}
        time("forward", operation.forward_traffic, calls)
    if case.quantized:
        return measurements
    calls = {name: _training(f, tensors, grads) for name, f in functions.items() if _trains(name)}
    time("training", operation.forward_traffic + operation.backward_traffic, calls)
    if device.type == "cuda":
        outputs = functions[OURS](*tensors)
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        again = functools.partial(torch.autograd.grad, outputs, leaves, grads, retain_graph=True)
        time("backward", operation.backward_traffic, {OURS: again})
        torch.cuda.empty_cache()
    return measurements


def _tensors(cell: Cell, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    case = cell.case()
    arguments, grads = case.build(device)
    tensors = [arguments[name] for name in case.operands]
    return tensors, [grad for grad in grads if grad is not None]


def _trains(name: str) -> bool:
    return name in (OURS, BYTES) or peers.PEERS[name].trains


def _inference(name: str, function: peers.Function, tensors: list[Tensor]) -> Callable[[], Any]:
    detached = [tensor.detach() for tensor in tensors]
    return functools.partial(function, *(t if _trains(name) else t.numpy() for t in detached))


def _training(
    function: peers.Function, tensors: list[Tensor], grads: list[Tensor]
) -> Callable[[], Any]:
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return lambda: torch.autograd.grad(function(*tensors), leaves, grads)


def _warm_up(
    name: str, function: peers.Function, tensors: list[Tensor], grads: list[Tensor]
) -> Tensor:
    if _trains(name) and grads:
        _training(function, tensors, grads)()
    with torch.no_grad():
        result = _inference(name, function, tensors)()
    y = torch.as_tensor(result[0] if isinstance(result, tuple) else result)
    return y.float() * result[1] if y.itemsize == 1 else y
