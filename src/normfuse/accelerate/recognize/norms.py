"""Norms: torch's own by their forward, and any other leaf module by what it computes."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import foreign
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import CPU, Facts, Plan
from normfuse.accelerate.probe import stock
from normfuse.accelerate.probe.memo import Memo, Verdict
from normfuse.accelerate.recognize import children, formulas
from normfuse.accelerate.recognize.children import Child
from normfuse.accelerate.recognize.formulas import Call, Formula
from normfuse.ops import checks
from normfuse.ops.declaration import KERNEL_DTYPES

KINDS = {True: "layer_norm", False: "rms_norm"}  # by whether the mean is subtracted
# The same, by forward.
TORCH = {stock.forward(nn.LayerNorm): True, stock.forward(nn.RMSNorm): False}
OURS = {modules.LayerNorm.forward: True, modules.RMSNorm.forward: False}
FUNCTIONS = {True: stock.function("layer_norm"), False: stock.function("rms_norm")}
_ANY_WIDTH, _MOST_DIMENSIONS = 24, 6

_formulas = Memo[Formula]()


class Norm(NamedTuple):
    """A norm module, for one sort of input."""

    formula: Formula
    columns: tuple[int, ...]
    weight: Value | None
    bias: Value | None
    mark: Value | None  # if it is swapped itself

    @property
    def joins(self) -> bool:
        """Whether a kernel that does more around it can compute it."""
        return len(self.columns) == 1 and self.formula.rounding in ("once", "normalized")

    @property
    def is_bare(self) -> bool:
        return self.weight is None and self.bias is None

    @property
    def options(self) -> tuple[object, ...]:
        """Those that all norms' operations have in a row."""
        return self.formula.offset, self.formula.rounding == "normalized"

    @property
    def work(self) -> Work:
        return Work(self.formula.operators, 0.07 * self.formula.operators, saves=True)

    def note(self, plan: Plan) -> None:
        plan.note_on(self.mark, Finding(KINDS[self.formula.center], True))


def verdict(module: nn.Module, forward: object, call: Call) -> Verdict:
    return _formulas.get(module, forward, call, formulas.probe)


def is_likely(plan: Plan, child: Child) -> bool:
    """Whether a leaf is a norm over the last dimension, for the input that its weights suggest."""
    if child.forward in TORCH or child.forward in OURS:
        return True
    module = plan.peek(child.value)
    if stock.is_torchs(child.forward) or not takes(child.forward, 1):
        return False
    for call in likely_calls(module):
        found = verdict(module, child.forward, call)
        children.guarded(plan, child, found)
        if not isinstance(found.found, str):
            return True
    return False


def norm(
    plan: Plan, child: Child, x: Facts, axis: int = -1, gate: torch.dtype | None = None
) -> Norm | None:
    """What the module computes for this input, if a kernel can."""
    if (center := OURS.get(child.forward, TORCH.get(child.forward))) is not None:
        return _known(plan, child, x, center) if axis == -1 and gate is None else None
    if stock.is_torchs(child.forward) or not axis < x.ndim <= _MOST_DIMENSIONS:
        return None
    module, width = plan.peek(child.value), plan.fixed(f"{{}}[{axis}]", x.shape)
    if plan.assumed:
        calls = likely_calls(module)
    else:
        calls = [Call(x.dtype, x.ndim, width, x.device, plan.autocast(x), axis, gate)]
    for call in (each for each in calls if 1 < each.width <= formulas.WIDEST):
        found = verdict(module, child.forward, call)
        attributes, formula = children.guarded(plan, child, found), found.found
        if not isinstance(formula, str):
            weight, bias = attributes.get(formula.weight), attributes.get(formula.bias)
            if all(plan.column(each, x, axis) for each in (weight, bias) if each):
                return Norm(formula, (call.width,), weight, bias, children.mark(plan, child))
    return None


def _known(plan: Plan, child: Child, x: Facts, center: bool) -> Norm | None:
    def setting(name: str) -> Any:
        return children.setting(plan, children.attribute(plan, child, name))

    ours, columns, eps = child.forward in OURS, setting("normalized_shape"), setting("eps")
    if not (ours or plan.holds(f"{{}}.{KINDS[center]} is {{}}", F, FUNCTIONS[center])):
        return None
    if not (
        type(columns) is tuple and columns and (type(eps) in (int, float) or not (eps or center))
    ):
        return None
    weight = children.optional(plan, child, "weight")
    bias = children.optional(plan, child, "bias") if center else None
    if (eps or 0) < 0 or not plan.holds("{}[{}:] == {}", x.shape, -len(columns), columns):
        return None
    for each in filter(None, (weight, bias)):
        found = plan.dense(each, parameter=True)
        if (
            not found
            or found.device != x.device
            or not plan.holds("{} == {}", found.shape, columns)
        ):
            return None
    plan.autocast(x)
    out_dtype = checks.torch_out_dtype(center, x.dtype, x.device)
    formula = Formula(
        center, eps, "weight", "bias", 0.0, "once", out_dtype,
        layout="dense" if center else "unknown",
        ours=ours,
        save_output=ours and setting("save_output") is True,
        # The CPU's RMSNorm is written out, in C++.
        operators=2 if center or plan.on_gpu(x) else 5,
    )  # fmt: skip
    return Norm(formula, columns, weight, bias, children.mark(plan, child))


def takes(forward: Any, count: int) -> bool:
    try:
        inspect.signature(forward).bind(None, *[None] * count)
    except TypeError:
        return False
    return True


def likely_calls(module: nn.Module) -> list[Call]:
    tensors: list[Tensor] = [*module.parameters(False), *module.buffers(False)]
    tensors += [each for each in vars(module).values() if isinstance(each, Tensor) and each.ndim]
    if any(nn.parameter.is_lazy(tensor) or tensor.ndim > 1 for tensor in tensors):
        return []
    widths = [foreign.whole_shape(tensor).numel() for tensor in tensors]
    if not any(widths):
        widths = []
        for value in vars(module).values():
            sizes = value if isinstance(value, (tuple, list)) else (value,)
            widths += [size for size in sizes if type(size) is int]
        widths = [_ANY_WIDTH, *widths[:3]]
    dtype = next((t.dtype for t in tensors if t.dtype in KERNEL_DTYPES), torch.float32)
    fitting = [width for width in dict.fromkeys(widths) if 1 < width <= formulas.WIDEST]
    return [Call(dtype, 3, width, CPU, None) for width in fitting]
