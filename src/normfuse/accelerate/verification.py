"""An accelerated model against its own original forwards, on the user's input."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate import hf_layers, reporting, swap, walk
from normfuse.accelerate.probing import noise

# The relative L2 difference that rounding explains in a deep model, in the type's spacings.
_ROUNDINGS = {4: 1000, 2: 12}  # by the type's bytes
_GRADIENT_FACTOR = 4


class _Figures(NamedTuple):
    output_error: float
    gradient_error: float
    outputs: int  # how many tensors were compared
    gradients: int


class Verification(_Figures):
    """The largest relative L2 difference of any output, and of any gradient.

    `not_run` has the module's name and the kind for all fused code that the input did not reach.
    """

    not_run: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        counts = Counter((reporting.pattern(name), kind) for name, kind in self.not_run)
        lines = [f"not run: {kind} in {name} ({count})" for (name, kind), count in counts.items()]
        return "\n".join([super().__repr__(), *lines])


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Run `model(*args, **kwargs)` accelerated and as it was; compare outputs and gradients.

    Raises AssertionError if they differ by more than rounding. The model runs in eval mode, and is
    fused at any size. If it has dropout, it runs once more on training's kernels, dropping nothing.
    The model is left as it is; if it is not accelerated, what is checked is `accelerate(model)`.
    """
    modes = {module: module.training for module in walk.checked("verify", model).modules()}
    try:
        with walk.rolled_back(model, always=True):
            if not any(map(swap.kinds_of, modes)):
                walk.accelerate(model)
            entries = reporting.report(model)
            marks = {m: swap.Verified(kinds) for m in modes if (kinds := swap.kinds_of(m))}
            model.eval()
            for module, mark in marks.items():
                del vars(module)[swap.MARK]
                if "unpad" in mark and swap.handler_of(module) == "hf_layer":
                    vars(module)[swap.MARK] = (hf_layers.ZEROS_ONLY,)
            stock = _run(model, args, kwargs)

            for module, mark in marks.items():
                vars(module)[swap.MARK] = mark
            errors = [_compared(model, _run(model, args, kwargs), stock)]
            dropping = [mark for mark in marks.values() if mark.has_dropout]
            # Each mask takes a seed, which would shift the model's own random numbers.
            if dropping and not stock.is_random:
                for mark in dropping:
                    mark.with_dropout = True
                errors.append(_compared(model, _run(model, args, kwargs), stock))
    finally:
        for module, training in modes.items():
            module.training = training

    output_error, gradient_error = map(max, zip(*errors, strict=True))
    result = Verification(output_error, gradient_error, len(stock.outputs), len(stock.gradients))
    named = {name: marks[module] for name, module in model.named_modules() if module in marks}
    fused = [(e.name, e.kind) for e in entries if e.kind in named.get(e.name, ())]
    result.not_run = (
        *((name, kind) for name, kind in fused if kind not in named[name].ran),
        *((name, "dropout") for name, m in named.items() if m.has_dropout and not m.with_dropout),
    )
    return result


class _Run(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    is_random: bool  # whether it drew random numbers


def _compared(model: nn.Module, fused: _Run, stock: _Run) -> tuple[float, float]:
    dtypes = {tensor.dtype for group in stock[:2] for tensor in group.values()}
    dtypes |= {p.dtype for p in model.parameters() if p.is_floating_point()}
    for device in {tensor.device.type for tensor in stock.outputs.values()} - {"meta"}:
        dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
    allowed = max(torch.finfo(t).eps * _ROUNDINGS.get(t.itemsize, 1000) for t in dtypes)
    return (
        _worst("output", fused.outputs, stock.outputs, allowed),
        _worst("the gradient of ", fused.gradients, stock.gradients, allowed * _GRADIENT_FACTOR),
    )


def _run(model: nn.Module, args: Any, kwargs: Any) -> _Run:
    """Outputs and gradients by name. Arguments are copied, since a run may fill a cache."""
    arguments = _tensors([*args, kwargs], "argument")
    leaves = {
        name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in arguments.items()
    }
    args, kwargs = copy.deepcopy((args, kwargs), {id(arguments[n]): t for n, t in leaves.items()})
    devices = list({p.device for p in model.parameters() if p.is_cuda})
    with torch.random.fork_rng(devices), torch.enable_grad():
        before = _random_states(devices)
        outputs = _tensors(model(*args, **kwargs), "")
        is_random = not all(map(torch.equal, before, _random_states(devices)))
        if not outputs:
            raise ValueError("verify: the model returned no floating-point tensor to compare")
        leaves = {n: t for n, t in (*model.named_parameters(), *leaves.items()) if t.requires_grad}
        terms = [(t * noise(*t.shape).to(t)).sum() for t in outputs.values() if t.requires_grad]
        grads = (
            torch.autograd.grad(terms, list(leaves.values()), materialize_grads=True)
            if terms and leaves
            else ()
        )
    outputs = {name: tensor.detach() for name, tensor in outputs.items()}
    return _Run(outputs, dict(zip(leaves, grads, strict=False)), is_random)


def _random_states(devices: list[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


def _tensors(value: object, name: str) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {name: value} if value.is_floating_point() else {}
    if isinstance(value, (tuple, list)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {}
    parts = (_tensors(each, f"{name}[{key!r}]") for key, each in value.items())
    return {key: tensor for part in parts for key, tensor in part.items()}


def _worst(
    what: str, fused: Mapping[str, Tensor], stock: Mapping[str, Tensor], allowed: float
) -> float:
    def size(tensor: Tensor) -> float:
        return float(tensor.double().nan_to_num(0, 0, 0).norm())

    # Some gradients, such as a key bias's, are zero but for rounding. They are judged by the rest.
    floor = 0.0 if what == "output" else max(map(size, stock.values()), default=0) / 100
    worst = 0.0
    for name, expected in stock.items():
        got, error = fused.get(name), math.inf
        if got is not None and (got.shape, got.dtype) == (expected.shape, expected.dtype):
            if torch.equal(got.isfinite(), expected.isfinite()):
                difference = size(got.double() - expected.double())
                error = difference and difference / max(size(expected), floor, math.ulp(0))
        if error > allowed:
            raise AssertionError(
                f"verify: {what}{name} differs by {error:.1e}, expected at most {allowed:.1e}"
            )
        worst = max(worst, error)
    return worst
