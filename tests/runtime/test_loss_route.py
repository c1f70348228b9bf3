"""When a gradient is written over its logits, and both losses under each kind of watcher."""

import contextlib
import functools
import gc

import numpy
import pytest
import torch
import torch.nn.functional as F
from conftest import EVERY_ISA, INTERPRETED, ON_GPU
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from normfuse import cross_entropy, linear_cross_entropy
from normfuse.runtime.private import losses as private
from normfuse.tools.bench.memory import peak_bytes

exactly = functools.partial(assert_close, rtol=0, atol=0)
close = functools.partial(assert_close, rtol=1e-4, atol=1e-5)
OPTIONS = {"softcap": 4.0, "label_smoothing": 0.1}


class Step:
    """A head's logits and their loss. `backward` says whether the gradient took their place."""

    def __init__(self, device="cpu", dtype=torch.float32, view=lambda t: t.view(-1, 50)):
        self.x = torch.randn(2, 5, 8, device=device, dtype=dtype, requires_grad=True)
        self.weight = torch.randn(50, 8, device=device, dtype=dtype)
        self.logits = F.linear(self.x, self.weight)
        given, self.seen = view(self.logits), []
        labels = torch.randint(50, given.shape[:-1], device=device)
        labels.view(-1)[1] = -100
        held = cross_entropy(given, labels, **OPTIONS)
        (self.expected,) = torch.autograd.grad(held, self.x, retain_graph=True)
        del held
        self.address, self.values = given.data_ptr(), self.logits.detach().clone()
        given.register_hook(lambda gradient, seen=self.seen: seen.append(gradient.data_ptr()))
        self.loss = cross_entropy(given, labels, **OPTIONS)

    def backward(self, **options):
        self.logits = None
        (got,) = torch.autograd.grad(self.loss, self.x, **options)
        (close if options.get("create_graph") else exactly)(got, self.expected)
        return self.seen[-1] == self.address


@pytest.mark.parametrize("kernels", [*EVERY_ISA, INTERPRETED, ON_GPU], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t.view(-1, 50), lambda t: t[:, :-1]],
    ids=["whole", "flattened", "shifted"],
)
@pytest.mark.sampled(5, only="interpreted")
def test_the_gradient_takes_the_place_of_logits_that_nobody_holds(kernels, dtype, view):
    step = Step(kernels.device, dtype, view)
    if kernels.interpreted:  # which leaves its arguments in a cycle
        gc.collect()
    assert step.backward()


def saved_by(loss):
    node = loss.grad_fn
    while not hasattr(node, "saved_tensors"):
        node = node.next_functions[0][0]
    return node.saved_tensors[0]


