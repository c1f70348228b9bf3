"""Times the CPU grid beside another build of normfuse, in one process and in paired rounds.

    pip install --no-deps --target /tmp/other "normfuse @ git+file://$PWD@COMMIT"
    python tests/support/against_release.py /tmp/other [OPERATION ...]
    python tests/support/against_release.py /tmp/other glue MODEL ...

Run it as docs/performance.md says, with glibc keeping freed memory. A ratio under 1 is a gain.
"""

import functools
import importlib
import inspect
import re
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

import normfuse
from normfuse.tools.bench import clocks, glue, grids, small_models
from normfuse.tools.bench.models import twin

CPU = torch.device("cpu")


def renamed(folder, place):
    """The package in that folder, imported as `other` so that both can be loaded."""
    for file in Path(shutil.copytree(folder / "normfuse", place / "other")).rglob("*.py"):
        file.write_text(re.sub(r"\bnormfuse\b", "other", file.read_text()))
    sys.path.append(str(place))
    return importlib.import_module("other")


def comparable(case, package):
    """Whether the case has a backward, and that build has its function and operands."""
    if case.quantized or not hasattr(package, case.function):
        return False
    return set(case.operands) <= set(inspect.signature(getattr(package, case.function)).parameters)


def ratios(cell, packages):
    """This build's time over the other's, forward and in training."""
    case = cell.case()
    arguments, grads = case.build(CPU)
    leaves = [value for value in arguments.values() if getattr(value, "requires_grad", False)]
    grads = [grad for grad in grads if grad is not None]
    forwards = {
        package.__name__: functools.partial(getattr(package, case.function), **arguments)
        for package in packages
    }
    steps = {
        name: lambda forward=forward: torch.autograd.grad(forward(), leaves, grads)
        for name, forward in forwards.items()
    }
    for calls, mode in ((forwards, torch.no_grad), (steps, torch.enable_grad)):
        with mode():
            rounds = clocks.wall(calls, CPU, 0.005)
        yield statistics.median(
            ours / theirs for ours, theirs in zip(*rounds.values(), strict=True)
        )


def glue_ratio(name, packages, rounds=5):
    """Of a small model's training step."""
    torch.ones(400 << 20)  # glibc keeps these pages, so that a heap that grows takes no faults
    work = small_models.work(name, torch.float32, CPU)
    models = [package.accelerate(twin(work.model.train())) for package in packages]
    step = functools.partial(glue._step, work, torch.randn_like(work.run(work.model)))
    times = [
        [glue._glue_seconds(functools.partial(step, model), CPU) for model in models]
        for _ in range(rounds)
    ]
    ours, theirs = map(min, zip(*times, strict=True))
    return f"{name}: glue {ours / theirs:.3f}, from {ours * 1e3:.1f} and {theirs * 1e3:.1f} ms"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        packages, families = (normfuse, renamed(Path(sys.argv[1]), Path(place))), defaultdict(list)
        if sys.argv[2:3] == ["glue"]:
            sys.exit(print(*(glue_ratio(name, packages) for name in sys.argv[3:]), sep="\n"))
        for cell in grids.grid(CPU, sys.argv[2:]):
            if not comparable(cell.case(), packages[1]):
                continue
            found = list(ratios(cell, packages))
            family = grids.OPERATIONS[cell.operation].family or "plain and add"
            for group in ("all", "one row" if cell.rows == 1 else family):
                families[group].append(found)
            print(f"{cell}: forward {found[0]:.2f}, forward + backward {found[1]:.2f}", flush=True)
    for family, found in families.items():
        each = [
            f"{statistics.geometric_mean(c):.3f} (worst {max(c):.2f})"
            for c in zip(*found, strict=True)
        ]
        print(f"{family}, {len(found)} cells: forward {each[0]}, forward + backward {each[1]}")
