"""`make gpu`, on the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpu.__main__ import STAGES
from normfuse.backends.triton import tuning
from normfuse.backends.triton.gpu import Gpu
from normfuse.tools.bench.results import Results

ROOT = Path(__file__).parents[2]
EXTRAS = "hypothesis xdist tvm_ffi transformers peft typer rich matplotlib onnx".split()


def run(folder, *arguments, site=""):
    """`site` is run first, in each process."""
    (folder / "sitecustomize.py").write_text(site)
    paths = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "gpu", "--dry-run", "--output", folder]
    done = subprocess.run(
        [*command, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    summary = json.loads((folder / "summary.json").read_text())
    return done, {name: each["outcome"] for name, each in summary.items()}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_first_two_stages_need_only_torch_triton_and_pytest(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))"
    done, outcomes = run(tmp_path, "behaviour", "accuracy", "--budget", "900", site=hide)
    assert list(outcomes.items()) == [("accuracy", "passed"), ("behaviour", "passed")], done.stdout
    assert done.returncode == 0 and "interpreted" in done.stdout
    assert [line["passed"] for line in lines_of(tmp_path / "accuracy.jsonl")] == [True] * 4
    assert 'failures="0" skipped="0"' in (tmp_path / "behaviour.xml").read_text()


def test_the_timed_stages_and_pasting_the_sweep(tmp_path, monkeypatch):
    done, outcomes = run(tmp_path, *list(STAGES)[2:], "--budget", "1500")
    assert outcomes == dict.fromkeys(list(STAGES)[2:], "passed"), done.stdout
    grid, jobs = (Results.load(tmp_path / f"{name}.json") for name in ("grid", "jobs"))
    assert "triton" in grid.machine["back end"] and "eager" in grid.measurements[0].rounds
    assert [race.name.split()[0] for race in grid.races] == [
        "cross_entropy",
        "linear_cross_entropy",
    ]
    assert [race.name for race in jobs.races] == ["job-gpt2", "gpt2, decoding 2 tokens"]
    assert len(lines_of(tmp_path / "sweep.jsonl")) == 4

    pasted = eval(f"{{{(tmp_path / 'tiles.txt').read_text()}}}", vars(tuning))
    marked = {key: tile._replace(threads=96) for key, tile in pasted.items()}
    monkeypatch.setattr(tuning, "MEASURED", marked)
    from normfuse import rms_norm
    from normfuse.runtime import bound

    bound.cache.clear()
    rms_norm(*(ones := torch.ones(64, dtype=torch.bfloat16), 64, ones))
    operation = next(iter(bound.cache.values())).operation
    for direction in ("forward", "backward"):
        assert tuning.tiles(operation, direction, Gpu(processors=2))[0].threads == 96


def test_a_stage_that_fails_or_hangs_does_not_end_the_run(tmp_path):
    site = """if True:
        import os, sys, time
        stage = " ".join(sys.orig_argv)
        if "gpu.accuracy" in stage: os._exit(3)
        if "gpu.behaviour" in stage: time.sleep(600)
        if "gpu.grid" in stage: os._exit(0)"""
    done, outcomes = run(tmp_path, "accuracy", "behaviour", "grid", "--budget", "6", site=site)
    assert outcomes == {"accuracy": "failed", "behaviour": "out of time", "grid": "passed"}
    assert done.returncode == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_make_gpu_without_one():
    command = ["make", "-s", "gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "torch finds no GPU" in done.stderr
