"""What this machine has: versions, devices, and the back end that serves each."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import normfuse
from normfuse import backends

DRY_RUN = "NORMFUSE_DRY_RUN"  # an environment variable
_PACKAGES = (
    "apache-tvm-ffi",
    "triton",
    "transformers",
    "onnxruntime",
    "liger-kernel",
    "quack-kernels",
)


def join_dry_run() -> bool:
    """In any process of `make gpu`'s dry run, CPU tensors go to Triton's interpreter."""
    if dry_run := DRY_RUN in os.environ:
        backends.NATIVE["cpu"] = "triton"
    return dry_run


def versions() -> dict[str, str]:
    found = {
        "normfuse": normfuse.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def backend_status(device: torch.device) -> str:
    """The device's back end and what it runs, or why the reference stands in."""
    name = backends.NATIVE[device.type]
    reason = backends.why_unavailable(name, device)
    return (
        f"reference, because {reason}" if reason else f"{name} ({backends.describe(name, device)})"
    )
