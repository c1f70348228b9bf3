"""One file for each fusion. The first rule that takes an expression has it."""

from normfuse.accelerate.rewrite.engine import REWRITER
from normfuse.accelerate.rules import (
    activation,
    adaptive,
    add_norm,
    branch,
    branch_scale,
    delegates,
    gated_mlp,
    group_silu,
    hooked,
    in_place,
    norm,
    registry,
    rotary,
    sums,
)
from normfuse.accelerate.rules.expressions import ON_CALL, ON_PRODUCT, ON_SUM, match

ON_CALL += [adaptive.on_call, add_norm.on_call, norm.on_call, group_silu.on_call]
ON_CALL += [branch.on_call, activation.on_call, branch_scale.on_call, hooked.on_call]
ON_PRODUCT += [adaptive.on_product, gated_mlp.on_product, branch_scale.on_product]
ON_SUM += [adaptive.on_sum, sums.on_sum]

REWRITER.matchers += [in_place.match, registry.match, delegates.match, adaptive.match, match]
REWRITER.matchers += [norm.match, gated_mlp.match, rotary.match]
REWRITER.wrapper_matchers += [delegates.match_handover]
