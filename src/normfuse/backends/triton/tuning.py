"""Tile shapes. They depend on the Spec and the GPU, never on the row count.

They are chosen from the compiler's reports for sm_90, which tests/test_triton_compile.py checks:
128-bit accesses, no spills, and room on a processor for all the programs that are counted on.
"""

from typing import NamedTuple

import torch

from normfuse.ops.declaration import ActivationSpec, Spec

# A processor has this many registers for each of this many threads.
_REGISTERS, _MOST_THREADS = 128, 512
_POSITIONS = 32


class Gpu(NamedTuple):
    processors: int
    warp_size: int
    nvidia: bool = False
    shared_memory: int = 0  # bytes on a processor for staging loads; 0 turns that off

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls(processors=2, warp_size=32)  # the interpreter
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return cls(gpu.multi_processor_count, gpu.warp_size)
        return cls(gpu.multi_processor_count, 32, True, gpu.shared_memory_per_multiprocessor)


class Tile(NamedTuple):
    rows: int
    block: int  # columns; a wider row is taken in chunks
    threads: int
    stages: int = 1  # backward: one more than the tiles that are loaded ahead
    registers: int | None = None  # the most for one thread

    @property
    def resident(self) -> int:
        """Backward programs on each processor."""
        return _MOST_THREADS // self.threads


def forward_tile(spec: Spec) -> Tile:
    block = _power_of_two(spec.width)
    if spec.layout == "channels":  # where a row's neighbours are what is contiguous
        return Tile(_POSITIONS, min(block, 128), 256)
    if block > (8192 if spec.gate != "none" or not _aligned(spec) else 32768):
        return Tile(1, 8192, _MOST_THREADS)
    if block <= 2048:
        return Tile(2048 // block, block, 128)
    each = 64 if spec.residual_dtype and block == 16384 else 32  # 32 would spill
    return Tile(1, block, min(block // each, _MOST_THREADS))


def backward_tile(spec: Spec, gpu: Gpu) -> Tile:
    block = _power_of_two(spec.width)
    if spec.layout == "channels":
        return Tile(_POSITIONS, min(block, 64), 256, registers=_REGISTERS if gpu.nvidia else None)
    half = spec.sum_dtype.itemsize == spec.out_dtype.itemsize == 2
    # Every parameter gradient takes a register for each element, and so does the dropout mask.
    gated = spec.gate != "none"
    heavy = spec.input_bias_dtype is not None or spec.dropout_p > 0 or gated or spec.from_output
    light = half and not (heavy or spec.center or spec.return_sum)
    if block > (
        4096 if gated or spec.from_output or not _aligned(spec) else 16384 if light else 8192
    ):
        block = 1024
    each = (16 if half and _aligned(spec) else 8) // (2 if heavy and half else 1)
    threads = min(max(128, block // each), _MOST_THREADS)
    tile = Tile(max(1, threads * each // block), block, threads)

    # Leave the driver its kilobyte, and room to pass one float32 tile between threads. A stage also
    # has three statistics a row.
    room = gpu.shared_memory // tile.resident - 1024 - tile.rows * block * 4
    kept = spec.out_dtype if spec.from_output else spec.sum_dtype
    second = spec.residual_dtype if gated else spec.sum_dtype if spec.return_sum else None
    element = sum(dtype.itemsize for dtype in (spec.out_dtype, kept, second) if dtype)
    stages = room // (tile.rows * (block * element + 12))
    stages = max(1, min(stages, 2 if block == 16384 else 3))
    return tile._replace(stages=stages, registers=_REGISTERS if gpu.nvidia else None)


def means_tile(spec: Spec) -> Tile:
    return Tile(_POSITIONS, 64, 256) if spec.layout == "channels" else Tile(1, 4096, 256)


def activation_tile(spec: ActivationSpec) -> Tile:
    block = min(512, _power_of_two(spec.width))
    return Tile(2048 // block, block, 256)


def finish_tile(spec: Spec | ActivationSpec, gpu: Gpu) -> Tile:
    """About one program for each processor, down to 32 bytes of a row."""
    block = min(4096, max(8, _power_of_two(spec.width) // _power_of_two(gpu.processors)))
    return Tile(4096 // block, block, 256)


def longest_chain(spec: Spec) -> int:
    """How many tiles one backward program may add up, for the accuracy that the call is due.

    Adding k equal terms in float32 errs by up to k / 4 roundings.
    """
    return 32 if all(dtype == torch.float32 for dtype in spec.dtypes) else 4096


def _aligned(spec: Spec) -> bool:
    """Whether rows can be read in vectors. If not, each element needs its own registers."""
    return spec.width % 8 == 0


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
