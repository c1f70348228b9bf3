"""What is allocated, what is kept for backward, and what is left untouched."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import normfuse
from normfuse import add_layer_norm, add_rms_norm, layer_norm
from normfuse.tools.check.cases import LAYOUTS, Case

ROWS, WIDTH = 256, 512
SIZE = ROWS * WIDTH * 2
FORMS = [
    ("layer_norm", {}),
    ("rms_norm", {}),
    ("add_layer_norm", {"dropout_p": 0.1}),
    ("add_rms_norm", {"return_sum": True, "dropout_p": 0.1}),
]


def allocated(run, device):
    """The bytes of all allocations, freed or not, in units of the input's size."""
    run()
    if device.type == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        run()
        return (torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before) / SIZE
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events()) / SIZE


@pytest.mark.parametrize(("function", "options"), FORMS)
@pytest.mark.parametrize("layout", ["dense", "sliced", "padded"])
def test_inference_allocates_its_outputs_alone(native, function, options, layout):
    case = Case("", function, (ROWS, WIDTH), torch.bfloat16, options, layout=layout)
    arguments, _ = case.build(native.device)
    with torch.no_grad():
        size = allocated(lambda: getattr(normfuse, function)(**arguments), native.device)
    assert size == pytest.approx(1 + ("return_sum" in options), abs=0.01)


def test_a_transposed_input_is_normalised_in_its_copy(native):
    x = native.randn(WIDTH, ROWS, dtype=torch.bfloat16).T
    assert allocated(lambda: layer_norm(x, WIDTH), native.device) < 1.05
    assert allocated(lambda: layer_norm(x.T, ROWS, out=x.T), native.device) == 0


@pytest.mark.parametrize(("function", "options"), FORMS)
def test_training_keeps_one_tensor_and_three_floats_a_row(native, function, options):
    arguments, _ = Case("", function, (ROWS, WIDTH), torch.bfloat16, options).build(native.device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        getattr(normfuse, function)(**arguments)
    assert max(saved) == SIZE
    assert sum(saved) <= SIZE + ROWS * 3 * 4 + arguments["weight"].nbytes + 8


def test_unneeded_gradients_are_not_computed(native):
    x = native.randn(ROWS * 16, WIDTH // 16, dtype=torch.bfloat16)
    y = layer_norm(x, WIDTH // 16, native.randn(WIDTH // 16, grad=True))
    assert allocated(lambda: y.backward(x, retain_graph=True), native.device) < 0.2


@pytest.mark.parametrize(("function", "options"), FORMS)
def test_nothing_of_the_callers_changes(kernels, function, options):
    arguments, grads = Case("", function, (9, 200), options=options).build(kernels.device)
    tensors = [t for t in (*arguments.values(), *grads) if torch.is_tensor(t)]
    before = [t.clone() for t in tensors]
    outputs = getattr(normfuse, function)(**arguments)
    torch.autograd.backward(outputs, [grad for grad in grads if grad is not None])
    assert_close(tensors, before, rtol=0, atol=0)


def test_shared_gradients_and_in_place_operations(target):
    def model(x, other, weight, norm, add_norm):
        h = x + norm(norm(x, (32,), weight).tanh(), (32,), weight).mul_(2)
        return add_norm(h, h).relu_() + add_norm(x, other) + norm(h, (32,))

    grads = []
    for functions in (
        (layer_norm, add_layer_norm),
        (F.layer_norm, lambda a, b: F.layer_norm(a + b, (32,))),
    ):
        torch.manual_seed(0)
        leaves = [target.randn(*shape, grad=True) for shape in ((4, 32), (4, 32), (32,))]
        for _ in range(2):  # the second accumulates in place
            model(*leaves, *functions).backward(target.randn(4, 32))
        grads.append([leaf.grad for leaf in leaves])
    assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(64,), (1, 64), (3, 64)], ids=str)
def test_the_output_of_a_strided_input_can_change_in_place(kernels, shape):
    x = kernels.randn(64, grad=True)
    results = [
        norm(x.expand(shape)[..., ::2], (32,)).relu_() for norm in (layer_norm, F.layer_norm)
    ]
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_leaves_do_not_share_a_gradient(native):
    x, residual = native.randn(4, 32, grad=True), native.randn(4, 32, grad=True)
    add_layer_norm(x, residual).backward(native.randn(4, 32))
    assert x.grad.data_ptr() != residual.grad.data_ptr()


@pytest.mark.parametrize("layout", list(LAYOUTS))
@pytest.mark.parametrize("width", [200, 40000])
@pytest.mark.parametrize("into", ["input", "residual", "other"])
@pytest.mark.sampled(4, only="interpreted")
def test_out(target, layout, width, into):
    tensors = {
        k: LAYOUTS[layout](target.randn(3, width) + 9) for k in ("input", "residual", "other")
    }
    x, residual, out = tensors["input"], tensors["residual"], tensors[into]
    expected, version = add_layer_norm(x, residual, return_sum=True), out._version
    y, h = add_layer_norm(x, residual, return_sum=True, out=out)
    assert y is out and out._version > version
    assert_close((y, h), expected)


def test_out_between_the_rows_of_its_input(target):
    packed = target.randn(2, 5, 96)
    q, k, v = packed.chunk(3, -1)
    expected = torch.cat([q, layer_norm(q, 32), v], -1)
    layer_norm(q, 32, out=k)
    assert torch.equal(packed, expected)


def test_out_with_several_dimensions(target):
    x = target.randn(3, 4, 8)
    expected = layer_norm(x, (4, 8))
    assert torch.equal(layer_norm(x, (4, 8), out=target.randn(3, 8, 4).mT), expected)
    assert torch.equal(layer_norm(x, (4, 8), out=x), expected)


def test_out_in_training(target):
    x, weight, dy = target.randn(4, 32, grad=True), target.randn(32, grad=True), target.randn(4, 32)
    expected = torch.autograd.grad(add_rms_norm(x, x, weight), (x, weight), dy)
    h = x * 2
    assert normfuse.rms_norm(h, 32, weight, out=h) is h
    assert_close(torch.autograd.grad(h, (x, weight), dy), expected)


def test_out_invalidates_a_graph_that_saved_it(target):
    x = target.randn(4, 32)
    loss = (x * target.randn(32, grad=True)).sum()
    layer_norm(x, 32, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
