"""The launcher's own configurations, compiled for GPUs that need not be there."""

import json
import os
import subprocess
import sys
from collections import deque
from itertools import cycle
from pathlib import Path

import pytest

from normfuse.tools import machine
from normfuse.tools.bench.grids import DTYPES, GPU_WIDTHS, OPERATIONS
from normfuse.tools.check.cases import CASES

SHARED_MEMORY = {
    "sm_80": 166912,
    "sm_86": 101376,
    "sm_90": 232448,
    "sm_100": 232448,
    "gfx942": 65536,
}
TRITON = machine.versions().get("triton", "3.6.0")  # an unknown release gets no allowance
# The tiles were chosen with Triton 3.6. Later compilers spill a few bytes in this one cell.
SPILLS = {} if TRITON.startswith("3.6.") else {"dropout:float32:32768": 24}


def reports_for(target, cells):
    script = Path(__file__).with_name("triton_reports.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, script, target, *cells], env=environment)
    return [json.loads(line) for line in output.splitlines()]


def compile_for(target, cells):
    reports = reports_for(target, cells)
    for cell in cells:
        kernels = [report["kernel"] for report in reports if report["cell"] == cell]
        sums = [] if "sigmoid" in cell else ["finish"]  # it has no parameter to sum for
        assert [k for k in kernels if k != "row_means"] == ["forward", "forward", "backward", *sums]
    for report in reports:
        assert report["binary"] > 0 and not report["recompiled"], report
        assert report["shared"] * report["resident"] <= SHARED_MEMORY[target], report
    return reports


@pytest.mark.parametrize("turn", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize(
    "operation", [name for name, each in OPERATIONS.items() if not each.shapes]
)
def test_sm_90_across_the_grid(operation, turn):
    """The types take turns, from another one for each operation."""
    dtypes = deque(DTYPES)
    dtypes.rotate(list(OPERATIONS).index(operation) + turn)
    cells = [f"{operation}:{dtype}:{width}" for dtype, width in zip(cycle(dtypes), GPU_WIDTHS)]
    for report in compile_for("sm_90", cells):
        assert report["spilled"] <= SPILLS.get(report["cell"], 0), report
        assert not (report["float64"] or report["atomics"]), report
        assert report["registers"] * report["threads"] * report["resident"] <= 65536, report
        if int(report["cell"].split(":")[2]) % 8 == 0:
            assert report["loads"] == [128], report
            assert report["stores"] == [128] * (report["kernel"] in ("forward", "backward")), report


@pytest.mark.parametrize("family", ["channels", "gated", "adaptive"])
def test_sm_90_on_the_variants_cells(family):
    shapes = [
        (n, *s[1:]) for n, each in OPERATIONS.items() if each.family == family for s in each.shapes
    ]
    dtypes = cycle(["bfloat16", "float32"])
    cells = [f"{name}:{next(dtypes)}:{width}:{span}" for name, width, span in shapes]
    for report in compile_for("sm_90", cells):
        assert not (report["spilled"] or report["float64"] or report["atomics"]), report
        if family != "channels":  # whose positions need not be a multiple of a vector
            assert report["loads"] == [128], report


@pytest.mark.parametrize(
    "target", ["sm_80", pytest.param("sm_86", marks=pytest.mark.slow), "sm_100", "gfx942"]
)
def test_other_gpus_in_every_regime(target):
    compile_for(
        target,
        [
            "layer_norm:bfloat16:16",
            "dropout:float16:833",
            "add_layer_norm:bfloat16:4096",
            "add_rms_norm:float32:8192",
            "rms_norm:float32:16384",
            "layer_norm:float16:32768",
            "dropout:bfloat16:300001",
            "channels:float16:192:784"
            if target in ("sm_80", "gfx942")
            else "gate_first:float32:4096",
        ],
    )


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_activations(target):
    cells = ["gelu:bfloat16:3072", "gelu_tanh:float32:40", "relu:float16:833", "identity:float32:8"]
    reports = reports_for(target, cells)
    assert [report["kernel"] for report in reports] == ["activate", "activate", "finish"] * 4
    for report in reports:
        assert not (report["recompiled"] or report.get("spilled") or report.get("float64")), report
    if target == "sm_90":
        assert [(r["loads"], r["stores"]) for r in reports[:2]] == [([128], [128])] * 2


def test_the_width_sharded_phases():
    reports = reports_for(
        "sm_90", ["sharded:dropout:bfloat16:1024", "sharded:rms_norm:float32:40000"]
    )
    kernels = ["forward"] * 4 + ["row_means", "backward", "finish"]
    assert [report["kernel"] for report in reports] == kernels * 2
    assert not any(report["spilled"] or report["float64"] for report in reports)


def test_the_table_of_cases_compiles():
    """The interpreter accepts code that the compiler does not."""
    groups = ("widths", "strides", "mixed", "options", "gradients", "adaptive", "save_output")
    cells = [
        str(index) for index, case in enumerate(CASES) if case.group in groups and all(case.shape)
    ][::5]
    reports = reports_for("sm_90", cells)
    assert [report["cell"] for report in reports if report["kernel"] == "forward"] == cells
    assert max(report["shared"] for report in reports) <= SHARED_MEMORY["sm_90"]
