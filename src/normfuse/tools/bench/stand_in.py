"""A Triton driver for a GPU that need not be there. Kernels compile, and launches do nothing.

It takes CPU tensors, whose results are then never written. Triton decides between compiling and
interpreting at import, and remembers its first target, so a process can have one such driver.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch


class Device(NamedTuple):
    backend: str
    architecture: int | str
    warp_size: int
    processors: int
    shared_memory: int  # the most bytes for one program


DEVICES = {
    "sm_75": Device("cuda", 75, 32, 40, 65536),  # T4
    "sm_80": Device("cuda", 80, 32, 108, 166912),  # A100
    "sm_86": Device("cuda", 86, 32, 84, 101376),  # RTX 3090 Ti
    "sm_89": Device("cuda", 89, 32, 128, 101376),  # RTX 4090
    "sm_90": Device("cuda", 90, 32, 132, 232448),  # H100
    "sm_100": Device("cuda", 100, 32, 148, 232448),  # B200
    "sm_120": Device("cuda", 120, 32, 170, 101376),  # RTX 5090
    "gfx942": Device("hip", "gfx942", 64, 304, 65536),  # MI300X
}


class Launch(NamedTuple):
    """What a driver's launcher is handed."""

    grid: tuple[int, int, int]
    stream: int
    function: int  # the loaded kernel's place in `binaries`
    metadata: Any
    arguments: tuple[Any, ...]
    device: int


class StandInDriver:
    def __init__(self, device: Device, record: Callable[[Launch], None] | None = None) -> None:
        self.device, self.record, self.utils = device, record, self
        self.current, self.stream, self.capturing = 0, 0, False
        self.binaries: list[bytes] = []

    def install(self) -> "StandInDriver":
        import triton

        triton.runtime.driver.set_active(self)
        return self

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*self.device[:3])

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return self.current

    def get_device_interface(self) -> Any:
        """What is used of `torch.cuda`."""

        @contextmanager
        def device(index: int) -> Iterator[None]:
            previous, self.current = self.current, index
            try:
                yield
            finally:
                self.current = previous

        return SimpleNamespace(device=device, is_current_stream_capturing=lambda: self.capturing)

    def get_current_stream(self, index: int) -> int:
        return self.stream

    def get_device_properties(self, index: int) -> dict[str, int]:
        return {
            "multiprocessor_count": self.device.processors,
            "max_shared_mem": self.device.shared_memory,
        }

    def load_binary(self, name: str, binary: bytes, shared: int, index: int) -> tuple[int, ...]:
        """A module, a function, its registers and spills, and the most threads it may have."""
        self.binaries.append(binary)
        return 1, len(self.binaries) - 1, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(
            x: int, y: int, z: int, stream: int, function: int, packed: Any, *rest: Any
        ) -> None:
            if self.record is not None:  # the first three of the rest are for profilers
                self.record(Launch((x, y, z), stream, function, packed, rest[3:], self.current))

        return launch
