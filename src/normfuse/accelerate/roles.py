"""What a child module does, for a parent that would do that work in its place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import probing, swap
from normfuse.accelerate.norms import CENTERS
from normfuse.accelerate.probing import ARITHMETIC, Audit, Declined, Memo, Spy
from normfuse.runtime.private.modules import attribute, is_hooked

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`
_BY_FORWARD: dict[Any, str] = {
    nn.Linear.forward: "linear",
    nn.Dropout.forward: "dropout",
    nn.Identity.forward: "identity",
    nn.ReLU.forward: "relu",
    **dict.fromkeys(CENTERS, "norm"),
}
_ALLOWED = (ARITHMETIC | {"gelu", "erf", "tanh", "sigmoid"}) - {"dtype", "device", "is_cuda"}
_PLAIN = (nn.Parameter, Tensor)

_gelus = Memo[str]()


def role(child: Any) -> str:
    """A value of `_BY_FORWARD` or of `GELUS`, or "other" for a module that has to be called.

    That is any with hooks, which is how LoRA, offloading, pruning and FSDP do their work.
    """
    kind = type(child)
    forward = vars(kind).get("_normfuse_original", kind).forward
    if kind.__call__ is not nn.Module.__call__ or is_hooked(child):
        return "other"
    if found := _BY_FORWARD.get(forward):
        if found == "linear":
            return found if type(attribute(child, "weight")) in _PLAIN else "other"
        return "other" if found == "norm" and len(child.normalized_shape) != 1 else found
    if forward is nn.GELU.forward:
        return GELUS.get(child.approximate, "other")
    if child._modules or child._parameters or forward.__module__.startswith("torch.nn."):
        return "other"
    found = _gelus.get(child, None, _probe_gelu)[0]
    return found if found in GELUS.values() else "other"


def dropout_p(child: Any) -> float:
    """Of a module whose role is "dropout"."""
    return float(child.p) if child.training else 0.0


def is_centered(norm: nn.Module) -> bool:
    return CENTERS[swap.original_class(norm).forward]


def _probe_gelu(module: nn.Module, call: None, spies: list[Spy]) -> str:
    def refuse(path: str, value: object) -> None:
        raise Declined(f"it reads {path}")

    spies.append(spy := Spy(module, refuse))
    x = (probing.noise(2, 3, 50) * torch.tensor([0.1, 2.0, 20.0])[:, None]).requires_grad_()
    with probing.unchanged(x), Audit(_ALLOWED):
        y = spy.forward(x)
    ones = torch.ones_like(x)
    theirs = (y, *probing.gradients(y, [x], ones))
    for approximate, name in GELUS.items():
        exact = F.gelu(x, approximate=approximate)
        ours = (exact, *probing.gradients(exact, [x], ones))
        if all(torch.allclose(a, b, 1e-6, 5e-6) for a, b in zip(theirs, ours, strict=True)):
            return name
    raise Declined("it is no GELU")
