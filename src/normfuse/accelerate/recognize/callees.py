"""What a child or a function does, for a site that would do that work in its place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import foreign
from normfuse.accelerate.plan import overwritten, sites
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Plan
from normfuse.accelerate.probe import running, stock
from normfuse.accelerate.probe.audit import ARITHMETIC, CASTS, Audit
from normfuse.accelerate.probe.memo import Memo
from normfuse.accelerate.probe.running import Declined
from normfuse.accelerate.probe.sandbox import Sandbox
from normfuse.accelerate.recognize import children, norms
from normfuse.accelerate.recognize.children import Child
from normfuse.runtime import recompute

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`
GATES = (*GELUS.values(), "silu", "sigmoid")  # the functions of `glu`
FUNCTION_NAMES = ("gelu", "relu", "dropout", "silu", "sigmoid", "linear")
FUNCTIONS = {name: stock.function(name) for name in FUNCTION_NAMES}
_SIGMOID = stock.builtin(torch.sigmoid)
_FUNCTION_ROLES = {id(f): name for name, f in (*FUNCTIONS.items(), ("sigmoid", _SIGMOID))}
_FORWARDS = {
    stock.forward(kind): kind.__name__.lower()
    for kind in (nn.Linear, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
# By role: the settings, as the function names them and as the module does, with their defaults.
_SETTINGS: dict[str, dict[str, object]] = {
    "dropout": {"p": 0.5, "training": True, "inplace": False},
    "gelu": {"approximate": "none"},
    "relu": {"inplace": False},
    "silu": {"inplace": False},
}
_ALLOWED = (ARITHMETIC | {"gelu", "erf", "tanh", "sigmoid", "silu"}) - CASTS


class _Leaf(NamedTuple):
    role: str
    operators: int = 1
    scale: str = ""  # the attribute that holds a layer scale


_leaves = Memo[_Leaf]()


@dataclass(frozen=True, eq=False)
class Callee:
    """A live callee, with its arguments after the first."""

    value: Value
    arguments: tuple[Value, ...] = ()
    keywords: tuple[str, ...] = ()  # of the last of them
    # "linear", "dropout", "identity", "relu", one of GATES, "norm", "scale" or "other"
    role: str = "other"
    is_plain: bool = False  # whether it does only what its role says, and so need not be called
    child: Child | None = None
    dropout_p: float = 0.0
    in_place: bool = False
    operators: int = 1  # of torch's, that it runs
    scale: Value | None = None

    def plays(self, *roles: str) -> bool:
        return self.is_plain and self.role in roles

    def called(self, plan: Plan, x: Value, through: Sequence[object] = ()) -> Value:
        """The call as it was written, or with `through[0](*through[1:], ...)` around it."""
        count, child = len(self.arguments) - len(self.keywords), self.child
        keywords = dict(zip(self.keywords, self.arguments[count:], strict=True))
        before = [*through, self.value]
        if self.is_plain and not self.in_place:
            if child and not child.is_tracked and not through:
                before = [child.forward, self.value]
        elif plan.holds("{}", plan.waiting, assumed=False):
            x, trusted = plan.once(x), child and self.role in ("linear", "norm")
            if self.in_place:  # a waiting kernel may be about to save it
                plan.step("{}({})", overwritten.mark, x)
            before[:0] = sites.announcing(plan, *(self.value, x) if trusted else (None, None))
        elif child and child.is_plain and not child.is_tracked and not through:
            before = [child.kind.forward, self.value]  # which is all that `__call__` would run
        if (
            child
            and child.is_tracked
            and plan.holds("{}({})", foreign.has_unknown_hooks, self.value)
        ):
            before.insert(0, recompute.scoped)
        return plan.call(*before, x, *self.arguments[:count], **keywords)


def callee(plan: Plan, value: Value, arguments: Sequence[Value], keywords: Sequence[str]) -> Callee:
    found = Callee(value, tuple(arguments), tuple(keywords))
    if (child := children.child(plan, value)) is not None:
        found = replace(found, child=child)
        return found if arguments else _of_module(plan, found, child)
    if isinstance(live := plan.peek(value), nn.Module):  # parametrized, or TorchScript's
        is_linear = plan.holds(foreign.IS_LINEAR, plan.let("{}.__dict__", value))
        return replace(found, role="linear") if is_linear else found
    if not isinstance(live, (FunctionType, BuiltinFunctionType)):
        return found
    if (role := _FUNCTION_ROLES.get(id(live))) is None:
        plan.holds("id({}) in {}", value, _FUNCTION_ROLES)
        return found
    plan.fixed("{}", value)
    if role == "linear":
        return replace(found, role=role, is_plain=True)
    names = [*_SETTINGS.get(role, ())] if role != "gelu" else []  # whose one is a keyword
    names = [*names[: len(arguments) - len(keywords)], *keywords]
    if len({*names} & {*_SETTINGS.get(role, ())}) != len(arguments):  # torch has the message
        return found
    return _with_settings(plan, found, role, dict(zip(names, arguments, strict=True)), True)


def _of_module(plan: Plan, found: Callee, child: Child) -> Callee:
    if role := _FORWARDS.get(child.forward):
        holder, function = (torch, _SIGMOID) if role == "sigmoid" else (F, FUNCTIONS.get(role))
        if role != "identity" and not plan.holds(f"{{}}.{role} is {{}}", holder, function):
            return replace(found, role=role) if role == "linear" else found
        given = {name: children.attribute(plan, child, name) for name in _SETTINGS.get(role, ())}
        return _with_settings(plan, found, role, given, child.is_plain)
    if plan.holds(foreign.IS_LINEAR, child.state):
        return replace(found, role="linear")
    if not children.is_leaf(plan, child):
        return found
    if norms.is_likely(plan, child):
        return replace(found, role="norm", is_plain=child.is_plain)
    if stock.is_torchs(child.forward):
        return found
    on_gpu = (
        plan.holds("{}('cuda')", torch.is_autocast_enabled)
        if plan.mode and plan.mode.autocast
        else False
    )
    verdict = _leaves.get(plan.peek(child.value), child.forward, on_gpu, _probe)
    attributes, leaf = children.guarded(plan, child, verdict), verdict.found
    if isinstance(leaf, str):
        return found
    found = replace(found, role=leaf.role, operators=leaf.operators, is_plain=child.is_plain)
    return replace(found, scale=attributes.get(leaf.scale))


def _with_settings(
    plan: Plan, found: Callee, role: str, given: dict[str, Value], is_plain: bool
) -> Callee:
    settings = _SETTINGS.get(role, {}) | {n: children.setting(plan, v) for n, v in given.items()}
    if plan.assumed and role == "dropout":
        settings["training"] = True
        settings["p"] = settings["p"] if type(settings["p"]) in (int, float) else 0.5
    p: Any = settings.get("p", 0)
    flags = [settings.get(name, False) for name in ("training", "inplace")]
    role = GELUS.get(str(settings["approximate"]), "other") if role == "gelu" else role
    if type(p) not in (int, float) or not 0 <= p < 1 or {*map(type, flags)} != {bool}:
        return found
    if role == "dropout" and not (p := plan.dropout_p(p, bool(flags[0]))):
        return replace(found, role="identity", is_plain=is_plain)
    is_plain = is_plain and role != "other"
    return replace(found, role=role, is_plain=is_plain, dropout_p=p, in_place=bool(flags[1]))


def _probe(sandbox: Sandbox, autocast_on_gpu: bool) -> _Leaf:
    """An activation, or the product with one tensor."""
    scale, names = running.noise(50, seed=1), list[str]()

    def substitute(path: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise Declined(f"it reads {path}")
        names.append(path)
        return scale

    audit = Audit(_ALLOWED)  # with no cast, so its result has its input's dtype, whatever that is
    forward = sandbox.method(audit, substitute)
    sizes = torch.tensor([[0.1], [2.0], [20.0]], dtype=torch.float32, device="cpu")
    x = (running.noise(2, 3, 50) * sizes).requires_grad_()
    with running.unchanged(x, scale), audit:
        y = forward(x)
    if names:
        alone = len(names) == audit.operators == 1 and audit.names == {"mul"}
        if not alone or not torch.equal(y, x * scale):
            raise Declined("it is no layer scale")
        return _Leaf("scale", scale=names[0])
    if y is x and not audit.names:
        return _Leaf("identity")  # as stochastic depth is, at a rate of zero or in eval
    if autocast_on_gpu and not audit.names <= {"gelu", "silu", "sigmoid"}:
        raise Declined("autocast may run a part of it in float32")
    ones, aten = torch.ones_like(x), torch.ops.aten
    theirs = (y, *running.gradients(y, [x], ones))
    curves = {name: aten.gelu(x, approximate=approximate) for approximate, name in GELUS.items()}
    for name, exact in (curves | {"silu": aten.silu(x), "sigmoid": aten.sigmoid(x)}).items():
        ours = (exact, *running.gradients(exact, [x], ones))
        if all(torch.allclose(a, b, 1e-6, 5e-6) for a, b in zip(theirs, ours, strict=True)):
            return _Leaf(name, audit.operators)
    raise Declined("it is no known activation")
