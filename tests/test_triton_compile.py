"""The launcher's own configurations, compiled for GPUs that need not be there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from normfuse.bench.grids import GPU_WIDTHS, OPERATIONS

SHARED_MEMORY = {
    "sm_80": 166912,
    "sm_86": 101376,
    "sm_90": 232448,
    "sm_100": 232448,
    "gfx942": 65536,
}


def compile_for(target, cells):
    script = Path(__file__).with_name("triton_reports.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, script, target, *cells], env=environment)
    reports = [json.loads(line) for line in output.splitlines()]
    for cell in cells:
        kernels = [report["kernel"] for report in reports if report["cell"] == cell]
        assert [k for k in kernels if k != "row_means"] == [
            "forward",
            "forward",
            "backward",
            "finish",
        ]
    for report in reports:
        assert report["binary"] > 0 and not report["recompiled"], report
        assert report["shared"] * report["resident"] <= SHARED_MEMORY[target], report
    return reports


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_sm_90_across_the_grid(operation, dtype):
    for report in compile_for("sm_90", [f"{operation}:{dtype}:{width}" for width in GPU_WIDTHS]):
        assert not (report["spilled"] or report["float64"] or report["atomics"]), report
        assert report["registers"] * report["threads"] * report["resident"] <= 65536, report
        if int(report["cell"].split(":")[2]) % 8 == 0:
            assert report["loads"] == [128], report
            assert report["stores"] == [128] * (report["kernel"] in ("forward", "backward")), report


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_100", "gfx942"])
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
        ],
    )
