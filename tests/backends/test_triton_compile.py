"""The launcher's own configurations, compiled for GPUs that need not be there."""

import json
from itertools import cycle
from pathlib import Path

import fresh
import pytest
from hungry import HUNGRY

from normfuse.tools import machine
from normfuse.tools.bench.grids import DTYPES, GPU_WIDTHS, OPERATIONS
from normfuse.tools.bench.stand_in import DEVICES
from normfuse.tools.check.cases import CASES

SHARED_MEMORY = {name: device.shared_memory for name, device in DEVICES.items()}
SLOW = pytest.mark.slow
TRITON = machine.versions().get("triton", "3.6.0")  # an unknown release gets no allowance
# The tiles were chosen with Triton 3.6. Later compilers spill a few bytes in this one cell.
SPILLS = {} if TRITON.startswith("3.6.") else {"dropout:float32:32768": 24}
# Here ptxas itself prefers two spilled words to a 65th register, which would cost it a program.
SPILLS |= {
    f"{operation}:{dtype}:8192": 8
    for operation in ("layer_norm", "add_layer_norm_no_bias")
    for dtype in ("bfloat16", "float16")
}
SPILLS |= {"dropout:float32:65536": 8}  # whose 512 threads have all the registers there are


def reports_for(target, cells):
    script = Path(__file__).with_name("triton_reports.py")
    output = fresh.output_of(script, target, *cells, environment={"TRITON_INTERPRET": "0"})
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


def every(count, items):
    """One of each `count` items by default, and the others under the slow mark."""
    rest = [item for index, item in enumerate(items) if index % count]
    return [pytest.param(items[::count], id="some"), pytest.param(rest, id="rest", marks=SLOW)]


GRID = [
    f"{operation}:{dtype}:{width}"
    for width in GPU_WIDTHS
    for operation, each in OPERATIONS.items()
    for dtype in DTYPES
    if not each.shapes
]


@pytest.mark.parametrize("cells", every(29, GRID))  # which varies the operation and the type too
def test_sm_90_across_the_grid(cells):
    for report in compile_for("sm_90", cells):
        # It alone takes a subnormal for zero, and it is given none.
        assert set(report["flushing"]) <= {"rsqrt"}, report
        assert report["spilled"] <= SPILLS.get(report["cell"], 0), report
        assert not (report["float64"] or report["atomics"]), report
        assert report["registers"] * report["threads"] * report["resident"] <= 65536, report
        if int(report["cell"].split(":")[2]) % 8 == 0:
            assert report["loads"] == [128], report
            assert report["stores"] == [128] * (report["kernel"] in ("forward", "backward")), report


VARIANTS = [
    f"{name}:{dtype}:{width}:{span}"
    for name, each in OPERATIONS.items()
    if each.family not in ("glu", "rotary", "group_norm", "quantized")
    for (_, width, span), dtype in zip(each.shapes, cycle(["bfloat16", "float32"]))
]


@pytest.mark.parametrize("cells", every(4, VARIANTS))
def test_sm_90_on_the_variants_cells(cells):
    for report in compile_for("sm_90", cells):
        assert not (report["spilled"] or report["float64"] or report["atomics"]), report
        if not report["cell"].endswith((":196", ":49")):  # positions that fill no vector
            assert report["loads"] == [128], report


REGIMES = [
    "layer_norm:bfloat16:16",
    "dropout:float16:833",
    "add_layer_norm:bfloat16:4096",
    "add_rms_norm:float32:8192",
    "rms_norm:float32:16384",
    "layer_norm:float16:32768",
    "dropout:bfloat16:300001",
    "channels:float16:192:784",
    "gate_first:float32:4096",
]


@SLOW
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_86", "sm_100", "gfx942"])
def test_other_gpus_in_every_regime(target):
    compile_for(target, REGIMES)


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=SLOW)], ids=["some", "all"])
@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=[SLOW] * (name in ("sm_89", "sm_90", "sm_100"))) for name in DEVICES],
)
def test_mixed_types_and_every_option_fit(target, whole):
    """By default a GPU gets one call. The first three GPUs get ones that need a smaller tile."""
    turn = list(DEVICES).index(target)
    chosen = range(len(HUNGRY)) if whole else [(2, 0, 1, 5, 3, 6, 1, 2)[turn]]
    cells = [f"hungry:{index}" for index in chosen]
    reports = reports_for(target, cells)
    assert [report["cell"] for report in reports if report["kernel"] == "backward"] == cells
    for report in reports:
        assert report["binary"] > 0 and report["shared"] <= SHARED_MEMORY[target], report


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=SLOW)])
def test_activations(target):
    cells = ["gelu:bfloat16:3072", "gelu_tanh:float32:40", "relu:float16:833", "identity:float32:8"]
    reports = reports_for(target, cells)
    assert [report["kernel"] for report in reports] == ["activate", "activate", "finish"] * 4
    for report in reports:
        assert not (report["recompiled"] or report.get("spilled") or report.get("float64")), report
    if target == "sm_90":
        assert [(r["loads"], r["stores"]) for r in reports[:2]] == [([128], [128])] * 2


