"""The call of the function that a transformers module found in its registry of attentions.

The module's own forward runs, so its projections, rotary embeddings and caches stay its own. The
registry is not changed.
"""

import ast
import dis
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import attention, swap
from normfuse.accelerate.probe import probing, stock
from normfuse.accelerate.probe.audit import ARITHMETIC, Audit
from normfuse.accelerate.probe.probing import noise
from normfuse.accelerate.probe.spying import Memo, Spy, refuse_tensors
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.swap import served
from normfuse.runtime.private.calls import UnobservingMode

NAME = "ALL_ATTENTION_FUNCTIONS"
KEYWORD = "normfuse_request"
_SDPA = "transformers.integrations.sdpa_attention"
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


def attend(frame: Frame, defer: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(module, query, key, value, attention_mask, dropout=..., scaling=..., ...)`."""
    request, module = kwargs.pop(KEYWORD, None), frame.module
    options = dict(kwargs)
    operands = [*args[1:], *([options.pop("attention_mask")] if "attention_mask" in kwargs else [])]
    usual = len(operands) == 4 and args[0] is module
    if request is not None:
        request.calls += 1
        if request.packing is not None:
            if not usual or operands[3] is not None:
                raise RuntimeError("normfuse: unpad does not know this call of an attention")
            return _packed(module, function, request, operands[:3], options), None
    if usual and "attention" in frame.kinds:
        if (result := _fused(module, function, request, operands, options)) is not None:
            swap.note(module, "attention")
            return result
    return function(*args, **kwargs)


def _dropout_p(
    module: nn.Module, function: Any, request: Request | None, qkv: list[Any], options: Any
) -> float | None:
    """The rate, if the function is plain attention and these are ordinary operands."""
    p, sdpa = options.get("dropout"), stock.home(function) == _SDPA
    if p is None or options.get("scaling") is None or not all(map(served, qkv)):
        return None
    if qkv[0].ndim != 4 or not (sdpa or is_standard(module, function)):
        return None
    if request is not None and not request.dropout:
        return 0.0
    if module.training or (sdpa and p):  # eager code looks at `training`, and SDPA does not
        return float(p)
    return swap.dropout_p(module, swap.is_verified(module) and has_dropout(module), False)


def _fused(
    module: nn.Module, function: Any, request: Request | None, operands: list[Any], options: Any
) -> Any:
    query, key, value, mask = operands
    if (p := _dropout_p(module, function, request, operands[:3], options)) is None:
        return None
    drops, scale = attention.drops_slowly(query, p), options["scaling"]
    if stock.home(function) == _SDPA:
        if not drops:
            return None
        with _OurDropout():
            return function(module, *operands, **options | {"dropout": p})
    if mask is not None and not (served(mask) and mask.dtype == query.dtype):
        return None
    if request is not None and (drops or (not p and _suits_sdpa(mask))):
        result = attention.in_place_of_eager(query, key, value, mask, p, scale=scale)
        return result.transpose(1, 2).contiguous(), None
    if drops and query.dtype == torch.float32 and not swap.autocast_dtype(query.device):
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
        swap.note(module, "attention")
        sdpa = stock.home(function) == _SDPA
        inner = attention.attend if sdpa else attention.in_place_of_eager
        return packing.attend(inner, *qkv, p, options["scaling"])
    # Any other function gets the padded tokens that it expects.
    padded = [packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in qkv]
    return packing.pack(function(module, *padded, request.mask, **options)[0])


def _suits_sdpa(mask: Tensor | None) -> bool:
    if mask is None:
        return True
    return mask.ndim > 1 and not probing.is_capturing() and not attention.hides_a_whole_row(mask)


def has_dropout(module: nn.Module) -> bool:
    rates = [v for name, v in vars(module).items() if "drop" in name and type(v) is float]
    return any([*rates, *(child.p for child in module.children() if isinstance(child, nn.Dropout))])


class _OurDropout(UnobservingMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        function = attention.attend if func is F.scaled_dot_product_attention else func
        return function(*args, **(kwargs or {}))


def is_standard(module: nn.Module, eager: Any) -> bool:
    """Whether a function is dropout(softmax(q k * scaling + mask)) v, and nothing else."""
    return inspect.isfunction(eager) and _eager.get(module, eager, None, _probe)[0] is True


def _probe(spy: Spy, call: None) -> bool:
    if set(inspect.signature(spy.function).parameters) != {*_EAGER_PARAMETERS, "kwargs"}:
        return False
    if any("kwargs" in step.argrepr for step in dis.get_instructions(spy.function)):
        return False
    q, k, v = noise(3, 2, 3, 5, 8).unbind()
    mask, factors = noise(2, 1, 5, 5, seed=1), noise(2, 3, 5, 5, seed=2)

    def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        return x * (1 + p * factors) if training else x

    audit = Audit(_EAGER_OPERATIONS)
    eager = spy.method(audit, refuse_tensors, {F.dropout: dropout})
    spy.paths["training"] = None
    for given in (mask, None):
        with audit:
            got = eager(q, k, v, given, scaling=0.3, dropout=0.25)
        scores = q @ k.mT * 0.3 + (0 if given is None else given)
        weights = dropout(scores.softmax(-1), 0.25, spy.module.training)
        expected = ((weights @ v).transpose(1, 2), weights)
        if max(probing.distance(*pair) for pair in zip(got, expected, strict=True)) > 1e-5:
            return False
    return True


def _match(node: ast.expr, body: Body) -> Site | None:
    match node:
        case ast.Call(ast.Name(id=name) as function, arguments, keywords) if name in body.locals:
            assignments = (n for n in body.nodes if isinstance(n, (ast.Assign, ast.AnnAssign)))
            if any(name in flow.writes(n) and NAME in flow.reads(n) for n in assignments):
                return Site(attend, [function, *arguments], keywords)
    return None


RULE = Rule(("attention", "unpad"), _match)
