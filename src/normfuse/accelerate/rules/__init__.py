"""One file for each fusion. The first rule that takes an expression has it."""

from normfuse.accelerate.rewrite.engine import REWRITER
from normfuse.accelerate.rules import (
    activation,
    adapter,
    adaptive,
    add_norm,
    branch,
    branch_scale,
    channel_sum,
    delegates,
    fork,
    gated_mlp,
    group_silu,
    head,
    hooked,
    in_place,
    loss,
    norm,
    registry,
    reshaped_sum,
    rotary,
    sums,
    whole_gate,
)
from normfuse.accelerate.rules.expressions import ON_CALL, ON_PRODUCT, ON_SUM, match

ON_CALL += [adaptive.on_call, add_norm.on_call, channel_sum.on_call, norm.on_call]
ON_CALL += [group_silu.on_call, head.on_call, adapter.on_call]
ON_CALL += [branch.on_call, activation.on_call, branch_scale.on_call, hooked.on_call]
ON_CALL += [rotary.on_call, whole_gate.on_call]
ON_PRODUCT += [head.on_product, adapter.on_product]
ON_PRODUCT += [adaptive.on_product, gated_mlp.on_product, branch_scale.on_product]
ON_SUM += [adapter.on_sum, adaptive.on_sum, branch_scale.on_sum, sums.on_sum]

REWRITER.matchers += [in_place.match, registry.match, rotary.match]
REWRITER.matchers += [activation.match, delegates.match, adaptive.match, branch_scale.match]
REWRITER.matchers += [fork.match, match, reshaped_sum.match, norm.match, gated_mlp.match]
REWRITER.matchers += [loss.match, head.match]
REWRITER.wrapper_matchers += [delegates.match_handover]
