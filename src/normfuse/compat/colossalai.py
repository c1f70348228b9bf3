"""ColossalAI's LayerNorm for 1D tensor parallelism."""

import torch

from normfuse import distributed, modules
from normfuse.distributed.groups import Group

__all__ = ["LayerNorm1D"]


class LayerNorm1D(distributed.LayerNorm):
    """Replicated over `group`, whose first rank alone saves and loads the parameters."""

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        bias: bool = True,
        dtype: torch.dtype | None = None,
        *,
        group: Group = None,
    ) -> None:
        super().__init__(
            normalized_shape, eps, bias=bias, dtype=dtype, mode="replicated", group=group
        )

    forward = modules.LayerNorm.forward
