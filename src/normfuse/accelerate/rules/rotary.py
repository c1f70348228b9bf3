"""The call of a rotary helper, as one kernel for each tensor, with any norm that is waiting."""

import ast
import functools
import itertools
from collections.abc import Hashable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.accelerate import swap
from normfuse.accelerate.plan import overwritten
from normfuse.accelerate.probe import stock
from normfuse.accelerate.probe.spying import SCALARS
from normfuse.accelerate.recognize import rotations
from normfuse.accelerate.recognize.rotations import Call, Place, Rotation
from normfuse.accelerate.rewrite import calls, source
from normfuse.accelerate.rewrite.deferred import Deferred, computed, taken
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewrite.links import Effect
from normfuse.accelerate.rewrite.outline import Outline
from normfuse.accelerate.rules.normed import Normed
from normfuse.accelerate.swap import Finding
from normfuse.functional import rotary_layer_norm, rotary_rms_norm
from normfuse.ops.rotary import MOST_DIMENSIONS, WIDEST

_JOINS = {"cat", "concat", "stack", "view_as_complex"}


class _Unusual(Exception):
    """An argument that no probe can stand in for."""


def _helper(frame: Frame, defer: int, helper: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(map(taken, args))
    if "rotary" in frame.kinds and any(calls.is_operand(frame, each) for each in args):
        operands: list[Any] = []
        found = _recognised(helper, args, kwargs, operands)
        if isinstance(found, Rotation) and (result := _turned(found, operands)) is not None:
            swap.note(frame.module, "rotary")
            return result
    args = tuple(map(computed, args))
    if frame.waiting:
        calls.announce(frame, None)
    return helper(*args, **kwargs)


def _placed(value: Any, operands: list[Any]) -> Hashable:
    """Moves the tensors among the arguments to `operands`, where norms may stay undone."""
    if type(value) is tuple:
        return tuple([_placed(each, operands) for each in value])
    if isinstance(value, (Tensor, Deferred)):
        operands.append(value if _folds(value) else computed(value))
        return Place(len(operands) - 1)
    if not isinstance(value, SCALARS):
        raise _Unusual
    return value


def _recognised(helper: Any, args: Any, kwargs: Any, operands: list[Any]) -> Rotation | str:
    if not rotations.is_plain(helper):
        return "it has a hook, or a kernel of its own"
    try:
        places: Any = _placed((args, tuple(kwargs.items())), operands)
    except _Unusual:
        return "it takes more than tensors and settings"
    tensors = [x.viewed(x.input) if isinstance(x, Normed) else x for x in operands]
    if len(tensors) < 3 or not all(_fits(x, tensors[0]) for x in tensors):
        return "no kernel takes its tensors"
    dtypes = [x.form.out_dtype if isinstance(x, Normed) else x.dtype for x in operands]
    described, device = rotations.operands_of(tensors, dtypes), tensors[0].device
    return rotations.recognised(
        helper, Call(described, places[0], places[1], device, swap.autocast_dtype(device))
    )


def _folds(x: object) -> bool:
    """Whether it is a norm whose result would have its input's order of strides."""
    if not isinstance(x, Normed):
        return False
    return swap.in_order(x.input) or (x.form.layout == "input" and x.input.stride(-1) == 1)


def _fits(x: Tensor, first: Tensor) -> bool:
    if not swap.served(x) or x.device != first.device or x.ndim > MOST_DIMENSIONS:
        return False
    return x.shape[-1] <= WIDEST and x.numel() > 0 and 0 not in x.stride()


def _turned(rotation: Rotation, operands: list[Any]) -> Any:
    for place in (rotation.cos, rotation.sin):
        operands[place] = table = computed(operands[place])
        if table.requires_grad and torch.is_grad_enabled():
            return None
    cos, sin = rotation.tables(operands)
    results = []
    for place, dtype, contiguous in rotation.results:
        if isinstance(x := operands[place], Normed) and not rotation.gathers:
            x.note()
            y = (rotary_layer_norm if x.form.center else rotary_rms_norm)(
                x.viewed(overwritten.safe_to_save(x.input)), cos, sin,
                interleaved=rotation.interleaved, out_dtype=dtype, **x.form.arguments(),
            )  # fmt: skip
        else:
            y = rotation.turned(computed(x), cos, sin, dtype)
        results.append(y.contiguous() if contiguous else y)
    return results[0] if rotation.single else tuple(results)


def _code(value: object) -> FunctionType | None:
    value = type(value).forward if isinstance(value, nn.Module) else value
    return value if type(value) is FunctionType and not stock.is_torchs(value) else None


@functools.lru_cache(maxsize=1024)
def _joins_columns(function: FunctionType, depth: int = 2) -> bool:
    """Whether it, or a function that it names, puts tensors side by side, as turning must."""
    names = [name for code in source.nested(function.__code__) for name in code.co_names]
    named = [
        *map(function.__globals__.get, names),
        *map(source.contents, function.__closure__ or ()),
    ]
    inner = filter(None, map(_code, named)) if depth else ()
    return not _JOINS.isdisjoint(names) or any(_joins_columns(f, depth - 1) for f in inner)


def _match(node: ast.expr, body: Body) -> Site | None:
    match node:
        case ast.Call(ast.Name(id=name) as helper, [_, *_] as arguments, keywords):
            if name in body.locals or any(isinstance(a, ast.Starred) for a in arguments):
                return None
            code = _code(body.function.__globals__.get(name))
            if len(arguments) + len(keywords) > 1 and code and _joins_columns(code):
                given = [helper, *arguments]
                return Site(_helper, given, keywords, arguments, [helper], Effect.ANNOUNCED)
    return None


def _likely_calls(node: ast.Call) -> Iterator[tuple[Any, Any]]:
    """The call with tensors in place of its variables. The last two, or a pair, are the tables."""
    given: dict[Any, ast.expr] = {
        **dict(enumerate(node.args)),
        **{k.arg: k.value for k in node.keywords if k.arg},
    }
    values: dict[Any, Any] = {n: v.value for n, v in given.items() if isinstance(v, ast.Constant)}
    unknown = [name for name in given if name not in values]
    for rank, width, paired in itertools.product((3, 2, 4), (8, 4), (False, True)):
        x = torch.empty(3, 3, 3, 8, dtype=torch.float32, device="cpu")
        table = x.new_empty(*[3] * (rank - 1), width)
        tables = [(table, table)] if paired else [table, table]
        for turned in (x, x[0]) if len(unknown) > len(tables) else ():
            values |= dict(zip(unknown[::-1], [*tables, *[turned] * len(unknown)], strict=False))
            args = tuple(values[index] for index in range(len(node.args)))
            yield args, {name: v for name, v in values.items() if type(name) is str}


def _examine(outline: Outline) -> list[Finding]:
    missed = []
    for step in outline.steps:
        if step.function is _helper and isinstance(step.node, ast.Call):
            helper, reasons = step.callees[0], []
            for args, kwargs in _likely_calls(step.node):
                if isinstance(found := _recognised(helper, args, kwargs, []), Rotation):
                    return [Finding("rotary", True)]
                reasons.append(found)
            if any(word in ast.unparse(step.node.func).lower() for word in ("rotary", "rope")):
                reason = reasons[0] if reasons else "it takes no two tables"
                missed.append(Finding("rotary", False, f"of its rotary helper, {reason}"))
    return missed[:1]


RULE = Rule(("rotary",), _match, examine=_examine)
