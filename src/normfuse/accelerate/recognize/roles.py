"""What a child or a function does, for a site that would do that work in its place."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import swap
from normfuse.accelerate.probe import probing, stock
from normfuse.accelerate.probe.audit import ARITHMETIC, CASTS, Audit
from normfuse.accelerate.probe.probing import Declined
from normfuse.accelerate.probe.spying import Memo, Spy, refuse_tensors
from normfuse.runtime.private.modules import attribute, is_hooked, is_leaf, registered

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`
GATES = (*GELUS.values(), "silu", "sigmoid")  # the functions of `glu`
FUNCTION_NAMES = ("gelu", "relu", "dropout", "silu", "sigmoid")
_FUNCTIONS = {name: stock.function(name) for name in (*FUNCTION_NAMES, "linear")}
_FUNCTION_ROLES = {id(_FUNCTIONS[name]): name for name in FUNCTION_NAMES}
_FUNCTION_ROLES[id(stock.builtin(torch.sigmoid))] = "sigmoid"
_FORWARDS = {
    stock.forward(kind): kind.__name__.lower()
    for kind in (nn.Linear, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
_ALLOWED = ARITHMETIC | {"gelu", "erf", "tanh", "sigmoid", "silu"}
_PLAIN = (nn.Parameter, Tensor, type(None))

_curves = Memo[str]()


class Callee(NamedTuple):
    """A live callee, with its arguments after the first."""

    # "linear", "dropout", "identity", "relu", one of GATES, or "other" if it must be called.
    role: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dropout_p: float = 0.0
    in_place: bool = False


def callee(parent: nn.Module, function: Any, args: Any, kwargs: Any) -> Callee:
    role, p, training, in_place = "other", 0.0, False, False
    if isinstance(function, nn.Module):
        if not args and not kwargs and is_plain(function):
            role = _of_forward(function)
            if role == "dropout":
                p, training, in_place = (getattr(function, n) for n in ("p", "training", "inplace"))
            elif role in ("relu", "silu"):
                in_place = vars(function).get("inplace", False)
            elif role == "linear":
                parameters = attribute(function, "weight"), attribute(function, "bias")
                role = role if are_plain(*parameters) else "other"
    elif name := _FUNCTION_ROLES.get(id(function)):
        try:
            role, p, training, in_place = _SIGNATURES[name](*args, **kwargs)
        except (TypeError, KeyError):  # torch has the message
            role = "other"
    if role == "dropout":
        if type(p) not in (int, float) or type(training) is not bool or not 0 <= p < 1:
            role = "other"
        elif not (p := swap.dropout_p(parent, p, training)):
            role = "identity"
    return Callee(role, function, args, kwargs, p, in_place)


_SIGNATURES: dict[str, Any] = {
    "dropout": lambda p=0.5, training=True, inplace=False: ("dropout", p, training, inplace),
    "gelu": lambda *, approximate="none": (GELUS[approximate], 0.0, False, False),
    "relu": lambda inplace=False: ("relu", 0.0, False, inplace),
    "silu": lambda inplace=False: ("silu", 0.0, False, inplace),
    "sigmoid": lambda: ("sigmoid", 0.0, False, False),
}


def is_plain(child: nn.Module) -> bool:
    """Whether calling it runs its class's forward and nothing else.

    Hooks are how offloading, pruning and FSDP do their work.
    """
    return type(child).__call__ is nn.Module.__call__ and not is_hooked(child)


def are_plain(*parameters: object) -> bool:
    return all(type(each) in _PLAIN for each in parameters)


def beneath_wrappers(function: Any) -> str:
    """The role that a callee would have without its hooks, or without peft's adapter."""
    if not isinstance(function, nn.Module):
        return _FUNCTION_ROLES.get(id(function), "other")
    return _of_forward(registered(function).get("base_layer") or function)


def _of_forward(child: Any) -> str:
    forward = swap.original_class(child).forward
    if role := _FORWARDS.get(forward):
        if role != "identity" and getattr(F, role) is not _FUNCTIONS[role]:
            return "other"
        if role == "sigmoid" and id(torch.sigmoid) not in _FUNCTION_ROLES:
            return "other"
        return GELUS.get(child.approximate, "other") if role == "gelu" else role
    if not is_leaf(child) or next(child.parameters(), None) is not None or stock.is_torchs(forward):
        return "other"
    found = _curves.get(child, forward, torch.is_autocast_enabled("cuda"), _probe_curve)[0]
    return found if found in (*GATES, "identity") else "other"


def _probe_curve(spy: Spy, autocast_on_gpu: bool) -> str:
    audit = Audit(_ALLOWED - CASTS)  # so its result has its input's dtype, whatever that is
    forward = spy.method(audit, refuse_tensors)
    scales = torch.tensor([[0.1], [2.0], [20.0]], dtype=torch.float32)
    x = (probing.noise(2, 3, 50) * scales).requires_grad_()
    with probing.unchanged(x), audit:
        y = forward(x)
    if y is x and not audit.names:
        return "identity"  # as stochastic depth is, at a rate of zero or in eval
    if autocast_on_gpu and not audit.names <= {"gelu", "silu", "sigmoid"}:
        raise Declined("autocast may run a part of it in float32")
    ones = torch.ones_like(x)
    theirs = (y, *probing.gradients(y, [x], ones))
    aten = torch.ops.aten
    curves = {name: aten.gelu(x, approximate=approximate) for approximate, name in GELUS.items()}
    for name, exact in (curves | {"silu": aten.silu(x), "sigmoid": aten.sigmoid(x)}).items():
        ours = (exact, *probing.gradients(exact, [x], ones))
        if all(torch.allclose(a, b, 1e-6, 5e-6) for a, b in zip(theirs, ours, strict=True)):
            return name
    raise Declined("it is no known activation")
