"""Random forwards against stock, with hooks and patches added between calls."""

import copy
import functools
import random
from collections import Counter

import forwards
import pytest
import torch
from torch import nn

from normfuse import accelerate, report
from normfuse.accelerate import swap
from normfuse.accelerate.handlers import blocks


def hook_a_child(file, model, draw):
    def hook(name, module, args, y):
        file.LOG.append((name, y.dtype))
        return y.roll(1, -1)

    for name in draw.sample(forwards.CHILDREN, 4):
        getattr(model, name).register_forward_hook(functools.partial(hook, name))


def patch_a_child(file, model, draw):
    getattr(model, draw.choice(forwards.CHILDREN)).forward = torch.tanh


def replace_a_child(file, model, draw):
    setattr(model, draw.choice(forwards.CHILDREN), file.Logger("new"))


def patch_methods(file, model, draw):
    model.helper, file.Base.branch = torch.cos, lambda self, x: self.fc1(self.act0(x))


def patch_classes(file, model, draw):
    file.WrittenGelu.forward = lambda self, x: x.tanh()
    file.Rms.forward = lambda self, x: self.weight * x.tanh()


def change_settings(file, model, draw):
    file.FLAG, file.EPS, model.early, model.norm0.eps = False, 0.5, False, 0.25


def freeze(file, model, draw):
    for parameter in model.parameters():
        parameter.requires_grad_(draw.random() < 0.5)


CHANGES = [
    *(hook_a_child, patch_a_child, replace_a_child, patch_methods, patch_classes),
    *(change_settings, freeze, lambda file, model, draw: model.eval()),
]


def observe(file, model, inputs, autocast, seed):
    """Every tensor that a step leaves behind, and what was logged; or the error's type."""
    file.LOG.clear()
    file.DRAWS.seed(seed)
    model.zero_grad()
    leaves = [x.clone().requires_grad_(seed % 5 > 0) for x in inputs]
    given = [leaf * 1 for leaf in leaves]
    try:
        with torch.autocast("cpu", enabled=autocast):
            outputs = model(*given)
    except RuntimeError:
        return "forward"
    log = list(file.LOG)
    loss = sum((y.float() * inputs[1].float()).sum() for y in outputs)
    try:
        if loss.requires_grad:
            loss.backward()
    except RuntimeError:
        return "backward"
    values = [*outputs, *given, *(buffer.clone() for buffer in model.buffers())]
    return log, values, [each.grad for each in (*leaves, *model.parameters())]


def assert_same(got, expected, tolerance):
    def layout(t):
        return None if t is None else (t.dtype, t.shape, t.stride(), t.requires_grad)

    assert got[0] == expected[0]
    for ours, stock in zip(got[1:], expected[1:], strict=True):
        assert list(map(layout, ours)) == list(map(layout, stock))
        pairs = [
            (a.double(), b.double()) for a, b in zip(ours, stock, strict=True) if b is not None
        ]
        scale = max([1.0, *(float(b.detach().norm()) for _, b in pairs)])
        assert all((a - b).norm() <= tolerance * scale for a, b in pairs)


def check(seed, folder, calls, seen):
    draw, text = random.Random(seed), forwards.source(seed)
    file = forwards.imported(folder / f"generated_{seed}.py", text)
    precision = draw.choice(["float32"] * 4 + ["bfloat16", "autocast"])
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    torch.manual_seed(seed)
    stock = file.Model().to(dtype)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, 0.7 * (parameter.ndim == 1), 0.2)
    fused = accelerate(copy.deepcopy(stock), norms=seed % 7 > 0)
    inputs = torch.randn(2, 3, 5, forwards.WIDTH, dtype=dtype).unbind()
    rewritten = swap.kinds_of(fused) and blocks.rewritten(fused)
    seen["rewritten"] += bool(rewritten) and rewritten is not file.Model.forward
    assert not any("source" in entry.reason for entry in report(fused))

    for change in (None, *draw.sample(CHANGES, 2)):
        for model in (stock, fused) if change else ():
            change(file, model, random.Random(seed))
        calls.clear()
        expected, got = (
            observe(file, m, inputs, precision == "autocast", seed) for m in (stock, fused)
        )
        if expected == "backward":  # stock may have saved a tensor that the kernels do not need
            break
        if expected == "forward" or isinstance(got, str):
            assert got == expected
            break
        assert_same(got, expected, 2e-5 if precision == "float32" else 0.1)
        if change is None:
            seen.update({"compared": 1, **dict.fromkeys(calls, 1)})


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(150, 3000, 150))]
)
def test_generated_forwards(first, tmp_path, at_any_size, calls, monkeypatch):
    seen, noted = Counter(), set()
    monkeypatch.setattr(swap, "note", lambda module, *kinds: noted.update(kinds))
    for seed in range(first, first + 150):
        noted.clear()
        try:
            check(seed, tmp_path, calls, seen)
        except Exception as error:
            text = forwards.source(seed).removeprefix(forwards.HEADER)
            raise AssertionError(f"seed {seed}:{text}") from error
        seen.update(noted)
    print(seen)
    # Stock itself raises in the forwards that are not compared.
    assert seen["rewritten"] > 115 and seen["compared"] > 105
    assert min(seen[each] for each in ("forward", "backward", "activation", "residual", "mlp")) > 45
    assert min(seen[each] for each in ("glu", "rotary", "group_norm", "adaptive_norm")) > 5
