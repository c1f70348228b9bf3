"""The benchmark of glue and kept memory, and the yardstick that it is held against."""

import functools

import pytest
import torch
from architectures import tiny

from normfuse import accelerate, glu
from normfuse.tools.bench import bytes_alone, glue, grids, jobs, small_models, worker, workloads
from normfuse.tools.bench.memory import kept_bytes
from normfuse.tools.bench.models import Work

CPU = torch.device("cpu")
KEPT = {"llama": 64, "llama-lora": 86, "qwen3": 64, "modernbert": 86}
KEPT |= {"dit": 76, "flux": 83, "vae": 76, "convnext": 76}


@pytest.mark.parametrize("name", small_models.BUILDERS)
def test_kept_memory_at_the_shipped_sizes(name):
    work = small_models.work(name, torch.float32, CPU)
    stock = kept_bytes(lambda: work.run(work.model.train()), CPU)
    assert 100 * kept_bytes(lambda: work.run(accelerate(work.model)), CPU) / stock <= KEPT[name]


def test_glue_leaves_out_the_products(at_any_size, monkeypatch, calls):
    monkeypatch.setattr(glue, "_STEPS", 1)
    monkeypatch.setattr(glue, "_TURNS", 3)
    tokens = torch.randint(60, (2, 8))
    work = Work(tiny("llama", p=0.0, use_cache=False), lambda model: model(tokens)[0], train=True)
    failing = functools.partialmethod(torch.nn.Module.compile, backend=lambda *_: 1 / 0)
    monkeypatch.setattr(torch.nn.Module, "compile", failing)
    race = glue.compare("llama", work, compile=True, rounds=1)
    assert "compile failed after seconds" in race.figures
    assert list(race.rounds) == ["stock", "stock again", "normfuse", "bytes alone"]
    assert calls["glu"]
    assert race.figures["relative output difference"] < 1e-5
    assert race.figures["normfuse kept, % of stock's"] < 80
    names = ["aten::addmm", "aten::mkldnn_convolution", "aten::mul", "KernelFunction"]
    assert [bool(glue._HEAVY.search(name)) for name in names] == [True, True, False, False]


def test_a_jobs_peak_falls_with_and_without_checkpointing(monkeypatch, calls):
    monkeypatch.setattr(jobs, "_ROUNDS", 2)
    monkeypatch.setattr(jobs, "_TOKENS", (1, 128))
    monkeypatch.setitem(jobs._MODELS["1b"].narrow, "num_hidden_layers", 4)
    kept, recomputed = (
        workloads.race(name, CPU, False).figures["normfuse peak, % of stock's"]
        for name in ("job-lora", "job-lora-checkpointing")
    )
    assert kept < 70 and recomputed < 50 and calls["glu"]


def test_bytes_alone_replaces_kernels_only_while_it_is_measured():
    gate, up = torch.randn(2, 4, 8)
    expected = glu(gate, up)
    with bytes_alone.in_place_of_kernels(CPU):
        assert torch.equal(glu(gate, up), gate - up)
    assert torch.equal(glu(gate, up), expected)


@pytest.mark.parametrize("name", ["layer_norm", "add_layer_norm", "add_rms_norm", "glu"])
def test_bytes_alone_moves_what_a_cell_counts(name, monkeypatch):
    moved, real = [], bytes_alone.move
    monkeypatch.setattr(
        bytes_alone, "move", lambda *both: moved.append(sum(map(len, both))) or real(*both)
    )
    cell, operation = grids.Cell(name, "bfloat16", 5, 7), grids.OPERATIONS[name]
    worker._training(bytes_alone.for_cell(cell), *worker._tensors(cell, CPU))()
    assert moved == [operation.forward_traffic, operation.backward_traffic]
