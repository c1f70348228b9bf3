"""Cross-entropy over the last dimension, with s for `label_smoothing` and t for a row's label.

    z = scale * input, or softcap * tanh(scale * input / softcap)
    y = logsumexp(z) - (1 - s) * z[t] - s * mean(z)

Its result has one loss for each row. runtime/loss/ adds those up.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks
from normfuse.ops.declaration import Named, Operand, Operation, Shape

REDUCTIONS = ("mean", "sum", "none")
_LEAST, _MOST = 1e-15, 1e15  # of a scale or a cap, so that their ratio is a float32


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Operation):
    """The kernels take up to three leading dimensions, and a contiguous int64 target."""

    NAME = KERNEL = "cross_entropy"
    OPERANDS = (Operand("input"), Operand("target", per="row", broadcasts=True))
    KEY = "input.shape[-1], target.shape == input.shape[:-1], type({ignore_index})"

    class Options(NamedTuple):
        ignore_index: Any = -100
        reduction: Any = "mean"
        label_smoothing: Any = 0.0
        scale: Any = 1.0
        softcap: Any = None

    ignore_index: int
    label_smoothing: float
    scale: float
    softcap: float  # 0 for none
    layout: str = "strided"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "CrossEntropy":
        input = _dense(function, "input", given["input"], given["input"], checks.FLOATS)
        (classes,) = checks.last_dimension(function, tuple(input.shape))
        if classes == 0:
            raise ValueError(f"{function}: input has shape {tuple(input.shape)}, expected a class")
        return cls._of(function, input, given["target"], input.dtype, classes, options)

    @classmethod
    def of_head(
        cls, function: str, input: Any, weight: Any, target: Any, bias: Any, options: Any
    ) -> "CrossEntropy":
        """Validate a linear head's call. Its logits have the dtype that `F.linear` would give."""
        given = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
        for name, tensor in given.items():
            _dense(function, name, tensor, input, checks.FLOATS)
        (width,) = checks.last_dimension(function, tuple(input.shape))
        if weight.ndim != 2 or weight.shape[1] != width or weight.shape[0] == 0:
            raise ValueError(
                f"{function}: weight has shape {tuple(weight.shape)}, "
                f"expected (classes, {width}) with at least one class"
            )
        classes = weight.shape[0]
        if bias is not None and tuple(bias.shape) != (classes,):
            raise ValueError(
                f"{function}: bias has shape {tuple(bias.shape)}, expected {(classes,)}"
            )
        dtype = _in_a_product(input)
        for name, tensor in given.items():
            if _in_a_product(tensor) != dtype:
                raise TypeError(
                    f"{function}: {name} has dtype {tensor.dtype}, expected input's {input.dtype}"
                )
        return cls._of(function, input, target, dtype, classes, options)

    @classmethod
    def _of(
        cls, function: str, input: Tensor, target: Any, dtype: Any, classes: int, options: Any
    ) -> "CrossEntropy":
        _dense(function, "target", target, input, checks.INTEGERS)
        if target.shape != input.shape[:-1]:
            raise ValueError(
                f"{function}: target has shape {tuple(target.shape)}, expected "
                f"{tuple(input.shape[:-1])}, which is input's without its last dimension"
            )
        checks.choice(function, "reduction", options.reduction, REDUCTIONS)
        ignored, cap = options.ignore_index, options.softcap
        if not checks.is_integer(ignored) or not -(2**63) <= int(ignored) < 2**63:
            raise TypeError(f"{function}: ignore_index is {ignored!r}, expected a 64-bit integer")
        return cls(
            dtypes=(dtype, torch.int64),
            columns=(classes,),
            out_dtype=torch.float64 if dtype == torch.float64 else torch.float32,
            ignore_index=int(ignored),
            label_smoothing=checks.number(
                function, "label_smoothing", options.label_smoothing, 0, 1
            ),
            scale=checks.number(function, "scale", options.scale, _LEAST, _MOST),
            softcap=0.0 if cap is None else checks.number(function, "softcap", cap, _LEAST, _MOST),
        )

    def _curve(self, input: Tensor) -> tuple[Tensor, float]:
        """v and gain, whose product is z. Differences are taken of v, where they are exact."""
        if self.softcap:
            return torch.tanh(input * (self.scale / self.softcap)), self.softcap
        return input, self.scale

    def forward(self, given: Named) -> dict[str, Any]:
        label, (v, gain) = given["target"].unsqueeze(-1), self._curve(given["input"])
        kept, s = label != self.ignore_index, self.label_smoothing
        peak = v.detach().amax(-1, keepdim=True)
        below = (v - peak) * gain
        total = below.exp().sum(-1, keepdim=True)
        y = total.log() - (1 - s) * below.gather(-1, torch.where(kept, label, 0))
        if s:
            y = y - s * below.mean(-1, keepdim=True)
        return {"y": torch.where(kept, y, 0.0), "normalizer": torch.cat([peak, total], -1)}

    def backward(self, given: Named) -> dict[str, Tensor]:
        label, (v, gain) = given["target"].unsqueeze(-1), self._curve(given["input"])
        kept, s = label != self.ignore_index, self.label_smoothing
        # Not from the normalizer, through which no higher derivative would flow.
        dz = ((v - v.detach().amax(-1, keepdim=True)) * gain).softmax(-1) - s / self.width
        dz = torch.where(torch.arange(self.width, device=v.device) == label, dz - (1 - s), dz)
        dinput = dz * (given["dy"] * self.scale)
        if self.softcap:
            dinput = dinput * (1 - v * v)
        return {"input": torch.where(kept, dinput, 0.0)}

    @property
    def saves(self) -> tuple[str, ...]:
        return ("input", "target", "normalizer")

    @property
    def extras(self) -> tuple[str, ...]:
        """Each row's peak and total. As one number, logsumexp would round to the peak's spacing."""
        return ("normalizer",)

    @property
    def all_dtypes(self) -> list[torch.dtype]:
        return [self.logits_dtype, self.out_dtype]

    @property
    def logits_dtype(self) -> torch.dtype:
        assert self.dtypes[0] is not None
        return self.dtypes[0]

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        """dinput is allocated from dy's shape, so it is no plain "element"."""
        if name == "dinput":
            return "class", self.logits_dtype
        per = {"y": "scalar", "normalizer": "pair"}.get(name)
        return (per, self.out_dtype) if per else super().describe(name)

    def shape_of(self, per: str, shape: Shape) -> Shape:
        return (*shape[:-1], {"scalar": 1, "pair": 2}.get(per, self.width))


def _dense(function: str, name: str, value: Any, input: Any, allowed: Any) -> Tensor:
    tensor = checks.tensor(function, name, value, input, allowed)
    if tensor.is_nested:
        raise TypeError(f"{function}: {name} is a nested tensor, expected a dense one")
    return tensor


def _in_a_product(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else tensor.dtype
