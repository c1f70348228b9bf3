"""Norms across the ranks of a torch.distributed group. docs/distributed.md is the manual."""

import importlib
import sys
from typing import Any

from normfuse.distributed.functions import sequence_parallel, width_sharded
from normfuse.distributed.modules import LayerNorm, RMSNorm
from normfuse.runtime import route

__all__ = ["LayerNorm", "RMSNorm", "sequence_parallel", "width_sharded"]


def _on_dtensors(*call: Any) -> Any:
    if "torch.distributed.tensor" not in sys.modules:  # slow to import, and then there are none
        return NotImplemented
    return importlib.import_module(f"{__name__}.dtensor").run(*call)


route.SUBCLASS_HANDLERS.append(_on_dtensors)
