"""Random forwards against stock, with each value that a guard reads changed between calls."""

import contextlib
import copy
import functools
import itertools
import random
import warnings
from collections import Counter

import forwards
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

from normfuse import accelerate, report
from normfuse.accelerate import marks
from normfuse.runtime import bound, kernels, route

# ---- Changes to a model or its file


def hook_a_child(file, model, draw):
    def hook(name, module, args, y):
        file.LOG.append((name, y.dtype))
        return y.roll(1, -1)

    for name in draw.sample(forwards.CHILDREN, 4):
        getattr(model, name).register_forward_hook(functools.partial(hook, name))


def hook_inputs_and_gradients(file, model, draw):
    first, second = (getattr(model, name) for name in draw.sample(forwards.CHILDREN, 2))
    first.register_forward_pre_hook(lambda module, args: (args[0] * 0.5,))
    second.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))


def patch_a_child(file, model, draw):
    getattr(model, draw.choice(forwards.CHILDREN)).forward = torch.tanh


def replace_a_child(file, model, draw):
    setattr(model, draw.choice(forwards.CHILDREN), file.Logger("new"))


def script_a_child(file, model, draw):
    name = draw.choice(["fc0", "act0", "act3", "norm0"])
    if hasattr(torch.jit, "script") and type(child := getattr(model, name)) is not file.Logger:
        fresh = {
            "fc0": nn.Linear(16, 16),
            "act0": nn.GELU(),
            "act3": nn.SiLU(),
            "norm0": nn.LayerNorm(16),
        }
        scripted = fresh[name].to(next(model.parameters()).dtype)
        if scripted.state_dict().keys() == child.state_dict().keys():
            scripted.load_state_dict(child.state_dict())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                setattr(model, name, torch.jit.script(scripted))


def parametrise(file, model, draw):
    class Logged(nn.Module):
        def forward(self, weight):
            file.LOG.append("parametrisation")
            return 0.5 * weight

    for child in (
        getattr(model, name) for name in draw.sample(["fc0", "fc1", "norm0", "norm1"], 2)
    ):
        if isinstance(vars(child)["_parameters"], dict) and hasattr(child, "weight"):
            parametrize.register_parametrization(child, "weight", Logged())


def subclass_a_child(file, model, draw):
    if marks.has_python_forward(child := getattr(model, draw.choice(forwards.CHILDREN))):

        class Negated(type(child)):
            def forward(self, x):
                return -super().forward(x)

        child.__class__ = Negated


def patch_methods(file, model, draw):
    model.helper, file.Base.branch = torch.cos, lambda self, x: self.fc1(self.act0(x))


def patch_classes(file, model, draw):
    file.WrittenGelu.forward = lambda self, x: x.tanh()
    file.Rms.forward = lambda self, x: self.weight * x.tanh()
    file.LayerScale.forward.__code__ = (lambda self, x: x + self.gamma).__code__


def patch_helpers(file, model, draw):
    file.turn, file.handed_over = lambda q, k, cos, sin: (k * cos, q * sin), lambda module, x: -x
    file.quick_gelu = torch.sin


def change_settings(file, model, draw):
    file.FLAG, file.EPS, model.early, model.norm0.eps = False, 0.5, False, 0.25
    model.divisor = 2


def change_childrens_settings(file, model, draw):
    model.act0.approximate, model.relu.inplace, model.group.eps = "tanh", False, 0.5
    model.bare.eps, model.norm2.eps, model.drop0.p, model.drop1.p = 0.5, None, 0.0, 1e-12


def change_parameters(file, model, draw):
    dtype = next(model.parameters()).dtype
    for name, value in (
        ("fc0", None),
        ("fc1", nn.Parameter(torch.ones(16, dtype=dtype))),
        ("norm0", None),
    ):
        if type(vars(child := getattr(model, name))["_parameters"]) is dict and hasattr(
            child, "bias"
        ):
            child.bias = value
    model.layer_scale.gamma = nn.Parameter(torch.full((1, 1), 2.0, dtype=dtype))


def change_a_wrapped_norm(file, model, draw):
    if inner := getattr(model.norm3, "inner", None):
        inner.eps = 0.5
        if draw.random() < 0.5:
            inner.register_forward_hook(lambda module, args, y: y.roll(1, -1))
    model.norm4.root = 2.0


def freeze(file, model, draw):
    for _, parameter in sorted(model.named_parameters()):
        parameter.requires_grad_(draw.random() < 0.5)


def evaluate(file, model, draw):
    model.eval()


CHANGES = [
    *(hook_a_child, hook_inputs_and_gradients, patch_a_child, replace_a_child, script_a_child),
    *(parametrise, subclass_a_child, patch_methods, patch_classes, patch_helpers, change_settings),
    *(change_childrens_settings, change_parameters, change_a_wrapped_norm, freeze, evaluate),
]


# ---- Changes to one call


@contextlib.contextmanager
def patched_functions(file):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("gelu", "silu", "linear", "layer_norm", "rms_norm", "normalize"):
            real = getattr(F, name)
            patch.setattr(F, name, lambda *args, real=real, **kwargs: 0.5 * real(*args, **kwargs))
        yield


def global_hook(file):
    return nn.modules.module.register_module_forward_hook(lambda *_: file.LOG.append("called"))


