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

from normfuse.accelerate import attention, probing, stock, swap
from normfuse.accelerate.audit import ARITHMETIC, Audit
from normfuse.accelerate.probing import noise
from normfuse.accelerate.rewriting import flow
from normfuse.accelerate.rewriting.engine import Body, Frame, Rule, Site
from normfuse.accelerate.spying import Memo, Spy, refuse_tensors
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
    calls: int = 0  # of the attention function


def attend(frame: Frame, defer: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    request, module = kwargs.pop(KEYWORD, None), frame.module
    if request is not None:
        request.calls += 1
    if len(args) == 4 and "attention_mask" in kwargs:
        args = (*args, kwargs.pop("attention_mask"))
    packed = request is not None and request.packing is not None
    if len(args) != 5 or args[0] is not module or not (packed or "attention" in frame.kinds):
        if packed:
            raise RuntimeError("normfuse: unpad does not know this call of an attention function")
        return function(*args, **kwargs)

    _, query, key, value, mask = args
    p: Any = kwargs.get("dropout")
    scale = kwargs.get("scaling")
    sdpa = stock.home(function) == _SDPA
    known = p is not None and scale is not None and (sdpa or is_standard(module, function))
    known = known and all(map(served, (query, key, value))) and query.ndim == 4
    if known:
        p = p if sdpa or module.training else 0.0
        p = p or swap.dropout_p(module, not module.training and has_dropout(module), False)
        p = p if request is None or request.dropout else 0.0
    if packed:
        given = {keyword for keyword, setting in kwargs.items() if setting is not None}
        if known and mask is None and given <= {"dropout", "scaling", *request.keywords}:
            swap.note(module, "attention")
            inner = attention.attend if sdpa else attention.in_place_of_eager
            return request.packing.attend(inner, query, key, value, p, scale), None
        return _padded(function, request, *args, **kwargs)

    if known and sdpa and attention.drops_slowly(query, p):
        swap.note(module, "attention")
        with _OurDropout():
            return function(*args, **kwargs | {"dropout": p})
    if known and not sdpa and (mask is None or (served(mask) and mask.dtype == query.dtype)):
        drops = attention.drops_slowly(query, p)
        if request is not None and (drops or (not p and _suits_sdpa(mask))):
            swap.note(module, "attention")
            result = attention.in_place_of_eager(query, key, value, mask, p, scale=scale)
            return result.transpose(1, 2).contiguous(), None
        if drops and query.dtype == torch.float32 and not swap.autocast_dtype(query.device):
            swap.note(module, "attention")
            result, weights = attention.with_weights(query, key, value, mask, p, scale)
            return result.transpose(1, 2).contiguous(), weights
    return function(*args, **kwargs)


def _suits_sdpa(mask: Tensor | None) -> bool:
    if mask is None:
        return True
    capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()  # so it cannot be read
    return mask.ndim > 1 and not capturing and not attention.hides_a_whole_row(mask)


def _padded(function: Any, request: Any, module: Any, *operands: Any, **kwargs: Any) -> Any:
    """The module's own function for packed tokens, on the padded ones that it expects."""
    if operands[3] is not None:
        raise RuntimeError("normfuse: unpad does not know the mask that this attention has made")
    padded = [request.packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in operands[:3]]
    return request.packing.pack(function(module, *padded, request.mask, **kwargs)[0]), None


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
