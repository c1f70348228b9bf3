"""Probing for a gate that takes both of its factors from one tensor, and may clamp them."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate.probe import code, running
from normfuse.accelerate.probe.audit import name_of
from normfuse.accelerate.probe.running import Declined
from normfuse.accelerate.probe.sandbox import Sandbox
from normfuse.accelerate.recognize import activations
from normfuse.ops.clamped_glu import ClampedGlu
from normfuse.ops.glu import FUNCTIONS, Packed, PackedGlu

CLAMPS = frozenset(["clamp", "clip", "clamp_max"])
_SPLITS = frozenset(["chunk", "split", "tensor_split"])
_LAYOUT = _SPLITS | {"getitem", "shape", "size"}


class Gate(NamedTuple):
    kind: type[Packed]
    options: Any
    operators: int


class Call(NamedTuple):
    is_method: bool
    autocast_on_gpu: bool
    ndim: int
    width: int
    dtype: torch.dtype


@functools.lru_cache(1024)
def may_be_one(function: FunctionType) -> bool:
    """Whether it splits or slices something. Only the probe can tell more."""
    steps = dis.get_instructions(function)
    slices = any(step.opname.endswith("_SLICE") or type(step.argval) is slice for step in steps)
    return slices or not _SPLITS.isdisjoint(code.names(function))


class _Audit(activations.Arithmetic):
    """Only the last dimension may be cut, and only the input's own values clamped, by one limit.

    What follows is then smooth, so samples on both sides of that limit establish it.
    """

    def __init__(self, x: Tensor) -> None:
        allowed = activations.ALLOWED | CLAMPS | _LAYOUT
        super().__init__(allowed, lambda tensor, dim: dim == tensor.ndim - 1)
        self.input, self.limits = x, set[float]()

    def leading_index(self, x: Tensor, index: object) -> Any:
        if type(index) is tuple and index and type(index[-1]) is slice and None not in index:
            return index[:-1] if ... in index or len(index) == x.ndim else index
        return index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = name_of(func), kwargs or {}
        if name in _SPLITS and [*args[2:], given.get("dim")][0] not in (-1, args[0].ndim - 1):
            raise Declined("it cuts another dimension than the last")
        if name in CLAMPS:
            bounds = [each for each in (*args[1:], *given.values()) if each is not None]
            is_own = args[0].untyped_storage() is self.input.untyped_storage()
            if not is_own or not {*map(type, bounds)} <= {int, float}:
                raise Declined("it clamps something other than its input, or by a tensor")
            self.limits.update(float(abs(each)) for each in bounds)
        return super().__torch_function__(func, types, args, kwargs)


def probe(sandbox: Sandbox, call: Call) -> Gate:
    """Any child that it calls runs inline. The caller sees to that child's hooks."""

    def substitute(path: str, value: object) -> Any:
        if not isinstance(value, nn.Module):
            raise Declined(f"it reads {path}")
        return sandbox.inlined(value, path)

    def run(values: Tensor) -> Tensor:
        audit.input = x = values.requires_grad_()
        with running.unchanged(x), audit:
            y: Tensor = forward(x)
        return y

    if call.width % 2 or call.ndim < 2:
        raise Declined("its input has no two halves")
    rows = max(3, 256 // call.width)
    noise = running.noise(*(1,) * (call.ndim - 2), 3 * rows, call.width).double()
    audit = _Audit(x := noise * torch.tensor([0.1, 2, 10], device="cpu").repeat(rows)[:, None])
    forward = (sandbox.method if call.is_method else sandbox.copy)(audit, substitute)
    y = run(x)
    if call.autocast_on_gpu:
        audit.refuse_widening(CLAMPS | _LAYOUT)
    if limit := max(audit.limits, default=0.0):
        # torch rounds a limit to the tensor's type, and the kernels do not.
        rounded = torch.tensor(limit, dtype=call.dtype, device="cpu").item()
        if (
            len(audit.limits) > 1
            or not limit < 1e4
            or (call.dtype.itemsize < 4 and rounded != limit)
        ):
            raise Declined("it has several limits, or one that its dtype cannot hold")
        edges = limit * (noise * 1.5).round()  # many of which are the limit itself
        y = run(x := torch.cat([x.detach(), noise * 2 * limit, edges], -2))
    elif audit.limits:
        raise Declined("it clamps at zero")
    for kind, options, expected in _candidates(x, limit, audit.numbers):
        if activations.agree(y, expected, x, torch.ones_like(expected)):
            return Gate(kind, options, audit.operators)
    raise Declined("it is no known gate")


def _candidates(
    x: Tensor, limit: float, numbers: set[float]
) -> Iterator[tuple[type[Packed], Any, Tensor]]:
    if not limit:
        for function, first in itertools.product(FUNCTIONS, (True, False)):
            gate, up = x.chunk(2, -1)[:: 1 if first else -1]
            yield PackedGlu, (function, first), activations.exact(function, gate) * up
        return
    edge = torch.ones(1, device="cpu", requires_grad=True)
    closed = bool(running.gradients(edge.clamp(max=1.0), [edge], edge.detach())[0])
    rates = sorted({1.0, *(each for each in numbers if each > 0)})
    for interleaved, rate, offset in itertools.product((True, False), rates, (0.0, 1.0)):
        options = ClampedGlu.Options(interleaved, rate, limit, offset, closed)
        operation = ClampedGlu.validate("probe", {"input": x}, options, None)
        yield ClampedGlu, options, operation.forward({"input": x})["y"]
