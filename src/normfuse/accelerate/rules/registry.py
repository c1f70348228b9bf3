"""The call of the function that a transformers module found in its registry of attentions.

The module's own forward runs, so its projections, rotary embeddings and caches stay its own. The
registry is not changed.
"""

import ast
import dis
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import attention, foreign, marks
from normfuse.accelerate.plan.devices import autocast_dtype, is_supported
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Plan
from normfuse.accelerate.probe import running, stock
from normfuse.accelerate.probe.audit import ARITHMETIC, Audit
from normfuse.accelerate.probe.memo import Memo
from normfuse.accelerate.probe.running import noise
from normfuse.accelerate.probe.sandbox import Sandbox, refuse_tensors
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import REWRITER, Body
from normfuse.accelerate.rewrite.links import Effect, Match

SORT = "registry"
KEYWORD = "normfuse_request"
_SDPA = stock.function("scaled_dot_product_attention")
_EAGER_PARAMETERS = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout"}
_EAGER_OPERATIONS = ARITHMETIC | {"matmul", "transpose", "softmax", "dropout", "contiguous"}

_eager = Memo[bool]()


@dataclass
class Request:
    """From a layer to the attention inside it, by KEYWORD: nobody will look at the weights."""

    packing: attention.Packing | None = None  # how the tokens were packed, if they were
    mask: Tensor | None = None  # the layer's, for the padded tokens
    keywords: frozenset[str] = frozenset()  # that the layer was given
    dropout: bool = True  # false in a probe, which may draw no random number
    windowed: bool = False  # whether the mask also hides distant tokens
    calls: int = 0  # of the attention function


