"""The calls that need the most shared memory: every option and mixed types, at the widest."""

import itertools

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
FORMS = [
    ("add_layer_norm", bf16, SUM | SAVES, {"residual": f32}, None),
    ("add_layer_norm", bf16, SUM | SAVES, {"weight": f32}, None),
    ("add_layer_norm", f32, EVERYTHING | SAVES, {}, None),
    ("add_layer_norm", bf16, EVERYTHING | {"sum_dtype": f32}, WIDE, None),
    ("add_rms_norm", bf16, {"out_dtype": f32}, WIDE, None),
    ("layer_norm", bf16, SAVES, WIDE, None),
    ("rms_norm", bf16, {}, WIDE, None),
    ("gated_rms_norm", bf16, {"gate_first": True}, {"gate": f32, "weight": f32}, None),
    ("adaptive_layer_norm", bf16, {"sigmoid": True}, {"scale": f32, "shift": f32}, 2),
    ("adaptive_layer_norm", bf16, {}, {"scale": f32, "shift": f32}, 1),
]
WIDTHS = (4096, 8192, 16384, 1024)
HUNGRY = [
    Case("", function, (2, 2, width), dtype, options, types, residual_shape=n and (2, n, width))
    for width, (function, dtype, options, types, n) in itertools.product(WIDTHS, FORMS)
]
