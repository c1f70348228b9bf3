"""Conditions that only read a module's settings, and so can be decided ahead of their line."""

import ast
from collections.abc import Callable

from normfuse.accelerate.probe.sandbox import ABSENT


def truth(test: ast.expr, self: str, read: Callable[[str], object]) -> bool | None:
    """None for any other condition. `read` gives an attribute of `self`, or ABSENT."""

    def value(node: ast.expr) -> object:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Attribute(ast.Name(id=holder), name) if holder == self:
                return read(name)
        return ABSENT

    match test:
        case ast.UnaryOp(ast.Not(), operand):
            inner = truth(operand, self, read)
            return None if inner is None else not inner
        case ast.BoolOp(operator, values):
            decisive, each = isinstance(operator, ast.Or), [truth(v, self, read) for v in values]
            return decisive if decisive in each else None if None in each else not decisive
        case ast.Compare(
            left, [ast.In() | ast.NotIn() as test_], [ast.List(items) | ast.Tuple(items)]
        ):
            known = [value(each) for each in (left, *items)]
            return None if ABSENT in known else (known[0] in known[1:]) == isinstance(test_, ast.In)
        case ast.Compare(left, [ast.Is() | ast.IsNot() | ast.Eq() | ast.NotEq() as test_], [right]):
            a, b = value(left), value(right)
            if a is ABSENT or b is ABSENT:
                return None
            same = a is b if isinstance(test_, (ast.Is, ast.IsNot)) else a == b
            return same == isinstance(test_, (ast.Is, ast.Eq))
    return None if (flag := value(test)) is ABSENT or flag is SOMETHING else bool(flag)


# For an attribute that is a module, or anything else that is neither None nor a setting.
SOMETHING = object()
