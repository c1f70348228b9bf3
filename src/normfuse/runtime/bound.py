"""The bound call, which launches kernels when nobody is watching, and the one cache."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from normfuse import backends
from normfuse.ops import dropout
from normfuse.ops.declaration import Launcher, Operands, Operation
from normfuse.runtime import autograd, unrolling
from normfuse.runtime import out as destination
from normfuse.runtime.call import MOST_SMALL, Call, Results
from normfuse.runtime.private.calls import WATCHING, has_storage
from normfuse.runtime.strides import as_dense_rows, as_rows
from normfuse.runtime.watchers import Watcher

# Under the route's keys, and under each call's operation, back end and device.
cache: dict[Hashable, "BoundCall"] = {}
_MOST_CACHED = 4096


def bind(operation: Operation, backend: str, strict: bool, device: torch.device) -> "BoundCall":
    key = (operation, backend, strict, device)
    return cache.get(key) or remember(key, BoundCall(operation, backend, strict, device))


def remember(key: Hashable, call: "BoundCall") -> "BoundCall":
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cache[key] = call
    return call


class BoundCall(Call):
    """It raises, with nothing written or drawn, for an operand of the wrong shape or device.

    That is, among the calls with its route's key: the operation's KEY tells the rest apart.
    `run`, `forward` and `backward` are written out for the operation, in unrolling.py.
    """

    def __init__(
        self, operation: Operation, backend: str, strict: bool, device: torch.device
    ) -> None:
        super().__init__(operation, backend, strict, Watcher.NOBODY, compiled=False)
        self.device, self._outputs = device, len(operation.outputs)
        described = enumerate(map(operation.describe, operation.names()))
        self._elements = [
            i for i, (per, dtype) in described if dtype and per in ("element", "table")
        ]
        self.elements = [operation.names()[index] for index in self._elements]
        self.backward_names = (*("d" + name for name in operation.outputs), *operation.saves)
        self._folded, self._strided = operation.folds, operation.layout == "strided"
        self._arranges, self._drops = operation.arranges, operation.dropout_p > 0
        # The CPU's library checks what it is given, but by then a seed is drawn or a shape folded.
        self.checks = backend != "cpu" or self._drops or self._folded
        self._fits = unrolling.fits(self) if self.checks else None
        self._launchers: dict[Hashable, Launcher] = {}
        self._backwards: dict[Hashable, Callable[..., Any]] = {}
        launch, self._infer = (
            self.launcher("forward", unrolling.launched(operation, train))
            for train in (True, False)
        )
        self.forward = unrolling.forward(self, infer=self._infer, launch=launch)  # type: ignore[method-assign]
        self.backward = unrolling.backward(  # type: ignore[method-assign]
            self,
            by_steps=Call.backward,
            bound=self._backwards,
            in_memory=in_memory,
            watching=WATCHING,
        )

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        return unrolling.run(
            self,
            by_steps=Call.run,
            apply=autograd.apply,
            infer=self._infer,
            small=self.small(),
            most_small=MOST_SMALL,
        )

    def _instead(self, operation: Operation) -> Call:
        return bind(operation, self.backend, self.strict, self.device)

    # ---- Before the kernel

    def prepare(self, operands: Operands, out: Tensor | None, seed: Tensor | None) -> Any:
        if out is not None:
            destination.check("normfuse", out, self.operation.OPERANDS, operands)
        if self._arranges:
            operands = self.operation.arrange(operands)
        if self._fits is not None and not self._fits(*operands):
            self.refuse()
        if out is not None and (out.shape != operands[0].shape or out.device != self.device):
            raise ValueError("normfuse: expected out to have the result's shape and device")
        return operands, dropout.draw_seed(self.device) if self._drops and seed is None else seed

    def refuse(self) -> NoReturn:
        raise ValueError(f"normfuse: expected rows of {self.operation.columns} on {self.device}")

    # ---- Forward

    def infer(self, operands: Operands, out: Tensor | None, seed: Tensor | None) -> Results:
        if out is not None and not destination.writable(out, self.operation.layout, self._folded):
            out = None
        return self.forward(False, seed, *operands, out)

    def with_rows(self, operands: Operands, y: Tensor | None) -> tuple[Operands, Tensor | None]:
        """Operands that the kernels can read, and any place for y."""
        for index in self._elements:
            if not operands[index].is_contiguous():
                rows = self._readable(operands[index])
                alike = index == 0 and self.operation.describe("y") == ("element", rows.dtype)
                if y is None and alike and rows is not operands[0] and rows.is_contiguous():
                    y = rows  # a copy of the input, which is normalised in place
                operands = (*operands[:index], rows, *operands[index + 1 :])
        return operands, y

    def _readable(self, tensor: Tensor) -> Tensor:
        if self._strided:
            return as_dense_rows(tensor)
        copy = backends.module("cpu").contiguous if self.backend == "cpu" else Tensor.contiguous
        if not self._folded:
            return as_rows(tensor, copy)
        batched = self.operation.layout in ("samples", "groups")  # which have two strides
        return tensor if batched and tensor.stride(-1) == 1 else copy(tensor)

    # ---- Backward

    def backward_for(self, needs: tuple[bool, ...], incoming: Sequence[Any]) -> Callable[..., Any]:
        """Takes the outputs' gradients and what was saved, and gives each operand's gradient."""
        key = needs if self._outputs == 1 else (needs, *[t is None for t in incoming])
        if (found := self._backwards.get(key)) is None:
            found = self._backwards[key] = self._bind_backward(needs, incoming)
        return found

    def _bind_backward(self, needs: Sequence[bool], incoming: Sequence[Any]) -> Callable[..., Any]:
        operation = self.operation
        computed = operation.gradients(needs).computed
        pairs = zip(operation.outputs, incoming, strict=True)
        present = ["d" + name for name, gradient in pairs if gradient is not None]
        present += filter(operation.dtype, operation.saves)
        launch = self.launcher("backward", [*present, *computed]) if computed else lambda *_: None
        return unrolling.gradients(self, needs=needs, present=present, launch=launch)

    def with_rows_for_backward(self, tensors: Sequence[Any]) -> list[Tensor | None]:
        def readable(name: str, tensor: Tensor) -> Tensor:
            per = self.operation.describe(name)[0]
            return self._readable(tensor) if per in ("element", "table") else tensor.contiguous()

        pairs = zip(self.backward_names, tensors, strict=True)
        return [None if tensor is None else readable(name, tensor) for name, tensor in pairs]

    # ---- Both

    def launcher(self, direction: str, names: Sequence[str]) -> Launcher:
        if (key := tuple(names)) not in self._launchers:
            binder = functools.partial(backends.bind, self.backend, self.device, self.strict)
            self._launchers[key] = self.operation.bind(binder, direction, [*names, "threads"])
        return self._launchers[key]


def in_memory(gradient: Any) -> bool:
    """Whether a gradient's values are simply the bytes at its address. Lazy zeros have none."""
    return (
        type(gradient) is Tensor
        and has_storage(gradient)
        and (gradient.data_ptr() != 0 or gradient.numel() == 0)
        and not gradient.is_neg()
    )
