"""Norms are recognised by what they compute, and impostors are declined."""

import copy
import csv
import importlib
import inspect
import itertools
import random
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from normfuse import accelerate, report
from normfuse.accelerate import marks
from normfuse.accelerate.probe import running
from normfuse.accelerate.probe.running import distance
from normfuse.accelerate.recognize import formulas

WIDTH = 48
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def centered(x):
    return x - x.mean(-1, keepdim=True)


def module_of(function, name="Mystery"):
    """A module with a weight and a bias that starts as norms do, with ones and zeros."""
    module = type(name, (nn.Module,), {"forward": function})()
    module.w, module.b = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
    module.eps = 1e-6
    return module


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, 1, 0.5)
    return module


def step(module, x, *args):
    x = x.detach().requires_grad_()
    y = module(x, *args)
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
    return y, *torch.autograd.grad((y * incoming).sum(), leaves, materialize_grads=True)


def assert_alike(stock, fused, x, *args):
    """Outputs round alike, which a wrong order of roundings would not; gradients are close."""
    (y, *grads), (expected, *expected_grads) = step(fused, x, *args), step(stock, x, *args)
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    coarsest = max(torch.finfo(t.dtype).eps for t in (x, y, *grads))
    assert distance(y, expected) <= max(1e-6, coarsest / 8)
    assert max(map(distance, grads, expected_grads)) <= 1e-5 + 4 * coarsest


FORMS = {
    "plain": lambda m, x: F.layer_norm(x.float(), (WIDTH,), m.w.float(), m.b.float()).to(x.dtype),
    "llama": lambda m, x: m.w * rms(x.float(), m.eps).to(x.dtype),
    "gemma": lambda m, x: (rms(x.float()) * (1 + m.w.float())).type_as(x),
    "olmo": lambda m, x: (m.w * rms(x.float())).to(x.dtype),
    "t5": lambda m, x: m.w * rms(x.float()).to(m.w.dtype),
    "cohere": lambda m, x: (m.w.float() * rms(centered(x.float()), 1e-5)).to(x.dtype),
    "weightless": lambda m, x: rms(x.float()).to(x.dtype),
    "eps ignored": lambda m, x: (m.w * rms(x.float(), 1e-3) + 0 * m.eps).to(x.dtype),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "weights"), [(F32, F32), (BF16, BF16), (F16, F16), (BF16, F32), (F32, BF16)], ids=str
)
def test_each_form_keeps_its_rounding_and_dtype(form, dtype, weights, native, at_any_size):
    stock = randomised(module_of(FORMS[form])).to(native.device, weights)
    fused = accelerate(copy.deepcopy(stock))
    for scale in (1, 1e-3):
        assert_alike(stock, fused, native.randn(3, 50, WIDTH, dtype=dtype) * scale)
    assert native.calls == {"forward": 2, "backward": 2}


class OwnBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: dy.clamp(-100, 100))


def counting(module, x):
    module.eps = module.eps * 2
    return rms(x, module.eps)


LOG, COUNT, EPS = [], 0, 1e-6


def counting_globally(module, x):
    global COUNT
    COUNT += 1
    return rms(x)


IMPOSTORS = {
    "eps outside the root": lambda m, x: m.w * x / (x.pow(2).mean(-1, True).sqrt() + m.eps),
    "unbiased": lambda m, x: m.w * centered(x) * torch.rsqrt(x.var(-1, keepdim=True) + m.eps),
    "l2": lambda m, x: m.w * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + m.eps),
    "weight first": lambda m, x: rms(m.w * x),
    "weight squared": lambda m, x: m.w * m.w * rms(x),
    "bias first": lambda m, x: m.w * (rms(centered(x)) + m.b),
    "slightly scaled": lambda m, x: 1.0001 * m.w * rms(x),
    "clamped far out": lambda m, x: m.w * rms(x.clamp(-6e4, 6e4)),
    "detached": lambda m, x: m.w * x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + m.eps),
    "another dimension": lambda m, x: m.w * x * torch.rsqrt(x.pow(2).mean(1, True) + m.eps),
    "branches on values": lambda m, x: rms(x) if x.sum() < 1e9 else x,
    "branches on rows": lambda m, x: rms(x) if x.shape[1] < 4096 else x,
    "activated": lambda m, x: F.relu(m.w * rms(x)),
    "in place": lambda m, x: x.mul_(torch.rsqrt(x.pow(2).mean(-1, True) + m.eps)),
    "own backward": lambda m, x: OwnBackward.apply(rms(x)),
    "noisy": lambda m, x: rms(x) + 1e-9 * torch.randn_like(x),
    "noisy in Python": lambda m, x: rms(x) if random.random() < 0.999 else x,
    "stateful": counting,
    "sliced": lambda m, x: m.w * rms(x[:, :32]),
    "rows as an int": lambda m, x: rms(x) if int(x.shape[1]) < 4096 else x,
    "rows as a float": lambda m, x: rms(x) if 0.5 * x.shape[1] < 4096 else x,
    "rows as a range": lambda m, x: rms(x) if len(range(x.size(1))) < 4096 else x,
    "rows moved last": lambda m, x: rms(x) if x.reshape(1, -1).shape[-1] < 1 << 20 else x,
    "weight's magnitude": lambda m, x: (m.w**2).sqrt() * rms(x),
    "branches on grad mode": lambda m, x: rms(x) if torch.is_inference_mode_enabled() < 1 else x,
    "branches on time": lambda m, x: rms(x) if time.time() else x,
    "logs": lambda m, x: LOG.append(1) or rms(x),
    "counts in a global": counting_globally,
    "seeds": lambda m, x: torch.manual_seed(1) and rms(x),
}


