"""The command, run as a user would."""

import contextlib
import functools
import json
import math
import operator
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from normfuse import functional
from normfuse.backends.cpu import library as cpu
from normfuse.tools.bench import clocks, grids, loading, models, peers, worker, workloads
from normfuse.tools.bench.results import COPIES, Measurement, Results
from normfuse.tools.check.cases import CASES
from normfuse.tools.cli import app, bench, check

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def normfuse(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def largest_difference(output):
    return float(re.search(r"largest output difference +(\S+)", output)[1])


@pytest.fixture
def brief(monkeypatch):
    steps = clocks.steps
    monkeypatch.setattr(clocks, "steps", lambda calls, device, seconds: steps(calls, device, 0))


def test_info(fresh_backends, monkeypatch):
    output = normfuse("info")
    assert f"cpu ({cpu.load().isa}, OpenMP)" in output and torch.__version__ in output
    monkeypatch.setenv("NORMFUSE_CPU_ISA", "[none]")
    cpu.load.cache_clear()
    assert "reference, because NORMFUSE_CPU_ISA is '[none]'" in normfuse("info")


def test_check_passes(calls):
    output = normfuse("check", "--device", "cpu")
    assert output.count(" ok") == len({case.group for case in CASES})
    others = re.compile("glu|scaled_add|rotary|group_norm|activation|cross_entropy")
    assert calls["forward"] == sum(not others.search(case.function) for case in CASES)
    assert calls["glu"] > 30 and calls["rotary"] > 60 and calls["group_norm"] > 60
    assert calls["activation"] > 30 and calls["cross_entropy"] > 100


def test_check_reports_a_wrong_kernel(monkeypatch):
    right = functional.rms_norm
    monkeypatch.setattr("normfuse.rms_norm", lambda **arguments: right(**arguments) * 1.02)
    monkeypatch.setattr(check, "CASES", [c for c in CASES if c.function == "rms_norm"][:2])
    output = normfuse("check", "--device", "cpu", status=1)
    assert "FAILED" in output and "2 cases failed" in output


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bench_writes_results_that_load(tmp_path, compile):
    path = tmp_path / "new folder" / "r.json"
    cells = ("--op", "add_rms_norm", "--dtype", "float32", "--shape", "4x32")
    output = normfuse("bench", *cells, *["--quick"] * (not compile), "--output", path)
    results = Results.load(path)
    assert [(m.cell.operation, m.mode) for m in results.measurements] == [
        ("add_rms_norm", "forward"),
        ("add_rms_norm", "training"),
    ]
    contenders = {"normfuse", "eager", "onnxruntime", "onnxruntime-skip", *["compile"] * compile}
    assert results.measurements[0].rounds.keys() > contenders
    assert results.skipped == (
        {} if compile else dict.fromkeys(("compile", "unfused"), "not selected")
    )
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert "geometric mean" in output and "add_rms_norm float32 4x32" in normfuse(
        "bench", "--load", path
    )


def test_bench_needs_no_matplotlib(tmp_path, monkeypatch):
    def run(results, cells, *_):
        rounds = {name: [1.0] for name in ("normfuse", *COPIES)}
        results.measurements.append(Measurement(cells[0], "forward", "wall", 8, rounds))

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(bench, "run", run)
    assert "pip install matplotlib" in normfuse("bench", "--output", tmp_path / "r.json")
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]


def test_the_sharded_suite(tmp_path):
    normfuse("bench", "sharded", "--quick", "--output", tmp_path / "r.json")
    forward, training = (race.figures for race in Results.load(tmp_path / "r.json").races)
    assert forward["gather bytes sent a rank"] == 64 * 128 * 4
    assert training["normfuse bytes sent a rank"] == 4 * (5 * 64 + 1)


def test_the_adapter_suite(tmp_path, calls):
    assert "added µs" in normfuse("bench", "adapters", "--output", tmp_path / "r.json")
    assert calls["forward"] > 100


def test_the_options_suite(tmp_path, calls):
    normfuse("bench", "options", "--output", tmp_path / "r.json")
    races = Results.load(tmp_path / "r.json").races
    assert len(races) == 10 and all(race.figures["times the baseline"] > 0 for race in races)
    assert calls["forward"] > calls["backward"] > 100


