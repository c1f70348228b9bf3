"""What only a real GPU can show.

`make gpu`'s dry run takes these through the interpreter, without the parts that are CUDA's own.
"""

import contextlib
import gc
import subprocess
import sys

import pytest
import torch
from conftest import GPU
from forms import FORMS
from forms import step as step_of
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normfuse import (
    add_layer_norm,
    add_rms_norm,
    cross_entropy,
    group_norm,
    layer_norm,
    linear_cross_entropy,
    rms_norm,
    use_backend,
)
from normfuse.backends.triton import launcher
from normfuse.ops.curves import ACTIVATIONS
from normfuse.runtime.activation import activate
from normfuse.tools import machine
from normfuse.tools.check.cases import Case

DRY = machine.join_dry_run()
DEVICE = torch.device("cpu" if DRY else "cuda:0")
pytestmark = [] if DRY else GPU


@pytest.fixture(autouse=True)
def _no_stand_in():
    with use_backend("triton"):
        yield


def sized(real, dry):
    return dry if DRY else real


def step(x, weight, dy, p=0.0):
    y, h = add_layer_norm(x, torch.zeros_like(x), weight, dropout_p=p, return_sum=True)
    return y.detach(), h.detach(), *torch.autograd.grad(y, (x, weight), dy)


def operands(width, rows=64):
    x, dy = torch.randn(2, rows, width, device=DEVICE)
    return x.requires_grad_(), torch.randn(width, device=DEVICE, requires_grad=True), dy


def captured(function):
    """A function that replays this one, and gives its results."""
    if DRY:
        return function
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function()
    return lambda: (graph.replay(), results)[1]


@contextlib.contextmanager
def on_a_busy_stream():
    if DRY:
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        yield
    torch.cuda.synchronize()


def test_the_bound_launch_gives_what_tritons_own_route_does(monkeypatch, calls):
    tensors = operands(sized(1024, 16))
    expected = [step(*tensors) for _ in range(2)][1]
    monkeypatch.setattr(launcher, "_hooked", lambda: True)
    assert_close(step(*tensors), expected, rtol=0, atol=0)
    assert calls["backward"] == 3


def test_work_goes_to_the_current_stream():
    x, weight, dy = operands(sized(1024, 16))
    expected, late = step(x, weight, dy), torch.zeros_like(x)
    with on_a_busy_stream():  # a kernel on another stream would read the zeros
        got = step(late.copy_(x.detach()).requires_grad_(), weight, dy)
    assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("width", sized([1024, 40000], [64]))
