"""The bound call, which launches kernels when nobody is watching, and the one cache."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normfuse import backends
from normfuse.ops import checks, dropout
from normfuse.ops.declaration import Launcher, Operands, Operation
from normfuse.runtime import out as destination
from normfuse.runtime.call import Call
from normfuse.runtime.private.calls import has_storage, observed
from normfuse.runtime.strides import as_dense_rows, as_rows
from normfuse.runtime.unrolling import define, each, listed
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


# `new` allocates each result like its argument: contiguous, or for the strided layout in its order.
_FORWARD = """
        new, y = empty_like, None
        if out is not None and writable(out, {layout!r}, {folded}):
            new, y = new_like, out
        if not ({contiguous}):
            (({operands}), y), new = call.with_rows(({operands}), y), new_like
        if y is None:
            y = {y}
        {others}
        launch({launched} get_num_threads())
"""
_FORWARD_ALONE = """
    def forward(train, seed, {operands} out=None):
        if train:
            {training}
            return {extras}
        {inference}
        return {outputs}
"""
_BACKWARD = """
    def backward({given}):
        new = empty_like
        if not ({contiguous}):  # a saved-tensor hook may change any strides
            ({given}), new = call.with_rows_for_backward(({given})), new_like
        {gradients}
        {launch}
        return {sources}
