"""What only a real GPU can show."""

import pytest
import torch
from conftest import GPU
from torch.testing import assert_close

from normfuse import add_layer_norm, add_rms_norm, layer_norm
from normfuse.tools.check.cases import Case

pytestmark = GPU


def step(x, weight, dy, p=0.0):
    y, h = add_layer_norm(x, torch.zeros_like(x), weight, dropout_p=p, return_sum=True)
    return y.detach(), h.detach(), *torch.autograd.grad(y, (x, weight), dy)


def operands(width, device="cuda", rows=64):
    x, dy = torch.randn(2, rows, width, device=device)
    return x.requires_grad_(), torch.randn(width, device=device, requires_grad=True), dy


@pytest.mark.parametrize("width", [128, 4096, 40000])
def test_cuda_graphs_follow_new_data_and_draw_new_masks(width, calls):
    x, weight, dy = operands(width)
    step(x, weight, dy), step(x, weight, dy, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plain, dropped = step(x, weight, dy), step(x, weight, dy, 0.5)
    assert calls["backward"] == 4
    masks = []
    for _ in range(2):
        x.data.uniform_(1, 2)
        graph.replay()
        assert_close(plain, step(x, weight, dy), rtol=0, atol=0)
        masks.append(dropped[1] == 0)
        assert not dropped[2][masks[-1]].any()
    assert (masks[0] != masks[1]).float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_work_goes_to_the_current_stream():
    x, weight, dy = operands(1024)
    expected = step(x, weight, dy)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would read the zeros
        got = step(late.copy_(x.detach()).requires_grad_(), weight, dy)
    torch.cuda.synchronize()
    assert_close(got, expected, rtol=0, atol=0)


def test_nothing_synchronises(calls):
    tensors = operands(1024)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*tensors, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert calls["backward"] == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    for _ in range(2):
        assert max(Case("", "add_layer_norm", (64, 768)).run(torch.device("cuda:1")).values()) <= 1
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("width", [48, 40016])
def test_a_new_row_count_never_compiles(width, monkeypatch):
    import triton

    compiled = []
    hook = lambda **info: compiled.append(info["repr"])  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    step(*operands(width, rows=4))
    assert compiled
    compiled.clear()
    for rows in (1, 2, 16, 17, 1000):
        step(*operands(width, rows=rows))
    assert compiled == []


def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    for width in (16, 1024, 65536):
        x = torch.randn((1 << 31) // width + 3, width, dtype=torch.bfloat16, device="cuda")
        bias = torch.zeros(width, device="cuda", requires_grad=True)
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


@pytest.mark.parametrize("shape", [(300_000, 1024), (6000, 16384), (1 << 23, 16)], ids=str)
def test_parameter_gradients_over_many_rows(shape):
    x = torch.randn(1, shape[1], device="cuda")
    weight, bias = (torch.ones(shape[1], device="cuda", requires_grad=True) for _ in range(2))
    dy = torch.rand_like(x)
    layer_norm(x.expand(shape), shape[1], weight, bias).backward(dy.expand(shape))
    n = torch.nn.functional.layer_norm(x.double(), shape[1:])
    for got, row in ((weight.grad, dy * n), (bias.grad, dy.double())):
        assert (got / shape[0] - row[0]).norm() < 1e-6 * row.norm()
    torch.cuda.empty_cache()


def test_tensors_on_two_devices():
    x = torch.randn(2, 8, device="cuda")
    add_rms_norm(x, x, x[0])
    with pytest.raises(ValueError, match="weight is on cpu, expected cuda:0"):
        add_rms_norm(x, x, x[0].cpu())
