"""Where no kernel works, an accelerated model runs stock's operators, and the report says why."""

import copy
import sys

import pytest
import torch
from architectures import tiny
from conftest import INTERPRETED
from torch import nn
from torch.testing import assert_close

from normfuse import accelerate, backends, report, verify
from normfuse.accelerate.plan import devices
from normfuse.backends.cpu import library
from normfuse.backends.errors import KernelError
from normfuse.backends.triton import launcher
from normfuse.runtime.private.calls import UnobservingMode
from normfuse.tools.bench.memory import profiled

pytestmark = pytest.mark.usefixtures("at_any_size")
interpreted = pytest.mark.parametrize("kernels", [INTERPRETED], indirect=True)

TOKENS = torch.arange(3, 19).view(2, 8)
MODELS = {
    "bert": lambda: (tiny("bert", p=0.1, attn_implementation="eager"), TOKENS),
    "qwen3": lambda: (tiny("qwen3", p=0.1), TOKENS),
    "torch's": lambda: (nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu"), torch.ones(3, 2, 8)),
    "norms": lambda: (
        nn.Sequential(
            nn.LayerNorm(8), nn.RMSNorm(8), nn.LayerNorm(8, elementwise_affine=False),
            nn.GroupNorm(2, 4), nn.SiLU(),
        ),
        torch.randn(2, 4, 8),
    ),
}  # fmt: skip


def operators(model, x):
    torch.manual_seed(0)
    with profiled(torch.device("cpu")) as profiler:
        model(x)[0].sum().backward()
    return [event.name for event in profiler.events()]


def no_back_end(monkeypatch):
    monkeypatch.delitem(backends.NATIVE, "cpu")


def no_library(monkeypatch):
    monkeypatch.setattr(library, "_LIBRARY", "absent.so")


def no_triton(monkeypatch):
    monkeypatch.setitem(backends.NATIVE, "cpu", "triton")
    monkeypatch.setitem(sys.modules, "triton", None)


@pytest.mark.parametrize(
    ("cause", "dtype", "reason"),
    [
        (None, torch.float64, "normfuse has no kernels for float64"),
        (no_back_end, torch.float32, "normfuse has no kernels for cpu"),
        (no_library, torch.float32, "no kernel runs on cpu: this install has no CPU kernels"),
        (no_triton, torch.bfloat16, "no kernel runs on cpu: Triton cannot be imported"),
    ],
    ids=["float64", "no back end", "no library", "no Triton"],
)
@pytest.mark.parametrize("name", MODELS)
def test_stock_runs_and_the_report_says_why(
    name, cause, dtype, reason, fresh_backends, monkeypatch
):
    stock, x = MODELS[name]()
    stock, x = stock.to(dtype), x.to(dtype) if x.is_floating_point() else x
    with monkeypatch.context() as context:
        if cause:
            cause(context)
        fused = accelerate(copy.deepcopy(stock))
        assert operators(fused, x) == operators(stock, x)
        entries = report(fused)
    assert not any(entry.applied for entry in entries)
    assert sum(entry.reason.startswith(reason) for entry in entries) >= 4


def test_a_model_that_is_cast_later_is_fused_again(calls):
    model = accelerate(nn.Sequential(nn.LayerNorm(8)).double())
    assert verify(model, torch.randn(3, 8).double()).not_run == (("0", "layer_norm"),)
    model.float()(torch.randn(3, 8))
    assert calls == {"forward": 1} and report(model)[0].applied


def test_weights_that_are_yet_to_be_loaded_are_no_obstacle():
    assert report(accelerate(nn.LayerNorm(8, device="meta")))[0].applied
    assert devices.obstacle(torch.device("mps")) == "normfuse has no kernels for mps"


def test_a_float64_weight_gets_stocks_error():
    with pytest.raises(RuntimeError, match=r"mixed dtype|expected scalar type"):
        accelerate(nn.LayerNorm(8).double())(torch.ones(2, 8))


@interpreted
def test_the_report_on_what_a_gpu_leaves(kernels):
    relu = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 8))
    model = accelerate(nn.ModuleList([relu, tiny("bert", p=0.1)]))
    assert {(e.kind, e.reason) for e in report(model) if not e.applied and e.kind != "unpad"} == {
        ("mlp", "on a GPU, ReLU and dropout are left to torch"),
        ("attention", "on a GPU, SDPA's own dropout is fused"),
    }
    relu(torch.ones(2, 8))
    assert not kernels.calls


def test_the_report_names_a_kernel_that_failed_later(fresh_backends, monkeypatch):
    def broken(*_):
        raise KernelError("it is broken")

    monkeypatch.setitem(backends.NATIVE, "cpu", "triton")
    monkeypatch.setattr(backends, "why_unavailable", lambda *_: None)
    monkeypatch.setattr(backends.module("triton"), "try_out", lambda _: None)
    monkeypatch.setattr(launcher.Launcher, "__call__", broken)
    model, x = accelerate(nn.LayerNorm(8)), torch.randn(3, 8)
    with pytest.warns(UserWarning, match="slow reference"):
        assert_close(model(x), nn.LayerNorm(8)(x))
    assert report(model)[0].reason == "the slow reference stands in for a kernel: it is broken"


class NoReads(UnobservingMode):
    """Refuses what would wait for a GPU, as a capture does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert getattr(func, "__name__", "") not in ("__bool__", "item", "tolist", "nonzero"), func
        return func(*args, **kwargs or {})


@interpreted
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_unpad_inside_a_capture_reads_nothing(implementation, kernels, monkeypatch):
    model = accelerate(tiny("bert", attn_implementation=implementation).eval(), unpad=True)
    x, real = torch.randn(2, 6, 32), torch.arange(6) < torch.tensor([[6], [3]])
    mask = torch.zeros(2, 1, 6, 6).masked_fill(~real[:, None, None], torch.finfo().min)
    expected = model.encoder.layer[0](x, mask)
    with NoReads(), pytest.raises(AssertionError):
        model.encoder.layer[0](x, mask)
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    kernels.calls.clear()
    with NoReads():
        got = model.encoder.layer[0](x, mask)
    assert_close(got, expected)
    assert not got[~real].any() and kernels.calls["forward"] == 2
