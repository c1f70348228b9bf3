"""Fast, accurate LayerNorm and RMSNorm, fused with the bias, dropout and residual around them."""

from normfuse import distributed as distributed  # which lets the functions take DTensors
from normfuse.accelerate import accelerate, report, restore, verify
from normfuse.backends import use_backend
from normfuse.functional import (
    adaptive_layer_norm,
    adaptive_rms_norm,
    add_adaptive_layer_norm,
    add_adaptive_rms_norm,
    add_layer_norm,
    add_rms_norm,
    channel_layer_norm,
    channel_rms_norm,
    cross_entropy,
    gated_rms_norm,
    glu,
    group_norm,
    layer_norm,
    linear_cross_entropy,
    rms_norm,
    rotary,
    rotary_layer_norm,
    rotary_rms_norm,
)
from normfuse.modules import GroupNorm, LayerNorm, LayerNorm2d, RMSNorm, RMSNorm2d
from normfuse.quantizing import quantized

__version__ = "0.1.0"

__all__ = [
    "GroupNorm",
    "LayerNorm",
    "LayerNorm2d",
    "RMSNorm",
    "RMSNorm2d",
    "accelerate",
    "adaptive_layer_norm",
    "adaptive_rms_norm",
    "add_adaptive_layer_norm",
    "add_adaptive_rms_norm",
    "add_layer_norm",
    "add_rms_norm",
    "channel_layer_norm",
    "channel_rms_norm",
    "cross_entropy",
    "gated_rms_norm",
    "glu",
    "group_norm",
    "layer_norm",
    "linear_cross_entropy",
    "quantized",
    "report",
    "restore",
    "rms_norm",
    "rotary",
    "rotary_layer_norm",
    "rotary_rms_norm",
    "use_backend",
    "verify",
]
