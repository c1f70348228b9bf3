"""One file for each rule. The first that matches an expression or takes a call has it."""

from normfuse.accelerate.rewriting import calls
from normfuse.accelerate.rewriting.engine import Rewriter
from normfuse.accelerate.rules import add_norm, branch, in_place, mlp, registry

REWRITER = Rewriter(
    [registry.RULE, calls.RULE, in_place.RULE, add_norm.RULE, branch.RULE, mlp.RULE]
)
