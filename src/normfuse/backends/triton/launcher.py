"""Launching one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.backends.triton.tuning import Gpu, Tile


class Launcher:
    """One kernel with one tile, on one device and in that device's current stream."""

    def __init__(self, kernel: Any, tile: Tile, device: torch.device, gpu: Gpu) -> None:
        self.kernel, self.tile = kernel, tile
        self._index = device.index if device.type == "cuda" else -1  # -1 selects no device
        # Left to the compiler, fused multiply-adds would fall differently in each variant, and a
        # row's bits would depend on which gradients are wanted. The kernels spell them out.
        self.options = {"num_warps": tile.threads // gpu.warp_size, "enable_fp_fusion": False}
        if tile.registers:
            self.options["maxnreg"] = tile.registers

    def __call__(
        self,
        grid: tuple[int, int, int],
        tensors: Sequence[Tensor | None],
        numbers: Sequence[float | None],
        constants: tuple[object, ...],
    ) -> None:
        with torch.cuda.device(self._index):
            self.kernel[grid](*tensors, *numbers, *constants, **self.options)
