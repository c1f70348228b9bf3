"""A norm waits for what follows it, which may take it into its own kernel."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from normfuse.accelerate import swap
from normfuse.accelerate.recognize import norms
from normfuse.accelerate.recognize.roles import Callee
from normfuse.accelerate.rewrite import calls
from normfuse.accelerate.rewrite.deferred import Deferred, computed, taken
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewrite.links import Effect


@dataclass(eq=False)
class Normed(Deferred):
    """`norm(input)`, and then transposes that leave the last dimension where it is."""

    input: Tensor
    norm: nn.Module
    form: norms.Form
    swaps: tuple[tuple[int, int], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.viewed(self.input).shape)

    def viewed(self, x: Tensor) -> Tensor:
        for dims in self.swaps:
            x = x.transpose(*dims)
        return x

    def compute(self) -> Tensor:
        return self.viewed(self.norm(self.input))

    def settle(self) -> Sequence[Tensor]:
        return [each for each in (self.input, self.form.weight, self.form.bias) if each is not None]

    def note(self) -> None:
        swap.note(self.norm, *swap.kinds_of(self.norm))


def _on_call(frame: Frame, callee: Callee, x: Any) -> Normed | None:
    norm = callee.function
    if callee.args or callee.kwargs or not (isinstance(norm, nn.Module) and norms.is_known(norm)):
        return None
    x = computed(x)
    form = norms.form_of(norm, x.shape, x.dtype, x.device)
    return None if form is None else Normed(x, norm, form)


def transpose(frame: Frame, defer: int, x: Any, first: int, second: int) -> Any:
    if isinstance(x := taken(x), Normed):
        if all(-x.ndim <= dim < x.ndim - 1 and dim != -1 for dim in (first, second)):
            return calls.handed(frame, defer, replace(x, swaps=(*x.swaps, (first, second))))
    return computed(x).transpose(first, second)


def _match(node: ast.expr, body: Body) -> Site | None:
    match node:
        case ast.Call(
            ast.Attribute(x, "transpose"), [ast.Constant(int()), ast.Constant(int())] as dims, []
        ) if x in body.sites:
            return Site(transpose, [x, *dims], operands=[x], effect=Effect.NONE)
    return None


RULE = Rule(("rotary", "adaptive_norm"), _match, _on_call)