def _attend(module: nn.Module, function: Any, ours: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(module, query, key, value, attention_mask, dropout=..., scaling=..., ...)`.

    `ours` is the same function, with our dropout if it runs SDPA.
    """
    if (request := kwargs.pop(KEYWORD, None)) is None and not module.training:
        if module.__dict__[marks.MARK].drops is None:
            return function(*args, **kwargs)
    options = dict(kwargs)
    operands = [*args[1:], *([options.pop("attention_mask")] if "attention_mask" in kwargs else [])]
    usual = len(operands) == 4 and args[0] is module
    if request is not None:
        request.calls += 1
        if request.packing is not None:
            if not usual or operands[3] is not None:
                raise RuntimeError("normfuse: unpad does not know this call of an attention")
            return _packed(module, function, request, operands[:3], options), None
    if usual and "attention" in marks.mark_of(module):
        if (result := _fused(module, function, ours, request, operands, options)) is not None:
            marks.note(module, attention.FUSED)
            return result
    return function(*args, **kwargs)


def _dropout_p(
    module: nn.Module, function: Any, request: Request | None, qkv: list[Any], options: Any
) -> float | None:
    """The rate, if the function is plain attention and these are ordinary operands."""
    p, sdpa = options.get("dropout"), stock.home(function) == foreign.SDPA_MODULE
    if p is None or options.get("scaling") is None or not all(map(is_supported, qkv)):
        return None
    if qkv[0].ndim != 4 or not (sdpa or is_standard(module, function)):
        return None
    if request is not None and not request.dropout:
        return 0.0
    if module.training or (sdpa and p):  # eager code looks at `training`, and SDPA does not
        return float(p)
    mark = marks.mark_of(module)
    return marks.dropout_p(mark, mark.drops is not None and has_dropout(module), False)


def _fused(
    module: nn.Module,
    function: Any,
    ours: Any,
    request: Request | None,
    operands: list[Any],
    options: Any,
) -> Any:
    query, key, value, mask = operands
    if (p := _dropout_p(module, function, request, operands[:3], options)) is None:
        return None
    drops, scale = attention.drops_slowly(query, p), options["scaling"]
    if stock.home(function) == foreign.SDPA_MODULE:
        return ours(module, *operands, **options | {"dropout": p}) if drops else None
    if mask is not None and not (is_supported(mask) and mask.dtype == query.dtype):
        return None
    if request is not None and (drops or (not p and _suits_sdpa(mask))):
        result = attention.in_place_of_eager(query, key, value, mask, p, scale=scale)
        return result.transpose(1, 2).contiguous(), None
    if drops and query.dtype == torch.float32 and not autocast_dtype(query.device):
        result, weights = attention.with_weights(query, key, value, mask, p, scale)
        return result.transpose(1, 2).contiguous(), weights
    return None


def _packed(module: nn.Module, function: Any, request: Any, qkv: list[Any], options: Any) -> Any:
    p, packing = _dropout_p(module, function, request, qkv, options), request.packing
    given = {keyword for keyword, setting in options.items() if setting is not None}
    if (
        p is not None
        and not request.windowed
        and given <= {"dropout", "scaling", *request.keywords}
    ):
        marks.note(module, attention.FUSED)
        sdpa = stock.home(function) == foreign.SDPA_MODULE
        inner = attention.attend if sdpa else attention.in_place_of_eager
        return packing.attend(inner, *qkv, p, options["scaling"])
    # Any other function gets the padded tokens that it expects.
    padded = [packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in qkv]
    return packing.pack(function(module, *padded, request.mask, **options)[0])


def _suits_sdpa(mask: Tensor | None) -> bool:
    if mask is None:
        return True
    return mask.ndim > 1 and not running.is_capturing() and not attention.hides_a_whole_row(mask)


def has_dropout(module: nn.Module) -> bool:
    rates = [v for name, v in vars(module).items() if "drop" in name and type(v) is float]
    return any([*rates, *(child.p for child in module.children() if isinstance(child, nn.Dropout))])


def is_standard(module: nn.Module, eager: object) -> bool:
    """Whether a function is dropout(softmax(q k * scaling + mask)) v, and nothing else."""
    return inspect.isfunction(eager) and _eager.get(module, eager, None, _probe).found is True


def _probe(sandbox: Sandbox, call: None) -> bool:
    if set(inspect.signature(sandbox.function).parameters) != {*_EAGER_PARAMETERS, "kwargs"}:
        return False
    if any("kwargs" in step.argrepr for step in dis.get_instructions(sandbox.function)):
        return False
    q, k, v = noise(3, 2, 3, 5, 8).unbind()
    mask, factors = noise(2, 1, 5, 5, seed=1), noise(2, 3, 5, 5, seed=2)

    def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        return x * (1 + p * factors) if training else x

    audit = Audit(_EAGER_OPERATIONS)
    eager = sandbox.method(audit, refuse_tensors, {F.dropout: dropout})
    sandbox.paths["training"] = None
    for given in (mask, None):
        with audit:
            got = eager(q, k, v, given, scaling=0.3, dropout=0.25)
        scores = q @ k.mT * 0.3 + (0 if given is None else given)
        weights = dropout(scores.softmax(-1), 0.25, sandbox.module.training)
        expected = ((weights @ v).transpose(1, 2), weights)
        if max(running.distance(*pair) for pair in zip(got, expected, strict=True)) > 1e-5:
            return False
    return True


def _decide(owner: type, plan: Plan, function: Value) -> Value:
    if not (plan.wants("attention") or plan.wants("unpad")) or plan.assumed:
        return function
    ours, home = function, "getattr({}, '__globals__', {}).get('__name__') == {}"
    if plan.holds(home, function, {}, foreign.SDPA_MODULE):
        rewritten = REWRITER.function(plan, owner, plan.fixed("{}", function))
        ours = plan.expression("{}", rewritten or function)
        if not plan.wants("unpad") and plan.holds("{}.drops is None", plan.mark):
            return ours if plan.holds("{}.training", plan.module) else function
    return plan.call(functools.partial, _attend, plan.module, function, ours)


def _sdpa(plan: Plan, function: Value) -> Value:
    """The call of SDPA, inside transformers' function for it."""
    if not (plan.wants("attention") and plan.holds("{} is {}", function, _SDPA) and plan.mode):
        return function
    return plan.call(functools.partial, attention.attend, mark=plan.mark)


def match(node: ast.expr, body: Body) -> Match | None:
    match node:
        case ast.Call(ast.Attribute(attr="scaled_dot_product_attention") as function):
            if stock.home(body.function) == foreign.SDPA_MODULE:
                return Match("sdpa", _sdpa, [function], (), Effect.UNKNOWN, False, is_callee=True)
        case ast.Call(ast.Name(id=name) as function) if name in body.locals:
            assignments = (n for n in body.nodes if isinstance(n, (ast.Assign, ast.AnnAssign)))
            if any(
                name in flow.writes(n) and foreign.ATTENTION_REGISTRY in flow.reads(n)
                for n in assignments
            ):
                return Match(
                    SORT,
                    functools.partial(_decide, body.owner),
                    [function],
                    (),
                    Effect.UNKNOWN,
                    False,
                    is_callee=True,
                )
    return None
