"""Norms: torch's own by their forward, and any other small module by what it computes."""

import inspect
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import foreign
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import CPU, Dense, Facts, Plan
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
_ANY_WIDTH, _MOST_DIMENSIONS, _MOST_PARTS = 24, 6, 4

_formulas = Memo[Formula]()


class Norm(NamedTuple):
    """A norm module, for one sort of input."""

    formula: Formula
    columns: tuple[int, ...]
    weight: Value | None
    bias: Value | None
    mark: Value | None  # if it is swapped itself
    inner: tuple[Value | None, ...] = ()  # the marks of the norms that it wraps
    is_inline: bool = False  # a call of torch's function, which has its caller's mark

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

    def note(self, plan: Plan, finding: Finding | None = None) -> None:
        """By default, that it is fused."""
        fused = Finding(KINDS[self.formula.center], True)
        if self.is_inline:
            plan.findings.append(finding or fused)
        else:
            plan.note_on(self.mark, finding or fused)
        for mark in self.inner if (finding or fused).is_fused else ():
            plan.note_on(mark, fused)


def verdict(module: nn.Module, forward: object, call: Call) -> Verdict:
    return _formulas.get(module, forward, call, formulas.probe)


def is_likely(plan: Plan, child: Child) -> bool:
    """Whether it is a norm over the last dimension, for the input that its weights suggest."""
    if child.forward in TORCH or child.forward in OURS:
        return True
    module = plan.peek(child.value)
    if stock.is_torchs(child.forward) or not takes(child.forward, 1):
        return False
    for call in likely_calls(module):
        found = verdict(module, child.forward, call)
        attributes = children.guarded(plan, child, found)
        if not isinstance(found.found, str):
            return _wrapped(plan, attributes) is not None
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
        ranks = (4, 3) if axis == 1 else (3,)
        calls = [each._replace(axis=axis, ndim=n) for each in likely_calls(module) for n in ranks]
    elif not (children.is_leaf(plan, child) or likely_calls(module)):
        return None
    else:
        calls = [Call(x.dtype, x.ndim, width, x.device, plan.autocast(x), axis, gate)]
    for call in (each for each in calls if 1 < each.width <= formulas.WIDEST):
        found = verdict(module, child.forward, call)
        attributes, formula = children.guarded(plan, child, found), found.found
        if isinstance(formula, str) or (inner := _wrapped(plan, attributes)) is None:
            continue
        given = attributes.get(formula.weight), attributes.get(formula.bias)
        weight, bias = (each and _column(plan, each, x, axis) for each in given)
        if (weight or not given[0]) and (bias or not given[1]):
            formula = formula._replace(layout=_layout(plan, formula.layout, x))
            return Norm(formula, (call.width,), weight, bias, children.mark(plan, child), inner)
    return None


def _wrapped(plan: Plan, attributes: dict[str, Value]) -> tuple[Value | None, ...] | None:
    """The marks of the children that a probe ran. None if one of them must be called."""
    inner = [each for each in attributes.values() if isinstance(plan.peek(each), nn.Module)]
    plain = [c for each in inner if (c := children.child(plan, each)) and c.is_plain]
    return tuple(children.mark(plan, c) for c in plain) if len(plain) == len(inner) else None


def _column(plan: Plan, parameter: Value, x: Facts, axis: int) -> Value | None:
    """As a vector. The verdict's guard has its shape, which may have ones around the width."""
    if (found := plan.dense(parameter, parameter=True)) is None or found.device != x.device:
        return None
    if found.ndim == 1 or plan.assumed:
        return parameter if plan.column(parameter, x, axis) else None
    return plan.once(plan.expression("{}.flatten()", parameter))


def _layout(plan: Plan, layout: str, x: Facts) -> str:
    """`F.rms_norm` gives a contiguous result, unless its input is a channels-last image."""
    if layout != "rms_norm":
        return layout
    rows_last = "{0}.stride(1) > {0}.stride(-1)"
    is_dense = x.ndim not in (4, 5) or (isinstance(x, Dense) and plan.holds(rows_last, x.value))
    return "dense" if is_dense else "unknown"


def _known(plan: Plan, child: Child, x: Facts, center: bool) -> Norm | None:
    ours = child.forward in OURS
    if not (ours or plan.holds(f"{{}}.{KINDS[center]} is {{}}", F, FUNCTIONS[center])):
        return None
    names = "normalized_shape", "eps", "weight", *["bias"] * center
    given = {name: children.attribute(plan, child, name) for name in names}
    if (found := torchs(plan, given, x, center)) is None:
        return None
    formula = found.formula
    if ours:
        saves = children.setting(plan, children.attribute(plan, child, "save_output")) is True
        layout = "dense" if center else "unknown"
        formula = formula._replace(ours=True, save_output=saves, layout=layout)
    return found._replace(formula=formula, mark=children.mark(plan, child))


def torchs(plan: Plan, given: dict[str, Value], x: Facts, center: bool) -> Norm | None:
    """`F.layer_norm` or `F.rms_norm`, from its arguments by name."""
    columns, eps = (children.setting(plan, given[name]) for name in ("normalized_shape", "eps"))
    if not (
        type(columns) is tuple and columns and (type(eps) in (int, float) or not (eps or center))
    ):
        return None
    weight, bias = (
        None if each is None or plan.holds("{} is None", each) else each
        for each in map(given.get, ("weight", "bias"))
    )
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
        layout="dense" if center else _layout(plan, "rms_norm", x),
        # The CPU's RMSNorm is written out, in C++.
        operators=2 if center or plan.on_gpu(x) else 5,
    )  # fmt: skip
    return Norm(formula, columns, weight, bias, None)


def takes(forward: Any, count: int) -> bool:
    try:
        inspect.signature(forward).bind(None, *[None] * count)
    except TypeError:
        return False
    return True


def likely_calls(module: nn.Module) -> list[Call]:
    if len(parts := [*itertools.islice(module.modules(), _MOST_PARTS + 1)]) > _MOST_PARTS:
        return []
    settings = [value for part in parts for value in vars(part).values()]
    tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
    tensors += [each for each in settings if isinstance(each, Tensor) and each.ndim]
    if any(nn.parameter.is_lazy(each) or not formulas.is_vector(each) for each in tensors):
        return []
    widths = [foreign.whole_shape(tensor).numel() for tensor in tensors]
    if not any(widths):
        widths = []
        for value in settings:
            sizes = value if isinstance(value, (tuple, list)) else (value,)
            widths += [size for size in sizes if type(size) is int]
        # The factor that makes `F.normalize` an RMSNorm is the root of the width.
        widths += [round(each**2) for each in settings if type(each) is float and 1 < each < 1e3]
        widths = [_ANY_WIDTH, *widths[:3]]
    dtype = next((t.dtype for t in tensors if t.dtype in KERNEL_DTYPES), torch.float32)
    fitting = [width for width in dict.fromkeys(widths) if 1 < width <= formulas.WIDEST]
    return [Call(dtype, 3, width, CPU, None) for width in fitting]
