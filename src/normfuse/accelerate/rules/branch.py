"""A linear layer and a dropout wait for what follows, which may take over the bias and the mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from normfuse.accelerate import swap
from normfuse.accelerate.plan import devices, limits, overwritten
from normfuse.accelerate.recognize.roles import GATES, Callee
from normfuse.accelerate.rewrite.deferred import Deferred, computed
from normfuse.accelerate.rewrite.engine import Frame, Rule
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime import activation

# The live results of activations: true for a kernel's, which a linear layer need not save.
activated = WeakIdKeyDictionary()
GATED = "gated"  # in place of True, for the product of a gated MLP


@dataclass(eq=False)
class Branch(Deferred):
    """`dropout(function(linear(input)))`, where any of the three may be absent."""

    frame: Frame
    input: Tensor
    linear: Any = None
    function: str = "identity"
    dropout_p: float = 0.0
    written: tuple[Callee, ...] = ()  # the calls after the linear layer
    after_norm: bool = False  # whether `input` is an add norm's result that nobody else has seen

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.input.shape
        return (*shape[:-1], self.linear.weight.shape[0]) if self.linear else tuple(shape)

    @property
    def dtype(self) -> torch.dtype:
        return (self.linear and swap.autocast_dtype(self.input.device)) or self.input.dtype

    @property
    def requires_grad(self) -> bool:
        parameters = self.linear.parameters() if self.linear else ()
        return self.input.requires_grad or any(each.requires_grad for each in parameters)

    def then(self, callee: Callee, **changes: Any) -> "Branch":
        return replace(self, written=(*self.written, callee), **changes)

    def without_bias(self) -> tuple[Tensor, Tensor | None]:
        """The product, and the bias that is yet to be added to it."""
        if self.linear is None:
            return self.input, None
        return self._product(None), self.linear.bias

    @property
    def is_gate(self) -> bool:
        return self.function in GATES and not self.dropout_p

    def gate(self) -> Tensor:
        """The argument of the function."""
        if self.linear:
            self.input, self.linear = self._product(self.linear.bias), None
        return self.input

    def settle(self) -> Sequence[Tensor] | None:
        return [self.gate()] if self.is_gate else None

    def compute(self) -> Tensor:
        if self.after_norm:
            return self.run("residual")
        # A linear layer would save a lone dropout's input, which stock leaves free to change.
        alone = self.linear is None and self.function == "identity"
        wanted = "mlp" in self.frame.kinds and (not alone or self.input in activated)
        return self.run("mlp" if wanted else None)

    def run(self, kind: str | None) -> Tensor:
        """On the kernel, if that pays and there is a kind of work to put it down to."""
        module, function, p = self.frame.module, self.function, self.dropout_p
        # The kernel's result is contiguous, and stock's has its input's strides.
        if kind and (self.linear or self.input.is_contiguous()):
            on_cpu = not devices.on_gpu(self.input)
            # A GPU's own GELU runs at memory speed. What is left to win is a mask, or memory.
            gains = on_cpu or p > 0 or (torch.is_grad_enabled() and self.requires_grad)
            if gains and limits.activation_pays(module, self.shape, on_cpu, function, p):
                x, bias = self.without_bias()
                x = x if function == "identity" else overwritten.safe_to_save(x)
                result = activation.activate(x, bias, function, p)
                activated[result] = True
                if kind == "mlp":
                    swap.note(module, kind)
                return result
        result = self._product(self.linear.bias) if self.linear else self.input
        for callee in self.written:
            result = callee.function(result, *callee.args, **callee.kwargs)
        return result

    def _product(self, bias: Tensor | None) -> Tensor:
        if activated.get(self.input):
            swap.note(self.frame.module, "mlp")
        return activation.linear(self.input, self.linear.weight, bias)


def _on_call(frame: Frame, callee: Callee, x: Any) -> Any:
    if callee.role == "identity":
        return x
    if callee.role == "linear":
        x = computed(x)
        return Branch(frame, x, callee.function) if _fits(callee.function, x) else None
    if callee.role != "dropout":
        return None
    if isinstance(x, Branch) and not x.dropout_p:
        return x.then(callee, dropout_p=callee.dropout_p)
    if callee.in_place:
        return None
    return Branch(frame, computed(x)).then(callee, dropout_p=callee.dropout_p)


def _fits(linear: Any, x: Tensor) -> bool:
    """Whether the layer is sure to accept x. If not, it is called, and raises on its own line."""
    weight, bias = linear.weight, linear.bias
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1] or 0 in weight.shape:
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    dtypes = KERNEL_DTYPES if swap.autocast_dtype(x.device) else (x.dtype,)
    return all(
        each.dtype in dtypes and each.device == x.device and each.layout is torch.strided
        for each in (weight, bias)
        if each is not None
    )


RULE = Rule(("mlp", "residual"), on_call=_on_call)
