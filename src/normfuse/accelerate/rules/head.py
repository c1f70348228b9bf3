"""A head, and any scale and cap on its logits, wait for the loss.

    logits = self.head(h)                               logits = Head(h, head)
    logits = torch.tanh(logits / cap) * cap             logits = Head(h, head, [/ cap, tanh, * cap])
    rows = logits.float().view(-1, classes)             rows = Rows(logits, [float, view])

Logits that the model goes on using are computed in one tensor. With `logits=False`, those that it
only returns are not computed at all.
"""

import ast
import dataclasses
import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from normfuse.accelerate.plan.guards import UNKNOWN, Value
from normfuse.accelerate.plan.planning import Dense, Facts, Operand, Pending, Plan
from normfuse.accelerate.probe import stock
from normfuse.accelerate.recognize import children
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.accelerate.rules import branch
from normfuse.accelerate.rules.branch import Branch
from normfuse.accelerate.rules.expressions import TO_A_LOSS
from normfuse.runtime.loss.rescaled import Step, factors, rescaled

KIND, NO_LOGITS = "loss", "no_logits"
_TANHS = (stock.builtin(torch.tanh), stock.function("tanh"))


@dataclass(frozen=True, eq=False)
class Head(Pending):
    """A linear layer, which may be absent, and then arithmetic."""

    TAKERS, SHARES = TO_A_LOSS | {"product"}, True

    source: Branch
    steps: tuple[Step, ...] = ()

    def compute(self, plan: Plan) -> Value:
        x = self.source.compute(plan)
        # A cap saves the logits, which the model then cannot change. But so does the loss.
        if (
            self.steps
            and plan.setting.sort in TO_A_LOSS
            and plan.grad
            and plan.is_large(self.facts)
        ):
            # Selective checkpointing may keep the product.
            is_spare = bool(self.source.linear and plan.mode and not plan.mode.is_watched)
            return plan.call(rescaled, x, self.steps, is_spare)
        for operator, number in self.steps:
            x = plan.expression(
                "{}.tanh()" if operator == "tanh" else f"{{}}.{operator}({number!r})", x
            )
        return x

    def is_skipped(self, plan: Plan) -> bool:
        """Whether the loss is to take the head's input, so that there are no logits."""
        if not plan.wants(NO_LOGITS):
            return False
        scale, cap = factors(self.steps)
        if self.source.linear is None or scale <= 0 or (cap or 1) <= 0:
            plan.left(NO_LOGITS, "its head is no plain linear layer")
        elif self.holder and plan.setting.leaks and plan.setting.leaks(plan):
            plan.left(NO_LOGITS, "its forward does more with the logits than return them", True)
        elif plan.grad and (plan.assumed or plan.holds("{}.training", plan.module)):
            return True
        else:
            plan.left(NO_LOGITS, "its last call was not in training")
        return False


@dataclass(frozen=True, eq=False)
class Rows(Pending):
    """Logits, after casts, copies and views that leave each row whole."""

    TAKERS = TO_A_LOSS

    source: Dense | Head
    is_contiguous: bool
    written: tuple[tuple[str, tuple[Value, ...]], ...] = ()  # each method, with its arguments
    index: Value | None = None  # which comes first, and which a head's input is given

    def compute(self, plan: Plan) -> Value:
        x = self.source.value if isinstance(self.source, Dense) else plan.shared(self.source)
        x = plan.expression("{}[{}]", x, self.index) if self.index else x
        for name, arguments in self.written:
            x = plan.call(plan.expression(f"{{}}.{name}", x), *arguments)
        return x


def rows(plan: Plan, x: Operand) -> Rows | None:
    if isinstance(x, Rows):
        return x
    if isinstance(x, Head) and x.is_skipped(plan):
        return Rows(x.facts, x, True)
    return Rows(dense, dense, plan.is_contiguous(dense)) if (dense := plan.dense(x)) else None


def _is_wanted(plan: Plan) -> bool:
    return "loss" in plan.setting.reaches and plan.wants(KIND)


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if callee.role != "linear" or not _is_wanted(plan):
        return None
    linear = branch.waiting_linear(plan, callee, plan.real(x))
    return linear and Head(linear.facts, linear)


