"""Stored fx graphs name these functions here."""

from normfuse.functional import (
    adaptive_layer_norm,
    adaptive_rms_norm,
    channel_layer_norm,
    channel_rms_norm,
    gated_rms_norm,
)

__all__ = [
    "adaptive_layer_norm",
    "adaptive_rms_norm",
    "channel_layer_norm",
    "channel_rms_norm",
    "gated_rms_norm",
]