@pytest.mark.parametrize("impostor", IMPOSTORS)
def test_an_impostor_is_declined_and_no_state_changes(impostor):
    module = module_of(IMPOSTORS[impostor], "RMSNorm")
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    (entry,) = report(accelerate(module))
    assert not entry.applied and entry.reason.startswith("it")
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state
    assert module.eps == 1e-6 and module.w.eq(1).all() and module.w.grad is None
    assert not LOG and not COUNT and "Error" not in entry.reason


def test_a_verdict_follows_every_value_that_it_read(monkeypatch, calls, at_any_size):
    closed, table = 1e-6, {"eps": 1e-6}

    def helper(x, eps=1e-6):
        return rms(x, eps)

    class Base(nn.Module):
        def forward(self, x):
            return helper(x)

    class Norm(Base):
        EPS = 1e-6
        ratio = property(lambda self: table["eps"])

        def forward(self, x):
            ways = {
                "class": lambda: rms(x, type(self).EPS),
                "global": lambda: rms(x, EPS),
                "closure": lambda: rms(x, closed),
                "property": lambda: rms(x, self.ratio),
                "base": lambda: super(Norm, self).forward(x),
            }
            return ways[self.way]()

    def close():
        nonlocal closed
        closed = 0.5

    x = torch.randn(2, 3, WIDTH)
    for way, change, is_norm in [
        ("class", lambda: setattr(Norm, "EPS", 0.5), True),
        ("global", lambda: monkeypatch.setitem(globals(), "EPS", 0.5), True),
        ("closure", close, True),
        ("property", lambda: table.update(eps=0.5), True),
        ("base", lambda: setattr(helper, "__defaults__", (0.5,)), True),
        ("base", lambda: setattr(Base, "forward", lambda self, x: rms(x, 0.25)), True),
        ("base", lambda: setattr(Norm, "forward", lambda self, x: rms(x, 0.125)), True),
        ("base", lambda: monkeypatch.setattr(torch, "rsqrt", torch.sqrt), False),
    ]:
        stock = Norm()
        stock.way = way
        fused = accelerate(copy.copy(stock))
        before = fused(x)
        change()
        calls.clear()
        assert_close(fused(x), stock(x))
        assert calls["forward"] == is_norm and not torch.allclose(stock(x), before), way


def test_another_threads_random_numbers_are_left_alone(monkeypatch):
    def probe(*args):
        thread = threading.Thread(target=lambda: drawn.append(random.random()))
        thread.start()
        thread.join()
        return real(*args)

    drawn, real = [], formulas.probe
    monkeypatch.setattr(formulas, "probe", probe)
    assert report(accelerate(module_of(FORMS["llama"])))[0].applied
    assert len({*drawn, random.random()}) == len(drawn) + 1 > 1


def test_a_norm_first_probed_during_backward(native, monkeypatch):
    """On a GPU, the probe's own backward must not be queued for the thread that waits for it."""

    def gradients(*args):
        threaded.append(torch._C._is_multithreading_enabled())
        return real(*args)

    module = accelerate(module_of(FORMS["llama"]).to(native.device))
    x, threaded, real = native.randn(5, WIDTH, grad=True), [], running.gradients
    monkeypatch.setattr(running, "gradients", gradients)
    x.register_hook(module)
    x.backward(torch.ones_like(x))
    assert threaded == [False, False] and native.calls["forward"] == 1
    assert_close(x.grad, torch.ones_like(x))


def test_a_probe_imports_nothing():
    def forward(m, x):
        import this  # noqa: F401

        return rms(x)

    assert report(accelerate(module_of(forward, "RMSNorm")))[0].reason == "it imports this"


def test_calls_unlike_the_probed_ones_go_to_the_original(calls):
    def forward(m, x, gate=None):
        y = m.w * rms(x, m.eps)
        y = y.flip(0) if x.ndim == 2 else 2 * y if m.training else y
        return y if gate is None else y * gate

    stock = randomised(module_of(forward)).eval()
    fused, x = accelerate(copy.deepcopy(stock)), torch.randn(2, 3, WIDTH)
    assert_close(fused(x, x), stock(x, x))
    assert_close(fused(x[0]), stock(x[0]))
    assert_close(fused(x.double()), stock(x.double()))
    assert_close(fused.train()(x), stock.train()(x))
    assert not calls
    stock.eps = fused.eps = 0.5
    assert_close(fused.eval()(x), stock.eval()(x))
    assert calls["forward"] == 1