def on_product(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    return _then(plan, left, "mul", right) or _then(plan, right, "mul", left)


def _then(plan: Plan, x: Operand, operator: str, number: Operand | None = None) -> Head | None:
    if not _is_wanted(plan) or isinstance(number, Pending):
        return None
    if isinstance(x, Branch) and x.written:  # a gate, before a child that only looks like a loss
        return None
    value = 1.0 if number is None else children.setting(plan, number)
    value = 2.0 if number and plan.peek(number) is UNKNOWN else value
    if type(value) not in (int, float) or not value or not math.isfinite(value):
        return None
    if not isinstance(x, Head) or x.holder:
        if (source := branch.of(plan, x)) is None:
            return None
        x = Head(source.facts, source)
    if operator == "tanh" and factors(x.steps)[1]:
        return None
    return replace(x, steps=(*x.steps, Step(operator, value)))


def _times(plan: Plan, left: Operand, right: Operand) -> Operand:
    found = on_product(plan, left, right)
    return found or plan.expression("({} * {})", plan.value(left), plan.value(right))


def _quotient(plan: Plan, x: Operand, number: Value) -> Operand:
    return _then(plan, x, "div", number) or plan.expression("({} / {})", plan.value(x), number)


def _tanh(plan: Plan, function: Value, x: Operand) -> Operand:
    is_tanh = plan.holds("{0} is {1} or {0} is {2}", function, *_TANHS)
    return (_then(plan, x, "tanh") if is_tanh else None) or plan.call(function, plan.value(x))


def _method(name: str, plan: Plan, x: Operand, *arguments: Value) -> Operand:
    result: Operand | None = None
    if name == "tanh":
        result = _then(plan, x, name)
    elif _is_wanted(plan) and (found := rows(plan, x)):
        if (changed := _after(plan, found, name, arguments)) is not None:
            result = replace(changed, written=(*found.written, (name, arguments)))
    return result or plan.call(plan.expression(f"{{}}.{name}", plan.value(x)), *arguments)


def _after(plan: Plan, x: Rows, name: str, arguments: Sequence[Value]) -> Rows | None:
    """If the method cannot fail, and keeps the rows and their order."""
    like, given = (
        x.facts,
        [children.setting(plan, each) if name in ("to", "flatten") else None for each in arguments],
    )
    if plan.assumed:
        return x
    if (name, given) in (("float", []), ("to", [torch.float32])):
        return replace(x, facts=Facts(like.shape, torch.float32, like.ndim, like.device))
    if (name, given) == ("contiguous", []):
        return replace(x, is_contiguous=True)
    if name == "flatten" and given not in ([0, -2], [0, like.ndim - 2]):
        return None
    if name in ("view", "reshape"):
        sizes = "type({0}) is type({1}) is int and {1} == {2}[-1] and {0} in (-1, {2}[:-1].numel())"
        if len(arguments) != 2 or not plan.holds(sizes, *arguments, like.shape):
            return None
    if name not in ("flatten", "view", "reshape") or not (x.is_contiguous or name != "view"):
        return None
    shape = plan.let("{0}(({1}[:-1].numel(), {1}[-1]))", torch.Size, like.shape)
    return replace(x, facts=Facts(shape, like.dtype, 2, like.device))


def _sliced(plan: Plan, x: Operand, index: Value) -> Operand:
    """The index has only constant slices."""
    if not (isinstance(x, Head) and x.is_skipped(plan)):
        return plan.expression("{}[{}]", plan.value(x), index)
    like, sliced = x.facts, "{0}({1}, device='meta')[{2}].shape"
    spares_classes = "len({0}) < {1} and ... not in {0} or len({0}) <= {1} and {0}[-1] == {2}"
    if not plan.holds(spares_classes, index, like.ndim, slice(None)):
        return plan.expression("{}[{}]", plan.value(x), index)
    shape = plan.let(sliced, torch.empty, like.shape, index)
    return Rows(replace(like, shape=shape), x, False, index=index)


def _takes_tokens(index: ast.expr) -> bool:
    """Whether it is like `[..., :-1, :]` or `[:, :-1]`, which leave the classes alone."""
    parts: list[Any] = index.elts if isinstance(index, ast.Tuple) else []
    slices = [each for each in parts if getattr(each, "value", None) is not ...]
    if not slices or not all(
        isinstance(each, ast.Slice) and not flow.reads(each) for each in slices
    ):
        return False
    return ast.unparse(parts[-1]) == ":" or (len(parts) == len(slices) == 2)


def is_returned(body: Body, user: ast.AST, use: ast.Name, statement: ast.AST) -> bool:
    """Whether the value is only put among the module's results."""
    value = getattr(statement, "value", None)
    if body.function is not inspect.unwrap(body.owner.forward):
        return False  # the forward may use what its method returns
    if isinstance(statement, ast.Return) and isinstance(value, ast.Call):
        maker = body.function.__globals__.get(getattr(value.func, "id", ""))
        is_record = dataclasses.is_dataclass(maker) or hasattr(maker, "_fields")
        return user in value.keywords and (is_record or ast.unparse(value.func) == "dict")
    if isinstance(value, ast.BinOp) and user is value.left and isinstance(user, ast.Tuple):
        name = flow.assigned(statement)  # output = (logits,) + others
        uses = (n for n in body.nodes if isinstance(n, ast.Name) and n.id == name)
        return bool(name) and all(isinstance(n.ctx, ast.Store) or _ends(n, body) for n in uses)
    return _ends(use, body)


def _ends(node: ast.AST, body: Body) -> bool:
    """Whether it is returned: alone, or in tuples that may be joined or chosen between."""
    parent = body.parents.get(node)
    is_joined = isinstance(parent, ast.BinOp) and isinstance(parent.left, ast.Tuple)
    is_chosen = isinstance(parent, ast.IfExp) and node is not parent.test
    if parent and (is_joined or is_chosen or isinstance(parent, (ast.Tuple, ast.Dict))):
        return _ends(parent, body)
    return isinstance(parent, ast.Return)


def match(node: ast.expr, body: Body) -> Match | None:
    def site(decide: Any, arguments: list[ast.expr], x: ast.expr) -> Match:
        allows = functools.partial(is_returned, body)
        return Match(
            "logits", decide, arguments, [x], shares=TO_A_LOSS, needs="loss", allows=allows
        )

    match node:
        case ast.BinOp(x, ast.Div(), number):
            return site(_quotient, [x, number], x)
        case ast.BinOp(ast.Constant(int() | float()) as number, ast.Mult(), x):
            return site(_times, [number, x], x)
        case ast.BinOp(x, ast.Mult(), ast.Constant(int() | float()) as number):
            return site(_times, [x, number], x)
        case ast.Call(ast.Attribute(attr="tanh") as function, [x], []) if flow.is_pure(function):
            return site(_tanh, [function, x], x)
        case ast.Call(ast.Attribute(x, name), arguments, []) if name in _METHODS:
            if flow.root(x) != body.self and not any(isinstance(a, ast.Starred) for a in arguments):
                return site(functools.partial(_method, name), [x, *arguments], x)
        case ast.Subscript(x, index, ast.Load()) if _takes_tokens(index):
            return site(_sliced, [x, index], x)
    return None


_METHODS = ("tanh", "float", "to", "contiguous", "view", "reshape", "flatten")