def test_cuda_graphs_follow_new_data_and_draw_new_masks(width, calls):
    x, weight, dy = operands(width)
    step(x, weight, dy), step(x, weight, dy, 0.5)
    replay, masks = captured(lambda: (step(x, weight, dy), step(x, weight, dy, 0.5))), []
    for _ in range(2):
        x.data.uniform_(1, 2)
        plain, dropped = replay()
        assert_close(plain, step(x, weight, dy), rtol=0, atol=0)
        masks.append(dropped[1] == 0)
        assert not dropped[2][masks[-1]].any()
    assert (masks[0] != masks[1]).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert calls["backward"] == sized(6, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_autocast_gives_torchs_dtype_and_values(name, dtype, calls):
    x, weight, _ = (tensor.detach().to(dtype) for tensor in operands(64, rows=4))
    ours, torchs = {"layer_norm": layer_norm, "rms_norm": rms_norm}[name], getattr(torch, name)
    for enabled in (False, True, False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled):
            expected = torchs(x, (64,), weight, eps=1e-5)
            assert_close(ours(x, 64, weight, eps=1e-5), expected, rtol=0.02, atol=0.02)
    assert calls["forward"] == 4


@pytest.mark.parametrize("form", sized(["add", "groups", "samples", "activation"], ["add"]))
def test_a_recomputation_on_the_devices_own_thread(form, calls):
    call, tensors = FORMS[form](DEVICE)
    got = step_of(lambda *given: checkpoint(call, *given, use_reentrant=False), tensors)
    assert_close(got, step_of(call, tensors), rtol=0, atol=0)
    assert calls.total() == 5


@pytest.mark.parametrize("function", sized(ACTIVATIONS, ["gelu"]))
def test_activations_against_the_reference(function, calls):
    def results():
        return step_of(lambda *given: (activate(*given, function, 0.25),), tensors)

    tensors = operands(sized(1024, 16))[:2]
    got = results()
    with use_backend("reference"):
        assert_close(got, results(), rtol=1e-5, atol=2e-5)
    assert calls["activation"] == 2


def test_nothing_synchronises(calls):
    tensors = operands(sized(1024, 16))
    set_mode = sized(torch.cuda.set_sync_debug_mode, str)
    set_mode("error")
    try:
        step(*tensors, 0.1)
    finally:
        set_mode("default")
    assert calls["backward"] == 1


def test_a_subnormal_variance_without_an_eps():
    x = torch.tensor([1e-20, -1e-20] * 8, device=DEVICE)
    for norm in (layer_norm, rms_norm):
        assert_close(norm(x, 16, eps=0.0), x.sign(), rtol=1e-4, atol=0)


def test_misaligned_rows_have_the_same_bits():
    x, weight, dy = operands(sized(1024, 16))
    moved = torch.cat([x.new_zeros(1), x.detach().flatten()])[1:].view_as(x).requires_grad_()
    assert_close(step(moved, weight, dy)[:3], step(x, weight, dy)[:3], rtol=0, atol=0)


@pytest.mark.parametrize(
    "shape", sized([(4, 4098), (4, 8194), (4, 6, 5, 5)], [(4, 6, 5, 5)]), ids=str
)
def test_a_view_of_later_rows_has_the_same_bits(shape):
    def results(x, dy):
        x = x.movedim(-1, 1).requires_grad_()
        y = group_norm(x, 2) if x.ndim == 4 else layer_norm(x, shape[1])
        return y, *torch.autograd.grad(y, x, dy.movedim(-1, 1))

    x, dy = torch.randn(2, shape[0], *shape[2:], shape[1], device=DEVICE)
    assert_close(results(x[1:], dy[1:]), [t[1:] for t in results(x, dy)], rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2 and not DRY, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    other = torch.device(sized("cuda:1", "cpu"))
    for _ in range(2):
        assert max(Case("", "add_layer_norm", (4, 768)).run(other).values()) <= 1
    assert DRY or torch.cuda.current_device() == 0


def test_tensors_on_two_devices():
    x = torch.randn(2, 8, device=DEVICE)
    add_rms_norm(x, x, x[0])
    elsewhere = sized("cpu", "meta")
    with pytest.raises(ValueError, match=f"weight is on {elsewhere}, expected {DEVICE}"):
        add_rms_norm(x, x, x[0].to(elsewhere))


@pytest.mark.parametrize("shape", sized([(300_000, 1024), (1 << 23, 16)], [(300, 16)]), ids=str)
def test_parameter_gradients_over_many_rows(shape):
    x = torch.randn(1, shape[1], device=DEVICE)
    weight, bias = (torch.ones(shape[1], device=DEVICE, requires_grad=True) for _ in range(2))
    dy = torch.rand_like(x)
    layer_norm(x.expand(shape), shape[1], weight, bias).backward(dy.expand(shape))
    n = torch.nn.functional.layer_norm(x.double(), shape[1:])
    for got, row in ((weight.grad, dy * n), (bias.grad, dy.double())):
        assert (got / shape[0] - row[0]).norm() < 1e-6 * row.norm()
    torch.cuda.empty_cache()


def test_offsets_past_two_to_the_31():
    if not DRY and torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    for width in sized((16, 1024, 65536), (16,)):
        x = torch.randn(sized(1 << 31, 64) // width + 3, width, dtype=torch.bfloat16, device=DEVICE)
        bias = torch.zeros(width, device=DEVICE, requires_grad=True)
        tail = x[-3:].clone().requires_grad_()
        dy = torch.zeros_like(x)
        dy[-3:] = torch.randn_like(tail)
        y = layer_norm(x.requires_grad_(), width, None, bias)
        dx, dbias = torch.autograd.grad(y, (x, bias), dy)
        expected = layer_norm(tail, width, None, bias)
        assert torch.equal(y[-3:], expected)
        assert_close((dx[-3:], dbias), torch.autograd.grad(expected, (tail, bias), dy[-3:]))
        del x, y, dx, dy
    torch.cuda.empty_cache()


def test_a_loss_never_synchronises_and_writes_over_its_logits(calls):
    x = torch.randn(sized(64, 2), sized(50257, 24), device=DEVICE, requires_grad=True)
    labels = torch.arange(len(x), device=DEVICE)
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(2 * x, labels), x)
    logits, seen = 2 * x, []
    address = logits.data_ptr()
    logits.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    set_mode = sized(torch.cuda.set_sync_debug_mode, str)
    set_mode("error")
    try:
        loss = cross_entropy(logits, labels)
        del logits
        gc.collect()  # the interpreter leaves its arguments in a cycle
        loss.backward()
    finally:
        set_mode("default")
    assert_close(x.grad, expected)
    assert seen == [address] and calls["cross_entropy"] == 2


def test_a_graph_of_a_head_follows_new_labels():
    def results():
        loss = linear_cross_entropy(x, weight, labels)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    x = torch.randn(sized(600, 4), 16, device=DEVICE, requires_grad=True)
    weight = torch.randn(sized(5000, 24), 16, device=DEVICE, requires_grad=True)
    labels = torch.arange(len(x), device=DEVICE)
    results()
    replay = captured(results)
    labels[::2] = -100
    assert_close(replay(), results())


def test_a_label_out_of_range_stops_the_device():
    """In a process of its own, because nothing can use the GPU afterwards."""
    if DRY:
        with pytest.raises(IndexError, match="target has the label 8"):
            cross_entropy(torch.ones(1, 8), torch.tensor([8]))
        return
    code = "import torch, normfuse; torch.set_default_device('cuda'); "
    code += "print(normfuse.cross_entropy(torch.ones(1, 8), torch.tensor([8])).item())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "assert" in done.stderr.lower()


def test_logits_past_two_to_the_31():
    if not DRY and torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    classes = sized(262144, 16)
    x = torch.randn(sized(8192, 1) + 3, classes, dtype=torch.bfloat16, device=DEVICE)
    labels, tail = torch.arange(len(x), device=DEVICE), x[-3:].clone().requires_grad_()
    losses = cross_entropy(x.requires_grad_(), labels, reduction="none")
    expected = cross_entropy(tail, labels[-3:], reduction="none")
    (losses.sum() + expected.sum()).backward()
    assert torch.equal(losses[-3:], expected) and torch.equal(x.grad[-3:], tail.grad)
    del x, losses
    torch.cuda.empty_cache()
