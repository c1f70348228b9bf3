"""Compiles what the launcher would launch, for a GPU that need not be there. Prints JSON lines.

    python tests/triton_reports.py sm_90 layer_norm:bfloat16:4096 ...

A process of its own, because Triton decides between compiling and interpreting at import.
"""

import json
import re
import subprocess
import sys
import tempfile
from inspect import getsourcelines

import torch
import triton
from triton.backends.compiler import GPUTarget

from normfuse.backends.triton import tiles
from normfuse.backends.triton.launch import TritonPlan
from normfuse.backends.triton.tuning import Gpu
from normfuse.bench.grids import OPERATIONS
from normfuse.spec import OPERAND_NAMES, Request, resolve

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Gpu(108, 32, True, 167936)),
    "sm_86": (GPUTarget("cuda", 86, 32), Gpu(84, 32, True, 102400)),
    "sm_90": (GPUTarget("cuda", 90, 32), Gpu(132, 32, True, 233472)),
    "sm_100": (GPUTarget("cuda", 100, 32), Gpu(148, 32, True, 233472)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Gpu(304, 64)),
}


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def access_widths(ptx, helper):
    """The bits that each global access moves, for the accesses made by one helper in tiles.py."""
    lines, first = getsourcelines(helper.fn)
    file = re.search(r'\.file\s+(\d+) ".*tiles\.py"', ptx)[1]
    widths, inside = [], False
    for line in ptx.splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            inside = place[1] == file and first <= int(place[2]) < first + len(lines)
        elif inside and (plain := re.search(r"(ld|st)\.global\S*?(\.v(\d))?\.b(\d+) ", line)):
            widths.append(int(plain[3] or 1) * int(plain[4]))
        elif inside and (staged := re.search(r"cp\.async\S*global.*\], (\w+)", line)):
            widths.append(8 * int(staged[1], 0))
    return sorted(set(widths))


def describe(kernel, tile):
    report = {"kernel": kernel.name, "shared": kernel.metadata.shared, "threads": tile.threads}
    report["resident"] = tile.resident if kernel.name == "backward" else 1
    report["binary"] = len(kernel.kernel)
    if "ptx" not in kernel.asm:
        return report
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return report | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "float64": ".f64" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "loads": access_widths(ptx, tiles.load),
        "stores": access_widths(ptx, tiles.store),
    }


def compile_cell(operation, dtype, width, gpu, rows=4):
    compiled = []

    class CompilingPlan(TritonPlan):
        def launch(self, kernel, tile, grid, *args):
            def compile_only(*args, **options):
                compiled.append((kernel.warmup(*args, grid=grid, **options), tile))

            super().launch({grid: compile_only}, tile, grid, *args)

    case = OPERATIONS[operation].case((rows, width), getattr(torch, dtype))
    arguments, (dy, dh) = case.build(torch.device("cpu"))
    operands = [arguments.get(k) for k in OPERAND_NAMES]
    request = Request(case.function, (width,), 1e-5, 0.0, False, None, **case.options)
    plan = CompilingPlan(resolve(request, *operands, None)[0], torch.device("cpu"), gpu)
    seed = torch.zeros(2, dtype=torch.int32) if plan.drops else None
    plan.forward(*operands, seed, None, False)
    _, kept, stats = plan.forward(*operands, seed, None, True)
    needs = [operand is not None for operand in operands]
    plan.backward(dy, dh, operands[0] if kept is None else kept, stats, operands[3], seed, needs)
    return compiled


if __name__ == "__main__":
    target, gpu = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(AbsentGpu(target))
    for cell in sys.argv[2:]:
        operation, dtype, width = cell.split(":")
        compiled = compile_cell(operation, dtype, int(width), gpu)
        others = [compile_cell(operation, dtype, int(width), gpu, rows) for rows in (1, 16)]
        for (kernel, tile), *again in zip(compiled, *others, strict=True):
            recompiled = any(other is not kernel for other, _ in again)
            report = {"cell": cell, "recompiled": recompiled, **describe(kernel, tile)}
            print(json.dumps(report), flush=True)