@pytest.mark.parametrize("suite", ["loss", "head"])
@pytest.mark.slow
def test_the_losses_suites(tmp_path, suite):
    normfuse("bench", suite, "--quick", "--output", tmp_path / "r.json")
    (race,) = Results.load(tmp_path / "r.json").races
    assert "cross_entropy" in race.name and race.figures["times the fastest peer's speed"] > 0


def test_the_launches_suite(tmp_path):
    output = normfuse("bench", "launches", "--quick", "--output", tmp_path / "r.json")
    assert "stand-in" in output and "layer_norm, forward + backward" in output


def test_bench_names_a_missing_peer(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    cell = ("--op", "rms_norm", "--dtype", "float16", "--shape", "4x32")
    output = normfuse("bench", "--quick", *cell, "--output", tmp_path / "r.json")
    assert "skipped onnxruntime: onnxruntime not installed" in output


def die(*_):
    os._exit(9)


def test_bench_says_when_a_worker_dies(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "prepare", die)
    cell = ("--op", "rms_norm", "--dtype", "float16", "--shape", "4x32")
    output = normfuse("bench", *cell, "--output", tmp_path / "r.json", status=1)
    assert "a worker process died" in output and not (tmp_path / "r.json").exists()


def test_bench_times_no_wrong_result(monkeypatch):
    cell, right = grids.Cell("rms_norm", "float32", 4, 32), functional.rms_norm
    monkeypatch.setitem(peers.PEERS, "eager", peers.Peer(lambda cell: lambda x, w: x + w))
    assert worker.prepare(cell, CPU, ["eager"]) == {
        f"eager on {cell}": "ValueError: its result is wrong"
    }
    monkeypatch.setattr("normfuse.rms_norm", lambda **arguments: right(**arguments) * 1.001)
    with pytest.raises(ArithmeticError, match="inaccurate on rms_norm float32 4x32"):
        worker.measure(cell, CPU, 0.001)


@pytest.mark.parametrize("operation", [n for n, each in grids.OPERATIONS.items() if each.shapes])
def test_each_variants_peer_agrees(operation):
    assert not worker.prepare(
        grids.Cell(
            operation,
            "float32",
            8,
            32,
            4 * (operation not in ("gate_after", "adaptive_sigmoid", "glu")),
        ),
        CPU,
        ["eager"],
    )


def test_the_pairformer_example(capsys, calls, brief, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pairformer.py", "16"])
    runpy.run_path(str(ROOT / "examples/pairformer.py"), run_name="__main__")
    assert capsys.readouterr().out.count("normfuse MiB saved for backward") == 2
    assert calls["backward"] > 10


def test_a_ratio_is_against_the_fastest_peer():
    rounds = {"normfuse": [1, 2, 1], "slow": [9, 9, 9], "fast": [3, 4, 4], "copy": [1, 1, 1]}
    measurement = Measurement(grids.Cell("rms_norm", "float32", 1, 1), "forward", "wall", 8, rounds)
    assert (measurement.fastest_peer, measurement.ratios, measurement.ratio) == (
        "fast",
        [3, 2, 4],
        3,
    )


def test_the_grids_are_whole():
    assert len(grids.grid(CPU)) == 3 * (6 * 8 + 32)
    gpu = grids.grid(torch.device("cuda"))
    assert len(gpu) == 3 * (6 * 16 + 32)
    norms = [cell for cell in gpu if not grids.OPERATIONS[cell.operation].shapes]
    assert sum(255 << 20 < cell.input_bytes <= 256 << 20 for cell in norms) == 6 * 3 * 12


def test_results_of_the_first_format_open(tmp_path):
    cell = {"operation": "rms_norm", "dtype": "float32", "rows": 1, "width": 8}
    rounds = {"normfuse": [1e-6], "eager": [2.5e-6], "copy": [1e-6], "negate": [1e-6]}
    record = {"cell": cell, "mode": "forward", "clock": "wall", "bytes": 64, "rounds": rounds}
    document = {"format": 1, "machine": {"device": "[b]x"}, "skipped": {}, "measurements": [record]}
    (tmp_path / "r.json").write_text(json.dumps(document))
    output = normfuse("bench", "--load", tmp_path / "r.json")
    assert "2.50x" in output and "[b]x" in output


def stored_results():
    cell = {"operation": "a later one", "dtype": "float8", "rows": 1, "width": 8}
    rounds = {name: [1e-6] for name in ("normfuse", "a later peer", *COPIES)}
    record = {"cell": cell, "mode": "forward", "clock": "wall", "bytes": 64, "rounds": rounds}
    race = {"name": "r", "rounds": {"a": [1, 2], "b": [0.5, 1]}, "figures": {"later": math.nan}}
    return {"format": 1, "machine": {}, "skipped": {}, "measurements": [record], "races": [race]}


def places_in(value):
    keys = value if type(value) is dict else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (key,)
        yield from ((key, *rest) for rest in places_in(value[key]))


def load_with(path, place, value):
    """The command's result, with the value at that place. `...` takes the entry out."""
    holder = functools.reduce(operator.getitem, place[:-1], document := stored_results())
    holder[place[-1]] = value
    if value is ...:
        del holder[place[-1]]
    path.write_text(json.dumps(document))
    return CliRunner().invoke(app, ["bench", "--load", str(path)], catch_exceptions=False)


ROUNDS = ("measurements", 0, "rounds")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("machine",), None, "machine is null, expected an object"),
        (("format",), 2, "its format is 2, expected 1"),
        ((*ROUNDS, "normfuse"), ..., "measurements[0].rounds has no 'normfuse'"),
        ((*ROUNDS, "copy", 0), 0, "rounds.copy[0] is 0, expected a positive time"),
        ((*ROUNDS, "copy", 0), "1\n", r'rounds.copy[0] is "1\n", expected a number'),
        (("races", 0, "rounds", "b"), [1], "races[0] has contenders with 1 and 2 rounds"),
    ],
)
def test_a_spoilt_results_file_gets_the_entrys_name(tmp_path, place, value, message):
    result = load_with(tmp_path / "r.json", place, value)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and message in line


