"""What is measured: operations, shapes and types."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.tools.check.cases import TABLES, Case

Shape = tuple[int, int]


class Operation(NamedTuple):
    function: str
    options: Mapping[str, Any]
    without: tuple[str, ...]
    # Tensors of the input's size that must be read or written.
    forward_traffic: int
    backward_traffic: int
    family: str = ""  # what it is averaged with; the plain and add norms have none
    # Its own rows, width and span, in place of the device's shapes. A span is the positions of an
    # image, the columns of a group, the tokens of a sample, or the heads of a token.
    shapes: Sequence[tuple[int, int, int]] = ()
    quantized: torch.dtype | None = None  # it then has no backward, and writes a byte an element


_CONVNEXT_T = [(8 * side**2, 96 * 56 // side, side**2) for side in (56, 28, 14, 7)]
# A VAE's decoder, and Stable Diffusion's UNet at its widest.
_GROUP_NORMS = [(2 * 128**2, 256, 128**2), (256**2, 128, 256**2), (4 * 64**2, 320, 64**2)]
_GROUP_NORM = Operation(
    "group_norm", {"num_groups": 32, "activation": "silu"}, (), 2, 3, "group_norm", _GROUP_NORMS
)
_PROMPTS = [(2048, 4096, 0), (512, 4096, 0), (4096, 1024, 0)]  # as a server takes them in

OPERATIONS = {
    "layer_norm": Operation("layer_norm", {}, (), 2, 3),
    "rms_norm": Operation("rms_norm", {}, (), 2, 3),
    "add_layer_norm": Operation("add_layer_norm", {}, (), 3, 3),
    "add_layer_norm_no_bias": Operation("add_layer_norm", {}, ("input_bias",), 3, 3),
    "add_rms_norm": Operation("add_rms_norm", {"return_sum": True}, ("input_bias",), 4, 4),
    "dropout": Operation("add_layer_norm", {"dropout_p": 0.1}, (), 3, 4, "dropout"),
    "channels": Operation("channel_layer_norm", {"dim": 1}, (), 2, 3, "channels", _CONVNEXT_T),
    # Mamba 2 at 130M and 2.7B, and at 7B in groups; Qwen3-Next's heads.
    "gate_first": Operation(
        "gated_rms_norm", {"gate_first": True}, (), 3, 5, "gated",
        [(2048, 1536, 0), (512, 5120, 0), (512, 8192, 1024)],
    ),
    "gate_after": Operation("gated_rms_norm", {}, (), 3, 5, "gated", [(16384, 128, 0)]),
    # DiT-B, with a scale for each sample; Protenix's tokens and atoms, with one for each row.
    "adaptive": Operation(
        "adaptive_layer_norm", {}, (), 2, 3, "adaptive", [(4096, 768, 256), (2048, 768, 1024)]
    ),
    "adaptive_sigmoid": Operation(
        "adaptive_layer_norm", {"sigmoid": True}, (), 4, 5, "adaptive",
        [(384, 768, 0), (24576, 128, 0)],
    ),
    # Llama's hidden width at 135M, and a larger one; 16 heads of 128 and 9 of 64, over 512 tokens.
    "glu": Operation("glu", {}, (), 3, 5, "glu", [(2048, 4096, 0), (2048, 1536, 0)]),
    "rotary": Operation("rotary", {}, (), 2, 2, "rotary", [(65536, 128, 16), (18432, 64, 9)]),
    "rotary_norm": Operation("rotary_rms_norm", {}, (), 2, 3, "rotary", [(65536, 128, 16)]),
    "group_norm": _GROUP_NORM,
    "group_norm_last": _GROUP_NORM,
    # ViT-B with LayerScale; the gated residual of DiT-B and of Flux, with the norm after it.
    "layer_scale": Operation(
        "add_layer_norm", {"return_sum": True}, ("input_bias",), 4, 6, "input_scale",
        [(4096, 768, 0)],
    ),
    "add_adaptive": Operation(
        "add_adaptive_layer_norm", {"return_sum": True}, ("input_bias",), 4, 6, "input_scale",
        [(4096, 768, 256), (1024, 3072, 1024)],
    ),
    "int8": Operation("rms_norm", {}, (), 1, 0, "quantized", _PROMPTS, torch.int8),
    "float8": Operation("rms_norm", {}, (), 1, 0, "quantized", _PROMPTS, torch.float8_e4m3fn),
}  # fmt: skip
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in KERNEL_DTYPES}

CPU_SHAPES = (
    *((1, 4096), (128, 768), (2048, 768), (512, 4096)),
    *((4096, 833), (65536, 128), (262144, 16), (8192, 4096)),
)
GPU_SHAPES = ((1, 4096), (128, 4096), (4096, 1024), (4096, 4096))
GPU_WIDTHS = (16, 64, 128, 384, 768, 833, 1024, 4096, 8192, 16384, 32768, 65536)
LARGE_BYTES = 256 << 20
_TOKENS = 512
_GPU_BATCHES = 16  # times as many rows for the operations that have their own shapes


class Cell(NamedTuple):
    operation: str
    dtype: str
    rows: int
    width: int
    span: int = 0

    def case(self) -> Case:
        function, options, without, *_ = OPERATIONS[self.operation]
        shape: tuple[int, ...] = (self.rows, self.width)
        more: dict[str, Any] = {}
        span = self.span or self.rows
        of_scale: tuple[int, ...] | None = None
        if self.operation == "channels":
            shape = (self.rows // span, self.width, span)
        elif function == "group_norm":
            height = math.gcd(span, math.isqrt(span))
            shape = (self.rows // span, self.width, height, span // height)
            options = {**options, "num_groups": math.gcd(self.width, options["num_groups"])}
            more = {"layout": "channels_last" if "last" in self.operation else "dense"}
        elif self.operation == "layer_scale":
            more = {"input_scale_shape": (self.width,)}
        elif self.operation == "add_adaptive":
            shape, of_sample = ((self.rows // span, each, self.width) for each in (span, 1))
            more = {"scale_shape": of_sample, "input_scale_shape": of_sample}
        elif self.operation == "adaptive":
            shape, of_scale = ((self.rows // span, each, self.width) for each in (span, 1))
        elif "rotary" in self.operation:  # a view of [samples, tokens, heads, width]
            tokens = math.gcd(self.rows // span, _TOKENS)
            shape, of_scale = (
                (self.rows // span // tokens, span, tokens, self.width),
                (tokens, self.width),
            )
            more = {"layout": "heads", "frozen": TABLES}
        elif self.span and "gate" in self.operation:
            options = {**options, "group_size": span}
        dtype, more["quantized"] = DTYPES[self.dtype], OPERATIONS[self.operation].quantized
        return Case(
            "bench", function, shape, dtype, options,
            without=without, residual_shape=of_scale, mean=0, **more,
        )  # fmt: skip

    def __str__(self) -> str:
        span = f" in spans of {self.span}" if self.span else ""
        return f"{self.operation} {self.dtype} {self.rows}x{self.width}{span}"

    @property
    def shape_name(self) -> str:
        """The same for the shapes that differ between dtypes only to keep their size."""
        large = (self.rows, self.width) == large_shape(self.width, self.dtype)
        return f"256 MiB x{self.width}" if large else f"{self.rows}x{self.width}"

    @property
    def input_bytes(self) -> int:
        return self.rows * self.width * DTYPES[self.dtype].itemsize


def large_shape(width: int, dtype: str) -> Shape:
    return LARGE_BYTES // (width * DTYPES[dtype].itemsize), width


def grid(
    device: torch.device,
    operations: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    shapes: Sequence[Shape] = (),
    quick: bool = False,
) -> list[Cell]:
    """The device's grid. Each argument that is given replaces that axis."""

    def default_shapes(operation: str, dtype: str) -> Sequence[tuple[int, ...]]:
        if own := OPERATIONS[operation].shapes:
            times = 1 if device.type == "cpu" else _GPU_BATCHES
            return [(rows * times, *others) for rows, *others in own[: 1 if quick else None]]
        if device.type == "cpu":
            return ((1, 4096), (2048, 768)) if quick else CPU_SHAPES
        if quick:
            return ((4096, 1024), large_shape(4096, dtype))
        return (*GPU_SHAPES, *(large_shape(width, dtype) for width in GPU_WIDTHS))

    cells = [
        Cell(operation, dtype, *shape)
        for operation in operations or OPERATIONS
        for dtype in dtypes or (("float32", "bfloat16") if quick else DTYPES)
        for shape in shapes or default_shapes(operation, dtype)
    ]
    return list(dict.fromkeys(cells))
