"""An activation or a dropout with hooks is called, and the function that it calls is replaced.

That is how an MLP fuses under ZeRO-3, which hooks every module.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn

from normfuse.accelerate import foreign
from normfuse.accelerate.marks import Mark
from normfuse.accelerate.plan.planning import Operand, Plan, Setting
from normfuse.accelerate.plan.sites import Site
from normfuse.accelerate.recognize.callees import GELUS, Callee
from normfuse.accelerate.rules import expressions
from normfuse.runtime.private.calls import UnobservingMode


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if callee.is_plain or callee.role not in ("dropout", *GELUS.values()) or not plan.wants("mlp"):
        return None
    if plan.holds("{}({})", foreign.is_compiled, callee.value):
        return None
    plan.fused("mlp" if plan.assumed and callee.role != "dropout" else None)
    return callee.called(plan, plan.value(x), [_inside, plan.mark, plan.module])


def _inside(mark: Mark, module: nn.Module, child: Callable[[Any], Any], x: object) -> Any:
    with _Replacing(mark, module):
        return child(x)


class _Replacing(UnobservingMode):
    def __init__(self, mark: Mark, module: nn.Module) -> None:
        super().__init__()
        self._site = mark, module, ()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and func in (F.gelu, F.dropout):
            return _site(len(args), *kwargs).run(*self._site, func, *args, *kwargs.values())
        return func(*args, **kwargs)


@functools.cache
def _site(count: int, *keywords: str) -> Site:
    return Site(functools.partial(expressions.call, keywords), 1 + count + len(keywords), Setting())
