"""A validated call on a back end: the steps around its kernels, which are the same for every call.

`Call` itself reaches the kernels in a way that a watcher can see. `BoundCall` launches them.
"""

import functools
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
from normfuse.runtime.unrolling import define, each, listed
from normfuse.runtime.watchers import PLAIN, Watcher, watcher_of

Results = tuple[Tensor, ...]

# Up to this many elements, the CPU works statistics out again sooner than torch allocates them.
_SMALL = 1 << 17
_NO_GRADIENT = "normfuse: a quantised result cannot give a gradient"


# The steps of every call. `forward` sets y and any other outputs.
_RUN = """
    def run({operands} out, seed):
        {refusal}
        if {prepares} or out is not None:
            ({operands}), seed = call.prepare(({operands}), out, seed)
        if is_grad_enabled() and ({trains}):
            if {inspects} or out is not None:
                chosen, ({operands}) = call.for_training(({operands}), out)
                results = apply(chosen, seed, {operands})
            else:
                results = apply({chosen}, seed, {operands})
            return finish(operation, results, out) if {finishes} or out is not None else results[0]
        {forward}
        return finish(operation, ({outputs}), out) if {finishes} or out is not None else y
"""


class Call:
    def __init__(
        self, operation: Operation, backend: str, strict: bool, watcher: Watcher, compiled: bool
    ) -> None:
        """With `strict`, a kernel that fails raises. With `compiled`, the tensors may be fake."""
        self.operation, self.backend, self.strict = operation, backend, strict
        self._watcher, self._compiled = watcher, compiled
        # A GPU cannot look at the weight without waiting for it.
        self._inspects = backend == "cpu" and "y" in operation.saves
        self._recoverable: Callable[..., bool] | None = None
        everything = (*operation.names(), "seed", *operation.results(train=True))
        self.pick_saved = picker(everything, operation.saves)
        self.differentiable = len(operation.outputs) + len(operation.tracked)

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        """Takes the operands, `out` and any seed, and gives what the public function returns."""
        operation = self.operation
        forward, scope = self._forward_source(train=False)
        if small := self.backend == "cpu" and not operation.quantizes and operation.without_stats():
            scope["small"] = self._instead(small)
        trains = each("{}.requires_grad", filter(operation.dtype, operation.names()), " or ")
        refusal = f"if is_grad_enabled() and ({trains}): raise RuntimeError({_NO_GRADIENT!r})"
        source = _RUN.format(
            refusal=refusal if operation.quantizes else "",
            operands=listed(operation.names()),
            prepares=self._prepares(),
            trains=trains,
            inspects=self._inspects,
            chosen=f"small if input.numel() <= {_SMALL} else call" if small else "call",
            forward=forward,
            outputs=listed(operation.outputs),
            finishes=operation.arranges or len(operation.outputs) > 1,
        )
        scope |= {"call": self, "operation": operation, "finish": finish, "apply": autograd.apply}
        return define(source, scope | {"is_grad_enabled": is_grad_enabled})

    def _forward_source(self, train: bool) -> tuple[str, dict[str, Any]]:
        """Statements that set each result, and the names that they use."""
        operands, results = listed(self.operation.names()), listed(self.operation.results(train))
        return f"{results} = call.forward({train}, seed, {operands})", {}

    def _prepares(self) -> str:
        """An expression for whether `prepare` has anything to do."""
        return str(self.operation.arranges or self.operation.dropout_p > 0)

    def prepare(self, operands: Operands, out: Tensor | None, seed: Tensor | None) -> Any:
        if seed is None and self.operation.dropout_p > 0:
            seed = dropout.draw_seed(operands[0].device)
        return self.operation.arrange(operands), seed

    def for_training(self, operands: Operands, out: Tensor | None) -> tuple["Call", Operands]:
        """A call and operands whose saved tensors will serve backward."""
        call = self
        if self._inspects and not self._y_determines_n(operands):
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
