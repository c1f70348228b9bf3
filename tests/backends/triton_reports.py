r"""Makes calls on the stand-in driver, and reports on each kernel launched. Prints JSON lines.

    PYTHONPATH=tests/support python tests/backends/triton_reports.py sm_90 \
        layer_norm:bfloat16:4096 ...

A cell is OPERATION:DTYPE:WIDTH[:SPAN] with an operation of the benchmark or an activation, or
else an index into the table of cases, or hungry:INDEX for one of HUNGRY.
sharded: before a cell gives the width-sharded kernels.
This is a process of its own, because Triton decides between compiling and interpreting at import.
"""

import dataclasses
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
from hungry import HUNGRY

import normfuse
from normfuse.backends.triton import tiles
from normfuse.backends.triton.launcher import Launcher
from normfuse.distributed import groups, width_sharded
from normfuse.ops.curves import ACTIVATIONS
from normfuse.runtime.activation import activate
from normfuse.tools.bench.grids import Cell
from normfuse.tools.bench.stand_in import DEVICES, StandInDriver
from normfuse.tools.check.cases import CASES, Case

launched = []  # each launch's compiled kernel and tile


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
    report = {"kernel": kernel.name, "shared": kernel.metadata.shared, **tile._asdict()}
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
        "flushing": sorted(set(re.findall(r"\b(\w+)[.\w]*\.ftz\b", ptx))),
        "loads": access_widths(ptx, tiles.load),
        "stores": access_widths(ptx, tiles.store),
    }


def noting(call):
    """Notes the launches that went through, and so not those of a tile that was too large."""

    def noted(launcher, *arguments):
        def record(launch):
            kernel = launcher.kernel.warmup(*launch.arguments, grid=(1,), **launcher.options)
            launched.append((kernel, launcher.tile))

        triton.runtime.driver.active.record = record
        call(launcher, *arguments)

    return noted


def run_case(case, adapt=lambda function: function):
    """Make the case's call, with and without gradients."""
    arguments, grads = case.build(torch.device("cpu"))
    function = adapt(case.callee)
    if case.group == "bench":
        with torch.no_grad():
            function(**arguments)
    outputs = function(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if outputs[0].requires_grad and grads[0] is not None:
        used = [grad for grad in grads if grad is not None]
        torch.autograd.backward(outputs[: len(used)], used)


def run_activation(function, dtype, rows, width):
    x = torch.zeros(rows, width, dtype=getattr(torch, dtype), requires_grad=True)
    activate(x, x[0], function, 0.1).backward(x.detach())


def run_sharded(operation, dtype, width):
    """Both phases of both directions, with collectives that do nothing."""
    collectives = dict.fromkeys(("all_gather", "all_reduce"), mock.DEFAULT)
    with (
        mock.patch.multiple(torch.distributed, **collectives, get_world_size=lambda _: 2),
        mock.patch.object(groups, "size", lambda _: 2),
    ):
        run_case(Cell(operation, dtype, 4, int(width)).case(), width_sharded)


def kernels_of(run, *arguments):
    launched.clear()
    with normfuse.use_backend("triton"):
        run(*arguments)
    return list(launched)


LOSSES = {"loss": {}, "capped_loss": {"softcap": 30.0, "label_smoothing": 0.1}}


def reports(cell):
    operation, *rest = cell.split(":")
    if operation == "sharded":
        return [describe(*each) for each in kernels_of(run_sharded, *rest)]
    if operation == "hungry" or not rest:
        case = HUNGRY[int(*rest)] if rest else CASES[int(cell)]
        return [describe(*each) for each in kernels_of(run_case, case)]
    dtype, width, span = rest[0], int(rest[1]), int([*rest, 0][2])
    each = 1 if "gate" in operation else span or 1  # rows in a sample
    if operation in LOSSES:
        case = Case("", "cross_entropy", (), getattr(torch, dtype), LOSSES[operation])
        run = lambda rows: run_case(dataclasses.replace(case, shape=(rows, width)))  # noqa: E731
    elif operation in ACTIVATIONS:
        run = functools.partial(run_activation, operation, dtype, width=width)
    else:
        run = lambda rows: run_case(Cell(operation, dtype, rows * each, width, span).case())  # noqa: E731
    runs = [kernels_of(run, rows) for rows in (4, 1, 16)]
    return [
        {**describe(*first), "recompiled": any(kernel is not first[0] for kernel, _ in others)}
        for first, *others in zip(*runs, strict=True)
    ]


if __name__ == "__main__":
    StandInDriver(DEVICES[sys.argv[1]]).install()
    Launcher.__call__ = noting(Launcher.__call__)
    for cell in sys.argv[2:]:
        for report in reports(cell):
            print(json.dumps({"cell": cell, **report}), flush=True)
