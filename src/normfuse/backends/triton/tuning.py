"""Tile shapes. They depend on the Spec and the GPU, never on the row count."""

from typing import NamedTuple

import torch

from normfuse.spec import Spec


class Gpu(NamedTuple):
    processors: int
    warp_size: int
    shared_memory: int  # bytes that one program may use

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls(processors=2, warp_size=32, shared_memory=0)  # the interpreter
        gpu = torch.cuda.get_device_properties(device)
        shared = getattr(gpu, "shared_memory_per_block_optin", 0)  # absent on ROCm
        return cls(gpu.multi_processor_count, gpu.warp_size, shared)


class Tile(NamedTuple):
    rows: int
    block: int  # columns; a wider row is taken in chunks
    warps: int
    stages: int = 1  # backward: tiles whose loads are in flight at once
    resident: int = 1  # backward: programs for each processor
    mode: int = 0


def _pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def forward_tile(spec: Spec, gpu: Gpu) -> Tile:
    block = _pow2(spec.width)
    if block > 16384:
        return Tile(1, 8192, 16)
    return Tile(max(1, 2048 // block), block, max(4, block // 1024))


def backward_tile(spec: Spec, gpu: Gpu) -> Tile:
    block = _pow2(spec.width)
    if block > 8192:
        return Tile(2, 1024, 4, 1, 4)
    return Tile(max(1, 2048 // block), block, max(4, block // 512), 1, max(1, 8192 // max(block, 2048)))


def means_tile(spec: Spec, gpu: Gpu) -> Tile:
    return Tile(1, 4096, 8)


def finish_tile(spec: Spec, gpu: Gpu) -> Tile:
    block = min(4096, max(8, _pow2(spec.width) // _pow2(gpu.processors)))
    return Tile(4096 // block, block, 8)


def longest_chain(spec: Spec) -> int:
    """How many tiles one backward program may add up, for the accuracy that the call is due.

    Adding k equal terms in float32 errs by up to k / 4 roundings.
    """
    return 32 if all(dtype == torch.float32 for dtype in spec.dtypes) else 4096
