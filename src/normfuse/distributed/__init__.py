"""Norms across the ranks of a torch.distributed group. docs/distributed.md is the manual."""

from normfuse.distributed.functions import sequence_parallel, width_sharded
from normfuse.distributed.modules import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "sequence_parallel", "width_sharded"]
