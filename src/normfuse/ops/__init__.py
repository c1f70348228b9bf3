"""One file for each operation: its operands, options, validation and reference."""

from normfuse.ops.activation import Activation
from normfuse.ops.adaptive import AdaptiveNorm, SampleAdaptiveNorm
from normfuse.ops.add import AddNorm
from normfuse.ops.branch_add import ScaledAdd
from normfuse.ops.channel import ChannelNorm
from normfuse.ops.clamped_glu import ClampedGlu
from normfuse.ops.declaration import Operation
from normfuse.ops.gated import GatedNorm
from normfuse.ops.glu import Glu, PackedGlu
from normfuse.ops.group import GroupNorm
from normfuse.ops.loss import CrossEntropy
from normfuse.ops.plain import PlainNorm
from normfuse.ops.rotary import Rotary, RotaryNorm
from normfuse.ops.scaled_add import AddAdaptiveNorm, ScaledAddNorm
from normfuse.ops.width_sharded import ShardedAddNorm, ShardedPlainNorm

OPERATIONS: tuple[type[Operation], ...] = (
    PlainNorm,
    AddNorm,
    ScaledAddNorm,
    AddAdaptiveNorm,
    ChannelNorm,
    GroupNorm,
    GatedNorm,
    AdaptiveNorm,
    SampleAdaptiveNorm,
    Activation,
    Glu,
    PackedGlu,
    ClampedGlu,
    ScaledAdd,
    Rotary,
    RotaryNorm,
    CrossEntropy,
    ShardedPlainNorm,
    ShardedAddNorm,
)
