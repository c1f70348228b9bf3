"""The model's own Python decides on every call, and a rewritten forward looks like its own."""

import abc
import copy
import functools
import inspect
import pickle
import sys
import traceback

import forwards
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_blocks import assert_alike, kinds, pair
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normfuse import accelerate, report, restore, verify
from normfuse.accelerate.marks import Mark
from normfuse.compat import apex, open_lm, protenix
from normfuse.runtime.autograd import KernelFunction

pytestmark = pytest.mark.usefixtures("at_any_size")


class Rms(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        h = x.float()
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)
        self.drop, self.norm = nn.Dropout(1e-12), norm(16)

    def forward(self, x, scale: float = 2.0, *, shift=0.0):
        """Documented."""
        h = self.fc1(x)
        h = self.act(h)
        h = self.fc2(self.drop(h))
        return self.norm(x + self.drop(h)) * scale + shift


def block(forward, norm=nn.LayerNorm):
    return type("Block", (Block,), {"forward": forward})(norm)


@pytest.fixture
def x():
    return torch.randn(3, 5, 16, requires_grad=True)


# ---- Contexts, branches and patches


def test_a_with_block_and_a_decorator_are_honoured(x, calls):
    def in_float32(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.fc2(self.act(self.fc1(x)))

    @torch.inference_mode()
    def in_inference(self, x):
        return self.fc2(self.act(self.fc1(x)))

    with torch.autocast("cpu"):
        assert accelerate(block(in_float32))(x).dtype == torch.float32
    assert accelerate(block(in_inference))(x).is_inference()
    assert calls["activation"] == 2


def test_branches_are_decided_at_each_call(x, calls):
    def forward(self, x):
        if self.training and np.random.rand() < 0.3:
            return x
        y = self.fc2(self.act(self.fc1(x)))
        return y if torch.is_grad_enabled() else -y

    stock, fused = pair(block(forward))
    results = []
    for model in (fused, stock):
        np.random.seed(0)
        results.append([torch.set_grad_enabled(i % 2 == 0)(model.__call__)(x) for i in range(20)])
    assert_close(*results)
    assert 0 < calls["activation"] == sum(y is not x for y in results[1]) < 20


def test_each_child_runs_once_though_the_last_returns_a_tuple(calls):
    def forward(self, x):
        return self.gru(self.batch_norm(self.act(self.fc1(x))))

    module = block(forward)
    module.batch_norm, module.gru = nn.BatchNorm1d(32), nn.GRU(32, 4)
    accelerate(module)(torch.randn(6, 16))
    assert module.batch_norm.num_batches_tracked == 1 == calls["activation"]


@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (nn.MultiheadAttention, "forward"),
        (nn.TransformerEncoderLayer, "forward"),
        (nn.TransformerEncoderLayer, "_ff_block"),
        *((kind, "forward") for kind in (nn.LayerNorm, nn.Linear, nn.Dropout, nn.GELU)),
        *((F, name) for name in ("layer_norm", "linear", "dropout", "gelu")),
        (F, "multi_head_attention_forward"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_patch_of_torch_is_followed(holder, name, early, x, monkeypatch):
    @functools.wraps(real := getattr(holder, name))
    def patch(*args, **kwargs):
        y = real(*args, **kwargs)
        return (y[0].sin(), y[1]) if isinstance(y, tuple) else y.sin()

    stock, fused = pair(nn.TransformerEncoderLayer(16, 2, 32, 1e-12, nn.GELU()))
    unpatched = fused(x)
    monkeypatch.setattr(holder, name, patch)
    fused = accelerate(restore(fused)) if early else fused
    if name == "linear":  # which stock's attention calls on other shapes
        stock.self_attn = fused.self_attn
    assert_alike(stock, fused, x)
    assert not torch.allclose(fused(x), unpatched, atol=1e-3)


def test_a_method_patched_on_the_instance_and_code_replaced_in_place(x, monkeypatch, calls):
    stock, fused = pair(nn.TransformerEncoderLayer(16, 2, 32, 0.0), norms=False)
    fused(x)
    stock._ff_block = fused._ff_block = torch.cos
    assert_alike(stock, fused, x)
    assert calls["backward"] == 2

    def other(self, x, scale=2.0, *, shift=0.0):
        return self.norm(x + x.cos()) * scale

    stock, fused = pair(Block())
    for name, value in (("__defaults__", (3.0,)), ("__code__", other.__code__)):
        fused(x)
        monkeypatch.setattr(Block.forward, name, value)
        assert_alike(stock, fused, x)


# ---- Add, then norm


def pre_norm(self, x, context=None):
    h = x + self.fc2(self.act(self.fc1(x)))
    if context is not None:
        h = h * context
    residual = h
    h = self.norm(h)
    return residual + h.sin()


def sums(calls):
    """`return_sum` for each launch of an add norm."""
    return [operation.return_sum for operation in calls.named("add_norm")]


@pytest.mark.parametrize("norm", [nn.LayerNorm, Rms])
def test_a_sum_that_is_used_again_is_fused_where_the_norm_is_sure_to_follow(norm, x, calls):
    stock, fused = pair(block(pre_norm, norm))
    assert_alike(stock, fused, x)
    assert sums(calls) == [True] and calls["forward"] == 1
    assert_alike(stock, fused, x, torch.randn(16))
    assert sums(calls) == [True] and calls["forward"] == 2


@pytest.mark.parametrize(("norm_first", "expected"), [(False, [False, False]), (True, [True])])
def test_torchs_layer_fuses_each_sum_that_a_norm_follows(norm_first, expected, x, calls):
    assert_alike(*pair(nn.TransformerEncoderLayer(16, 2, 32, 1e-12, norm_first=norm_first)), x)
    assert sums(calls) == [True] * len(expected)  # backward makes the norm's result from the sum
    calls.clear()
    with torch.no_grad():
        accelerate(nn.TransformerEncoderLayer(16, 2, 32, 1e-12, norm_first=norm_first))(x)
    assert sums(calls) == expected


def test_a_sum_that_leaves_the_forward_has_its_whole_gradient(x, calls):
    def forward(self, x):
        h = x + x.sin()
        return self.norm(h), h

    grads = [torch.autograd.grad(y.cos().sum(), h) for y, h in (m(x) for m in pair(block(forward)))]
    assert_close(*grads)
    assert not sums(calls)


def test_a_norm_whose_result_is_dropped_gets_no_gradient(x, calls):
    def forward(self, x):
        h = x + x.sin()
        y = self.norm(h)
        return h * 2, y

    fused = accelerate(block(forward))
    fused(x)[0].sum().backward()
    assert sums(calls) == [True] and fused.norm.weight.grad is None
    assert_close(x.grad, 2 + 2 * x.detach().cos())


@pytest.mark.parametrize(
    "norm",
    [
        apex.FusedLayerNorm,
        functools.partial(apex.MixedFusedRMSNorm, memory_efficient=True),
        open_lm.LayerNorm,
        open_lm.RmsNorm,
        protenix.FusedLayerNorm,
    ],
)
def test_the_adapters_norms_take_a_residual(norm, x, calls):
    stock, fused = pair(Block(norm))
    assert_alike(stock, fused, x)
    assert len(sums(calls)) == 1 and all(entry.applied for entry in report(fused))


def added_in_place(self, x):
    h = x * 1
    h += self.fc2(self.act(self.fc1(self.norm(h))))
    return h


def changed_through_an_alias(self, x):
    residual = h = x + x
    h = self.inner(h)
    residual.view(-1).add_(h.flatten())
    return residual


@pytest.mark.parametrize("forward", [added_in_place, changed_through_an_alias])
def test_a_norms_input_may_be_changed_where_the_forward_shows_it(forward, x, calls, monkeypatch):
    monkeypatch.setattr(Mark, "any_size", False)
    module = block(forward, Rms)
    module.inner = nn.Sequential(Rms(), nn.Linear(16, 16))
    assert_alike(*pair(module.bfloat16()), x.bfloat16(), tolerance=0.2)
    assert calls["backward"] == 1


def test_so_may_an_attentions(x):
    def forward(self, x):
        h = x * 1
        h += self.attention(h, h, h, need_weights=False)[0]
        return h

    module = block(forward)
    module.attention = nn.MultiheadAttention(16, 2, batch_first=True)
    assert_alike(*pair(module), x)


def test_elsewhere_that_is_a_loud_error(x):
    h = x.bfloat16()
    y = accelerate(Rms().bfloat16())(h)
    h += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


# ---- Checkpointing


def test_a_counter_around_the_forward_alone(x, calls):
    stock, fused = pair(Block())
    grads = []
    for model in (fused, stock):
        with FlopCounterMode(display=False):
            y = checkpoint(model, x, use_reentrant=False)
        grads.append(torch.autograd.grad(y.cos().sum(), [x, *model.parameters()]))
    assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert calls["backward"] == 1


def test_a_checkpoint_between_an_activation_and_its_linear_layer(x, calls):
    def forward(self, x):
        h = self.act(self.fc1(x))
        return checkpoint(self.second, h, use_reentrant=False)

    module = block(forward)
    type(module).second = lambda self, h: self.fc2(h).sin()
    assert_alike(*pair(module), x)
    assert calls["activation"] >= 2


def test_a_hook_removed_before_the_recomputation_is_a_loud_error(x):
    fused = accelerate(Block())
    with fused.drop.register_forward_hook(lambda *_: None):
        y = checkpoint(fused, x, use_reentrant=False)
    with pytest.raises(torch.utils.checkpoint.CheckpointError):
        y.sum().backward()


# ---- It still looks like the model's own


def test_a_traceback_has_the_models_own_lines(x):
    def lines(model):
        model.fc2 = nn.Linear(33, 16)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
            model(x)
        frames = traceback.extract_tb(caught.tb)
        return [(f.name, f.line) for f in frames if f.filename in files]

    files = (__file__, inspect.getfile(nn.Linear))
    stock, fused = map(lines, pair(Block()))
    assert fused == stock and stock[1] == ("forward", "h = self.fc2(self.drop(h))")


def test_signature_copies_and_compilers(x, calls):
    stock, fused = pair(Block())
    expected, names = stock(x, 3, shift=1), set(globals())
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    assert inspect.getsource(fused.forward) == inspect.getsource(stock.forward)
    for twin in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        calls.clear()
        assert_close(twin(x, 3, shift=1), expected)
        assert calls == {"forward": 1, "activation": 1}
    assert set(globals()) == names

    calls.clear()
    assert_close(torch.compile(fused, fullgraph=True, backend="eager")(x, 3, shift=1), expected)
    program = torch.export.export(fused.eval(), (x,))
    assert_close(program.module()(x), stock(x))
    assert any("h = self.act(h)" in n.meta.get("stack_trace", "") for n in program.graph.nodes)
    assert not calls
    assert_close(torch.fx.symbolic_trace(nn.Sequential(fused))(x), stock(x))


def test_a_global_hook_sees_every_child(x):
    seen = []
    stock, fused = pair(Block())
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(repr(m))):
        assert_close(fused(x), stock(x))
    assert len(seen) == 14 and seen[:7] == seen[7:]


def test_torchscript_takes_a_rewritten_block(x, jit):
    stock, fused = pair(nn.TransformerEncoderLayer(16, 2, 32, 0.0))
    assert_close(jit.script(fused)(x), stock(x))
    assert_close(jit.trace(fused, x, check_trace=False)(x + 1), stock(x + 1))


def test_subclass_hooks_and_metaclasses_do_not_see_the_swap(x, calls):
    registry = {}

    class Meta(abc.ABCMeta):
        def __init__(cls, name, *rest, **keywords):
            registry["meta", name] = cls

    class Registered(nn.Module, metaclass=Meta):
        def __init_subclass__(cls, key):
            registry[key] = cls

    class Norm(Rms, Registered, key="norm"):
        pass

    before, fused = dict(registry), accelerate(Norm())
    fused(x)
    assert registry == before and isinstance(fused, Registered) and calls["forward"] == 1
    assert not isinstance(Norm(), type(fused)) and issubclass(Norm, Registered)


# ---- What cannot be rewritten

SOURCE = """
def forward(self, x):
    return self.norm(x + self.fc2(self.act(self.fc1(x))))
"""


def without_source(folder):
    exec(SOURCE, scope := {})
    return scope["forward"]


def edited_since(folder):
    forward = forwards.imported(folder / "edited.py", SOURCE).forward
    (folder / "edited.py").write_text(SOURCE.replace("x + ", "2 * x + "))
    return forward


def reading_its_locals(folder):
    return lambda self, x: self.norm(x + self.fc2(self.act(self.fc1(x)))) * len(locals())


def opaquely_wrapped(folder):
    def wrapper(self, x):
        return wrapper.__wrapped__(self, x)

    return functools.update_wrapper(wrapper, Block.forward)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (without_source, "the source of its forward is not available"),
        (edited_since, "the source of its forward is not the code that is running"),
        (reading_its_locals, "its forward looks at its own variables"),
        (opaquely_wrapped, "its forward has a decorator that cannot be copied"),
    ],
)
def test_such_a_forward_runs_with_its_leaves_fused(make, reason, x, tmp_path, calls):
    stock, fused = pair(block(make(tmp_path)))
    assert_alike(stock, fused, x)
    assert calls == {"forward": 1, "backward": 1} and kinds(fused) == {"layer_norm"}
    left = [(entry.kind, entry.reason) for entry in report(fused) if not entry.applied]
    assert left == [("residual", reason), ("mlp", reason)]


