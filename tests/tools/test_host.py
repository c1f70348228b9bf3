"""The benchmark of the host's time, and the jobs whose peaks are measured."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from test_cli import normfuse

from normfuse.tools.bench import host, jobs, workloads
from normfuse.tools.bench.results import Results
from normfuse.tools.cli import bench

CPU = torch.device("cpu")


def test_calls_are_counted_exactly():
    def inner():
        return len("")

    once, thrice = (
        host.count_calls(run) for run in (lambda: inner(), lambda: (inner(), inner(), inner()))
    )
    assert (thrice - once)["call"] == (thrice - once)["c_call"] == 2
    assert host.calls_a_layer("gpt2", False) == host.calls_a_layer("gpt2", False) > 50


@pytest.mark.parametrize("kind", host.MODELS)
def test_decoding_is_one_token_at_a_time_from_a_cache(kind):
    def note(module, arguments, keywords):
        cache = keywords.get(host._cache_keyword(type(model)))
        seen.append((arguments[0].numel(), 0 if cache is None else cache.get_seq_length()))

    model, seen = host.narrow(kind, layers=1).eval(), []
    model.register_forward_pre_hook(note, with_kwargs=True)
    host._decode(model)
    assert seen == [(1, 0 if kind == "bert" else length) for length in range(4)]


def test_the_host_suite(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def one_here(count, *others, **options):
        """Only the stand-in driver needs a process of its own."""
        with workers(1, *others, **options) as (pool,):
            yield ThreadPoolExecutor(1), pool

    workers = bench.workers
    monkeypatch.setattr(bench, "workers", one_here)
    output = normfuse("bench", "host", "--quick", "--output", tmp_path / "r.json")
    results = Results.load(tmp_path / "r.json")
    assert not results.skipped and "stock again speed-up" in output
    counted, decoded, *costs = results.races
    stepped = costs.pop(2)
    assert ["one kernel, us" in race.figures for race in costs] == [True] * 4
    assert counted.figures["times stock's"] > 0 and len(decoded.rounds) == 3
    assert stepped.figures["launches"] >= 12 * 8


@pytest.fixture
def small_jobs(monkeypatch):
    monkeypatch.setattr(jobs, "_TOKENS", (1, 8))
    for name, model in jobs._MODELS.items():
        smaller = model.narrow | {"num_hidden_layers": 1, "vocab_size": 256}
        monkeypatch.setitem(jobs._MODELS, name, model._replace(narrow=smaller))


def test_the_peaks_suite(small_jobs, monkeypatch, tmp_path):
    here = contextlib.nullcontext([ThreadPoolExecutor(1)])
    monkeypatch.setattr(bench, "workers", lambda *_: here)
    names = ["job-lora-bfloat16-checkpointing", "job-autocast", "job-8b", "job-gemma2", "job-bert"]
    names += ["job-gpt2", "job-vit", "job-qwen3-bfloat16-short"]
    works = [word for name in names for word in ("--work", name)]
    output = normfuse("bench", "peaks", "--quick", *works, "--output", tmp_path / "r.json")
    races = Results.load(tmp_path / "r.json").races
    assert [race.name for race in races] == names and "peak, % of stock's" in output
    assert all(race.figures["stock peak MiB"] > 0 and not race.rounds for race in races)


def test_a_job_beside_the_compiler(small_jobs, monkeypatch):
    monkeypatch.setattr(jobs, "_ROUNDS", 2)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _: None)
    race = workloads.race("job", CPU, True)
    assert list(race.rounds) == ["stock", "stock again", "normfuse", "compile"]
    assert race.figures["compile peak, % of stock's"] == 100


def test_the_jobs_names():
    usual = {"job", "job-lora", "job-checkpointing", "job-lora-checkpointing"}
    assert usual == set(workloads.usual_names()) & set(jobs.JOBS) and len(jobs.JOBS) == 64
    assert not jobs.JOBS["job-lora-checkpointing-no-logits"].logits