def test_strides_and_autocast_are_kept(calls):
    stock = randomised(module_of(FORMS["llama"]))
    fused = accelerate(copy.deepcopy(stock))
    assert_alike(stock, fused, torch.randn(2, 5, 3, WIDTH).transpose(1, 2))
    with torch.autocast("cpu"):
        assert_alike(stock, fused, torch.randn(2, 5, WIDTH, dtype=BF16))
    assert calls["forward"] == 2


def test_two_hundred_norms_on_meta_are_probed_once_for_each_setting(monkeypatch, calls):
    probes, probe = [], formulas.probe
    monkeypatch.setattr(formulas, "probe", lambda *a: probes.append(a) or probe(*a))
    first = module_of(FORMS["llama"]).to("meta")
    model = nn.Sequential(*(copy.deepcopy(first) for _ in range(200)))
    model[7].eps = 1e-5
    assert sum(entry.applied for entry in report(accelerate(model))) == 200
    assert len(probes) == 2 * 3  # over the channels of two ranks of tensor, and over rows
    randomised(model.to_empty(device="cpu"))(torch.randn(1, 2, WIDTH))
    assert calls["forward"] == 200


def by_hand(m, x):
    c = x - x.mean(1, keepdim=True)
    return m.w[:, None, None] * c / (c.pow(2).mean(1, True) + m.eps).sqrt() + m.b[:, None, None]


def permuting(m, x):
    return F.layer_norm(x.permute(0, 2, 3, 1), (WIDTH,), m.w, m.b).permute(0, 3, 1, 2)


@pytest.mark.parametrize("forward", [by_hand, permuting])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_channel_norms_return_the_strides_that_they_did(forward, layout, native):
    stock = randomised(module_of(forward)).to(native.device)
    x = native.randn(2, WIDTH, WIDTH, WIDTH).contiguous(memory_format=layout)
    assert_alike(stock, accelerate(copy.deepcopy(stock)), x)
    assert native.calls == {"forward": 1, "backward": 1}


def test_a_gate_by_keyword_absent_or_of_another_kind(calls):
    def forward(m, x, z=None):
        return m.w * rms(x if z is None else x * F.silu(z))

    stock, x = randomised(module_of(forward)), torch.randn(2, 3, WIDTH)
    fused = accelerate(copy.deepcopy(stock))
    for gate in (x.flip(0), None, x[0]):
        assert_close(fused(x, z=gate), stock(x, z=gate))
    assert calls["forward"] == 2
    impostor = module_of(lambda m, x, z: m.w * rms(x) * z * torch.sigmoid(1.702 * z), "RMSNorm")
    assert not report(accelerate(impostor))[0].applied


# ---- Every norm class of transformers

with Path(__file__).with_name("norm_census.tsv").open() as file:
    CENSUS = list(csv.reader((line for line in file if line[0] != "#"), delimiter="\t"))
FAMILIES = {
    "gated": ("rms_gated",),
    "channels": ("ln_channels_first", "ln_data_format_switch"),
    "other": ("x_", "odd_", "l2", "unbiased", "adaptive", "ln_per_head"),
    "plain": ("",),
}


def instantiate(path, name, **settings):
    """With the width for each argument that has no default; None if that does not make one."""
    try:
        kind = getattr(importlib.import_module(f"transformers.{path}"), name)
        parameters = inspect.signature(kind).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        sizes = [p.name for p in parameters if p.default is None and p.name == "hidden_size"]
        values = {"group_size": 16, "eps": 1e-5}
        return kind(*(values.get(each, WIDTH) for each in needed or sizes), **settings)
    except Exception:
        return None


def test_the_census(calls, at_any_size):
    found, missed = Counter(), []
    for path, name, label in CENSUS:
        family = next(each for each, labels in FAMILIES.items() if label.startswith(labels))
        forms = [(family, {})]
        if label == "ln_data_format_switch":
            forms = [("plain", {}), (family, {"data_format": "channels_first"})]
        for family, settings in forms:
            if (stock := instantiate(path, name, **settings)) is None:
                continue
            fused = accelerate(copy.deepcopy(randomised(stock).eval()))
            kinds = [entry.kind for entry in report(fused) if entry.applied and not entry.name]
            kinds = [kind for kind in kinds if kind not in ("group_norm", "adaptive_norm")]
            kinds *= marks.handler_of(fused) != "chain"  # whose call of torch's norm is fused
            calls.clear()
            for kind, dtype in itertools.product(kinds, (F32, BF16)):
                shape = (2, WIDTH, 9, 5)[: 3 if "Squeeze" in name else 4]
                x = torch.randn(shape if kind == "channel_norm" else (2, 9, WIDTH), dtype=dtype)
                gates = [torch.randn_like(x)] if kind == "gated_norm" else []
                weights = F32 if label == "ln_fp32_cast_back" else dtype  # all that some accept
                assert_alike(stock.to(weights), fused.to(weights), x, *gates)
            found[family, bool(calls["backward"])] += 1
            missed += [name] if family != "other" and not calls["backward"] else []
    print(found, missed)
    for family, fewest in (("plain", 246), ("channels", 24), ("gated", 17)):
        assert found[family, True] >= max(fewest, 19 * found[family, False]), missed
