"""Reads a forward that passes one tensor through its children, as a list of steps.

No child runs, and any operation other than an addition, a dropout or a GELU ends the attempt. So
the steps are exactly what the forward does.
"""

import inspect
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normfuse.accelerate import roles
from normfuse.accelerate.probing import Declined, Spy, name_of


class Step(NamedTuple):
    role: str  # as in `roles.role`, or "add"
    child: str | None = None  # its attribute; a function has none
    p: float = 0.0  # of a dropout function
    operand: int = 0  # of an addition: the argument that is added


def trace(module: nn.Module, count: int, spies: list[Spy]) -> tuple[Step, ...]:
    """The steps from the first of `count` tensor arguments to the result."""
    recorder = _Recorder(count)
    spies.append(spy := Spy(module, recorder.stand_in))
    with recorder:
        result = spy.forward(*recorder.arguments)
    if result is not recorder.latest:
        raise Declined("it returns something other than its last step's result")
    return tuple(recorder.steps)


class _Recorder(TorchFunctionMode):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._blanks = [torch.empty(0) for _ in range(count + 32)]
        self.arguments = [self._blanks.pop() for _ in range(count)]
        self.latest = self.arguments[0]
        self.steps: list[Step] = []

    def stand_in(self, path: str, child: Any) -> Any:
        if not isinstance(child, nn.Module):
            raise Declined(f"it reads {path}")

        def call(_: object, *args: object, **kwargs: object) -> Tensor:
            if len(args) != 1 or kwargs:
                raise Declined(f"it passes {path} more than one argument")
            return self._record(args[0], Step("child", path))

        def refuse(*_: object) -> NoReturn:
            raise Declined(f"it looks inside {path}")

        methods = dict.fromkeys(("__getattribute__", "__setattr__", "__iter__"), refuse)
        return type("Child", (), {"__call__": call, **methods})()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        name, kwargs = name_of(func), kwargs or {}
        if func is torch.nn.functional.dropout:
            given = inspect.signature(func).bind(*args, **kwargs)
            given.apply_defaults()
            x, p, training, in_place = given.args
            if not in_place:
                return self._record(x, Step("dropout", p=float(p) if training else 0.0))
        if name == "gelu" and len(args) == 1 and kwargs.keys() <= {"approximate"}:
            return self._record(args[0], Step(roles.GELUS[kwargs.get("approximate", "none")]))
        if name == "add" and len(args) == 2 and not kwargs and func.__name__[-2:] != "d_":
            for x, other in (args, args[::-1]):
                for index, argument in enumerate(self.arguments):
                    if x is self.latest and other is argument and "iadd" not in func.__name__:
                        return self._record(x, Step("add", operand=index))
        raise Declined(f"it uses {name} other than as a plain block does")

    def _record(self, x: object, step: Step) -> Tensor:
        if x is not self.latest or not self._blanks:
            raise Declined("its steps do not form one short chain")
        self.steps.append(step)
        self.latest = self._blanks.pop()
        return self.latest
