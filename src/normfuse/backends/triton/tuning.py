"""Tile shapes. They depend on the operation and the GPU, never on the row count.

The rules come from the compiler's reports for sm_90, which test_triton_compile.py checks:
128-bit accesses, no spills, and room on a processor for all the programs that are counted on.
"""

from typing import NamedTuple

import torch

from normfuse.backends.triton.gpu import Gpu
from normfuse.ops.declaration import Operation
from normfuse.ops.norm import Norm

# A processor has this many registers for each of this many threads.
_REGISTERS, _MOST_THREADS = 128, 512
_RESERVED = 1024  # bytes of shared memory that NVIDIA's driver takes for each program
_POSITIONS = 32
_SMALLEST_BLOCK = 512
WHOLE_GROUP = 1 << 17  # elements
GROUP_RUN = 8  # the tiles in one piece of a group


class Tile(NamedTuple):
    rows: int
    block: int  # columns; a wider row is taken in chunks
    threads: int
    stages: int = 1  # backward: one more than the tiles that are loaded ahead
    registers: int | None = None  # the most for one thread

    @property
    def resident(self) -> int:
        """Backward programs on each processor."""
        return max(1, _MOST_THREADS // self.threads)

    def room(self, gpu: Gpu) -> int:
        """The shared memory that it may take. Loading ahead must not crowd out other programs."""
        if self.stages == 1:
            return gpu.shared_memory
        return (gpu.shared_memory + _RESERVED) // self.resident - _RESERVED


# Tiles that were measured to beat the rules below, by `key_of`. `make gpu` prints such entries.
MEASURED: dict[tuple[str, str, str, str, int], Tile] = {}


def key_of(operation: Operation, direction: str, gpu: Gpu) -> tuple[str, str, str, str, int]:
    """Calls that must give a row the same bits share a key."""
    operands = "+".join(
        name for name in operation.names() if name not in ("input", "weight", "bias")
    )
    family = "channels" if operation.layout == "channels" else operands or "plain"
    if operation.KERNEL == "group_norm":
        family = f"groups, {operation.layout}"
    elif isinstance(operation, Norm):
        family += f", {'layer' if operation.center else 'rms'} norm, saves {operation.saved}"
    types = "+".join(dict.fromkeys(map(str, (operation.dtypes[0], operation.out_dtype))))
    return gpu.architecture, direction, family, types.replace("torch.", ""), operation.width


def tiles(operation: Operation, direction: str, gpu: Gpu) -> list[Tile]:
    """The best tile, and then ever smaller ones for a compiled kernel that does not fit."""
    found = [MEASURED.get(key_of(operation, direction, gpu)) or _by_rule(operation, direction, gpu)]
    while True:
        tile = found[-1]
        if tile.stages > 1:
            found.append(tile._replace(stages=tile.stages - 1))
        elif tile.rows > 1 and operation.layout != "channels":
            found.append(tile._replace(rows=tile.rows // 2))
        elif tile.block > _SMALLEST_BLOCK:
            threads = max(128, min(tile.threads, tile.block // 16))
            found.append(tile._replace(block=tile.block // 2, threads=threads))
        else:
            return found


def _by_rule(operation: Operation, direction: str, gpu: Gpu) -> Tile:
    if operation.KERNEL == "rotary":  # a whole row, with a vector of each half for a thread
        block = power_of_two(operation.width)
        return Tile(max(1, 2048 // block), block, max(128, block // 16))
    if operation.KERNEL == "group_norm":  # its rows are positions
        block = min(16 if operation.layout == "channels" else 64, power_of_two(operation.width))
        return Tile(2048 // block, block, 256)
    if operation.KERNEL == "cross_entropy":  # forward takes four blocks a step
        whole = power_of_two(operation.width)
        if direction == "forward":
            block = min(2048, max(8, whole // 4))
            return Tile(max(1, 1024 // block), block, 256 if block == 2048 else 128)
        return Tile(max(1, 4096 // whole), min(4096, whole), 256)
    if not isinstance(operation, Norm):
        block = min(512, power_of_two(operation.width))
        return Tile(2048 // block, block, 256)
    return _forward_tile(operation) if direction == "forward" else _backward_tile(operation, gpu)


def _forward_tile(norm: Norm) -> Tile:
    block = power_of_two(norm.width)
    if norm.layout == "channels":  # where a row's neighbours are what is contiguous
        return _channels_tile(block, 32)
    if block > (8192 if _has_factor(norm) or not _aligned(norm) else 32768):
        return Tile(1, 8192, _MOST_THREADS)
    if block <= 2048:
        return Tile(2048 // block, block, 128)
    each = 64 if norm.dtype("residual") and block == 16384 else 32  # 32 would spill
    return Tile(1, block, min(block // each, _MOST_THREADS))


def _channels_tile(block: int, each: int) -> Tile:
    """Whole rows for as long as that leaves each channel a 32-byte sector."""
    if 16 * block > each * _MOST_THREADS:
        return Tile(_POSITIONS, 4 * each, 256)
    rows = min(256, max(16, 256 * each // block))
    return Tile(rows, block, max(128, rows * block // each))


def _backward_tile(norm: Norm, gpu: Gpu) -> Tile:
    block, registers = power_of_two(norm.width), _REGISTERS if gpu.nvidia else None
    if norm.layout == "channels":
        return _channels_tile(block, 16)._replace(registers=registers)
    half = norm.out_dtype.itemsize == (norm.dtype("h") or norm.out_dtype).itemsize == 2
    # Every parameter gradient takes a register for each element, and so does the dropout mask.
    costly = _has_factor(norm) or norm.saved == "y"
    heavy = costly or norm.dtype("input_bias") is not None or norm.dropout_p > 0
    light = half and not (heavy or norm.center or "h" in norm.outputs)
    if block > (4096 if costly or not _aligned(norm) else 16384 if light else 8192):
        block = 1024
    each = (16 if half and _aligned(norm) else 8) // (2 if heavy and half else 1)
    threads = min(max(128, block // each), _MOST_THREADS)
    tile = Tile(max(1, threads * each // block), block, threads, registers=registers)

    # The compiled kernel says what fits. This only spares compiling what cannot: a stage holds each
    # tensor that is read and three statistics a row, and one float32 tile passes between threads.
    read = map(norm.describe, (*("d" + name for name in norm.outputs), *norm.saves))
    element = sum(dtype.itemsize for per, dtype in read if dtype and per == "element")
    room = tile._replace(stages=2).room(gpu) - tile.rows * block * 4 if gpu.nvidia else 0
    stages = room // (tile.rows * (block * element + 12))
    return tile._replace(stages=max(1, min(stages, 2 if block == 16384 else 3)))


def means_tile(operation: Operation) -> Tile:
    return Tile(_POSITIONS, 64, 256) if operation.layout == "channels" else Tile(1, 4096, 256)


def whole_group_tile(channels: int, positions: int, gpu: Gpu) -> Tile | None:
    """For one program to take a contiguous group, unless that is too large.

    A few programs fill a processor, so that all the groups in hand fit in L2 together.
    """
    if channels * positions > WHOLE_GROUP:
        return None
    rows = 256 if positions <= 256 else 1024 if positions <= 1024 else 4096
    block = min(8192 // rows, channels & -channels)  # which divides them
    registers = _REGISTERS if gpu.nvidia else None  # or the compiler aims at 64, and spills
    return Tile(rows, block, max(128, rows * block // 16), registers=registers)


def combine_tile(channels: int) -> Tile:
    """Of the pieces of a group that has this many channels."""
    block = min(64, power_of_two(channels))
    return Tile(256 // block, block, 128)


def finish_tile(operation: Operation, gpu: Gpu) -> Tile:
    """About one program for each processor, down to 32 bytes of a row."""
    block = min(4096, max(8, power_of_two(operation.width) // power_of_two(gpu.processors)))
    return Tile(4096 // block, block, 256)


def longest_chain(operation: Operation) -> int:
    """How many tiles one backward program may add up, for the accuracy that the call is due.

    Adding k equal terms in float32 errs by up to k / 4 roundings.
    """
    return 32 if all(dtype == torch.float32 for dtype in operation.all_dtypes) else 4096


def _has_factor(norm: Norm) -> bool:
    return bool(norm.dtype("gate") or norm.dtype("scale") or norm.dtype("input_scale"))


def _aligned(operation: Operation) -> bool:
    """Whether rows can be read in vectors. If not, each element needs its own registers."""
    return operation.width % 8 == 0


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
