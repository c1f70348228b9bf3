"""The bound launch against Triton's own route, and what happens when a kernel cannot run."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from conftest import INTERPRETED, ON_GPU, forget_backends
from forms import FORMS, step
from test_route import checkpointed, close

from normfuse import backends
from normfuse.backends.errors import KernelError
from normfuse.backends.triton import launcher, tuning
from normfuse.tools.check.cases import LAYOUTS, Case

NEWEST = Path(sys.prefix, "newest-triton")  # where the Makefile puts it
ON_NEWEST = pytest.param(
    "newest", marks=pytest.mark.skipif(not (NEWEST / "triton").exists(), reason="absent")
)
releases = pytest.mark.parametrize("release", ["installed", ON_NEWEST])


def script(target, function, release="installed"):
    paths = [str(NEWEST)] * (release == "newest") + [os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, Path(__file__).with_name("triton_launches.py"), target, function]
    found = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    version = tuple(map(int, found.pop("triton").split(".")[:2]))
    assert release != "newest" or version == launcher._NEWEST_KNOWN
    return found


@releases
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("part", ["some", pytest.param("all", marks=pytest.mark.slow)])
def test_the_same_kernel_grid_stream_and_arguments(part, target, release):
    counts = script(target, f"compare_{part}", release)
    least = 8000 if part == "all" else 1000
    assert counts["direct"] == counts["launches"] > least and counts["kernels"] > least / 4


@releases
def test_the_same_with_the_real_compiler(release):
    counts = script("sm_90", "compiled", release)
    assert counts["direct"] == counts["launches"] >= 10 and counts["kernels"] >= 4


def test_a_profiler_or_an_unknown_release_gets_the_public_route():
    assert script("sm_90", "other_routes") == {"known": 3, "profiled": 0, "newer": 0}


def test_a_kernel_that_cannot_compile_fit_or_load():
    found = script("sm_90", "failures")
    causes = {"compile": "ptxas is broken", "fit": "shared memory", "load": "image is invalid"}
    for name, cause in causes.items():
        (warning,) = found[name]["warnings"]
        assert warning.startswith("normfuse uses its slow reference") and cause in warning
        assert cause in found[name]["forced"] and found[name]["again"] == 0
    assert found["memory"] == ["Triton Error [CUDA]: out of memory", 1] * 2


@releases
def test_a_kernel_that_tritons_cache_lets_go_of_stays_loaded(release):
    assert script("sm_90", "evicted", release) == {"launched": [1, 2], "unloaded": []}


def test_a_load_that_fails_in_a_capture_is_tried_again():
    found = script("sm_90", "in_a_capture")
    assert "while a graph was being captured" in found.pop("warning")
    assert found == {"during": [1.0] * 8, "after": 1, "failure": None}


def test_accelerate_uses_a_t4_and_leaves_a_gpu_that_cannot_compile():
    found = script("sm_75", "accelerated")
    assert found["working"] == [1, "KernelFunctionBackward", True, ""]
    assert found["broken"][:3] == [0, "NativeLayerNormBackward0", False]
    assert "no kernel runs on cpu" in found["broken"][3] and "ptxas is broken" in found["broken"][3]


def test_tritons_drivers_change_device_as_torch_does():
    """`torch.cuda.device` makes no context on the device that it returns to."""
    from triton.backends import backends as vendors

    assert [v.driver.get_device_interface(None) for v in vendors.values()] == [torch.cuda] * 2


@pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)
@pytest.mark.parametrize("layout", ["sliced", "stepped", "transposed", "heads"])
def test_a_result_is_written_in_place_or_refused(kernels, layout, monkeypatch):
    """Each large result of each kernel, in turn, is given strides that the route never gives it."""
    launch, outcomes = launcher.Launcher.__call__, Counter()

    def call(self, grid, tensors, *counts):
        for index, name in self._taken:
            if name in ("y", "h", "n", "dinput", "dresidual", "dgate", "dup", "dscale"):
                moved = LAYOUTS[layout](torch.full_like(tensors[index], math.nan))
                try:
                    launch(self, grid, [*tensors[:index], moved, *tensors[index + 1 :]], *counts)
                except KernelError as error:
                    assert f"cannot write {name}" in str(error) and moved.isnan().all()
                    outcomes["refused"] += 1
                    continue
                launch(self, grid, tensors, *counts)
                assert torch.equal(moved, tensors[index]), (self.kernel.__name__, name)
                outcomes["written"] += 1
        launch(self, grid, tensors, *counts)

    monkeypatch.setattr(launcher.Launcher, "__call__", call)
    for name in ("add with its sum", "groups", "samples", "group norm", "packed glu", "rotary"):
        step(*FORMS[name](kernels.device))
    assert outcomes["refused"] >= 8 and outcomes.total() >= 15
    assert layout != "sliced" or outcomes["written"] >= 6


@pytest.fixture(params=[INTERPRETED])
def failing(monkeypatch, calls):
    """The names of the kernels that fail. CPU tensors go to the interpreter, unforced."""
    names, launch = set(), launcher.Launcher.__call__

    def call(self, *arguments):
        if self.kernel.__name__ in names:
            raise KernelError("it is broken")
        launch(self, *arguments)

    monkeypatch.setitem(backends.NATIVE, "cpu", "triton")
    monkeypatch.setattr(launcher.Launcher, "__call__", call)
    return names


@pytest.mark.filterwarnings("ignore:normfuse uses its slow reference")
@pytest.mark.parametrize("form", FORMS)
def test_the_stand_in_and_the_kernels_read_what_the_other_saved(form, failing, calls):
    call, tensors = FORMS[form]("cpu")
    expected = step(call, tensors)
    for broken in ({"forward"}, {"backward"}, {"finish"}):
        failing.clear()
        failing.update(broken)
        forget_backends()
        close(checkpointed(call, tensors, "non-reentrant"), expected)
    assert calls.total() >= 2 + 1 + 2 + 2


@pytest.mark.parametrize("kernels", [INTERPRETED], indirect=True)
@pytest.mark.parametrize("most", [(4096, 2), (1024, 1), (512, 1)], ids=str)
def test_a_smaller_tile_is_as_accurate(kernels, most, monkeypatch):
    launch, used = launcher.Launcher.__call__, {}

    def call(self, *arguments):
        name, tile = self.kernel.__name__, self.tile
        if name in ("forward", "backward") and (tile.rows * tile.block, tile.stages) > most:
            raise launcher.TooLargeError("it is too large")
        used[name] = tile.block
        launch(self, *arguments)

    monkeypatch.setattr(launcher.Launcher, "__call__", call)
    monkeypatch.setattr(tuning, "_by_rule", lambda *_: tuning.Tile(4, 2048, 256, 3))
    assert max(Case("", "add_layer_norm", (5, 1500)).run(kernels.device).values()) <= 1
    assert used["forward"] == used["backward"] == min(most[0], 2048)
    assert ("row_means" in used) == (most[0] < 1500)
