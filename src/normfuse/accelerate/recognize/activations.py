"""Probing a module, a method or a function for an activation, a layer scale or an identity."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.accelerate.probe import running
from normfuse.accelerate.probe.audit import ARITHMETIC, CASTS, Audit
from normfuse.accelerate.probe.running import Declined
from normfuse.accelerate.probe.sandbox import Sandbox
from normfuse.ops import curves

CURVES = frozenset(["gelu", "erf", "tanh", "sigmoid", "silu"])  # of torch's operators
ALLOWED = (ARITHMETIC | CURVES) - CASTS
# A name only decides where a call is looked at.
NAME = re.compile("(?i)gelu|silu|swish|glu")
_FUNCTIONS = ("gelu", "gelu_tanh", "silu", "quick_gelu", "sigmoid")
_KEEP_THEIR_DTYPE = CURVES | {"add", "sub", "mul", "div", "neg"}  # under a GPU's autocast


class Leaf(NamedTuple):
    role: str
    operators: int = 1
    scale: str = ""  # the attribute that holds a layer scale


class Arithmetic(Audit):
    """With no cast allowed, a result has its input's dtype, whatever that is."""

    inverts = False  # `1 / x` is a reciprocal

    def __torch_function__(self, func: Any, *others: Any, **more: Any) -> Any:
        self.inverts |= getattr(func, "__name__", "") in ("__rdiv__", "__rtruediv__")
        return super().__torch_function__(func, *others, **more)

    def refuse_widening(self, also: frozenset[str] = frozenset()) -> None:
        if self.inverts or not self.names <= _KEEP_THEIR_DTYPE | also:
            raise Declined("autocast may run a part of it in float32")


def agree(got: Tensor, expected: Tensor, x: Tensor, incoming: Tensor) -> bool:
    """In their values, and in the gradients that they give x."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype) or not got.requires_grad:
        return False
    if not torch.allclose(got, expected, 1e-6, 5e-6):
        return False
    first, second = (running.gradients(y, [x], incoming)[0] for y in (got, expected))
    if not torch.allclose(first, second, 1e-6, 5e-6):
        raise Declined("its gradient is not its formula's")
    return True


def probe(sandbox: Sandbox, call: tuple[bool, bool]) -> Leaf:
    """`call` says whether the function is a method, and whether a GPU's autocast is on."""
    scale, names = running.noise(50, seed=1), list[str]()

    def substitute(path: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise Declined(f"it reads {path}")
        names.append(path)
        return scale

    audit, (is_method, autocast_on_gpu) = Arithmetic(ALLOWED), call
    forward = (sandbox.method if is_method else sandbox.copy)(audit, substitute)
    sizes = torch.tensor([[0.1], [2.0], [20.0]], dtype=torch.float32, device="cpu")
    x = (running.noise(2, 3, 50) * sizes).requires_grad_()
    with running.unchanged(x, scale), audit:
        y = forward(x)
    if names:
        alone = len(names) == audit.operators == 1 and audit.names == {"mul"}
        if not alone or not torch.equal(y, x * scale):
            raise Declined("it is no layer scale")
        return Leaf("scale", scale=names[0])
    if y is x and not audit.names:
        return Leaf("identity")  # as stochastic depth is, at a rate of zero or in eval
    if autocast_on_gpu:
        audit.refuse_widening()
    for name in _FUNCTIONS:
        if agree(y, exact(name, x), x, torch.ones_like(x)):
            return Leaf(name, audit.operators)
    raise Declined("it is no known activation")


def exact(function: str, z: Tensor) -> Any:
    """By operators that no patch of `torch.nn.functional` reaches."""
    aten = torch.ops.aten
    if function.startswith("gelu"):
        return aten.gelu(z, approximate="none" if function == "gelu" else "tanh")
    return aten.silu(z) if function == "silu" else curves.value(function, z)
