"""One file for each rule. The first that matches an expression or takes a call has it."""

from normfuse.accelerate.rewriting import calls, delegates
from normfuse.accelerate.rewriting.engine import Rewriter
from normfuse.accelerate.rules import (
    add_norm,
    branch,
    gated_mlp,
    in_place,
    mlp,
    normed,
    registry,
    rotary,
)

_RULES = (registry, delegates, calls, in_place, add_norm, normed, branch, mlp, gated_mlp, rotary)
REWRITER = Rewriter([each.RULE for each in _RULES], [delegates.WRAPPER_RULE])