# What holds the logits, and how they are read from it.
HOLDERS = {
    "the tensor": (lambda t: t, torch.clone),
    "a view": (lambda t: t.view(-1), torch.clone),
    "detach": (torch.detach, torch.clone),
    "data": (lambda t: t.data, torch.clone),
    "numpy": (lambda t: t.detach().numpy(), torch.from_numpy),
    "DLPack": (lambda t: t.detach().__dlpack__(), torch.from_dlpack),
    "the storage": (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
    "another node": (torch.sin, lambda y: y.grad_fn._saved_self),
    "another loss": (lambda t: cross_entropy(t, torch.zeros(2, 5).long()), saved_by),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_logits_that_anyone_holds_are_not_overwritten(holder):
    step, (hold, read) = Step(), HOLDERS[holder]
    held = hold(step.logits)
    assert not step.backward()
    exactly(read(held).flatten(), step.values.flatten())


def test_what_the_node_saved_is_safe_with_whoever_asked_for_it():
    step = Step()
    saved = saved_by(step.loss)
    assert not step.backward()
    exactly(saved, step.values.view(-1, 50))


@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_a_graph_that_is_kept_keeps_its_logits_until_its_last_use(option):
    step = Step()
    assert not step.backward(**{option: True})
    assert step.backward()


def test_logits_that_a_hook_saved_are_not_overwritten():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        step = Step()
    assert not step.backward()


def test_a_row_that_is_repeated_in_memory_is_not_overwritten():
    assert not Step(view=lambda t: t[:1].expand(3, 5, 50)).backward()


def test_a_torch_without_a_use_count_overwrites_nothing(monkeypatch):
    assert private._use_count is not None
    monkeypatch.setattr(private, "_use_count", None)
    assert not Step().backward()


def test_a_torch_without_an_assert_checks_on_the_host(monkeypatch):
    assert private._assert_async is not None
    monkeypatch.setattr(private, "_assert_async", None)
    with pytest.raises(IndexError, match="target has the label 3"):
        cross_entropy(torch.ones(1, 3), torch.tensor([3]))


def test_lent_or_shared_memory_is_not_overwritten():
    array = numpy.ones((3, 4), numpy.float32)
    logits = torch.from_numpy(array).add_(torch.zeros((), requires_grad=True))
    loss = cross_entropy(logits, torch.arange(3))
    del logits
    loss.backward()
    assert (array == 1).all()
    assert private.is_alone(torch.ones(3)) and not private.is_alone(torch.ones(3).share_memory_())


def test_logits_that_changed_since_forward_are_refused():
    step = Step()
    step.logits.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step.backward()


def test_a_step_holds_the_logits_once():
    x, weight = torch.randn(4, 64, 4, requires_grad=True), torch.randn(2000, 4, requires_grad=True)
    labels = torch.randint(2000, (256,))

    def step():
        cross_entropy(F.linear(x, weight).view(-1, 2000), labels).backward()

    assert peak_bytes(step, torch.device("cpu")) < 1.05 * 256 * 2000 * 4


# ---- Watchers


def whole(x, weight, labels, bias, **options):
    return cross_entropy(F.linear(x, weight, bias), labels, **options)


def stock(x, weight, labels, bias, softcap, **options):
    return F.cross_entropy(
        softcap * (F.linear(x, weight, bias) / softcap).tanh(), labels, **options
    )


def model_of(function, reduction, device="cpu", rows=9):
    torch.manual_seed(0)
    shapes = ((rows, 8), (20, 8), (20,))
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    labels = torch.randint(20, (rows,), device=device)
    labels[2] = -100

    def model(x, weight, bias):
        return (
            function(x.sin(), weight, labels, bias, reduction=reduction, **OPTIONS).square().sum()
        )

    return model, leaves


def results(model, leaves, backward=contextlib.nullcontext):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    loss = model(*leaves)
    with backward():
        loss.backward()
    return [loss.detach(), *(leaf.grad for leaf in leaves)]


class Unknown(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    return {"use_reentrant": False, "context_fn": contexts}


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective, recomputing": selective(CheckpointPolicy.PREFER_RECOMPUTE),
    "selective, saving": selective(CheckpointPolicy.MUST_SAVE),
}
losses = pytest.mark.parametrize(
    ("function", "reduction"),
    [(whole, "mean"), (linear_cross_entropy, "mean"), (linear_cross_entropy, "none")],
)


@losses
@pytest.mark.parametrize("how", CHECKPOINTS)
def test_checkpointing_changes_no_bit(native, function, reduction, how):
    model, leaves = model_of(function, reduction, native.device)
    expected = results(model, leaves)
    native.calls.clear()
    exactly(results(functools.partial(checkpoint, model, **CHECKPOINTS[how]), leaves), expected)
    assert native.calls["cross_entropy"] >= 2


@losses
@pytest.mark.parametrize("mode", [Unknown, functools.partial(FlopCounterMode, display=False)])
def test_a_mode_in_only_one_direction(native, function, reduction, mode):
    def watched(*leaves):
        with mode():
            return checkpoint(model, *leaves, use_reentrant=False)

    model, leaves = model_of(function, reduction, native.device)
    expected = results(model, leaves)
    close(results(watched, leaves), expected)
    close(results(model, leaves, backward=mode), expected)


@losses
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_in_one_graph_the_kernels_run(
    native, function, reduction, backend, dynamic, autocast
):
    torch.compiler.reset()
    model, leaves = model_of(function, reduction, native.device)
    model = torch.autocast(native.device.type, torch.bfloat16, autocast)(model)
    expected, launches = results(model, leaves), native.calls.total()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_close(results(compiled, leaves), expected, rtol=1e-4, atol=0.05 if autocast else 1e-4)
    assert native.calls.total() == 2 * launches


@pytest.mark.slow
@pytest.mark.parametrize("function", [whole, linear_cross_entropy])
def test_compiled_a_bad_label_raises(function):
    torch.compiler.reset()
    with pytest.raises(IndexError, match="target has the label 5"):
        given = torch.ones(1, 2), torch.ones(5, 2), torch.tensor([5]), None
        torch.compile(function, backend="aot_eager", fullgraph=True)(*given)


@pytest.mark.slow
@losses
def test_an_eager_forward_under_compiled_autograd(function, reduction):
    torch.compiler.reset()
    model, leaves = model_of(function, reduction)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    compiled = functools.partial(torch._dynamo.compiled_autograd._enable, compiler)
    close(results(model, leaves, backward=compiled), results(model, leaves))


@losses
def test_second_derivatives_after_the_kernels_forward(native, function, reduction):
    def penalised(function):
        model, (x, weight, bias) = model_of(function, reduction, native.device)
        loss = model(x + weight[:9], weight, bias)  # tied
        first = torch.autograd.grad(loss, (x, weight, bias), create_graph=True)
        return torch.autograd.grad(loss + sum(t.square().sum() for t in first), (x, weight, bias))

    for got, expected in zip(penalised(function), penalised(stock), strict=True):
        assert (got - expected).norm() < 1e-5 * expected.norm()
    assert native.calls["cross_entropy"]


@losses
def test_transforms_and_tracers(function, reduction):
    def transformed(function):
        model, (x, weight, bias) = model_of(function, reduction)
        loss = model(x, weight, bias)
        return (
            torch.func.grad(model, 1)(x, weight, bias),
            torch.vmap(model, (0, None, None))(torch.stack([x, -x]), weight, bias),
            torch.autograd.grad(loss, weight, torch.arange(3.0), is_grads_batched=True),
            torch.fx.symbolic_trace(model)(x, weight, bias),
        )

    assert_close(transformed(function), transformed(stock), rtol=1e-4, atol=1e-3)
    model, leaves = model_of(function, reduction, "meta")
    assert results(model, leaves)[2].shape == (20, 8)
