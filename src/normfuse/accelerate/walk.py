"""The walk over a model's modules: what each could fuse, and applying or undoing that."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normfuse.accelerate import exposure, marks, swap
from normfuse.accelerate.handlers import blocks, norms, torch_attention
from normfuse.accelerate.integrations import hf_attention, hf_layers, layer_probe
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan import devices
from normfuse.accelerate.recognize import norm_calls
from normfuse.accelerate.swap import Place
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime.private.modules import is_hooked

Model = TypeVar("Model", bound=nn.Module)

# A module belongs to the first that finds something in it.
swap.HANDLERS.update(
    torch_norm=norms.TORCH,
    group_norm=norms.GROUPS,
    torch_attention=torch_attention.HANDLER,
    hf_attention=hf_attention.HANDLER,
    hf_layer=hf_layers.HANDLER,
    gated_norm=norms.GATED,
    channel_norm=norms.CHANNELS,
    norm=norms.OTHER,
    chain=blocks.HANDLER,
)
_EXAMINED = tuple(swap.HANDLERS)
swap.HANDLERS["torch_layer"] = blocks.HANDLER  # only stored pickles name it

# By each kind of work, the keyword of `accelerate` that asks for it.
KEYWORDS = {"residual": "residuals", "attention": "attention", "mlp": "mlp", "unpad": "unpad"}
KEYWORDS |= dict.fromkeys(("layer_norm", "rms_norm", "channel_norm", "gated_norm"), "norms")
KEYWORDS |= {"group_norm": "norms", "adaptive_norm": "norms", "rotary": "attention"}
KEYWORDS |= {"adapter": "residuals", "loss": "loss", "no_logits": "logits"}


class Examined(NamedTuple):
    name: str
    module: nn.Module
    handler: str
    findings: list[Finding]
    weight: Tensor | None  # which tells the device and the dtype of its inputs


def accelerate(
    model: Model,
    *,
    norms: bool = True,
    residuals: bool = True,
    attention: bool = True,
    mlp: bool = True,
    unpad: bool = False,
    loss: bool = True,
    logits: bool = True,
) -> Model:
    """Speed up the model's norms and the work around them, in place. Returns the model.

    Parameters, hooks, state-dict keys and class names stay as they are, and so do results, within
    rounding. Dropout masks differ from torch's for the same seed. A second call only adds.

    Args:
        norms: LayerNorms and RMSNorms of any class, with any scale and shift that follow them; and
            GroupNorm, with any SiLU.
        residuals: Bias, dropout, gate, addition and norm as one kernel; and LoRA's scaling and
            addition inside its last product.
        attention: Rotary embeddings, SDPA where the call allows, and on the CPU, dropout that
            stores no mask.
        mlp: An MLP's activation as one kernel, gated or not. Backward computes its result again.
        unpad: BERT-family encoders skip padding tokens, and return zeros for them.
        loss: A cross-entropy loss as one kernel, which keeps the logits once.
        logits: With False, training with labels makes no logits, and returns None for them.
    """
    flags = {"norms": norms, "residuals": residuals, "attention": attention, "mlp": mlp}
    flags |= {"unpad": unpad, "loss": loss, "logits": loss and not logits}
    if not (loss or logits):
        raise ValueError("accelerate: logits=False needs loss=True")
    wanted = {kind for kind, keyword in KEYWORDS.items() if flags[keyword]}
    wanted |= {marks.PROTECTION} if wanted else set()
    wanted |= {marks.RECOMPUTE} if norms or mlp else set()
    wanted |= {marks.DIVISOR} if residuals else set()
    wanted |= {marks.FORK} if norms and residuals else set()
    changes: dict[nn.Module, tuple[str, set[str]]] = {}

    def add(module: nn.Module, handler: str, *kinds: str) -> None:
        changes.setdefault(module, (handler, set()))[1].update(kinds)

    for _, module, handler, findings, _ in examined("accelerate", model, wanted):
        if kinds := [each.kind for each in findings if each.fusable and each.kind in wanted]:
            add(module, handler, *kinds)
        for each in (
            filter(hf_attention.uses_registry, module.modules()) if "unpad" in kinds else ()
        ):
            add(each, "hf_attention", "unpad")
    for module in exposure.with_raw_access(_in_python(model)) if changes else ():
        for each in list(exposure.shown_to(module, changes)):
            add(each, "chain", marks.EXPOSED)
        if module in changes or not _obstacle(module, exposure.with_fixed_classes([module])):
            add(module, "chain", marks.EXPOSED, marks.RAW)
    with rolled_back(model, always=False):
        for module, (handler, added) in changes.items():
            swap.apply(module, handler, tuple(sorted({*marks.mark_of(module), *added})))
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place. Returns the model."""
    for module in checked("restore", model).modules():
        swap.undo(module)
    return model


