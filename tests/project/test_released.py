"""What each release stored still opens with the same values, and its calls are still accepted."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from released.make import MODULES, step, surface
from torch.testing import assert_close
from typer.testing import CliRunner

import normfuse
from normfuse.__main__ import app

RELEASES = [path.parent for path in Path(__file__).parents[1].glob("released/*/surface.json")]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)

# Kernel launches in one step. Any other module has one norm.
LAUNCHES = {
    "fx": {"forward": 9, "backward": 9},
    "accelerated": {"forward": 6, "backward": 6, "activation": 6},
    "GroupNorm": {"group_norm": 2},
    "accelerated later": {"group_norm": 2, "forward": 1, "backward": 1, "glu": 3, "rotary": 2},
    "fx later": {"group_norm": 2, "glu": 2, "rotary": 6, "forward": 4, "backward": 3},
}


def assert_same_values(module, name, release):
    x, values = torch.load(release / "values.pt")
    assert_close(step(module, x), values[name], rtol=1e-4, atol=1e-4)


def test_pickled_modules_and_graphs_run_on_the_kernels(release, calls, at_any_size):
    for name, module in torch.load(release / "modules.pt", weights_only=False).items():
        calls.clear()
        assert_same_values(module, name, release)
        assert calls == LAUNCHES.get(name, {"forward": 1, "backward": 1}), name


def test_pickles_open_in_a_fresh_process(release):
    code = "import sys, torch; print(len(torch.load(sys.argv[1], weights_only=False)))"
    command = [sys.executable, "-c", code, release / "modules.pt"]
    assert int(subprocess.check_output(command)) >= 18


def test_a_pickled_model_is_accelerated_and_can_be_restored(release, at_any_size, calls):
    model = torch.load(release / "modules.pt", weights_only=False)["accelerated"]
    stored = torch.load(release / "report.pt", weights_only=False)
    fused, still = ({e[:2] for e in each if e.applied} for each in (stored, normfuse.report(model)))
    assert len(fused) > 10 and fused <= still and "fused" in str(stored)
    assert_same_values(model, "accelerated", release)
    assert calls["activation"] > 0
    calls.clear()
    assert_same_values(normfuse.restore(model), "accelerated", release)
    assert not calls


def test_what_later_releases_added(release, at_any_size, calls):
    if release.name == "b490ea4":
        pytest.skip("the first release had none of it")
    model = torch.load(release / "modules.pt", weights_only=False)["accelerated later"]
    assert_same_values(model, "accelerated later", release)
    assert calls == {"group_norm": 2, "forward": 1, "backward": 1, "rotary": 2, "glu": 3}
    stored = torch.load(release / "verification.pt", weights_only=False)
    assert stored.outputs == 1 and stored.gradient_error < 1e-3
    assert ("layers.0", "unpad") in stored.not_run and "not run: unpad" in str(stored)


def test_state_dicts(release):
    states = torch.load(release / "states.pt")
    for name in states.keys() - {"fx", "fx later"}:
        module = MODULES[name]().eval()
        module.load_state_dict(states[name])
        assert_same_values(module, name, release)


def test_benchmark_results_show_every_figure(release):
    pages = list(release.glob("*.txt"))
    assert len(pages) >= 2
    for page in pages:
        shown = CliRunner().invoke(app, ["bench", "--load", str(page.with_suffix(".json"))]).output
        now, then = (set(re.findall(r"\d[\d.]*", text)) for text in (shown, page.read_text()))
        assert len(then) > 10 and then <= now


def test_released_calls_are_still_accepted(release):
    """Old parameters keep their places, kinds and defaults. New ones are optional."""
    today = surface()
    for name, old in json.loads((release / "surface.json").read_text()).items():
        new = today[name]
        positional = [each for each in old if each[1] in ("POSITIONAL_OR_KEYWORD", "argument")]
        assert new[: len(positional)] == positional, name
        assert [each for each in old if each not in new] == [], name
        required = [each for each in new if each[2] == "_empty" and "VAR_" not in each[1]]
        assert [each for each in required if each not in old] == [], name
