"""What a call saves and draws depends on its arguments: not on the cache, nor on any watcher."""

import contextlib
import decimal
import functools
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from conftest import INTERPRETED, ON_GPU, forget_backends
from forms import CASES, FORMS, loss_of, step
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import normfuse
from normfuse.runtime import bound, route
from normfuse.runtime.activation import activate_linear, gate_halves
from normfuse.runtime.private import calls as private

forms = pytest.mark.parametrize("form", FORMS)
exactly = functools.partial(assert_close, rtol=0, atol=0)
close = functools.partial(assert_close, rtol=1e-4, atol=1e-5)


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
OBSERVERS = {
    "nobody": contextlib.nullcontext,
    "flop counter": lambda: FlopCounterMode(display=False),
    "memory tracker": MemTracker,
}


def checkpointed(
    call, tensors, how, forward=contextlib.nullcontext, backward=contextlib.nullcontext
):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    torch.manual_seed(1)
    with forward():
        outputs = checkpoint(call, *leaves, **CHECKPOINTS[how])
    with backward():
        loss_of(outputs).backward()
    return [*outputs, *(leaf.grad for leaf in leaves)]


def assert_checkpoints_change_nothing(call, tensors, calls, names=tuple(OBSERVERS)):
    calls.clear()
    expected, launches = step(call, tensors), calls.total()
    assert launches >= 2
    watchers = [OBSERVERS[name] for name in names]
    pairs = [(watcher, OBSERVERS["nobody"]) for watcher in watchers]
    pairs += [(OBSERVERS["nobody"], watcher) for watcher in watchers[1:]]
    for how in CHECKPOINTS:
        for forward, backward in pairs:
            forget_backends()
            for _ in ("cold", "warm"):
                calls.clear()
                exactly(checkpointed(call, tensors, how, forward, backward), expected)
                assert calls.total() == launches * (2 if "saving" in how else 3) // 2


@forms
def test_checkpointing_gives_the_plain_calls_gradients_from_the_kernels(native, form):
    assert_checkpoints_change_nothing(*FORMS[form](native.device), native.calls)


@forms
@pytest.mark.parametrize("kernels", [INTERPRETED], indirect=True)
def test_checkpointing_on_triton(kernels, form):
    call, tensors = FORMS[form](kernels.device)
    expected = step(call, tensors)
    forget_backends()
    exactly(checkpointed(call, tensors, "non-reentrant", OBSERVERS["flop counter"]), expected)
    assert kernels.calls.total() == 5


@forms
@pytest.mark.parametrize("mode", [Unknown, torch.overrides.BaseTorchFunctionMode])
def test_under_another_mode_the_reference_saves_and_draws_the_same(native, form, mode):
    call, tensors = FORMS[form](native.device)
    expected = step(call, tensors)
    native.calls.clear()
    close(checkpointed(call, tensors, "non-reentrant", forward=mode), expected)
    assert native.calls.total() == 2  # the recomputation, and the backward
    close(checkpointed(call, tensors, "non-reentrant", backward=mode), expected)
    with mode():
        outputs = (torch.manual_seed(1), call(*tensors))[1]
    native.calls.clear()
    close(list(torch.autograd.grad(loss_of(outputs), tensors)), expected[len(outputs) :])
    assert native.calls.total() == 1  # the kernel, on what the reference saved


@forms
@pytest.mark.sampled(2)
def test_under_autocast_cold_and_warm(native, form):
    call, tensors = FORMS[form](native.device)
    with torch.autocast(native.device.type, torch.bfloat16):
        assert_checkpoints_change_nothing(call, tensors, native.calls, ["nobody"])


def test_the_first_step_of_a_process_can_be_checkpointed():
    code = """if True:
        import torch, normfuse
        from torch.utils.checkpoint import checkpoint
        x = torch.randn(8, 64, requires_grad=True)
        with normfuse.use_backend("cpu"):
            checkpoint(normfuse.LayerNorm(64), x, use_reentrant=False).sin().sum().backward()
        (expected,) = torch.autograd.grad(torch.nn.LayerNorm(64)(x).sin().sum(), x)
        torch.testing.assert_close(x.grad, expected)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_first_call_after_the_main_thread_has_ended():
    code = """if True:
        import threading, torch, normfuse
        def serve():
            threading.main_thread().join()
            with torch.autocast("cpu"):
                print(normfuse.rms_norm(torch.ones(2), 2, eps=0.0).tolist())
        threading.Thread(target=serve).start()"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1.0, 1.0]\n"