CONTEXTS = [
    *(patched_functions, global_hook, lambda file: file.Squashing(), lambda file: torch.no_grad()),
    lambda file: FlopCounterMode(display=False),
    lambda file: torch.autograd.graph.save_on_cpu(),
]
INPUTS = [
    lambda x: x[:1],
    lambda x: x.repeat(2, 1, 1),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
]


def observe(file, model, inputs, autocast, context, seed):
    """Every tensor that a step leaves behind, and what was logged; or where it raised."""
    file.LOG.clear()
    file.DRAWS.seed(seed)
    model.zero_grad()
    leaves = [x.clone().requires_grad_(seed % 5 > 0) for x in inputs]
    given = [leaf * 1 for leaf in leaves]
    try:
        with torch.autocast("cpu", enabled=autocast), context(file):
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
    return log, values + [each.grad for each in (*leaves, *model.parameters())]


def assert_same(got, expected, exact, spacing):
    """Each tensor is judged by its own size, and by how far stock's is from a more exact run."""

    def layout(t):
        if t is None:
            return None
        strides = [step for step, size in zip(t.stride(), t.shape, strict=True) if size > 1]
        return t.dtype, t.shape, strides, t.requires_grad

    assert got[0] == expected[0]
    assert list(map(layout, got[1])) == list(map(layout, expected[1]))
    tensors = [t for t in zip(got[1], expected[1], exact[1], strict=True) if t[1] is not None]
    # Some gradients are zero but for rounding.
    floor = max(float(stock.detach().norm()) for _, stock, _ in tensors) / 100
    for ours, stock, wide in ([t.detach().double() for t in each] for each in tensors):
        allowed = spacing * max(float(stock.norm()), floor) + 4 * (stock - wide).norm()
        assert (ours - stock).norm() <= allowed


def check(seed, folder, seen):
    """False if stock itself cannot run this forward."""
    draw, text = random.Random(seed), forwards.source(seed)
    file = forwards.imported(folder / f"generated_{seed}.py", text)
    precision = draw.choice(["float32"] * 4 + ["bfloat16", "autocast"])
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    torch.manual_seed(seed)
    stock = file.Model().to(dtype)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, 0.7 * (parameter.ndim == 1), 0.2)
    inputs, plain = (
        torch.randn(2, 3, 5, forwards.WIDTH, dtype=dtype).unbind(),
        contextlib.nullcontext,
    )
    if isinstance(
        observe(file, copy.deepcopy(stock), inputs, precision == "autocast", plain, seed), str
    ):
        return False
    fused, wide = accelerate(copy.deepcopy(stock), norms=seed % 7 > 0), copy.deepcopy(stock).float()
    if seed % 4:  # the rest keep the shipped sizes
        marks.fuse_at_any_size(fused)
    assert not any("source" in entry.reason for entry in report(fused))

    steps = [(None, plain, inputs), (None, draw.choice(CONTEXTS), inputs)]
    steps += [(None, plain, [*map(draw.choice(INPUTS), inputs)])]
    changes = sorted(draw.sample(CHANGES, 3), key=lambda change: change is script_a_child)
    steps += [(change, plain, inputs) for change in changes]
    for change, context, given in steps:
        for model in (stock, fused, wide) if change else ():
            change(file, model, random.Random(seed))
        expected, got = (
            observe(file, m, given, precision == "autocast", context, seed) for m in (stock, fused)
        )
        if isinstance(expected, str):  # stock may have saved a tensor that the kernels do not need
            assert expected == "backward" or got == expected
            break
        assert not isinstance(got, str), got
        exact = expected
        if precision != "float32":
            exact = observe(file, wide, [x.float() for x in given], False, context, seed)
        assert_same(
            got,
            expected,
            expected if isinstance(exact, str) else exact,
            1e-4 if precision == "float32" else 0.06,
        )
        seen["compared"] += 1
    seen.update({f.kind for m in fused.modules() for f in marks.mark_of(m).findings if f.is_fused})
    return True


@pytest.fixture
def checked_kernels(monkeypatch):
    """A kernel that a plan holds must be the one that the route would find for every call."""

    def bind(self, *arguments):
        operation = route.validate(kernels.normfuse, self.kind, self._options, arguments[:-2], None)
        assert vars(self).setdefault("first", operation) == operation
        return bound.bind(operation, "cpu", False, arguments[0].device).run(*arguments)

    monkeypatch.setattr(kernels.Kernel, "_bind", bind)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(200, 4000, 200))]
)
def test_generated_forwards(first, tmp_path, calls, checked_kernels):
    seen = Counter()
    for seed in itertools.count(first):
        calls.clear()
        try:
            seen["forwards"] += check(seed, tmp_path, seen)
        except Exception as error:
            text = forwards.source(seed).removeprefix(forwards.HEADER)
            raise AssertionError(f"seed {seed}:{text}") from error
        seen.update({f"{kernel} kernel" for kernel in calls})
        if seen["forwards"] == 120:
            break
    print(seen)
    assert seen["compared"] > 5 * 120
    often = ("forward kernel", "backward kernel", "activation kernel", "residual", "mlp")
    assert min(seen[each] for each in often) > 40
    others = ("glu kernel", "rotary kernel", "group_norm kernel", "adaptive_norm", marks.FORK)
    others += ("scaled_add kernel",)
    assert min(seen[each] for each in others) > (0 if first else 4)
