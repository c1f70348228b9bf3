"""One file for each rule. The first that matches an expression or takes a call has it."""

from normfuse.accelerate.rewrite import calls, delegates
from normfuse.accelerate.rewrite.engine import Rewriter
from normfuse.accelerate.rules import (
    adaptive,
    add_norm,
    branch,
    branch_scale,
    gated_mlp,
    group_silu,
    in_place,
    mlp,
    normed,
    registry,
    rotary,
)

_RULES = (
    *(registry, delegates, adaptive, calls, in_place, add_norm, normed, group_silu),
    *(branch, mlp, gated_mlp, branch_scale, rotary),
)
REWRITER = Rewriter([each.RULE for each in _RULES], [delegates.WRAPPER_RULE])
