"""Compiles what the launcher would launch, for a GPU that need not be there. Prints JSON lines.

    python tests/triton_reports.py sm_90 layer_norm:bfloat16:4096 ...

A cell is OPERATION:DTYPE:WIDTH[:SPAN] with an operation of the benchmark or an activation, or
else an index into the table of cases.
sharded: before a cell gives the width-sharded kernels.
This is a process of its own, because Triton decides between compiling and interpreting at import.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from inspect import getsourcelines
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import normfuse
from normfuse import backends, dispatch
from normfuse.backends.triton import tiles
from normfuse.backends.triton.launcher import Launcher
from normfuse.backends.triton.tuning import Gpu
from normfuse.dispatch import validated
from normfuse.distributed.width import norm as sharded_norm
from normfuse.ops import dropout
from normfuse.ops.declaration import ACTIVATIONS
from normfuse.runtime.activation import activate
from normfuse.tools.bench.grids import Cell
from normfuse.tools.check.cases import CASES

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


compiled = []


def compile_only(launcher, grid, tensors, numbers, constants):
    kernel = launcher.kernel.warmup(*tensors, *numbers, *constants, grid=grid, **launcher.options)
    compiled.append((kernel, launcher.tile))


def compile_case(case):
    """Make the case's call, with and without gradients. Each launch compiles and does not run."""
    compiled.clear()
    arguments, grads = case.build(torch.device("cpu"))
    with normfuse.use_backend("triton"):
        if case.group == "bench":
            with torch.no_grad():
                getattr(normfuse, case.function)(**arguments)
        outputs = getattr(normfuse, case.function)(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if outputs[0].requires_grad and grads[0] is not None:
        used = [grad for grad in grads if grad is not None]
        torch.autograd.backward(outputs[: len(used)], used)
    return list(compiled)


def compile_activation(function, dtype, rows, width):
    compiled.clear()
    x = torch.zeros(rows, width, dtype=getattr(torch, dtype), requires_grad=True)
    with normfuse.use_backend("triton"):
        activate(x, x[0], function, 0.1).backward(x.detach())
    return list(compiled)


def compile_sharded(operation, dtype, width):
    """Both phases of both directions, as the only rank."""
    shard = dispatch.Shard(dropout.draw_seed, functools.partial(sharded_norm, group=None))
    with (
        mock.patch.multiple(torch.distributed, all_gather=mock.DEFAULT, all_reduce=mock.DEFAULT),
        mock.patch.object(dispatch, "validated", lambda *a: validated(*a[:3], shard=shard)),
    ):
        dispatch.forget()
        return compile_case(Cell(operation, dtype, 4, int(width)).case())


def reports(cell):
    if cell.startswith("sharded:"):
        return [describe(*each) for each in compile_sharded(*cell.split(":")[1:])]
    if cell.isdigit():
        return [describe(*each) for each in compile_case(CASES[int(cell)])]
    operation, dtype, width, *span = cell.split(":")
    span = int(span[0]) if span else 0
    each = 1 if "gate" in operation else span or 1  # rows in a sample
    runs = [
        compile_activation(operation, dtype, rows, int(width))
        if operation in ACTIVATIONS
        else compile_case(Cell(operation, dtype, rows * each, int(width), span).case())
        for rows in (4, 1, 16)
    ]
    return [
        {**describe(*first), "recompiled": any(kernel is not first[0] for kernel, _ in others)}
        for first, *others in zip(*runs, strict=True)
    ]


if __name__ == "__main__":
    target, gpu = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(AbsentGpu(target))
    backends.triton.describe = lambda device: "compiling only"
    Gpu.of = lambda device: gpu
    Launcher.__call__ = compile_only
    for cell in sys.argv[2:]:
        for report in reports(cell):
            print(json.dumps({"cell": cell, **report}), flush=True)
