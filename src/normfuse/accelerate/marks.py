"""What a swapped module carries: the kinds of work to fuse, and what has become of them."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

# The instance attribute that switches the fused forward on. It lets `restore` work where others
# have since subclassed the module or kept its bound forward.
MARK = "_normfuse_kinds"
# Attributes of a swapped class.
ORIGINAL, HANDLER, FORWARD = "_normfuse_original", "_normfuse_handler", "_normfuse_forward"

NEARLY_NONE = 1e-12  # a rate that takes the dropout path and drops nothing
# Kinds that are not reported. The module changes a child's input in place; code that sees its
# inputs and results might change them through `.data`; or its own code might.
PROTECTION, EXPOSED, RAW = "in_place", "exposed", "raw_access"
RECOMPUTE = "recompute"  # it has a linear layer whose input backward can make again
FORK = "fork"  # it has a norm whose backward can add the gradient of a residual
DIVISOR = "divisor"  # it divides a linear layer's result by a setting of 1
CALLED, DROPOUT = "called", "dropout"  # these are only noted


class Finding(NamedTuple):
    """What becomes of one kind of work in a module."""

    kind: str
    fusable: bool
    reason: str = ""  # why not, or else what to know
    idle: bool = False  # fusable, but not while the reason holds

    @property
    def is_fused(self) -> bool:
        return self.fusable and not self.idle


def summary(findings: Iterable[Finding]) -> list[Finding]:
    """The best for each kind."""
    best: dict[str, Finding] = {}
    for each in findings:
        known = best.setdefault(each.kind, each)
        best[each.kind] = max(known, each, key=lambda found: (found.is_fused, found.fusable))
    return list(best.values())


class Mark(tuple[str, ...]):
    """The kinds. It is stored as a plain tuple, and a copy has nothing else."""

    any_size = False  # whether to fuse where that does not pay
    drops: bool | None = None  # in `verify`: whether eval mode takes training's dropout kernels
    met_a_mode = False  # whether the last forward went to stock for a function mode

    def __init__(self, kinds: Iterable[str] = ()) -> None:
        self.is_for_backward = {PROTECTION, RECOMPUTE, FORK, DIVISOR}.issuperset(self)
        self.ran: dict[object, tuple[Finding, ...]] = {}  # what each site did last

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tuple, (list(self),)

    def __deepcopy__(self, memo: object) -> "Mark":
        return Mark(self)

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in list(self.ran.values()) for finding in findings]


UNMARKED = Mark()


def mark_of(module: nn.Module) -> Mark:
    mark: Mark = module.__dict__.get(MARK, UNMARKED)
    return mark


def fuse_at_any_size(model: nn.Module) -> None:
    """For measuring and checking: an accelerated model fuses even where that is slower."""
    for mark in filter(None, map(mark_of, model.modules())):
        mark.any_size = True


def note(module: nn.Module, *findings: Finding) -> None:
    """What code outside any site has done."""
    if mark := mark_of(module):
        mark.ran.update({each.kind: (each,) for each in findings})


def dropout_p(mark: Mark, p: float, training: bool) -> float:
    """The rate for a dropout. `verify` takes training's path in eval mode."""
    if p and not training and mark.drops is not None:
        mark.ran[DROPOUT] = (Finding(DROPOUT, True),)
        return NEARLY_NONE * mark.drops
    return float(p) if training else 0.0


def handler_of(module: nn.Module) -> str | None:
    return getattr(type(module), HANDLER, None)


def true_class(module: nn.Module) -> Any:
    """The class that the module would have without the swap. A later subclass stays itself."""
    return vars(type(module)).get(ORIGINAL, type(module))


@functools.lru_cache(maxsize=4096)
def _swapped_ancestor(kind: type) -> Any:
    return next((each for each in kind.__mro__ if ORIGINAL in vars(each)), None)


def owner_of_forward(kind: Any) -> Any:
    """The class whose `forward` is the model's own code for this class."""
    swapped = _swapped_ancestor(kind)
    return getattr(kind, ORIGINAL) if swapped and kind.forward is getattr(kind, FORWARD) else kind


def has_python_forward(module: nn.Module) -> bool:
    """TorchScript's modules have none."""
    return inspect.isfunction(inspect.getattr_static(type(module), "forward"))


def forward_of(module: nn.Module) -> Any:
    return owner_of_forward(type(module)).forward
