"""Fast, accurate LayerNorm and RMSNorm, fused with the bias, dropout and residual around them."""

from normfuse.accelerate import accelerate, report, restore, verify
from normfuse.backends import use_backend
from normfuse.functional import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from normfuse.modules import LayerNorm, RMSNorm

__version__ = "0.1.0"

__all__ = [
    "LayerNorm",
    "RMSNorm",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "report",
    "restore",
    "rms_norm",
    "use_backend",
    "verify",
]