def test_results_may_hold_later_names(tmp_path):
    result = load_with(tmp_path / "r.json", ("measurements", 0, "later"), [])
    assert result.exit_code == 0 and "a later peer" in result.output and "nan" in result.output


@pytest.mark.parametrize(
    "value", [None, ..., "[/b]", [], {}, 0, -1, True, 1e-320, 10**400, math.nan, math.inf, [[]]],
    ids=lambda value: repr(value)[:8],
)  # fmt: skip
@pytest.mark.sampled(4)
def test_any_entry_of_a_results_file_is_shown_or_refused(tmp_path, value):
    for place in places_in(stored_results()):
        result = load_with(tmp_path / "r.json", place, value)
        assert result.exit_code == 0 or len(result.output.splitlines()) == 1, place


@pytest.mark.slow
def test_bench_says_when_an_operation_does_not_take_the_shape(tmp_path):
    cell = ("--op", "rotary", "--dtype", "float32", "--shape", "4x33")
    (line,) = normfuse("bench", *cell, "--output", tmp_path / "r.json", status=1).splitlines()
    assert "33 columns, expected an even number" in line


def exhaust(*_):
    torch.empty(1 << 60)


def test_bench_says_when_memory_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "run", exhaust)
    (line,) = normfuse("bench", "--output", tmp_path / "r.json", status=1).splitlines()
    assert "the benchmark stopped" in line and "allocate" in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--op", "norm"], "--op is 'norm', expected one of layer_norm"),
        (["bench", "--dtype", "int8"], "--dtype is 'int8'"),
        (["bench", "--shape", "0x4"], "--shape is '0x4', expected ROWSxWIDTH"),
        (["bench", "--shape", "99999999x99999999"], "needs at least 2.98e+08 GiB of memory"),
        (["bench", "--shape", "9" * 5000 + "x4"], "expected ROWSxWIDTH"),
        (["bench", "--output", "r" * 300 + ".json"], "File name too long"),
        (["bench", "--load", ROOT / "docs"], "docs: Is a directory"),
        (["bench", "--load", ROOT / "docs/results/cpu.png"], "it is not JSON"),
        (["bench", "--peer", "liger"], "--peer is 'liger', expected one of eager"),
        (["bench", "--output", "r.txt"], "expected a file that ends in .json"),
        (["bench", "--output", ROOT / "Makefile/r.json"], "cannot write"),
        (["bench", "--load", ROOT / "Makefile"], "is not a results file"),
        (["bench", "--load", "absent.json"], "No such file"),
        (["bench", "kernels"], "the suite is 'kernels', expected one of norms"),
        (["bench", "models", "--op", "rms_norm"], "--op is for `normfuse bench norms`"),
        (["try", "x", "--dtype", "int8"], "--dtype is 'int8'"),
        (
            ["try", "x", "--autocast", "float32"],
            "--autocast is 'float32', expected one of",
        ),
        (["try", "x", "--batch", "0"], "--batch is 0, expected a number from 1"),
        (["try", "x", "--lora", "-8"], "--lora is -8"),
        (["check", "--device", "tpu"], "--device is 'tpu', expected one of cpu"),
        (["try", "./no/such/folder"], "cannot load './no/such/folder': there is no such folder"),
        (["try", ""], "there is no such folder"),
        (["try", "my model"], "there is no such folder"),
        (["try", ROOT / "csrc"], "it has no config.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_bad_input_gets_one_line(arguments, message):
    (line,) = normfuse(*arguments, status=1).splitlines()
    assert line.startswith("normfuse: ") and message in line


@pytest.mark.hub
def test_try_on_a_pretrained_model(calls, brief):
    output = normfuse("try", "sentence-transformers/all-MiniLM-L6-v2")
    assert "26 of 38 fused" in output and "whole peak, MiB" in output
    assert largest_difference(output) < 2e-4
    assert calls["forward"] > 0 and calls["forward"] % 13 == 0


@pytest.mark.hub
@pytest.mark.parametrize(
    "arguments",
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "--train", "--unpad", "--dtype", "bfloat16"),
        ("distilbert/distilgpt2",),
        ("google-t5/t5-small", "--device", "cpu"),
    ],
    ids=lambda arguments: arguments[0],
)
@pytest.mark.sampled(3)
def test_try_on_other_kinds(arguments, calls, brief):
    output = normfuse("try", *arguments)
    assert largest_difference(output) < (0.2 if "bfloat16" in arguments else 1e-3)
    assert ("saved for backward" in output) == ("--train" in arguments) == bool(calls["backward"])


