"""Add norms with a factor on the branch, and with or without a scale and a shift on the result.

h = alpha * residual + input_scale * dropout(input + input_bias)
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, curves, dropout, modulation
from normfuse.ops.add import AddNorm
from normfuse.ops.declaration import Named, Operand, Operands, Shape
from normfuse.ops.norm import plus

_MODULATIONS = ("input_scale", "scale", "shift")


@dataclass(frozen=True, kw_only=True)
class ScaledAddNorm(modulation.BySample, AddNorm):
    NAME = "scaled_add_norm"
    OPERANDS = (
        *AddNorm.OPERANDS[:3],
        Operand("input_scale", broadcasts=True),
        *AddNorm.OPERANDS[3:],
    )

    input_scale_per: str  # "column", "sample", "scalar" or "element"
    saves_input: bool  # which only input_scale's gradient needs

    KEY = "(input.shape, residual.shape, input_scale.shape, input_scale.requires_grad)"

    @classmethod
    def fields_of(cls, function: str, given: Named, options: Any, out: Any) -> dict[str, Any]:
        fields = super().fields_of(function, given, options, out)
        shape = cls.shape_of_sum(function, given["input"], given["residual"])
        sizes = {
            name: modulation.padded(
                function, name, tuple(given[name].shape), shape, name == "input_scale"
            )
            for name in _MODULATIONS
            if given.get(name) is not None
        }
        input_scale, own = given["input_scale"], sizes.pop("input_scale", None)
        per = "column"
        if own is not None and own[-1] != shape[-1]:
            # The kernels take these in float32, in which torch then sums their gradient.
            per, place = "scalar", cls.names().index("input_scale")
            dtypes, wide = fields["dtypes"], torch.promote_types(input_scale.dtype, torch.float32)
            fields["dtypes"] = (*dtypes[:place], wide, *dtypes[place + 1 :])
        elif own is not None and (own in [*sizes.values()] or any(n != 1 for n in own[:-1])):
            # Shaped as the scale is, a batch of one runs as any other batch does.
            per, sizes["input_scale"] = "sample", own
        layout, split = modulation.layout_for([*sizes.values()], shape) if sizes else ("rows", 0)
        return fields | {
            "layout": layout,
            "split": split,
            "input_scale_per": "element" if per == "sample" and layout == "rows" else per,
            "saves_input": input_scale is not None and input_scale.requires_grad,
        }

    @classmethod
    def dtype_of_branch(cls, given: Named) -> tuple[torch.dtype, int]:
        own, input_scale = super().dtype_of_branch(given), given["input_scale"]
        if input_scale is None:
            return own
        return checks.promoted(own, (input_scale.dtype, input_scale.ndim))

    def scaled(self, branch: Tensor, given: Named) -> Tensor:
        return branch if given["input_scale"] is None else branch * given["input_scale"]

    def branch_backward(self, dh: Tensor, given: Named) -> dict[str, Tensor]:
        found = super().branch_backward(dh, given)
        if self.saves_input:
            branch = plus(given["input"], given["input_bias"])
            found["input_scale"] = dh * dropout.apply(branch, self.dropout_p, given["seed"])
        return found

    @property
    def saves(self) -> tuple[str, ...]:
        for_its_gradient = ("input", "input_bias") if self.saves_input else ()
        return (*super().saves, "input_scale", *for_its_gradient)

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        return {} if self.dtype("input_scale") else super().equal_gradients

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        per, dtype = super().describe(name)
        if name in ("scale", "shift") and self.layout != "rows":
            return "sample", dtype
        return self.input_scale_per if name == "input_scale" else per, dtype

    @property
    def arranges(self) -> bool:
        return True

    def arrange(self, operands: Operands) -> Operands:
        operands = super().arrange(operands)
        if operands[0].is_nested:  # nothing expands to its shape, and the reference needs no help
            return operands
        shape = tuple(operands[0].shape)
        if self.broadcast == "input":
            shape = self.shape_of_sum("normfuse", *operands[:2])
        pairs = zip(self.names(), operands, strict=True)
        return tuple(
            [t if t is None or n not in _MODULATIONS else self._fit(n, t, shape) for n, t in pairs]
        )

    def _fit(self, name: str, tensor: Tensor, shape: Shape) -> Tensor:
        per, dtype = self.describe(name)
        own = self.shape_of(per, shape)
        if per == "scalar":
            return tensor.to(dtype).expand(own).contiguous()
        if tensor.shape == own:
            return tensor
        return tensor.reshape(own) if per == "column" else tensor.expand(own)


@dataclass(frozen=True, kw_only=True)
class AddAdaptiveNorm(ScaledAddNorm):
    """y = n * f(scale) + shift."""

    NAME = "add_adaptive_norm"
    OPERANDS = (
        *AddNorm.OPERANDS[:3],
        Operand("input_scale", optional=True, broadcasts=True),
        Operand("scale", broadcasts=True),
        Operand("shift", optional=True, broadcasts=True),
    )

    class Options(NamedTuple):
        center: bool
        eps: Any
        sigmoid: Any
        alpha: Any
        dropout_p: Any
        return_sum: Any
        sum_dtype: Any
        out_dtype: Any = None
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        save_output: Any = False

    function: str

    KEY = (
        "(input.shape, residual.shape, scale.shape, shift is None or shift.shape, "
        "input_scale is None or (input_scale.shape, input_scale.requires_grad))"
    )

    @classmethod
    def fields_of(cls, function: str, given: Named, options: Any, out: Any) -> dict[str, Any]:
        fields = super().fields_of(function, given, options, out)
        if options.out_dtype is None:
            fields["out_dtype"] = checks.widened(
                fields["out_dtype"], given["scale"], given["shift"]
            )
        return fields | {"function": "sigmoid" if options.sigmoid else "one_plus"}

    def affine(self, h: Tensor, given: Named) -> dict[str, Any]:
        normalized = self.normalize(h, given)
        y = plus(normalized.n * curves.value(self.function, given["scale"]), given["shift"])
        return {"y": y, "normalized": normalized}

    def affine_backward(self, given: Named) -> dict[str, Tensor]:
        scale = given["scale"]
        found = super().affine_backward({**given, "weight": curves.value(self.function, scale)})
        if "weight" in found:
            found["scale"] = found.pop("weight") * curves.slope(self.function, scale)
            found["shift"] = found.pop("bias")
        return found

    @property
    def saves(self) -> tuple[str, ...]:
        return tuple(["scale" if name == "weight" else name for name in super().saves])

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        return {**super().equal_gradients, **({"dshift": "dy"} if self.layout == "rows" else {})}