def checked(caller: str, model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is {type(model).__name__}, expected a torch.nn.Module")
    return model


@contextmanager
def rolled_back(model: nn.Module, always: bool) -> Iterator[None]:
    """Put every module's class and mark back: after an error, or always."""
    before = [(module, type(module), marks.mark_of(module)) for module in model.modules()]
    try:
        yield
        before = before if always else []
    finally:
        for module, kind, mark in before:
            if type(module) is not kind:
                swap.set_class(module, kind)
            vars(module).pop(marks.MARK, None)
            vars(module).update({marks.MARK: mark} if mark else {})


def examined(caller: str, model: nn.Module, wanted: Collection[str]) -> Iterator[Examined]:
    """Every module with something to say. Whole layers are probed only for the wanted kinds."""
    modules, stage = dict(checked(caller, model).named_modules()), blocks.stage()
    fixed = exposure.with_fixed_classes(_in_python(model))
    weights: dict[str, Tensor | None] = {}
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        weights[name] = weight = next(filter(_tells, module.parameters()), weights.get(parent))
        dtype = (
            weight.dtype if weight is not None and weight.dtype in KERNEL_DTYPES else torch.float32
        )
        on_gpu = devices.on_gpu(torch.device("cpu") if weight is None else weight.device)
        place = Place(modules.get(parent) if name else None, dtype, on_gpu, stage)
        taken = marks.handler_of(module)
        for handler in (
            () if not marks.has_python_forward(module) else [taken] if taken else _EXAMINED
        ):
            if findings := swap.HANDLERS[handler].examine(module, place):
                if not taken and norms.is_declined(findings):  # it may call torch's function
                    inside = blocks.examine(module, place)
                    if any(each.fusable and each.kind in norm_calls.NAMES for each in inside):
                        handler, findings = "chain", inside
                obstacle = "" if taken else _obstacle(module, fixed)
                findings = [
                    _confirmed(module, handler, each, wanted, obstacle) for each in findings
                ]
                yield Examined(name, module, handler, findings, weight)
                break


def _in_python(model: nn.Module) -> list[nn.Module]:
    return [*filter(marks.has_python_forward, model.modules())]


def _tells(parameter: Tensor) -> bool:
    """Quantised weights tell no dtype, and those on the meta device are yet to be loaded."""
    inexact = parameter.is_floating_point() or parameter.is_complex()
    return inexact and parameter.itemsize > 1 and not parameter.is_meta


def _obstacle(module: nn.Module, fixed: dict[nn.Module, str]) -> str:
    """Why the module cannot be swapped, or ""."""
    if not swap.reaches_forward(module):
        return "its forward was replaced on the instance"
    if parametrize.is_parametrized(module):
        return "it is parametrized, which needs its class to stay"
    return fixed.get(module, "")


def _confirmed(
    module: nn.Module, handler: str, found: Finding, wanted: Collection[str], reason: str
) -> Finding:
    if not found.fusable:
        return found
    if handler == "hf_layer" and found.kind in ("attention", "unpad") and found.kind in wanted:
        # A global hook would see the probe's calls. Without one, the layer's first call probes it.
        if not is_hooked(nn.Module()):
            reason = reason or layer_probe.obstacle(module, found.kind)
    return Finding(found.kind, False, reason) if reason else found
