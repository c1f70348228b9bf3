"""What is measured: operations, shapes and types."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from normfuse.check.cases import Case
from normfuse.spec import KERNEL_DTYPES

Shape = tuple[int, int]


class Operation(NamedTuple):
    function: str
    options: Mapping[str, Any]
    without: tuple[str, ...]
    # Tensors of the input's size that must be read or written.
    forward_traffic: int
    backward_traffic: int

    def case(self, shape: Shape, dtype: torch.dtype) -> Case:
        return Case(
            "bench", self.function, shape, dtype, self.options, without=self.without, mean=0
        )


OPERATIONS = {
    "layer_norm": Operation("layer_norm", {}, (), 2, 3),
    "rms_norm": Operation("rms_norm", {}, (), 2, 3),
    "add_layer_norm": Operation("add_layer_norm", {}, (), 3, 3),
    "add_rms_norm": Operation("add_rms_norm", {"return_sum": True}, ("input_bias",), 4, 4),
    "dropout": Operation("add_layer_norm", {"dropout_p": 0.1}, (), 3, 4),
}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in KERNEL_DTYPES}

CPU_SHAPES = (
    *((1, 4096), (128, 768), (2048, 768), (512, 4096)),
    *((4096, 833), (65536, 128), (262144, 16), (8192, 4096)),
)
GPU_SHAPES = ((1, 4096), (128, 4096), (4096, 1024), (4096, 4096))
GPU_WIDTHS = (16, 64, 128, 384, 768, 833, 1024, 4096, 8192, 16384, 32768, 65536)
LARGE_BYTES = 256 << 20


class Cell(NamedTuple):
    operation: str
    dtype: str
    rows: int
    width: int

    def case(self) -> Case:
        return OPERATIONS[self.operation].case((self.rows, self.width), DTYPES[self.dtype])

    def __str__(self) -> str:
        return f"{self.operation} {self.dtype} {self.rows}x{self.width}"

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

    def default_shapes(dtype: str) -> Sequence[Shape]:
        if device.type == "cpu":
            return ((1, 4096), (2048, 768)) if quick else CPU_SHAPES
        if quick:
            return ((4096, 1024), large_shape(4096, dtype))
        return (*GPU_SHAPES, *(large_shape(width, dtype) for width in GPU_WIDTHS))

    cells = [
        Cell(operation, dtype, *shape)
        for operation in operations or OPERATIONS
        for dtype in dtypes or (("float32", "bfloat16") if quick else DTYPES)
        for shape in shapes or default_shapes(dtype)
    ]
    return list(dict.fromkeys(cells))