"""


class BoundCall(Call):
    """It raises, with nothing written or drawn, for an operand of the wrong shape or device."""

    def __init__(
        self, operation: Operation, backend: str, strict: bool, device: torch.device
    ) -> None:
        super().__init__(operation, backend, strict, Watcher.NOBODY, compiled=False)
        self.device, self._outputs = device, len(operation.outputs)
        described = enumerate(map(operation.describe, operation.names()))
        self._elements = [
            i for i, (per, dtype) in described if dtype and per in ("element", "table")
        ]
        self._folded, self._strided = operation.folds, operation.layout == "strided"
        self._arranges, self._drops = operation.arranges, operation.dropout_p > 0
        # The CPU's library checks what it is given, but by then a seed is drawn or a shape folded.
        self._fits = self._checker() if backend != "cpu" or self._drops or self._folded else None
        self._launchers: dict[Hashable, Launcher] = {}
        self._backwards: dict[Hashable, Callable[..., Any]] = {}
        (training, scope), (inference, more) = map(self._forward_source, (True, False))
        source = _FORWARD_ALONE.format(
            operands=listed(operation.names()),
            training=training.replace("\n", "\n    "),
            extras=listed(operation.results(train=True)),
            inference=inference,
            outputs=listed(operation.outputs),
        )
        self.forward = define(source, scope | more)  # type: ignore[method-assign]

    def _instead(self, operation: Operation) -> Call:
        return bind(operation, self.backend, self.strict, self.device)

    # ---- Before the kernel

    def _prepares(self) -> str:
        """Operands that only need checking, and pass, are spared the call of `prepare`."""
        if self._arranges or self._drops or self._fits is None:
            return str(self._arranges or self._drops)
        return f"not fits({listed(self.operation.names())})"

    def prepare(self, operands: Operands, out: Tensor | None, seed: Tensor | None) -> Any:
        if out is not None:
            destination.check("normfuse", out, self.operation.OPERANDS, operands)
        if self._arranges:
            operands = self.operation.arrange(operands)
        if self._fits is not None and not self._fits(*operands):
            raise ValueError(
                f"normfuse: expected rows of {self.operation.columns} on {self.device}"
            )
        if out is not None and (out.shape != operands[0].shape or out.device != self.device):
            raise ValueError("normfuse: expected out to have the result's shape and device")
        return operands, dropout.draw_seed(self.device) if self._drops and seed is None else seed

    def _checker(self) -> Callable[..., bool]:
        """Whether the operands are dense, on the device, and of the right shapes."""
        operation = self.operation
        shapes = {"element": "shape", "column": "columns", "sample": "shape_of('sample', shape)"}
        input = operation.names()[0]
        tests = [f"columns_of(shape := {input}.shape) == columns"]
        if not self._folded:
            tests = [f"(shape := {input}.shape)[-1] == {operation.width}"]
        for name, per, _, broadcasts in operation.OPERANDS[1:]:
            if operation.dtype(name):
                tests += [] if broadcasts else [f"{name}.shape == {shapes[per]}"]
                tests += [f"spreads({name}.shape, shape)"] if per == "table" else []
                tests += [f"{name}.is_cpu" if self.backend == "cpu" else f"{name}.device == device"]
        if self._drops:  # a sparse tensor raises later in any case
            tests += [
                f"{name}.layout is strided" for name in filter(operation.dtype, operation.names())
            ]
        scope = {name: getattr(operation, name) for name in ("columns", "columns_of", "shape_of")}
        scope |= {"spreads": checks.spreads, "device": self.device, "strided": torch.strided}
        return define(f"def fits({listed(operation.names())}): return {' and '.join(tests)}", scope)

    # ---- Forward

    def _forward_source(self, train: bool) -> tuple[str, dict[str, Any]]:
        operation, scope = self.operation, self._scope()
        results, launcher = operation.results(train), "train" if train else "infer"
        launched = [*filter(operation.dtype, (*operation.names(), "seed")), *results]
        scope[f"launch_{launcher}"] = self._launcher("forward", launched)
        elements = [operation.names()[index] for index in self._elements]
        source = _FORWARD.format(
            contiguous=each("{}.is_contiguous()", elements, " and "),
            operands=listed(operation.names()),
            layout=operation.layout,
            folded=self._folded,
            y=self._allocation("y", operation.names()[0], scope),
            others="; ".join(f"{n} = {self._allocation(n, 'y', scope)}" for n in results[1:]),
            launched=listed(launched),
        )
        return source.strip().replace("launch(", f"launch_{launcher}("), scope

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
        if not self._folded:
            return as_rows(tensor)
        batched = self.operation.layout in ("samples", "groups")  # which have two strides
        return tensor if batched and tensor.stride(-1) == 1 else tensor.contiguous()

    # ---- Backward

    def backward(
        self, incoming: Sequence[Any], saved: Sequence[Any], needs: tuple[bool, ...]
    ) -> Sequence[Tensor | None]:
        if is_dynamo_compiling() or is_grad_enabled() or observed() or not in_memory(incoming[0]):
            return super().backward(incoming, saved, needs)
        if self.differentiable > 1:
            for index, gradient in enumerate(incoming[1:], 1):
                if gradient is not None and (index >= self._outputs or not in_memory(gradient)):
                    return super().backward(incoming, saved, needs)
            incoming = incoming[: self._outputs]
        backward = self._backwards.get(needs) or self.backward_for(needs, incoming)
        gradients: Sequence[Tensor | None] = backward(*incoming, *saved)
        return gradients

    def backward_for(self, needs: tuple[bool, ...], incoming: Sequence[Any]) -> Callable[..., Any]:
        """Takes the outputs' gradients and what was saved, and gives each operand's gradient."""
        key = needs if self._outputs == 1 else (needs, *[t is None for t in incoming])
        if (found := self._backwards.get(key)) is None:
            found = self._backwards[key] = self._bind_backward(needs, incoming)
        return found

    def _bind_backward(self, needs: Sequence[bool], incoming: Sequence[Any]) -> Callable[..., Any]:
        operation, scope = self.operation, self._scope()
        computed, sources = operation.gradients(needs)
        pairs = zip(operation.outputs, incoming, strict=True)
        present = ["d" + name for name, gradient in pairs if gradient is not None]
        present += filter(operation.dtype, operation.saves)
        if computed:
            scope["launch"] = self._launcher("backward", [*present, *computed])
        source = _BACKWARD.format(
            given=listed(self._backward_names()),
            contiguous=each("{}.is_contiguous()", present, " and "),
            gradients="; ".join(f"{n} = {self._allocation(n, 'dy', scope)}" for n in computed),
            launch=f"launch({listed([*present, *computed])} get_num_threads())" * bool(computed),
            sources=listed(map(str, sources)),
        )
        return define(source, scope)

    def with_rows_for_backward(self, tensors: Sequence[Any]) -> list[Tensor | None]:
        def readable(name: str, tensor: Tensor) -> Tensor:
            per = self.operation.describe(name)[0]
            return self._readable(tensor) if per in ("element", "table") else tensor.contiguous()

        pairs = zip(self._backward_names(), tensors, strict=True)
        return [None if tensor is None else readable(name, tensor) for name, tensor in pairs]

    def _backward_names(self) -> tuple[str, ...]:
        return (*("d" + name for name in self.operation.outputs), *self.operation.saves)

    # ---- Both

    def _scope(self) -> dict[str, Any]:
        scope = {
            "call": self,
            "operation": self.operation,
            "new_like": empty_like if self._strided else _contiguous_like,
        }
        scope |= {"writable": destination.writable, "fits": self._fits}
        return scope | {"empty_like": empty_like, "get_num_threads": torch.get_num_threads}

    def _launcher(self, direction: str, names: Sequence[str]) -> Launcher:
        if (key := tuple(names)) not in self._launchers:
            binder = functools.partial(backends.bind, self.backend, self.device, self.strict)
            self._launchers[key] = self.operation.bind(binder, direction, [*names, "threads"])
        return self._launchers[key]

    def _allocation(self, name: str, like: str, scope: dict[str, Any]) -> str:
        """An expression that allocates the named tensor. `like` has the input's shape."""
        operation = self.operation
        per, dtype = operation.describe(name)
        if per == "element":
            alike = dtype == operation.dtype(like)
            scope[f"{name}_dtype"] = dtype
            return f"new({like})" if alike else f"new({like}, dtype={name}_dtype)"
        if per == "column" and self.backend == "cpu":
            scope[f"like_{name}"] = torch.empty(operation.columns, dtype=dtype, device=self.device)
            return f"empty_like(like_{name})"
        # This is quicker than naming a dtype and a device. It owns no memory, which matters when a
        # call is first bound inside a CUDA graph's pool.
        scope[f"new_{name}"] = torch.empty(0, dtype=dtype, device=self.device).new_empty
        if per == "column":
            return f"new_{name}({listed(map(str, operation.columns))})"
        if per == "row" and operation.width:
            return f"new_{name}({like}.numel() // {operation.width} * {operation.planes})"
        return f"new_{name}(operation.shape_of({per!r}, {like}.shape))"


def _contiguous_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def in_memory(gradient: Any) -> bool:
    """Whether a gradient's values are simply the bytes at its address. Lazy zeros have none."""
    return (
        type(gradient) is Tensor
        and has_storage(gradient)
        and (gradient.data_ptr() != 0 or gradient.numel() == 0)
        and not gradient.is_neg()
    )
