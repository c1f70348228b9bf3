"""Each program of docs/recipes.md, from a file, at the shipped sizes."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from libraries import FOLDER, installed

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
PARALLEL = "Tensor parallelism with FSDP2"
KERNELS = {
    "Trainer, with LoRA and checkpointing": {"backward", "glu", "rotary"},
    "Mixed precision": {"backward", "rotary", "cross_entropy"},
    "A notebook": {"glu"},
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
        if title not in (PARALLEL, "QLoRA")
    ],
)
def test_a_recipe(title, tmp_path, calls, capsys):
    (path := tmp_path / "recipe.py").write_text(RECIPES[title])
    runpy.run_path(str(path), run_name="__main__")
    assert set(calls) >= KERNELS[title]
    if "print(" in RECIPES[title]:
        shown = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
        assert " ".join(shown.split()) in " ".join(capsys.readouterr().out.split())


def proof(*kernels):
    return f"""
from normfuse.runtime.bound import cache
assert {{call.operation.KERNEL for call in cache.values()}} >= {set(kernels)}
"""


def run_with_libraries(*arguments):
    environment = dict(os.environ, PYTHONPATH=str(FOLDER))
    subprocess.run([sys.executable, *arguments], check=True, timeout=900, env=environment)


@pytest.mark.slow
@pytest.mark.hub
@installed
def test_the_qlora_recipe_has_stocks_loss_and_gradients(tmp_path):
    comparison = """
trained = [p for p in model.parameters() if p.requires_grad]
ours, stock = (
    [loss := change(model)(tokens, labels=tokens).loss, *torch.autograd.grad(loss, trained)]
    for change in (normfuse.accelerate, normfuse.restore)
)
ours, stock = (torch.cat([part.flatten() for part in each]) for each in (ours, stock))
assert abs(ours[0] - stock[0]) < 1e-4 and (ours - stock).norm() < 1e-3 * stock[1:].norm()
"""
    code = RECIPES["QLoRA"] + proof("norm", "glu", "rotary", "cross_entropy") + comparison
    (path := tmp_path / "recipe.py").write_text(code)
    run_with_libraries(path)


@pytest.mark.slow
@installed
def test_the_notebook_recipe_in_ipython(tmp_path):
    cells = [*RECIPES["A notebook"].split("# %%\n"), proof("glu")]
    code = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})
for cell in {cells!r}:
    shell.run_cell(cell, store_history=True).raise_error()
assert "1 of 1 fused" in repr(shell.user_ns["Out"][3])
"""
    run_with_libraries("-c", code)


def test_the_parallel_recipe(tmp_path):
    (path := tmp_path / "recipe.py").write_text(RECIPES[PARALLEL] + proof("norm", "glu"))
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node", "4", path]
    subprocess.run(command, check=True, timeout=300)
