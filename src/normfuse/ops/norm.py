"""What every norm shares. The symbols are those of docs/mathematics.md and of the kernels.

    c = h - mean(h)                      (RMSNorm: c = h)
    n = c / sqrt(mean(c * c) + eps)
    y = n * (weight + weight_offset) + bias

Training saves one tensor of the input's size, and `stats`:

    saved    by                                   stats, a float32 plane each
    input    a norm with no residual              rstd; for LayerNorm, shift and offset
    h        an add norm that returns it          the same
    n        any other add norm, in sum_dtype     rstd
    y        a call with save_output              rstd

with n = (h - shift - offset) * rstd. The mean is two floats because one would round away the spread
of a row whose mean is large. Rounding n costs the same precision whatever the mean, and n cannot
overflow, so it is saved where h is never rounded.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, quantization
from normfuse.ops.declaration import Named, Operation, Shape

_LARGEST_BIAS = {4: 1024, 2: 16}  # in gains, by the bytes of y's type
_SMALLEST_GAIN = 16  # in the smallest normal numbers of y's type


class Normalized(NamedTuple):
    n: Tensor
    deviation: Tensor  # 1 / rstd
    means: tuple[Tensor, ...] = ()  # shift and offset


@dataclass(frozen=True, kw_only=True)
class Norm(Operation):
    KERNEL = "norm"

    center: bool
    eps: float
    weight_offset: float = 0.0
    round_before_weight: bool = False
    saved: str = "input"

    @staticmethod
    def shared_fields(function: str, options: Any, given: Named, dtype: torch.dtype) -> Named:
        """The fields that every norm's options give, for a norm of values of this dtype."""
        center, eps = options.center, options.eps
        if eps is None and not center:
            eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        if isinstance(options.out_dtype, quantization.Quantized):
            quantization.check(function, given)
            out_dtype = options.out_dtype.dtype
        else:
            out_dtype = checks.dtype(function, "out_dtype", options.out_dtype, allowed(center))
        return {
            "center": center,
            "eps": checks.number(function, "eps", eps, low=0.0),
            "weight_offset": checks.number(function, "weight_offset", options.weight_offset),
            "round_before_weight": bool(options.round_before_weight),
            "out_dtype": out_dtype or checks.torch_out_dtype(center, dtype, given["input"].device),
        }

    @staticmethod
    def saves_output(options: Any, out: Any) -> bool:
        quantizes = isinstance(options.out_dtype, quantization.Quantized)
        return bool(options.save_output) and out is None and not quantizes

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y", "scales") if self.quantizes else ("y",)

    # ---- What is saved

    @property
    def saves(self) -> tuple[str, ...]:
        return (self.saved, "stats", "weight", *(["bias"] if self.saved == "y" else []))

    @property
    def extras(self) -> tuple[str, ...]:
        return ("n", "stats") if self.saved == "n" else ("stats",)

    @property
    def tracked(self) -> tuple[str, ...]:
        return {"n": ("n",), "y": ("stats",)}.get(self.saved, ())

    @property
    def planes(self) -> int:
        return 3 if self.center and self.saved in ("input", "h") else 1

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        if name == "scales":
            return "scalar", torch.float32
        return ("row", torch.float32) if name == "stats" else super().describe(name)

    def without_save_output(self) -> Operation:
        return replace(self, saved="input")

    @property
    def limits(self) -> tuple[float, int]:
        """y determines n well enough where |gain| >= the first, and >= |bias| / the second."""
        least = torch.finfo(self.out_dtype).smallest_normal * _SMALLEST_GAIN
        return least, _LARGEST_BIAS[self.out_dtype.itemsize]

    # ---- Forward

    def normalize(self, h: Tensor, given: Named) -> Normalized:
        c, *means = centered(h) if self.center else (h,)
        deviation = self.deviation(mean(c * c))
        return Normalized(c / deviation, deviation, tuple(means))

    def deviation(self, variance: Tensor) -> Tensor:
        # An infinite variance would give zeros, and hide the overflow.
        return torch.sqrt(variance.masked_fill(variance == math.inf, math.nan) + self.eps)

    def weighted(self, n: Tensor, weight: Tensor | None) -> Tensor:
        return self.times_gain(self.rounded(n), weight)

    def times_gain(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else x * (weight + self.weight_offset)

    def rounded(self, x: Tensor) -> Tensor:
        return rounded(x, self.dtypes[0]) if self.round_before_weight else x

    def affine(self, h: Tensor, given: Named) -> dict[str, Any]:
        normalized = self.normalize(h, given)
        y = plus(self.weighted(normalized.n, given["weight"]), given["bias"])
        return {"y": y, "normalized": normalized}

    def stats_of(self, normalized: Normalized, shape: Shape) -> Tensor:
        """In the kernels' order: by sample or group, then by plane, then by row."""
        planes = torch.stack([1 / normalized.deviation, *normalized.means][: self.planes])
        folded = self.folded("element", shape)
        if folded is None or self.layout == "rows":
            return planes.flatten()
        planes = planes.reshape(
            self.planes, folded[0], folded[2 if self.layout == "channels" else 1]
        )
        return planes.permute((2, 0, 1) if self.layout == "groups" else (1, 0, 2)).flatten()

    # ---- Backward

    def differentiate(self, g: Tensor, normalized: Normalized, given: Named) -> Tensor:
        """From the gradient of n to that of h."""
        n, deviation, _ = normalized
        return ((g - mean(g) if self.center else g) - n * mean(g * n)) / deviation

    def affine_backward(self, given: Named) -> dict[str, Tensor]:
        """The gradients of h, weight and bias."""
        normalized, dh = self._recovered(given)
        dh, dy = plus(dh, given.get("dh")), given["dy"]
        if dy is None:
            return {"h": dh}
        g = self.times_gain(dy, given["weight"])
        dh = plus(self.differentiate(g, normalized, given), dh)
        return {"h": dh, "weight": dy * self.rounded(normalized.n), "bias": dy}

    def _recovered(self, given: Named) -> tuple[Normalized, Any]:
        """n from what was saved, and any gradient that reaches h through a tracked extra."""
        saved = given[self.saved]
        if self.saved in ("input", "h"):
            return self.normalize(saved, given), None
        rstd = self._by_row(given["stats"][: math.prod(saved.shape[:-1])], tuple(saved.shape))
        if self.saved == "n":
            # To autograd, the saved n is (h - constant) * constant. Undoing the factor gives h, up
            # to a shift that the norm ignores and still linked to the inputs.
            dn = given.get("dn")
            return self.normalize(saved / rstd, given), None if dn is None else dn * rstd
        gain = self.times_gain(saved.new_ones(saved.shape[-1:]), given["weight"])
        bias, (least, ratio) = plus(torch.zeros_like(gain), given["bias"]), self.limits
        recoverable = (gain.abs() >= least) & (gain.abs() >= bias.abs() / ratio)
        n, dstats = (saved - torch.where(recoverable, bias, math.nan)) / gain, given.get("dstats")
        if dstats is None:
            return Normalized(n, 1 / rstd), None
        # The derivative of rstd by h is -rstd^2 n / width.
        drstd = self._by_row(dstats, tuple(saved.shape))
        return Normalized(n, 1 / rstd), drstd * rstd * rstd * n / -self.width

    def _by_row(self, plane: Tensor, shape: Shape) -> Tensor:
        """One plane of `stats`, out of the kernels' order."""
        if self.layout == "groups" and (folded := self.folded("element", shape)):
            plane = plane.view(folded[1], folded[0]).T
        return plane.reshape(*shape[:-1], 1)


def allowed(center: bool) -> tuple[torch.dtype, ...]:
    return checks.FLOATS if center else checks.FLOATS_AND_COMPLEX


def centered(h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return c, and the mean as two terms: c = h - shift - offset."""
    # Measured from the first element, the mean of a constant row is exact. A large mean is rounded
    # all the same, and the second subtraction removes what that leaves behind.
    first = mean(h) if h.is_nested else h[..., :1]  # a transposed jagged tensor has no slices
    shift = (first + mean(h - first)).detach()
    offset = mean(c := h - shift)
    return c - offset, shift, offset


def mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def plus(a: Any, b: Any) -> Any:
    """a + b, where either may be absent."""
    return b if a is None else a if b is None else a + b


def regrouped(x: Tensor, count: int, *sizes: int) -> Tensor:
    """With these for its last `count` dimensions. A batch of gradients has no `flatten`."""
    return x.reshape(*x.shape[:-count], *sizes)


def rounded(x: Tensor, dtype: Any) -> Tensor:
    """x with the precision of `dtype`. Its gradient passes through unrounded, as in the kernels."""
    if dtype == x.dtype:
        return x
    return x + (x.to(dtype).to(x.dtype) - x).detach()
