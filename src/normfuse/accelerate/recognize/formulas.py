"""Which norm a module computes, for one sort of call: the candidates, and the probe among them."""

import functools
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normfuse.accelerate import marks
from normfuse.accelerate.probe import running, stock
from normfuse.accelerate.probe.audit import ARITHMETIC, AUTOCAST_QUERIES, RESHAPES, Audit, name_of
from normfuse.accelerate.probe.running import Declined, distance, noise
from normfuse.accelerate.probe.sandbox import Sandbox
from normfuse.functional import channel_layer_norm, gated_rms_norm, layer_norm, rms_norm
from normfuse.ops.channel import ChannelNorm
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.ops.gated import GatedNorm
from normfuse.runtime import route, strides

_ALLOWED = (
    ARITHMETIC
    | AUTOCAST_QUERIES
    | RESHAPES
    | frozenset("mean sum var var_mean std norm linalg_norm linalg_vector_norm".split())
    | frozenset("layer_norm rms_norm normalize unsqueeze expand_as getitem".split())
)
_PERMUTES = frozenset("permute transpose movedim".split())
_GATES = frozenset(("silu", "sigmoid"))
WIDEST = 1 << 16
# `F.normalize` divides by max(norm, eps). For its default eps, an RMSNorm that adds eps ** 2 to the
# sum of squares differs by more than a rounding only in rows whose norm is between 1e-15 and 3e-9.
_NORMALIZE, _FLOOR = stock.function("normalize"), 1e-12


class Call(NamedTuple):
    """All about a call that a forward could tell apart, other than its number of rows."""

    dtype: torch.dtype
    ndim: int
    width: int
    device: torch.device
    autocast: torch.dtype | None
    axis: int = -1  # where the width is: 1 for channels
    gate: torch.dtype | None = None  # the dtype of a second argument of the same shape