def test_the_walk_is_linear():
    def work(count):
        model, events = nn.ModuleList(Block() for _ in range(count)), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            accelerate(model)
        finally:
            sys.setprofile(None)
        return len(events)

    work(1)
    assert work(180) < 9.5 * work(20)


# ---- verify


def test_verify_runs_what_training_runs_at_the_shipped_sizes(monkeypatch):
    monkeypatch.undo()
    model, x = accelerate(Block()), torch.randn(1024, 16)
    assert verify(model, x).not_run == ()

    def wrong_with_dropout(ctx, call, seed, *operands):
        results = real(ctx, call, seed, *operands)
        results[0].mul_(1.01 if call.operation.NAME == "add_norm" and seed is not None else 1)
        return results

    real = KernelFunction.forward
    monkeypatch.setattr(KernelFunction, "forward", staticmethod(wrong_with_dropout))
    with pytest.raises(AssertionError, match="verify: output differs"):
        verify(model, x)


def test_verify_says_what_it_did_not_run(x):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.extra = Block(), Block()

        def forward(self, x):
            x = self.extra(x) if self.training else x
            return self.used(x) + torch.randn_like(x)

    result = verify(Model(), x)
    missed = {("extra", "residual"), ("extra", "mlp"), ("extra.norm", "layer_norm")}
    assert set(result.not_run) == {*missed, ("used", "dropout")} and len(result) == 4
    assert "not run: mlp in extra" in str(result)


def test_verify_under_another_default_device(x):
    model = Block()
    with torch.device("meta"):
        assert verify(model, x).gradients == 7
