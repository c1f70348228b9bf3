"""Holding a run to stock's values at each module's boundary, so that rounding cannot build up.

In bfloat16, two right runs of a deep model differ by a third in the end. A pool, a router or a
quantiser makes a large difference out of a tiny one, too. So each tensor that passes a boundary is
compared with stock's, and is then given stock's value. What is left is one module's own error.

A gradient is compared too, and then replaced by white noise. A real one can nearly cancel in a
parameter's gradient, which is then mostly rounding and could hide an error.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate import marks
from normfuse.accelerate.comparing.trials import Runner, tensors_in
from normfuse.accelerate.probe.running import noise
from normfuse.runtime import strides
from normfuse.runtime.private.modules import Bystander

_WHITE_SEED = 1000  # apart from those of the jitter
_BIAS_WEIGHT = 2


class Pin(NamedTuple):
    module: str
    call: int  # which of the module's calls
    way: str  # "enters" or "leaves"
    path: str  # to the tensor, among the arguments or the results
    is_gradient: bool = False


# Takes a tensor that has reached a pin, and gives any values to put in its place.
Visitor = Callable[[Pin, Tensor], Tensor | None]


class Pins:
    """Stock's values, on the CPU, at each pin that both runs pass alike and that fusing affects.

    So weights, masks and positions have no pins, and are never written to.
    """

    def __init__(self, model: nn.Module, stock: Runner, fused: Runner, drops: bool) -> None:
        """`drops` says whether the fused run has dropout kernels, which drop nothing."""
        seen: dict[Pin, tuple[object, float]] = {}
        values: dict[Pin, Tensor] = {}

        def note(pin: Pin, tensor: Tensor) -> None:
            seen[pin] = (tensor.shape, tensor.dtype), _checksum(tensor)

        def called_alike(pin: Pin) -> bool:
            return ours[pin.module] == theirs[pin.module]

        def keep(pin: Pin, tensor: Tensor) -> Tensor | None:
            form, checksum = seen.get(pin, (None, None))
            # In eval, stock's dropout returns its very input, whose other uses add to the gradient.
            unlike = drops and pin.is_gradient and pin.way == "enters"
            if unlike or form != (tensor.shape, tensor.dtype):
                return None
            if called_alike(pin) if pin.is_gradient else checksum != _checksum(tensor):
                values[pin] = tensor.to("cpu", copy=True)
            return _white(tensor) if pin.is_gradient and pin in values else None

        with _visited(model, note) as ours:
            fused()
        with _visited(model, keep) as theirs:
            self.expected = stock()
        self._model = model
        self._fused_away = {
            name for name in theirs.keys() - ours.keys() if _may_differ(model, name)
        }
        self.values = {pin: value for pin, value in values.items() if called_alike(pin)}

    @contextmanager
    def held(
        self, compare: Callable[[Pin, Tensor, Tensor], None], jitter: float = 0.0, seed: int = 0
    ) -> Iterator[None]:
        """Each pinned tensor is compared with stock's, and then replaced.

        A `jitter` shows what rounding does to stock: it moves each module's results by that share.
        """

        def visit(pin: Pin, tensor: Tensor) -> Tensor | None:
            module, leaves = self._model.get_submodule(pin.module), pin.way == "leaves"
            if pin in self.values and self.values[pin].shape == tensor.shape:
                compare(pin, tensor, value := self.values[pin].to(tensor.device))
                value = _white(value) if pin.is_gradient else value
                # torch's attention calls no child, whose results could be moved.
                moves = leaves or pin.is_gradient or isinstance(module, nn.MultiheadAttention)
                return _moved(value, value, jitter, seed) if moves else value
            if not (jitter and leaves and pin.module in self._fused_away):
                return None
            size = tensor.abs()
            if isinstance(module, nn.Linear) and module.bias is not None and not pin.is_gradient:
                # A kernel adds it to a rounded product, which can tip a ReLU either way.
                size = torch.maximum(size, _BIAS_WEIGHT * module.bias.detach().abs())
            return _moved(tensor, size, jitter, seed)

        with _visited(self._model, visit):
            yield


def _may_differ(model: nn.Module, name: str) -> bool:
    """Whether a fused child's result can be rounded otherwise before it is used.

    A linear layer's is stock's own product, unless a kernel takes its bias or attention follows.
    """
    child, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    attends = not {"rotary", "attention"}.isdisjoint(marks.mark_of(parent))
    return attends or not isinstance(child, nn.Linear) or child.bias is not None


def _white(like: Tensor) -> Tensor:
    return noise(*like.shape, seed=_WHITE_SEED).to(like)


def _moved(value: Tensor, size: Tensor, jitter: float, seed: int) -> Tensor:
    if not jitter:
        return value
    moved = (value + size * jitter * noise(*value.shape, seed=seed).to(value.device)).to(value)
    return torch.where(moved.isfinite(), moved, value)


def _checksum(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).double().sum())


@contextmanager
def _visited(model: nn.Module, visitor: Visitor) -> Iterator[Counter[str]]:
    """Gives the number of each module's calls."""
    with ExitStack() as handles:
        watch = _Watch(visitor, handles)
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                before, after = (Bystander(f, name) for f in (watch.before, watch.after))
                handles.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                handles.enter_context(module.register_forward_hook(after, with_kwargs=True))
        yield watch.calls


class _Watch:
    def __init__(self, visitor: Visitor, handles: ExitStack) -> None:
        self._visitor, self._handles = visitor, handles
        self.calls = Counter[str]()
        self._in_backward = False  # where a checkpoint calls modules again

    def before(self, name: str, module: nn.Module, args: object, kwargs: object) -> None:
        if not (torch.compiler.is_compiling() or self._in_backward):
            self.calls[name] += 1
            self._pass(name, "enters", tensors_in((args, kwargs), ""))

    def after(
        self, name: str, module: nn.Module, args: object, kwargs: object, result: object
    ) -> None:
        if not (torch.compiler.is_compiling() or self._in_backward):
            given = set(map(id, tensors_in((args, kwargs), "").values()))
            made = {path: t for path, t in tensors_in(result, "").items() if id(t) not in given}
            self._pass(name, "leaves", made)

    def _pass(self, name: str, way: str, tensors: dict[str, Tensor]) -> None:
        for path, tensor in tensors.items():
            if not _is_plain(tensor):
                continue
            new = self._visitor(pin := Pin(name, self.calls[name], way, path), tensor.data)
            # In place and unseen by autograd, because some rules know a tensor by its identity.
            if new is not None and not strides.overlaps_itself(tensor):
                tensor.data.copy_(new)
            if tensor.grad_fn is not None:
                hook = functools.partial(self._gradient, pin._replace(is_gradient=True))
                self._handles.enter_context(tensor.register_hook(hook))

    def _gradient(self, pin: Pin, gradient: Tensor | None) -> Tensor | None:
        self._in_backward = True
        if gradient is None or not _is_plain(gradient):
            return None
        new = self._visitor(pin, gradient)
        return None if new is None else torch.empty_like(gradient).copy_(new)


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.itemsize > 1 and not (tensor.is_meta or tensor.is_inference())