class Formula(NamedTuple):
    center: bool
    eps: float
    weight: str | None  # the attributes that hold them
    bias: str | None
    offset: float
    # Where it rounds. "once": at the end. "weight": also weight + offset. "normalized": also n, to
    # the input's dtype. A dtype: n to that, and then at each step as torch's operators do.
    rounding: str | torch.dtype
    out_dtype: torch.dtype
    gate: str = "none"  # as in Spec
    group_size: int | None = None
    # The strides of the result: "dense" with the width last, "input" for the order of the input's,
    # "rms_norm" for that of torch's function, or "unknown".
    layout: str = "unknown"
    ours: bool = False  # whether the module calls normfuse's function itself
    save_output: bool = False  # as it passes that function
    operators: int = 1  # of torch's, that it runs

    def gated(self, x: Tensor, gate: Tensor, weight: Tensor | None) -> Tensor:
        first, rounds = self.gate == "silu_first", self.rounding == "normalized"
        function = "silu" if first else self.gate
        options = (self.group_size, self.eps, first, function, self.offset, rounds, self.out_dtype)
        y: Tensor = route.run(gated_rms_norm, GatedNorm, options, (x, gate, weight))
        return y

    def over_channels(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """For a formula that rounds once."""
        options = (1, self.center, self.eps, self.offset, False, self.out_dtype)
        y: Tensor = route.run(channel_layer_norm, ChannelNorm, options, (x, weight, bias))
        return y

    def over_rows(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        center, eps, _, _, offset, rounding, out_dtype = self[:7]
        width, staged = x.shape[-1], not isinstance(rounding, str)
        if offset and weight is not None and (staged or rounding == "weight"):
            weight, offset = weight + offset, 0.0
        if not isinstance(rounding, str):
            y = (layer_norm if center else rms_norm)(x, width, eps=eps, out_dtype=rounding)
            y = y if weight is None else y * weight
            return (y if bias is None else y + bias).to(out_dtype)
        rounds = rounding == "normalized"
        if center:
            return layer_norm(
                x, width, weight, bias, eps,
                weight_offset=offset, round_before_weight=rounds, out_dtype=out_dtype,
            )  # fmt: skip
        return rms_norm(
            x, width, weight, eps,
            weight_offset=offset, round_before_weight=rounds, out_dtype=out_dtype,
        )  # fmt: skip

    def in_order_of(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Elementwise code keeps the order of its input's strides, and a caller may view that."""
        order = [*sorted(range(x.ndim - 1), key=x.stride().__getitem__, reverse=True), x.ndim - 1]
        y = self.over_rows(x.permute(order), weight, bias)
        return y.permute([*map(order.index, range(x.ndim))])


def probe(sandbox: Sandbox, call: Call) -> Formula:
    """The formula that gives the module's outputs and gradients on random parameters."""
    parameters: dict[str, Tensor] = {}
    allowed = _ALLOWED | (_PERMUTES if call.axis == 1 else _GATES if call.gate else frozenset())
    audit, gates = _Audit(allowed, call), list[Tensor]()
    delegated: dict[str, bool] = {}

    def substitute(path: str, value: object) -> Any:
        if isinstance(value, nn.Module):
            if parametrize.is_parametrized(value) or not marks.has_python_forward(value):
                raise Declined(f"it calls {path}")
            return sandbox.inlined(value, path)
        if path not in parameters:
            raise _Unprepared(path, value)
        return parameters[path]

    replacements: dict[Any, Any] = {
        f: _unaudited(f, audit, delegated) for f in (layer_norm, rms_norm)
    }
    replacements[strides.as_elementwise] = lambda y, x: y  # as it is for a contiguous input
    replacements[_NORMALIZE] = _normalize
    forward = sandbox.method(audit, substitute, replacements)
    autocast = functools.partial(
        torch.autocast, call.device.type, call.autocast, call.autocast is not None
    )

    def ours(formula: Formula, x: Tensor) -> Tensor:
        with autocast():
            names = formula.weight, formula.bias
            weight, bias = (parameters[name].flatten() if name else None for name in names)
            return (
                formula.gated(x, gates[0], weight) if gates else formula.over_rows(x, weight, bias)
            )

    def run(x: Tensor, as_it_is: bool = False) -> Tensor:
        """The argument and the result have the width last."""
        x = x if as_it_is else x.movedim(-1, call.axis).contiguous()
        while True:
            try:
                with running.unchanged(x, *gates), autocast(), audit:
                    y = forward(x, *gates)
                break
            except _Unprepared as missing:
                path, value = missing.args
                parameters[path] = _parameter(path, value, call, len(parameters))
        if type(y) is not Tensor or y.shape != x.shape or y.dtype not in KERNEL_DTYPES:
            raise Declined("it does not return one tensor of its input's shape")
        return y.movedim(call.axis, -1)

    # Enough elements to tell roundings apart, and no two dimensions alike.
    first = 2 + 200 // call.width
    sizes = [first, *(size for size in range(2, call.ndim + 3) if size != first)]
    leading = [size + (size == call.width) * 201 for size in sizes[: call.ndim - 1]]
    base = (noise(*leading, call.width) + 0.5).to(call.device)
    if call.gate:
        gates.append((2 * noise(*base.shape, seed=9)).to(call.device, call.gate))
    with torch.no_grad():
        samples = [(x := base.to(call.dtype), run(x))]
        epsilons = [n for n in sorted(audit.numbers) if 0 < n <= 1] or [0.0]
        if "rms_norm" in audit.names:  # whose default is no argument
            epsilons.append(torch.finfo(torch.float32).eps)
        # At its root, epsilon is half of the denominator, and any other place for it shows.
        for scale in (*(math.sqrt(eps) for eps in epsilons if eps), 0.0, 50.0):
            samples.append((x := (base * scale).to(call.dtype), run(x)))
        if "normalize" in audit.names:
            epsilons = [_FLOOR**2 / call.width]
        operands = (*gates, *parameters.values())
        coarsest = max(torch.finfo(t.dtype).eps for t in (*samples[0], *operands))
        candidates = _candidates(call, parameters, epsilons, samples[0][1].dtype)
        if gates:
            candidates = _with_gates(
                candidates, call, [getattr(sandbox.module, p, None) for p in sandbox.paths]
            )
        for formula in candidates:
            if all(_same(ours(formula, x), y, coarsest) for x, y in samples):
                break
        else:
            raise Declined("its outputs match no LayerNorm or RMSNorm")

    x, y = samples[0]
    leaves = [tensor.requires_grad_() for tensor in (x, *operands)]
    incoming = y + 1 + noise(*y.shape, seed=1).to(y)  # along y, so that the statistics matter
    results = ours(formula, x), run(x)
    pairs = zip(*(running.gradients(out, leaves, incoming) for out in results), strict=True)
    if not _same(*results, coarsest) or any(distance(*p) > 1e-4 + 8 * coarsest for p in pairs):
        raise Declined("its gradients differ from the norm's")
    formula = formula._replace(ours=bool(delegated), save_output=any(delegated.values()))
    formula = formula._replace(operators=audit.operators + 1)  # one for its Python
    if "layer_norm" in audit.names and y.is_contiguous():
        return formula._replace(layout="dense")
    if audit.moves_rows or "rms_norm" in delegated:
        return formula
    if "rms_norm" in audit.names:
        return formula._replace(layout="rms_norm")
    if call.axis == -1 and not gates:  # `rstd * x` would have the order of rstd
        backwards = [*reversed(range(call.ndim))]
        x = x.detach().permute(backwards).contiguous().permute(backwards)
        if run(x, as_it_is=True).stride() != x.stride():
            return formula
    return formula._replace(layout="input")


class _Audit(Audit):
    def __init__(self, allowed: frozenset[str], call: Call) -> None:
        super().__init__(allowed, functools.partial(_is_width, call))
        self._width, self.moves_rows = call.width, False  # a parameter may be reshaped freely

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not self.paused and name_of(func) in RESHAPES | _PERMUTES:
            self.moves_rows |= not args or args[0].numel() != self._width
        return super().__torch_function__(func, types, args, kwargs)


def _normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = _FLOOR) -> Any:
    if eps != _FLOOR:
        raise Declined("it clamps its norm at an eps of its own")
    return _NORMALIZE(input, p, dim, eps)  # type: ignore[operator]


def is_vector(tensor: Tensor) -> bool:
    """Whether at most one of its dimensions is not 1."""
    return sum(size != 1 for size in tensor.shape) <= 1


def _is_width(call: Call, x: Tensor, dim: int) -> bool:
    """Whether a size is the width, or that of a group of columns, and so no count of rows."""
    if dim not in (x.ndim - 1, call.axis):
        return False
    return x.shape[dim] == call.width or (x.ndim > call.ndim and call.width % x.shape[dim] == 0)


def _unaudited(function: Any, audit: Audit, delegated: dict[str, bool]) -> Any:
    """One of normfuse's own norms, whose inner operations need no audit."""

    def norm(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(function).bind(*args, **kwargs)
        given.apply_defaults()
        audit.names.add(function.__name__)
        audit.numbers.update(v for v in given.arguments.values() if type(v) is float)
        delegated[function.__name__], audit.paused = given.arguments["save_output"], True
        try:
            return function(*args, **kwargs)
        finally:
            audit.paused = False

    return norm


class _Unprepared(BaseException):
    """The forward reads a tensor that has no stand-in yet, and the audit would refuse to make."""


def _parameter(path: str, value: object, call: Call, count: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise Declined(f"it calls {path}")
    # ZeRO-3 leaves a parameter empty between its module's calls.
    shape = (call.width,) if value.shape == (0,) else value.shape
    fits = is_vector(value) and math.prod(shape) == call.width
    if not fits or value.dtype not in KERNEL_DTYPES or count == 2:
        raise Declined(f"its {path} is no weight or bias of the last dimension")
    values = 1 + noise(call.width, seed=2 + count) / 2
    values[count::3] -= 3.25  # so that a weight's magnitude is not taken for the weight
    return values.reshape(shape).to(call.device, value.dtype, copy=True)


def _candidates(
    call: Call, parameters: Mapping[str, Tensor], epsilons: list[float], out_dtype: torch.dtype
) -> Iterator[Formula]:
    names = sorted(parameters, key=lambda name: "bias" in name)
    roles = list(itertools.permutations([*names, None, None][:2]))[: 2 if names else 1]
    dtypes = {call.dtype, *(parameter.dtype for parameter in parameters.values())}
    roundings: list[str | torch.dtype] = ["once"]
    if dtypes != {torch.float32}:
        roundings += ["normalized", "weight", *sorted(dtypes, key=str)]
    for (weight, bias), rounding, offset, center, eps in itertools.product(
        roles, [*roundings, torch.float32], (0.0, 1.0), (False, True), epsilons
    ):
        needs_weight = offset or rounding != "once"
        fused_bias = bias is not None and isinstance(rounding, str)  # which `rms_norm` lacks
        if (weight or not needs_weight) and (center or not fused_bias):
            yield Formula(center, eps, weight, bias, offset, rounding, out_dtype)


def _with_gates(formulas: Iterator[Formula], call: Call, settings: list[Any]) -> Iterator[Formula]:
    """A setting that the forward read may be a group's size, or the number of groups."""
    divisors = [n for n in settings if type(n) is int and n > 0 and call.width % n == 0]
    sizes = dict.fromkeys([call.width, *divisors, *(call.width // n for n in divisors)])
    for formula in formulas:
        if not formula.center and not formula.bias and formula.rounding in ("once", "normalized"):
            for gate, size in itertools.product(("silu_first", "silu", "sigmoid"), sizes):
                yield formula._replace(gate=gate, group_size=size)


def _same(got: Tensor, expected: Tensor, spacing: float) -> bool:
    """Equal but for float32's errors, which now and then tip a rounding to a half type."""
    got, expected = got.detach().double(), expected.detach().double()
    if got.isnan().all() and expected.isnan().all():  # a row of zeros, with no epsilon
        return True
    typical = expected.square().mean().sqrt()
    share = ((got - expected).abs() <= 3e-6 * (expected.abs() + typical)).double().mean()
    return bool(share >= 0.98) and distance(got, expected) <= max(1e-6, spacing / 4)
