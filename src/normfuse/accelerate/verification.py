"""An accelerated model against its own original forwards, on the user's input."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate import hf_layers, swap, walk
from normfuse.accelerate.probing import noise

# The relative L2 difference that rounding explains in a deep model, in the type's spacings.
_ROUNDINGS = {4: 1000, 2: 12}  # by the type's bytes
_GRADIENT_FACTOR = 4


class Verification(NamedTuple):
    """The largest relative L2 difference of any output, and of any gradient."""

    output_error: float
    gradient_error: float
    outputs: int  # how many tensors were compared
    gradients: int


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Run `model(*args, **kwargs)` accelerated and as it was; compare outputs and gradients.

    Raises AssertionError if they differ by more than rounding. Both runs are in eval mode, because
    dropout masks differ. The model is left as it is; if it is not accelerated, what is checked is
    `accelerate(model)`.
    """
    modes = {module: module.training for module in walk.checked("verify", model).modules()}
    try:
        with walk.rolled_back(model, always=True):
            if not any(map(swap.kinds_of, modes)):
                walk.accelerate(model)
            model.eval()
            fused = _run(model, args, kwargs)
            for module in modes:
                if "unpad" in vars(module).pop(swap.MARK, ()):
                    vars(module)[swap.MARK] = (hf_layers.ZEROS_ONLY,)
            stock = _run(model, args, kwargs)
    finally:
        for module, training in modes.items():
            module.training = training

    dtypes = {tensor.dtype for group in stock for tensor in group.values()}
    dtypes |= {p.dtype for p in model.parameters() if p.is_floating_point()}
    for device in {tensor.device.type for tensor in stock[0].values()} - {"meta"}:
        dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
    allowed = max(torch.finfo(t).eps * _ROUNDINGS.get(t.itemsize, 1000) for t in dtypes)
    errors = (
        _worst("output", fused[0], stock[0], allowed),
        _worst("the gradient of ", fused[1], stock[1], allowed * _GRADIENT_FACTOR),
    )
    return Verification(*errors, len(stock[0]), len(stock[1]))


def _run(model: nn.Module, args: Any, kwargs: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Outputs and gradients by name. Arguments are copied, since a run may fill a cache."""
    arguments = _tensors([*args, kwargs], "argument")
    leaves = {
        name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in arguments.items()
    }
    args, kwargs = copy.deepcopy((args, kwargs), {id(arguments[n]): t for n, t in leaves.items()})
    devices = list({p.device for p in model.parameters() if p.is_cuda})
    with torch.random.fork_rng(devices), torch.enable_grad():
        outputs = _tensors(model(*args, **kwargs), "")
        if not outputs:
            raise ValueError("verify: the model returned no floating-point tensor to compare")
        leaves = {n: t for n, t in (*model.named_parameters(), *leaves.items()) if t.requires_grad}
        terms = [(t * noise(*t.shape).to(t)).sum() for t in outputs.values() if t.requires_grad]
        grads = (
            torch.autograd.grad(terms, list(leaves.values()), materialize_grads=True)
            if terms and leaves
            else ()
        )
    return {n: t.detach() for n, t in outputs.items()}, dict(zip(leaves, grads, strict=False))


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