def mlp_of(device):
    weights = [torch.randn(shape, device=device) for shape in ((9, 24), (24,), (4, 24), (4,))]

    def call(x, first_bias, weight, bias):
        return (activate_linear(x, first_bias, "gelu", 0.3, weight, bias),)

    return call, [weight.requires_grad_() for weight in weights]


@pytest.mark.parametrize("how", CHECKPOINTS)
@pytest.mark.parametrize("watcher", OBSERVERS)
def test_a_product_that_recomputes_its_input(native, how, watcher):
    call, tensors = mlp_of(native.device)
    expected = step(call, tensors)
    exactly(checkpointed(call, tensors, how, forward=OBSERVERS[watcher]), expected)
    exactly(checkpointed(call, tensors, how, backward=OBSERVERS[watcher]), expected)
    assert native.calls["activation"] == 3 + 2 * (3 if "saving" in how else 4)


def test_an_accelerated_mlp_counted_in_forward_alone(calls):
    mlp = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.3), nn.Linear(256, 64))
    call, x = normfuse.accelerate(mlp), [torch.randn(512, 64, requires_grad=True)]
    expected = step(lambda x: (call(x),), x)
    got = checkpointed(lambda x: (call(x),), x, "non-reentrant", OBSERVERS["flop counter"])
    exactly(got, expected)
    assert calls["activation"] == 3 + 4


@pytest.mark.parametrize("form", [*FORMS, "mlp"])
def test_saved_tensor_hooks_may_change_strides(native, form):
    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    call, tensors = FORMS.get(form, mlp_of)(native.device)
    expected, launches = step(call, tensors), native.calls.total()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, strided):
        exactly(step(call, tensors), expected)
    assert native.calls.total() == 2 * launches


@pytest.mark.parametrize("form", ["plain", "add with its sum", "groups", "samples", "mlp"])
@pytest.mark.sampled(2)
def test_an_eager_forward_under_compiled_autograd(native, form):
    call, tensors = FORMS.get(form, mlp_of)(native.device)
    expected, launches = step(call, tensors), native.calls.total()
    torch.manual_seed(1)
    loss = loss_of(call(*tensors))
    torch.compiler.reset()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    close([tensor.grad for tensor in tensors], expected[-len(tensors) :])
    assert native.calls.total() == 2 * launches


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_autograd_sees_a_change_to_what_a_recipes_consumer_saved(backend):
    call, tensors = mlp_of("cpu")
    loss = loss_of(call(*tensors))
    tensors[2].detach().zero_()
    torch.compiler.reset()
    compiler = torch.compile(backend=backend)  # with `fullgraph`, torch raises another error for it
    with torch._dynamo.compiled_autograd._enable(compiler):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@forms
def test_a_second_call_and_a_new_length_are_not_validated(native, form, monkeypatch):
    call, tensors = FORMS[form](native.device)
    call(*tensors)
    monkeypatch.setattr(route, "validate", None)
    call(*tensors)
    if form in ("plain", "add", "channels", "group norm", "gated", "groups", "activation"):
        call(*(tensor[:2] if tensor.ndim == 3 else tensor for tensor in tensors))
    assert native.calls.total() >= 2


X = torch.ones(2, 4, 8)
EQUAL_VALUES = {
    "size": (lambda n: normfuse.layer_norm(X, n), 8, 8.0),
    "sizes": (lambda n: normfuse.rms_norm(X, (4, n)), 8, 8.0),
    "a list": (lambda n: normfuse.rms_norm(X, [n]), 8, decimal.Decimal(8)),
    "dim": (lambda n: normfuse.channel_rms_norm(X, dim=n), 1, 1.0),
    "group_size": (lambda n: normfuse.gated_rms_norm(X, X, group_size=n), 4, 4.0),
    "eps": (lambda n: normfuse.layer_norm(X, 8, eps=n), 0.5, decimal.Decimal("0.5")),
    "alpha": (lambda n: normfuse.add_rms_norm(X, X, alpha=n), 2.0, 2 + 0j),
}


@pytest.mark.parametrize("name", EQUAL_VALUES)
def test_a_value_that_equals_a_good_one_fares_the_same_cold_and_warm(name, fresh_backends):
    def outcome():
        try:
            return call(odd).tolist()
        except TypeError as error:
            return str(error)

    call, good, odd = EQUAL_VALUES[name]
    cold = outcome()
    call(good)
    assert outcome() == cold and isinstance(cold, str) == (name not in ("eps", "alpha"))