LAYERS = [
    str(index)
    for index, case in enumerate(CASES)
    if case.group in ("glu", "packed_glu", "clamped_glu", "scaled_add", "rotary")
    and all(case.shape)
]


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=SLOW)])
@pytest.mark.parametrize("cells", every(12, LAYERS))
def test_glu_and_rotary(target, cells):
    reports = reports_for(target, cells)
    assert {report["cell"] for report in reports} == set(cells)
    for report in reports:
        assert not (report.get("float64") or report.get("atomics")), report


def test_glu_and_rotary_on_the_benchmarks_cells():
    for report in reports_for("sm_90", ["glu:bfloat16:4096", "rotary_norm:bfloat16:128:16"]):
        assert not (report["spilled"] or report["recompiled"]), report
        assert report["loads"] == [128], report
        assert report["kernel"] == "finish" or 128 in report["stores"], report  # and a partial's


@pytest.mark.parametrize("cell", ["group_norm", pytest.param("group_norm_last", marks=SLOW)])
def test_group_norm_on_the_benchmarks_cells(cell):
    reports = reports_for("sm_90", [f"{cell}:bfloat16:256:65536"])
    forward = ["take_moments", "combine_moments", "apply"]
    backward = ["take_sums", "combine_sums", "finish", "apply"]
    assert [report["kernel"] for report in reports] == [*forward, *forward, *backward]
    for report in reports:
        assert not (report["spilled"] or report["recompiled"] or report["float64"]), report
        if report["kernel"] in ("take_moments", "take_sums", "apply"):
            assert report["loads"] == [128], report
            assert report["stores"] == [128] * (report["kernel"] == "apply"), report


@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(t, marks=SLOW) for t in ("sm_75", "gfx942"))]
)
def test_stable_diffusions_groups_take_one_launch(target):
    reports = reports_for(target, ["group_norm:bfloat16:320:4096"])
    kernels = ["group_forward", "group_forward", "group_backward", "finish"]
    assert [report["kernel"] for report in reports] == kernels
    for report in reports[:3] if target == "sm_90" else ():
        assert not (report["spilled"] or report["recompiled"] or report["float64"]), report
        assert report["loads"] == report["stores"] == [128], report


@pytest.mark.parametrize(
    "cells",
    every(6, [
        "loss:bfloat16:128256", "loss:float32:32000", "loss:float16:50257", "loss:float32:10",
        "capped_loss:bfloat16:262144", "capped_loss:float32:50257",
    ]),
)  # fmt: skip
@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(t, marks=SLOW) for t in ("sm_75", "gfx942"))]
)
def test_the_loss(target, cells):
    reports = reports_for(target, cells)
    assert [r["kernel"] for r in reports] == ["loss_forward", "loss_backward"] * len(cells)
    for report in reports:
        assert not any(map(report.get, ("spilled", "recompiled", "float64", "atomics"))), report
        if target != "gfx942" and int(report["cell"].split(":")[2]) % 8 == 0:
            assert report["loads"] == [128], report
            assert report["stores"] == [128] * (report["kernel"] == "loss_backward"), report


def test_quantised_norms_on_the_benchmarks_cells():
    reports = reports_for("sm_90", ["int8:bfloat16:4096", "float8:float32:1024"])
    assert [report["kernel"] for report in reports] == ["forward"] * 4
    for report in reports:
        assert not (report["spilled"] or report["recompiled"] or report["float64"]), report
        assert report["loads"] == [128], report


@SLOW
@pytest.mark.parametrize(("target", "step"), [("sm_90", 2), ("sm_80", 10), ("gfx942", 10)])
def test_groups_scales_and_quantised_results(target, step):
    groups = ("group_norm", "input_scale", "add_adaptive", "quantized")
    cells = [str(i) for i, case in enumerate(CASES) if case.group in groups and all(case.shape)]
    reports = reports_for(target, cells[::step])
    assert {report["cell"] for report in reports} == set(cells[::step])
    for report in reports:
        assert not (report.get("float64") or report.get("atomics")), report


def test_the_width_sharded_phases():
    reports = reports_for(
        "sm_90", ["sharded:dropout:bfloat16:1024", "sharded:rms_norm:float32:40000"]
    )
    kernels = ["forward"] * 4 + ["row_means", "backward", "finish"]
    assert [report["kernel"] for report in reports] == kernels * 2
    assert not any(report["spilled"] or report["float64"] for report in reports)


GROUPS = ("widths", "strides", "mixed", "options", "gradients", "adaptive", "save_output")
TABLE = [str(index) for index, case in enumerate(CASES) if case.group in GROUPS and all(case.shape)]


@pytest.mark.parametrize("cells", every(4, TABLE[::5]))
def test_the_table_of_cases_compiles(cells):
    """The interpreter accepts code that the compiler does not."""
    reports = reports_for("sm_90", cells)
    assert [report["cell"] for report in reports if report["kernel"] == "forward"] == cells
    assert max(report["shared"] for report in reports) <= SHARED_MEMORY["sm_90"]
