"""The bound launch against Triton's own route, and what happens when a kernel cannot run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import INTERPRETED, forget_backends
from forms import FORMS, step
from test_route import checkpointed, close

from normfuse import backends
from normfuse.backends.errors import KernelError
from normfuse.backends.triton import launcher, tuning
from normfuse.tools.check.cases import Case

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
