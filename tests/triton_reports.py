"""Compiles what the launcher would launch, for a GPU that need not be there. Prints JSON lines.

    python tests/triton_reports.py sm_90 layer_norm:bfloat16:4096 ...

A process of its own, because Triton decides between compiling and interpreting at import.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from normfuse.backends.triton.launch import Launcher, TritonPlan
from normfuse.backends.triton.tuning import Gpu
from normfuse.bench.grids import OPERATIONS
from normfuse.spec import Request, resolve

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Gpu(108, 32, 166912)),
    "sm_86": (GPUTarget("cuda", 86, 32), Gpu(84, 32, 101376)),
    "sm_90": (GPUTarget("cuda", 90, 32), Gpu(132, 32, 232448)),
    "sm_100": (GPUTarget("cuda", 100, 32), Gpu(148, 32, 232448)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Gpu(304, 64, 65536)),
}


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def inspect(kernel):
    report = {"kernel": kernel.name, "shared": kernel.metadata.shared}
    report["threads"] = kernel.metadata.num_warps * kernel.metadata.target.warp_size
    if "ptx" not in kernel.asm:
        return report
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]

    def widths(instruction):
        found = re.findall(instruction + r"\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
        return [int(count or 1) * int(bits) for count, bits in found]

    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)", ptx)
    return report | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "float64": ".f64" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "loads": widths("ld") + [8 * int(size, 0) for size in copies],
        "stores": widths("st"),
    }


def compile_cell(operation, dtype, width, gpu):
    kernels = []

    def compile_only(self, grid, tensors, scalars, constants, variant):
        kernels.append(self.kernel.warmup(*tensors, *scalars, *constants, grid=grid, **self.options))

    Launcher.__call__ = compile_only
    case = OPERATIONS[operation].case((4, width), getattr(torch, dtype))
    arguments, (dy, dh) = case.build(torch.device("cpu"))
    operands = [arguments.get(k) for k in ("input", "residual", "input_bias", "weight", "bias")]
    request = Request(case.function, (width,), 1e-5, 0.0, False, None, **case.options)
    plan = TritonPlan(resolve(request, *operands, None)[0], torch.device("cpu"), gpu)
    seed = torch.zeros(2, dtype=torch.int32) if plan.drops else None
    plan.forward(*operands, seed, None, False)
    _, kept, stats = plan.forward(*operands, seed, None, True)
    needs = [operand is not None for operand in operands]
    plan.backward(dy, dh, operands[0] if kept is None else kept, stats, operands[3], seed, needs)
    return [inspect(kernel) for kernel in kernels]


if __name__ == "__main__":
    target, gpu = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(AbsentGpu(target))
    for cell in sys.argv[2:]:
        operation, dtype, width = cell.split(":")
        for report in compile_cell(operation, dtype, int(width), gpu):
            print(json.dumps({"cell": cell, "available": gpu.shared_memory, **report}), flush=True)
