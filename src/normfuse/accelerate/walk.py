"""The walk over a model's modules: what each could fuse, and applying or undoing that."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from normfuse.accelerate import swap
from normfuse.accelerate.handlers import blocks, torch_attention
from normfuse.accelerate.integrations import hf_attention, hf_layers, layer_probe
from normfuse.accelerate.recognize import group_norms, norms
from normfuse.accelerate.rules import in_place
from normfuse.accelerate.swap import Finding, Place
from normfuse.runtime.private.modules import is_hooked

Model = TypeVar("Model", bound=nn.Module)

# A module belongs to the first that finds something in it.
swap.HANDLERS.update(
    torch_norm=norms.TORCH,
    group_norm=group_norms.HANDLER,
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


class Site(NamedTuple):
    name: str
    module: nn.Module
    handler: str
    findings: list[Finding]


def accelerate(
    model: Model,
    *,
    norms: bool = True,
    residuals: bool = True,
    attention: bool = True,
    mlp: bool = True,
    unpad: bool = False,
) -> Model:
    """Speed up the model's norms and the work around them, in place. Returns the model.

    Parameters, hooks, state-dict keys and class names stay as they are, and so do results, within
    rounding. Dropout masks differ from torch's for the same seed. A second call only adds.

    Args:
        norms: LayerNorms and RMSNorms of any class, with any scale and shift that follow them; and
            GroupNorm, with any SiLU.
        residuals: Bias, dropout, gate, addition and norm as one kernel.
        attention: Rotary embeddings, SDPA where the call allows, and on the CPU, dropout that
            stores no mask.
        mlp: An MLP's activation as one kernel, gated or not. Backward computes its result again.
        unpad: BERT-family encoders skip padding tokens, and return zeros for them.
    """
    flags = {"norms": norms, "residuals": residuals, "attention": attention, "mlp": mlp}
    flags["unpad"] = unpad
    wanted = {kind for kind, keyword in KEYWORDS.items() if flags[keyword]}
    wanted |= {in_place.KIND} if wanted else set()
    changes = []
    for _, module, handler, findings in sites("accelerate", model, wanted):
        kinds = [finding.kind for finding in findings if finding.fusable and finding.kind in wanted]
        changes += [(module, handler, kinds)] if kinds else []
        if "unpad" in kinds:
            inside = filter(hf_attention.uses_registry, module.modules())
            changes += [(each, "hf_attention", ["unpad"]) for each in inside]
    with rolled_back(model, always=False):
        for module, handler, kinds in changes:
            swap.apply(module, handler, tuple(sorted({*swap.kinds_of(module), *kinds})))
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
    before = [(module, type(module), swap.kinds_of(module)) for module in model.modules()]
    try:
        yield
        before = before if always else []
    finally:
        for module, kind, kinds in before:
            if type(module) is not kind:
                swap.set_class(module, kind)
            vars(module).pop(swap.MARK, None)
            vars(module).update({swap.MARK: kinds} if kinds else {})


def sites(caller: str, model: nn.Module, wanted: Collection[str]) -> Iterator[Site]:
    """Every module with something to say. Whole layers are probed only for the wanted kinds."""
    modules = dict(checked(caller, model).named_modules())
    latest: dict[str, nn.Module] = {}  # by its parent's name, the last child so far
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        place = Place(modules.get(parent), latest.get(parent)) if name else Place(None, None)
        latest.update({parent: module} if name else {})
        if not inspect.isfunction(inspect.getattr_static(swap.original_class(module), "forward")):
            continue  # TorchScript's
        taken = swap.handler_of(module)
        for handler in [taken] if taken else _EXAMINED:
            if findings := swap.HANDLERS[handler].examine(module, place):
                findings = [_confirmed(module, handler, each, wanted) for each in findings]
                yield Site(name, module, handler, findings)
                break


def _confirmed(module: nn.Module, handler: str, found: Finding, wanted: Collection[str]) -> Finding:
    reason = ""
    if not found.fusable:
        return found
    if swap.handler_of(module) is None:
        if not swap.reaches_forward(module):
            reason = "its forward was replaced on the instance"
        elif parametrize.is_parametrized(module):
            reason = "it is parametrized, which needs its class to stay"
    if handler == "hf_layer" and found.kind in ("attention", "unpad") and found.kind in wanted:
        # A global hook would see the probe's calls. Without one, the layer's first call probes it.
        if not is_hooked(nn.Module()):
            reason = reason or layer_probe.obstacle(module, found.kind)
    return Finding(found.kind, False, reason) if reason else found
