"""Each program of docs/recipes.md, from a file, at the shipped sizes."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
PARALLEL = "Tensor parallelism with FSDP2"
KERNELS = {
    "Trainer, with LoRA and checkpointing": {"backward", "glu", "rotary"},
    "Mixed precision": {"backward", "rotary", "cross_entropy"},
    "A loss of your own": {"backward", "rotary", "cross_entropy"},
    "A diffusers model": {"backward"},
    "A hand-written block": {"backward", "glu"},
    "Reading a report": {"backward", "glu", "rotary"},
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*pin_memory")
@pytest.mark.parametrize(
    "title",
    [
        pytest.param(title, marks=[pytest.mark.hub] * ("from_pretrained" in code))
        for title, code in RECIPES.items()
        if title != PARALLEL
    ],
)
def test_a_recipe(title, tmp_path, calls, capsys):
    (path := tmp_path / "recipe.py").write_text(RECIPES[title])
    runpy.run_path(str(path), run_name="__main__")
    assert set(calls) >= KERNELS[title]
    if "print(" in RECIPES[title]:
        shown = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
        assert " ".join(shown.split()) in " ".join(capsys.readouterr().out.split())


def test_the_parallel_recipe(tmp_path):
    proof = """
from normfuse.runtime.bound import cache
assert {call.operation.KERNEL for call in cache.values()} >= {"norm", "glu"}
"""
    (path := tmp_path / "recipe.py").write_text(RECIPES[PARALLEL] + proof)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node", "4", path]
    subprocess.run(command, check=True, timeout=300)
