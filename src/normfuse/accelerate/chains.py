"""Residual blocks and MLPs: modules that pass one tensor through their children.

residual    [Linear] [dropout] add norm         runs as one add norm
mlp         [Linear] GELU [dropout]             runs as one activation kernel
            Linear, after that                  keeps the GELU's input in place of its own
"""

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import fusions, roles, swap, tracing
from normfuse.accelerate.probing import Memo
from normfuse.accelerate.swap import Finding, served
from normfuse.accelerate.tracing import Step
from normfuse.runtime import activation
from normfuse.runtime.private.modules import attribute, child_names

_LETTERS = {"linear": "L", "dropout": "D", "add": "A", "norm": "N", "gelu": "G", "gelu_tanh": "G"}
_PATTERNS = {
    "residual": "(?P<residual>L?D?AN)",
    "mlp": "(?P<activation>(?:L|(?<=.))GD?|LD(?!AN))|(?P<linear>L(?!D?AN))",
}
_APPROXIMATE = {name: approximate for approximate, name in roles.GELUS.items()}
_MOST_CHILDREN = 16

_traces = Memo[tuple[Step, ...]]()


class Group(NamedTuple):
    fusion: str | None  # a name in _PATTERNS
    steps: tuple[Step, ...]


def _steps(module: nn.Module, count: int) -> tuple[tuple[Step, ...] | str, Mapping[Any, Any]]:
    """The module's steps with each child's present role, and the children."""
    steps: tuple[Step, ...] | str
    if _is_sequential(module):
        children = {name: attribute(module, name) for name in child_names(module)}
        steps = tuple(Step("child", name) for name in children)
        if count != 1 or None in children.values():
            return "it cannot be called so", {}
    else:
        steps, children = _traces.get(module, count, tracing.trace)
        if isinstance(steps, str):
            return steps, {}
    cast = [Step(roles.role(children[s.child]), s.child) if s.child else s for s in steps]
    return tuple(step for step in cast if step.role != "identity"), children


def _is_sequential(module: nn.Module) -> bool:
    return swap.original_class(module).forward is nn.Sequential.forward


def _spelled(steps: Sequence[Step]) -> str:
    return "".join(_LETTERS.get(step.role, "x") for step in steps)


@functools.lru_cache(maxsize=1024)
def _groups(steps: tuple[Step, ...], kinds: tuple[str, ...]) -> tuple[Group, ...]:
    pattern = "|".join([*(_PATTERNS[kind] for kind in _PATTERNS if kind in kinds), "."])
    matches = re.finditer(pattern, _spelled(steps))
    return tuple(Group(match.lastgroup, steps[match.start() : match.end()]) for match in matches)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not args or not fusions.block_pays(module, args[0]) or not all(map(served, args)):
        return NotImplemented
    steps, children = _steps(module, len(args))
    if isinstance(steps, str):
        return NotImplemented
    x = args[0]
    for fusion, group in _groups(steps, swap.kinds_of(module)):
        fused = _fused(fusion, group, x, args, children) if fusion and served(x) else None
        if fused is not None:
            x = fused
            continue
        for step in group:
            x = _unfused(step, x, args, children)
            if not isinstance(x, Tensor) and not _is_sequential(module):
                return NotImplemented  # the trace took each result for a tensor, so it may be wrong
    return x


def _unfused(step: Step, x: Tensor, args: Sequence[Tensor], children: Mapping[Any, Any]) -> Any:
    if step.child:
        return children[step.child](x)
    if step.role == "add":
        return x + args[step.operand]
    if step.role == "dropout":
        return F.dropout(x, step.p)
    return F.gelu(x, approximate=_APPROXIMATE[step.role])


def _fused(
    fusion: str,
    steps: Sequence[Step],
    x: Tensor,
    args: Sequence[Tensor],
    children: Mapping[Any, Any],
) -> Tensor | None:
    linear, function, p = None, "identity", 0.0
    for step in steps:
        if step.role == "linear":
            linear = children[step.child]
        elif step.role == "dropout":
            p = roles.dropout_p(children[step.child]) if step.child else step.p
        elif step.role in _APPROXIMATE:
            function = step.role
    width = x.shape[-1] if linear is None else linear.weight.shape[0]

    if fusion == "residual":
        residual, norm = args[steps[-2].operand], children[steps[-1].child]
        if residual.shape != (*x.shape[:-1], width) or norm.normalized_shape[0] != width:
            return None
        if linear is not None:
            x = activation.linear(x, linear.weight, None)
        y: Tensor = fusions.add_norm(x, linear and linear.bias, p, residual, norm)
        return y
    if fusion == "activation" and fusions.activation_pays(x, width, function, p):
        return fusions.linear_activation(x, linear, function, p)
    if linear is not None and function == "identity":
        x = activation.linear(x, linear.weight, linear.bias)
        return F.dropout(x, p) if p else x
    return None


def _examine(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    children = list(module.children())
    if not 0 < len(children) <= _MOST_CHILDREN or isinstance(
        module, (nn.ModuleList, nn.ModuleDict)
    ):
        return []
    cast = _spelled([Step(roles.role(child)) for child in children])
    if not re.search("[LGN]", cast):
        return []
    steps, _ = _steps(module, _arguments(module))
    if isinstance(steps, str):
        if sorted(cast) == ["D", "L", "N"] and _arguments(module) == 2:
            return [Finding("residual", False, steps)]
        return [Finding("mlp", False, steps)] if "G" in cast and "L" in cast else []

    spelled, findings = _spelled(steps), []
    if "AN" in spelled:
        findings.append(Finding("residual", True))
    if re.search("[Lx]G", spelled):
        findings.append(Finding("mlp", True))
    elif _follows_a_gelu(module, steps, parent):
        findings.append(Finding("mlp", True, "it takes a GELU's result, and does not keep it"))
    return findings


def _arguments(module: nn.Module) -> int:
    parameters = inspect.signature(swap.original_class(module).forward).parameters.values()
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return max(1, sum(p.default is p.empty for p in positional) - 1)


def _follows_a_gelu(module: nn.Module, steps: Sequence[Step], parent: nn.Module | None) -> bool:
    """Whether a Linear's input is likely to come from the child before it, or from a sibling."""
    for index, step in enumerate(steps):
        if step.role != "linear" or step.child is None:
            continue
        if index:
            name = steps[index - 1].child
            sources = [module.get_submodule(name)] if name else []
        else:
            sources = [] if parent is None else [m for m in parent.children() if m is not module]
        if getattr(module, step.child).in_features in map(_gelu_width, sources):
            return True
    return False


def _gelu_width(module: nn.Module) -> int | None:
    """The width of a small module's result, if it ends with a Linear and a GELU."""
    if not 0 < len(list(module.children())) <= 4:
        return None
    steps, children = _steps(module, 1)
    match = None if isinstance(steps, str) else re.search("LGD?$", _spelled(steps))
    if match is None or isinstance(steps, str):
        return None
    return int(children[steps[match.start()].child].out_features)


HANDLER = swap.Handler(_examine, _forward)
