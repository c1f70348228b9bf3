"""What the launches need to know of a GPU. All of it comes from Triton's driver object."""

from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    processors: int
    warp_size: int = 32
    architecture: str = "interpreter"
    shared_memory: int = 0  # the most bytes for one program
    amd: bool = False
    driver: Any = None
    ordinal: int = 0  # the device's index

    @property
    def nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    def as_current(self) -> Any:
        """`torch.cuda.device`. Going back with `set_device` would make a context on an idle GPU."""
        return self.driver.get_device_interface().device(self.ordinal)

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured in a graph."""
        return bool(self.driver.get_device_interface().is_current_stream_capturing())

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        import triton

        if triton.knobs.runtime.interpret:
            return cls(processors=2)
        driver, index = triton.runtime.driver.active, device.index or 0
        with driver.get_device_interface().device(index):
            target = driver.get_current_target()
        found = driver.utils.get_device_properties(index)
        return cls(
            processors=found["multiprocessor_count"],
            warp_size=target.warp_size,
            architecture=f"sm_{target.arch}" if target.backend == "cuda" else target.arch,
            shared_memory=found["max_shared_mem"],
            amd=target.backend == "hip",
            driver=driver,
            ordinal=index,
        )


def release() -> tuple[int, ...]:
    import triton

    return tuple(int(part) for part in triton.__version__.split(".")[:2])
