"""`normfuse info`."""

import contextlib

import torch

from normfuse.backends.cpu import library
from normfuse.backends.errors import UnavailableError
from normfuse.tables import table
from normfuse.tools import machine
from normfuse.tools.cli.common import show


def info() -> None:
    """Show versions, threads, and which back end serves each device."""
    rows = [(str(d), machine.device_name(d), machine.backend_status(d)) for d in machine.devices()]
    if not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        why = "torch finds no GPU" if built else "this build of torch has no GPU support"
        rows.append(("cuda", "none", f"none, because {why}"))
    show(
        table("Versions", ("package", "version"), machine.versions().items()),
        table("Devices", ("device", "name", "back end"), rows),
        f"CPU threads: {torch.get_num_threads()}",
    )
    if not library.is_installed():
        show(library.HOW_TO_BUILD)
    elif torch.backends.cpu.get_cpu_capability() == "AVX512":
        with contextlib.suppress(UnavailableError):  # whose cause is in the table
            if "avx512" not in library.load().supported:
                show(library.HOW_TO_GET_AVX512)
