"""Results do not depend on the batch, the layout, the run or the thread count."""

import pytest
import torch

import normfuse
from normfuse.tools.check.cases import LAYOUTS, Case

FORMS = [("layer_norm", {}), ("add_rms_norm", {"return_sum": True}), ("add_layer_norm", {})]
forms = pytest.mark.parametrize(("function", "options"), FORMS, ids=[name for name, _ in FORMS])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def results(function, arguments, grads, rows=slice(None), change=lambda t: t):
    """y, then the gradients, with input's first."""

    def prepare(tensor):
        return change(tensor.detach()[rows] if tensor.ndim == 2 else tensor.detach())

    leaves = {k: prepare(v).requires_grad_() for k, v in arguments.items() if torch.is_tensor(v)}
    outputs = getattr(normfuse, function)(**{**arguments, **leaves})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    incoming = [prepare(grad) for grad in grads if grad is not None]
    return [outputs[0], *torch.autograd.grad(outputs, list(leaves.values()), incoming)]


def assert_equal(first, second):
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True] * len(first)


@forms
@dtypes
@pytest.mark.parametrize("width", [16, 833, 1024, 40000])
def test_a_row_alone_and_in_batches(kernels, function, options, dtype, width):
    batches = (2, 5) if kernels.interpreted and width > 16 else (255, 256, 300)
    arguments, grads = Case("", function, (batches[-1], width), dtype, options).build(
        kernels.device
    )
    with torch.no_grad():
        arguments["input"][::2] += 50  # neighbours that need the second look at their mean
    whole = results(function, arguments, grads)[:2]
    for rows in [slice(1, 2), slice(4, 5), *(slice(count) for count in batches[:-1])]:
        assert_equal(results(function, arguments, grads, rows)[:2], [t[rows] for t in whole])


@forms
@dtypes
@pytest.mark.parametrize("layout", list(LAYOUTS))
def test_layouts(kernels, function, options, dtype, layout):
    arguments, grads = Case("", function, (7, 1024), dtype, options).build(kernels.device)
    expected = results(function, arguments, grads)
    assert_equal(results(function, arguments, grads, change=LAYOUTS[layout]), expected)


@pytest.mark.parametrize("function", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("shape", [(0, 8), (1, 4096), (700, 16), (130, 833)], ids=str)
@dtypes
def test_the_first_call_and_later_ones(kernels, function, shape, dtype):
    if kernels.interpreted:
        shape = (min(shape[0], 9), shape[1])
    arguments, grads = Case("", function, shape, dtype).build(kernels.device)
    with torch.no_grad():
        arguments["input"][::3] += 50
    assert_equal(results(function, arguments, grads), results(function, arguments, grads))


@forms
@dtypes
def test_training_and_inference(kernels, function, options, dtype):
    arguments, grads = Case("", function, (7, 1024), dtype, options).build(kernels.device)
    with torch.no_grad():
        y = getattr(normfuse, function)(**arguments)
    assert torch.equal(y[0] if options else y, results(function, arguments, grads)[0])


@forms
@pytest.mark.parametrize("shape", [(5000, 16), (700, 833), (9, 70000)], ids=str)
def test_runs_and_thread_counts(native, function, options, shape):
    arguments, grads = Case("", function, shape, options=options).build(native.device)
    expected, threads = results(function, arguments, grads), torch.get_num_threads()
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            assert_equal(results(function, arguments, grads), expected)
    finally:
        torch.set_num_threads(threads)
    assert native.calls["backward"] == 5
