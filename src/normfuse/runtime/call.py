"""A validated call on a back end: the steps around its kernels, which are the same for every call.

`Call` itself reaches the kernels in a way that a watcher can see. `BoundCall` launches them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normfuse import backends
from normfuse.ops import dropout, reference
from normfuse.ops.declaration import Operands, Operation
from normfuse.runtime import autograd, schemas, strides
from normfuse.runtime.private.calls import increment_version
from normfuse.runtime.watchers import PLAIN, Watcher, watcher_of

Results = tuple[Tensor, ...]

# Up to this many elements, the CPU works statistics out again sooner than torch allocates them.
MOST_SMALL = 1 << 17


class Call:
    def __init__(
        self, operation: Operation, backend: str, strict: bool, watcher: Watcher, compiled: bool
    ) -> None:
        """With `strict`, a kernel that fails raises. With `compiled`, the tensors may be fake."""
        self.operation, self.backend, self.strict = operation, backend, strict
        self._watcher, self._compiled = watcher, compiled
        # A GPU cannot look at the weight without waiting for it.
        self.inspects = backend == "cpu" and "y" in operation.saves
        self._recoverable: Callable[..., bool] | None = None
        everything = (*operation.names(), "seed", *operation.results(train=True))
        self.pick_saved = picker(everything, operation.saves)
        self.differentiable = len(operation.outputs) + len(operation.tracked)

    def run(self, *arguments: Any) -> Any:
        """Takes the operands, `out` and any seed, and gives what the public function returns."""
        operation, operands, (out, seed) = self.operation, arguments[:-2], arguments[-2:]
        if is_grad_enabled() and operation.quantizes and _trains(operands):
            raise RuntimeError("normfuse: a quantised result cannot give a gradient")
        operands, seed = self.prepare(operands, out, seed)
        if not (is_grad_enabled() and _trains(operands)):
            return finish(operation, self.infer(operands, out, seed), out)
        call, operands = self.for_training(operands, out)
        if out is None and (small := self.small()) and operands[0].numel() <= MOST_SMALL:
            call = small
        return finish(operation, autograd.apply(call, seed, *operands), out)

    def small(self) -> "Call | None":
        """The call that trains on a small input, if there is another for that."""
        if self.backend != "cpu" or self.inspects or self.operation.quantizes:
            return None
        operation = self.operation.without_stats()
        return None if operation is None else self._instead(operation)

    def infer(self, operands: Operands, out: Tensor | None, seed: Tensor | None) -> Results:
        """The outputs. y is `out` if a kernel could fill that."""
        return self.forward(False, seed, *operands)

    def prepare(self, operands: Operands, out: Tensor | None, seed: Tensor | None) -> Any:
        if seed is None and self.operation.dropout_p > 0:
            seed = dropout.draw_seed(operands[0].device)
        return self.operation.arrange(operands), seed

    def for_training(self, operands: Operands, out: Tensor | None) -> tuple["Call", Operands]:
        """A call and operands whose saved tensors will serve backward."""
        call = self
        if self.inspects and not self._y_determines_n(operands):
            call = self._instead(self.operation.without_save_output())
        if out is not None:
            operands = spared(self.operation, operands, None if self._watcher else out)
        return call, operands

    def _y_determines_n(self, operands: Operands) -> bool:
        if self._recoverable is None:
            self._pick_parameters = picker(self.operation.names(), ("weight", "bias"))
            self._recoverable = backends.module(self.backend).recoverable(self.operation)
        weight, bias = self._pick_parameters(operands)
        plain = (weight is None or type(weight) in PLAIN) and (bias is None or type(bias) in PLAIN)
        return plain and self._recoverable(weight, bias)

    def _instead(self, operation: Operation) -> "Call":
        return Call(operation, self.backend, self.strict, self._watcher, self._compiled)

    def forward(self, train: bool, seed: Tensor | None, *operands: Any) -> Results:
        """The operation's results."""
        operation = self.operation
        if self._watcher == Watcher.MODE:
            return tuple(by_reference(operation, operands, seed, train))
        forward = schemas.operator(operation, "_forward")
        settings = schemas.settings(operation, self.backend, self.strict)
        return tuple(forward(*operands, seed, train, *settings))

    def backward(
        self, incoming: Sequence[Any], saved: Sequence[Any], needs: tuple[bool, ...]
    ) -> Sequence[Tensor | None]:
        """A gradient or None for each operand, from those of the outputs and tracked extras."""
        operation = self.operation
        count = len(operation.outputs)
        kernel = incoming[0] is not None and not is_grad_enabled()
        for gradient in incoming[count:]:
            kernel = kernel and gradient is None
        if kernel and not self._compiled and not is_dynamo_compiling():
            kernel = watcher_of((*incoming, *saved))[0] <= Watcher.OBSERVER
        if kernel:
            computed, sources = operation.gradients(needs)
            backward = schemas.operator(operation, "_backward")
            settings = schemas.settings(operation, self.backend, self.strict)
            found = (
                backward([*incoming[:count], *saved], list(needs), *settings) if computed else []
            )
            named = {"dy": incoming[0], **dict(zip(computed, found, strict=True))}
            return [None if name is None else named[name] for name in sources]
        names = ["d" + name for name in (*operation.outputs, *operation.tracked)]
        given = dict(zip((*names, *operation.saves), (*incoming, *saved), strict=True))
        pairs = zip(operation.names(), needs, strict=True)
        return reference.backward(
            operation, given, ["d" + n if need else None for n, need in pairs]
        )


def _trains(operands: Operands) -> bool:
    for tensor in operands:
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def by_reference(
    operation: Operation, operands: Operands, seed: Tensor | None, train: bool
) -> list[Tensor]:
    given = dict(zip((*operation.names(), "seed"), (*operands, seed), strict=True))
    return reference.forward(operation, given, operation.results(train))


def spared(operation: Operation, operands: Operands, out: Tensor | None) -> Operands:
    """With a copy of each operand that is saved and that filling `out` would change.

    None stands for any `out`, and for a reference, which may save the input too.
    """
    copies = list(operands)
    for index, (name, per, *_) in enumerate(operation.OPERANDS):
        saved = per == "element" and (name in operation.saves or (out is None and index == 0))
        if saved and (out is None or strides.overlap(out, operands[index])):
            copies[index] = operands[index].clone()
    return tuple(copies)


def finish(operation: Operation, results: Sequence[Tensor], out: Tensor | None) -> Any:
    y = results[0]
    if y is out:
        increment_version((y,))
    else:
        y = operation.restore(y) if out is None else out.copy_(y)
    if len(results) > 1 and (count := len(operation.outputs)) > 1:
        return (y, *results[1:count])
    return y


def picker(names: Sequence[str | None], picked: Sequence[str | None]) -> Callable[[Any], Any]:
    """From a tuple of tensors with these names, to a tuple of the picked ones."""
    places = [names.index(name) for name in picked]
    return operator.itemgetter(*places if len(places) > 1 else [slice(places[0], places[0] + 1)])