SPOILS = {
    "narrower": lambda t: t[..., 1:],
    "reshaped": lambda t: t[None] if t.ndim == 1 else t.transpose(0, 1).contiguous(),
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "integers": lambda t: t.long(),
    "none": lambda t: None,
}


def test_a_packed_gate_needs_two_halves(target):
    with pytest.raises(ValueError, match="input has 7 columns, expected two halves"):
        gate_halves(target.randn(3, 7), "silu", True)


@pytest.mark.parametrize(
    "form", [f for f in FORMS if f not in ("packed glu", "clamped glu", "loss")]
)  # one operand
@pytest.mark.parametrize("kernels", ["cpu-baseline", INTERPRETED, ON_GPU], indirect=True)
def test_bad_operands_get_the_same_error_cold_and_warm(kernels, form):
    def error_of(arguments):
        state = torch.get_rng_state()
        try:
            call(*arguments)
        except (TypeError, ValueError) as error:
            assert torch.equal(torch.get_rng_state(), state) or not public
            return repr(error)
        return None

    (call, tensors), public = FORMS[form](kernels.device), form != "activation"
    spoiled = [
        [*tensors[:index], spoil(tensor.detach()), *tensors[index + 1 :]]
        for index, tensor in enumerate(tensors)
        for spoil in SPOILS.values()
        if public or spoil(tensor) is not None
    ]
    bad = [(each, error) for each in spoiled if (forget_backends(), error := error_of(each))[1]]
    call(*tensors)
    name = CASES[form].function if public else "normfuse"
    for arguments, cold in bad:
        assert error_of(arguments) == cold and f"{name}: " in cold
    assert len(bad) >= 4 * len(tensors)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, MemoryError])
def test_running_out_of_memory_is_raised_once(native, monkeypatch, error):
    def refuse(*_, **__):
        attempts.append(1)
        raise error("cannot allocate memory")

    x, attempts = native.randn(8, 4).T, []
    normfuse.layer_norm(x, 8)
    monkeypatch.setattr(bound, "as_rows", refuse)  # which copies
    with pytest.raises(error, match="cannot allocate memory") as raised:
        normfuse.layer_norm(x, 8)
    assert attempts == [1] and raised.value.__context__ is None


def test_a_torch_without_a_private_name():
    """Each is hidden while a copy of the package is imported, and then put back for torch's use."""
    code = """if True:
        import functools, importlib, sys, warnings, torch, torch.distributed
        from torch.utils.checkpoint import checkpoint
        x = torch.randn(4, 8, requires_grad=True)
        expected = torch.autograd.grad(torch.layer_norm(2 * x, (8,)).sin().sum(), x)
        for path in sys.argv[1:]:
            *parents, name = path.split(".")
            owner = functools.reduce(getattr, parents, torch)
            value = vars(owner)[name]
            delattr(owner, name)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                normfuse = importlib.import_module("normfuse")
            setattr(owner, name, value)
            assert [path in str(each.message) for each in caught] == [True], (path, caught)
            y = checkpoint(normfuse.add_layer_norm, x, x, use_reentrant=False)
            torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), x), expected)
            batched = torch.vmap(lambda row: normfuse.add_layer_norm(row, row))(x)
            torch.testing.assert_close(batched, y)
            for module in ("operators", "loss.head", "recompute"):
                sys.modules[f"normfuse.runtime.{module}"]._library._destroy()
            for module in [each for each in sys.modules if each.startswith("normfuse")]:
                del sys.modules[module]"""
    with open(private.__file__) as file:
        paths = re.findall(r'_find\(\s*"([\w.]+)"', file.read())
    assert len(paths) >= 10
    # Tensor's own attributes cannot be deleted.
    subprocess.run([sys.executable, "-c", code, *set(paths) - {"Tensor._version"}], check=True)


def test_the_input_as_out_in_training_whoever_watches(native):
    x, weight = native.randn(4, 8, grad=True), native.randn(8, grad=True)
    expected = torch.autograd.grad(F.rms_norm(2 * x, (8,), weight).sin().sum(), (x, weight))
    for watcher in (*OBSERVERS.values(), Unknown):
        with watcher():
            h = 2 * x
            y = normfuse.rms_norm(h, 8, weight, out=h)
        close(torch.autograd.grad(y.sin().sum(), (x, weight)), expected)
