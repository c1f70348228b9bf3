"""An addition that waits for a norm, with any factor on its branch: `residual + scale * branch`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normfuse.accelerate import swap
from normfuse.accelerate.recognize import norms
from normfuse.accelerate.rewrite.calls import is_operand
from normfuse.accelerate.rewrite.deferred import Deferred, computed
from normfuse.accelerate.rewrite.engine import Frame
from normfuse.accelerate.rules.branch import Branch
from normfuse.functional import add_layer_norm, add_rms_norm


@dataclass(eq=False)
class Scaled(Deferred):
    """`scale * branch`, where the scale broadcasts."""

    branch: Branch
    scale: Tensor
    scale_first: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.branch.shape

    def compute(self) -> Tensor:
        x = self.branch.run("residual")
        return self.scale * x if self.scale_first else x * self.scale


@dataclass(eq=False)
class Sum(Deferred):
    branch: Branch
    scaled: Scaled | None  # the same branch, if it has a factor
    residual: Tensor  # of the branch's shape, or broadcast to it
    branch_first: bool  # the order of the operands decides the result's strides

    @property
    def shape(self) -> tuple[int, ...]:
        return self.branch.shape

    @property
    def dtype(self) -> torch.dtype:
        dtype = torch.promote_types(self.branch.dtype, self.residual.dtype)
        return torch.promote_types(dtype, self.scaled.scale.dtype) if self.scaled else dtype

    def compute(self) -> Tensor:
        x = self.scaled.compute() if self.scaled else self.branch.run("residual")
        return x + self.residual if self.branch_first else self.residual + x

    def form_of(self, norm: Any, return_sum: bool) -> norms.Form | None:
        """The norm's form, or None if this norm or these operands need stock's code."""
        branch, residual = self.branch, self.residual
        form = norms.form_of(norm, branch.shape, self.dtype, residual.device)
        dense = bool(branch.linear) or branch.input.is_contiguous()
        contiguous = dense and (self.branch_first or residual.is_contiguous())
        if form is None or not (contiguous or (form.layout == "dense" and not return_sum)):
            return None
        if return_sum and torch.is_grad_enabled() and not self._requires_grad():
            return None  # the norm's parameters would give the sum a gradient
        return form

    def operands(self, norm: Any) -> dict[str, Any]:
        """The keywords that every add norm takes for the sum."""
        swap.note(self.branch.frame.module, "residual")
        swap.note(norm, *swap.kinds_of(norm))
        x, bias = self.branch.without_bias()
        return {
            "input": x,
            "residual": self.residual,
            "input_bias": bias,
            "input_scale": self.scaled.scale if self.scaled else None,
            "dropout_p": self.branch.dropout_p,
        }

    def normalized(self, norm: Any, form: norms.Form, return_sum: bool) -> Any:
        return (add_layer_norm if form.center else add_rms_norm)(
            **self.operands(norm), **form.arguments(),
            return_sum=return_sum, out_dtype=form.out_dtype, save_output=form.save_output,
        )  # fmt: skip

    def shared(self, results: Any) -> Tensor:
        """From an add norm's results, y. The sum among them is this one's own."""
        if not self.is_shared:
            y: Tensor = results
        else:
            y, self._result = results
        return y

    def _requires_grad(self) -> bool:
        scales = [self.scaled.scale] if self.scaled else []
        return self.branch.requires_grad or any(t.requires_grad for t in (self.residual, *scales))


def as_branch(frame: Frame, x: Any) -> Branch:
    """With any linear layer and dropout that an add norm can take over."""
    plain = isinstance(x, Branch) and x.function == "identity" and not x.is_computed
    return x if plain else Branch(frame, computed(x))


def spreads(x: Any, shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether x is an ordinary tensor that broadcasts to this shape."""
    if not swap.served(x) or x.ndim > len(shape) or x.device != device:
        return False
    return all(size in (1, full) for size, full in zip(x.shape[::-1], shape[::-1], strict=False))


def deferred(frame: Frame, left: Any, right: Any) -> Sum | None:
    """The sum, if the addition cannot fail."""
    orders = [(left, right, True), (right, left, False)]
    right_first = isinstance(right, (Branch, Scaled)) and not isinstance(left, Scaled)
    for x, other, first in orders[::-1] if right_first else orders:
        if not is_operand(frame, x) or not swap.served(residual := computed(other)):
            continue
        scaled = x if isinstance(x, Scaled) and not x.is_computed else None
        branch = scaled.branch if scaled else as_branch(frame, x)
        if spreads(residual, branch.shape, branch.input.device):
            if residual.shape[-1] == branch.shape[-1]:
                return Sum(branch, scaled, residual, first)
    return None