def test_try_on_a_folder_with_a_vision_model(tmp_path, calls, brief):
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 48, "image_size": 32}
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(tmp_path)
    assert largest_difference(normfuse("try", tmp_path)) < 1e-5 and calls["forward"]


def test_the_model_suite(tmp_path, monkeypatch, brief):
    @contextlib.contextmanager
    def here(*_):
        yield [ThreadPoolExecutor(1)]

    layer, x = torch.nn.TransformerEncoderLayer(64, 2, 256), torch.randn(32, 4, 64)
    small = {"small": lambda device: models.Work(layer, lambda model: model(x), train=True)}
    small["absent"] = lambda device: loading.pretrained(str(tmp_path / "absent"))
    monkeypatch.setattr(workloads, "WORKLOADS", small)
    monkeypatch.setattr(workloads.jobs, "JOBS", {})
    monkeypatch.setattr(bench, "workers", here)
    normfuse("bench", "models", "--quick", "--output", tmp_path / "r.json")
    (race,) = Results.load(tmp_path / "r.json").races
    assert race.figures["normfuse peak MiB"] < race.figures["stock peak MiB"]
    output = normfuse("bench", "--load", tmp_path / "r.json")
    assert "normfuse speed-up" in output and "skipped absent" in output


def test_the_example(capsys, calls, brief):
    runpy.run_path(str(ROOT / "examples/transformer.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "21 of 25 fused" in output and largest_difference(output) < 1e-5
    assert calls["forward"] >= 17


@pytest.mark.slow
def test_the_demo_is_one_screen_and_leads_with_a_job():
    lines = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    assert len(lines.splitlines()) <= 24 and "training step" in lines.splitlines()[0]
    assert "rotary" in lines and "add_rms_norm" in lines


@pytest.mark.hub
def test_the_fine_tuning_example():
    command = [sys.executable, ROOT / "examples/finetune.py", "distilbert/distilgpt2", "3"]
    rows = subprocess.check_output(command, text=True).splitlines()[1:]
    ours, stock = ([float(row.split()[column]) for row in rows] for column in (1, 2))
    assert ours == pytest.approx(stock, rel=1e-4) and ours[2] < ours[1] < ours[0]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.hub] * (page.name == "README.md"))
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        if "```python" in page.read_text() and page.name != "recipes.md"
    ],
    ids=lambda path: path.name,
)
def test_code_in_the_docs_runs(page, calls):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, namespace)
    assert calls["forward"] > 0
