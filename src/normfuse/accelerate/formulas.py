"""Which norm a module computes, for one sort of call: the candidates, and the probe among them."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate import probing
from normfuse.accelerate.probing import ARITHMETIC, Audit, Declined, Spy, distance, noise
from normfuse.functional import layer_norm, rms_norm
from normfuse.spec import KERNEL_DTYPES

_RESHAPES = frozenset("view reshape view_as reshape_as flatten unflatten contiguous".split())
_ALLOWED = (
    ARITHMETIC
    | _RESHAPES
    | frozenset("mean sum var var_mean std norm linalg_norm linalg_vector_norm".split())
    | frozenset("layer_norm rms_norm unsqueeze expand_as getitem".split())
)
WIDEST = 1 << 16


class Call(NamedTuple):
    """All about a call that a forward could tell apart, other than its number of rows."""

    dtype: torch.dtype
    ndim: int
    width: int
    device: torch.device
    autocast: torch.dtype | None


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
    # The strides of the result: "dense", "input" for the order of the input's, or "unknown".
    layout: str = "unknown"

    def __call__(self, x: Tensor, attributes: Mapping[Any, Any]) -> Tensor:
        center, eps, weight, bias, offset, rounding, out_dtype, _ = self
        gain: Any = attributes.get(weight)
        shift, width = attributes.get(bias), x.shape[-1]
        staged = not isinstance(rounding, str)
        if offset and gain is not None and (staged or rounding == "weight"):
            gain, offset = gain + offset, 0.0
        if not isinstance(rounding, str):
            norm = layer_norm if center else rms_norm
            y: Tensor = norm(x, width, eps=eps, out_dtype=rounding) * gain
            return (y if shift is None else y + shift).to(out_dtype)
        rounds = rounding == "normalized"
        if center:
            return layer_norm(
                x, width, gain, shift, eps,
                weight_offset=offset, round_before_weight=rounds, out_dtype=out_dtype,
            )  # fmt: skip
        return rms_norm(
            x, width, gain, eps,
            weight_offset=offset, round_before_weight=rounds, out_dtype=out_dtype,
        )  # fmt: skip


def probe(module: nn.Module, call: Call, spies: list[Spy]) -> Formula:
    """The formula that gives the module's outputs and gradients on random parameters."""
    parameters: dict[str, Tensor] = {}
    audit = Audit(_ALLOWED)

    def substitute(path: str, value: Any) -> Tensor:
        if path not in parameters:
            raise _Unprepared(path, value)
        return parameters[path]

    spies.append(spy := Spy(module, substitute))
    autocast = functools.partial(
        torch.autocast, call.device.type, call.autocast, call.autocast is not None
    )

    def run(x: Tensor) -> Tensor:
        while True:
            try:
                with probing.unchanged(x), autocast(), audit:
                    y = spy.forward(x)
                break
            except _Unprepared as missing:
                path, value = missing.args
                parameters[path] = _parameter(path, value, call, len(parameters))
        if type(y) is not Tensor or y.shape != x.shape or y.dtype not in KERNEL_DTYPES:
            raise Declined("it does not return one tensor of its input's shape")
        return y

    # Enough elements to tell roundings apart, and no two dimensions alike.
    leading = (2 + 200 // call.width, 3, *[1] * call.ndim)[: call.ndim - 1]
    leading = tuple(size + (size == call.width) * 5 for size in leading)
    base = (noise(*leading, call.width) + 0.5).to(call.device)
    with torch.no_grad():
        samples = [(x := base.to(call.dtype), run(x))]
        epsilons = [n for n in sorted(audit.numbers) if 0 < n <= 1] or [0.0]
        if "rms_norm" in audit.names:  # whose default is no argument
            epsilons.append(torch.finfo(torch.float32).eps)
        # At its root, epsilon is half of the denominator, and any other place for it shows.
        for scale in (*(math.sqrt(eps) for eps in epsilons if eps), 0.0, 50.0):
            samples.append((x := (base * scale).to(call.dtype), run(x)))
        coarsest = max(torch.finfo(t.dtype).eps for t in (*samples[0], *parameters.values()))
        with autocast():
            for formula in _candidates(call, parameters, epsilons, samples[0][1].dtype):
                if all(_same(formula(x, parameters), y, coarsest) for x, y in samples):
                    break
            else:
                raise Declined("its outputs match no LayerNorm or RMSNorm")

    x, y = samples[0]
    leaves = [tensor.requires_grad_() for tensor in (x, *parameters.values())]
    incoming = y + 1 + noise(*y.shape, seed=1).to(y)  # along y, so that the statistics matter
    theirs = run(x)
    with autocast():
        ours = formula(x, parameters)
    pairs = zip(*(probing.gradients(out, leaves, incoming) for out in (ours, theirs)), strict=True)
    if not _same(ours, theirs, coarsest) or any(distance(*p) > 1e-4 + 8 * coarsest for p in pairs):
        raise Declined("its gradients differ from the norm's")
    if "layer_norm" in audit.names:
        return formula._replace(layout="dense")
    return formula if audit.names & _RESHAPES else formula._replace(layout="input")


class _Unprepared(BaseException):
    """The forward reads a tensor that has no stand-in yet, and the audit would refuse to make."""


def _parameter(path: str, value: Any, call: Call, count: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise Declined(f"it calls {path}")
    if value.shape != (call.width,) or value.dtype not in KERNEL_DTYPES or count == 2:
        raise Declined(f"its {path} is no weight or bias of the last dimension")
    return (1 + noise(call.width, seed=2 + count) / 2).to(call.device, value.dtype)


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


def _same(got: Tensor, expected: Tensor, spacing: float) -> bool:
    """Equal but for float32's errors, which now and then tip a rounding to a half type."""
    got, expected = got.detach().double(), expected.detach().double()
    if got.isnan().all() and expected.isnan().all():  # a row of zeros, with no epsilon
        return True
    typical = expected.square().mean().sqrt()
    share = ((got - expected).abs() <= 3e-6 * (expected.abs() + typical)).double().mean()
    return bool(share >= 0.98) and distance(got, expected) <= max(1e-6, spacing / 4)
