"""The calls that need the most shared memory: every option and mixed types, at the widest."""

from torch import bfloat16 as bf16
from torch import float32 as f32

from normfuse.tools.check.cases import Case

SAVES, SUM = {"save_output": True}, {"return_sum": True}
WIDE = dict.fromkeys(("input_bias", "weight", "bias"), f32)
EVERYTHING = {
    **SUM,
    "dropout_p": 0.1,
    "alpha": 2.0,
    "weight_offset": 1.0,
    "round_before_weight": True,
}
# With the widths at which each one's tile is at its largest.
FORMS = [
    ("add_layer_norm", bf16, SUM | SAVES, {"residual": f32}, [4096]),
    ("add_layer_norm", bf16, SUM | SAVES, {"weight": f32}, [4096]),
    ("add_layer_norm", f32, EVERYTHING | SAVES, {}, [4096, 32768]),
    ("add_layer_norm", bf16, EVERYTHING | {"sum_dtype": f32}, WIDE, [4096, 8192]),
    ("add_rms_norm", bf16, {"out_dtype": f32}, WIDE, [8192]),
    ("layer_norm", bf16, SAVES, WIDE, [2048]),
    ("rms_norm", bf16, {}, WIDE, [16384]),
    ("gated_rms_norm", bf16, {"gate_first": True}, {"gate": f32, "weight": f32}, [4096]),
    ("adaptive_layer_norm", bf16, {"sigmoid": True}, {"scale": f32, "shift": f32}, [4096]),
]
HUNGRY = [
    Case("", function, (2, 2, width), dtype, options, types)
    for function, dtype, options, types, widths in FORMS
    for width in widths
]
HUNGRY += [
    Case(
        "", "adaptive_rms_norm", (2, 2, 4096), bf16, {}, {"scale": f32}, residual_shape=(2, 1, 4096)
    ),
    Case("", "channel_layer_norm", (2, 192, 49), bf16, {"dim": 1}, WIDE),
    Case(
        "", "add_adaptive_layer_norm", (2, 2, 4096), bf16, SUM | {"dropout_p": 0.1},
        {"residual": f32, "scale": f32}, input_scale_shape=(2, 2, 4096),
    ),
]  # fmt: skip
