"""ColossalAI's LayerNorm for 1D tensor parallelism."""

import warnings
from typing import Any

import torch

from normfuse import distributed, modules
from normfuse.distributed import groups
from normfuse.distributed.groups import Group
from normfuse.distributed.modules import entries_under

__all__ = ["LayerNorm1D"]


class LayerNorm1D(distributed.LayerNorm):
    """Replicated over `group`, whose first rank alone saves the parameters.

    It loads `weight` and `bias` from that rank. It also loads the `module.weight` and `module.bias`
    that ColossalAI has saved on every rank since 0.2.6.
    """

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
        self._warn_of_default_group()

    forward = modules.LayerNorm.forward

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._warn_of_default_group()  # the module may be older than the process group
        super()._save_to_state_dict(*args, **kwargs)

    def _entries(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
        self._warn_of_default_group()
        keys = {
            f"{prefix}module.{name}": prefix + name
            for name, _ in self.named_parameters(recurse=False)
            if prefix + name not in state_dict  # given both, the other one is unexpected
        }
        renamed = {keys.get(key, key): value for key, value in state_dict.items()}
        first_ranks = super()._entries(renamed, prefix)  # a collective, so every rank takes part
        return entries_under(renamed, prefix) if keys.keys() & state_dict else first_ranks

    def _warn_of_default_group(self) -> None:
        if self.group is None and (size := groups.size(None)) > 1:
            warnings.warn(
                f"LayerNorm1D has no group, so rank 0 saves and loads it for all {size} ranks, "
                "which is wrong under pipeline parallelism. Pass the tensor-parallel group as "
                "group=, or torch.distributed.group.WORLD if that is all ranks.",
                stacklevel=1,  # so that it shows once, and not for each caller
            )
