"""One run of a model for `verify`: its outputs and gradients, fused or as stock."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from normfuse.accelerate import marks, walk
from normfuse.accelerate.integrations import hf_layers
from normfuse.accelerate.probe.running import noise
from normfuse.runtime.private.calls import UnobservingMode

_HALVES = (torch.bfloat16, torch.float16)
_GROUP_NORMS = (F.group_norm, torch.group_norm)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, F.scaled_dot_product_attention)
_WIDENED = (*_GROUP_NORMS, F.layer_norm, torch.layer_norm, *_SOFTMAXES)


class Trial(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    is_random: bool  # whether it drew random numbers


Runner = Callable[[], Trial]


def run(model: nn.Module, args: Any, kwargs: Any) -> Trial:
    """Arguments are copied, since a run may fill a cache."""
    arguments = tensors_in([*args, kwargs], "argument")
    leaves = {
        name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in arguments.items()
    }
    args, kwargs = copy.deepcopy((args, kwargs), {id(arguments[n]): t for n, t in leaves.items()})
    devices = list({p.device for p in model.parameters() if p.is_cuda})
    with torch.random.fork_rng(devices), torch.enable_grad(), _Steadied():
        before = _random_states(devices)
        outputs = tensors_in(model(*args, **kwargs), "")
        is_random = not all(map(torch.equal, before, _random_states(devices)))
        if not outputs:
            raise ValueError("verify: the model returned no floating-point tensor to compare")
        leaves = {n: t for n, t in (*model.named_parameters(), *leaves.items()) if t.requires_grad}
        gradients = _gradients([t for t in outputs.values() if t.requires_grad], leaves)
    outputs = {name: tensor.detach() for name, tensor in outputs.items()}
    return Trial(outputs, gradients, is_random)


@contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    """Every module has its true class, which a forward may ask about. `unpad`'s zeros remain."""
    with walk.rolled_back(model, always=True), ExitStack() as hooks:
        for module in model.modules():
            if marks.handler_of(module) == "hf_layer" and "unpad" in marks.mark_of(module):
                zeros = hf_layers.with_zeros
                hooks.enter_context(
                    module.register_forward_hook(zeros, prepend=True, with_kwargs=True)
                )
        walk.restore(model)
        yield


def tensors_in(value: object, name: str) -> dict[str, Tensor]:
    """The floating-point ones, each under the indices that lead to it."""
    if isinstance(value, Tensor):
        return {name: value} if value.is_floating_point() else {}
    if isinstance(value, (tuple, list)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {}
    parts = (tensors_in(each, f"{name}[{key!r}]") for key, each in value.items())
    return {key: tensor for part in parts for key, tensor in part.items()}


def _gradients(outputs: list[Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    if not (outputs and leaves):
        return {}
    terms = [(t * noise(*t.shape).to(t)).sum() for t in outputs]
    # Given tensors, torch would lift `_Steadied`, which a checkpoint's recomputation needs too.
    roots, ends = ([get_gradient_edge(t) for t in each] for each in (terms, leaves.values()))
    found = torch.autograd.grad(roots, ends, [*map(torch.ones_like, terms)], allow_unused=True)
    pairs = zip(leaves.items(), found, strict=True)
    return {name: torch.zeros_like(leaf) if grad is None else grad for (name, leaf), grad in pairs}


def _random_states(devices: list[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


class _Steadied(UnobservingMode):
    """Keeps two faults of torch's own out of the comparison.

    In a half type, the gradients of its norms and attention can be several percent off, so those
    run in float32. And on the CPU, GroupNorm's backward crashes for channels-last input that needs
    no gradient.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func not in _WIDENED or not (args or "input" in kwargs):
            return func(*args, **kwargs)
        x, args = args[0] if args else kwargs.pop("input"), args[1:]
        crashes = func in _GROUP_NORMS and x.is_cpu and not x.is_contiguous()
        if not crashes and x.dtype not in _HALVES:
            return func(x, *args, **kwargs)
        with torch.no_grad():
            like = func(x, *args, **kwargs)

        def widened(value: object) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            rounds = func is F.scaled_dot_product_attention  # as autocast does to its mask
            value = value.to(like.dtype) if rounds else value
            return value.float() if value.dtype in _HALVES else value

        with torch.autocast(x.device.type, enabled=False):
            wide = {name: widened(value) for name, value in kwargs.items()}
            y = func(widened(x.contiguous()), *map(widened, args), **wide)
        return torch.empty_like(like).copy_(y)
