"""Results do not depend on the batch, the layout, the run or the thread count."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import normfuse
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime.activation import activate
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
@pytest.mark.sampled(5, only="interpreted")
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
@pytest.mark.parametrize("layout", list(LAYOUTS)[:-1])
@pytest.mark.sampled(5, only="interpreted")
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


# ---- Every operation. Each takes rows as [samples, tokens, width] and gives y in that shape.


def channels(function, last):
    def call(x, other, weight, bias):
        x = x.mT if last else torch.empty(x.mT.shape).to(x).copy_(x.mT)
        return function(x, weight).mT

    return call


def adaptive(function, sigmoid):
    return lambda x, scale, *_: function(x, scale, scale.flip(-1), sigmoid=sigmoid)


# With the dimensions that `other` varies along.
OPERATIONS = {
    "layer_norm": (lambda x, _, w, b: normfuse.layer_norm(x, w.shape, w, b), ()),
    "rms_norm": (lambda x, _, w, b: normfuse.rms_norm(x, w.shape, w, save_output=True), ()),
    "add": (lambda x, r, w, b: normfuse.add_layer_norm(x, r, w, b, input_bias=b), (0, 1)),
    "broadcast": (lambda x, r, w, b: normfuse.add_rms_norm(x, r, w, return_sum=True)[0], (1,)),
    "input_scale": (
        lambda x, s, w, b: normfuse.add_rms_norm(x, x.detach().flip(-1), w, input_scale=s),
        (0, 1),
    ),
    "gated residual": (
        lambda x, s, w, b: normfuse.add_adaptive_layer_norm(
            x, x.detach().flip(-1), s, s.flip(-1), input_bias=b, input_scale=s
        ),
        (0,),
    ),
    "channels": (channels(normfuse.channel_layer_norm, last=False), ()),
    "channels last": (channels(normfuse.channel_rms_norm, last=True), ()),
    "gate": (lambda x, z, w, b: normfuse.gated_rms_norm(x, z, w), (0, 1)),
    "groups": (
        lambda x, z, w, b: normfuse.gated_rms_norm(
            x, z, w, gate_first=True, group_size=len(w) // 2
        ),
        (0, 1),
    ),
    "glu": (lambda x, up, w, b: normfuse.glu(x, up), (0, 1)),
    "rotary": (lambda x, t, w, b: normfuse.rotary(x, t.detach(), t.detach().flip(-1)), (1,)),
    "rotary norm": (
        lambda x, t, w, b: normfuse.rotary_layer_norm(x, *[t.detach()] * 2, w, b, interleaved=True),
        (0, 1),
    ),
    "activation": (lambda x, _, w, b: activate(x, b, "gelu", 0.0), ()),
    **{
        f"{name}, {'sigmoid' if sigmoid else 'one plus'}": (adaptive(function, sigmoid), dims)
        for sigmoid, function in enumerate(
            (normfuse.adaptive_layer_norm, normfuse.adaptive_rms_norm)
        )
        for name, dims in (("one scale", ()), ("samples", (0,)), ("shared", (1,)), ("rows", (0, 1)))
    },
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.sampled(3, only="interpreted")
def test_any_part_of_any_batch_on_any_threads(kernels, name):
    call, dims = OPERATIONS[name]
    most = 4 if kernels.interpreted else 700

    def step(x, other, weight, bias, dy, threads=2):
        torch.set_num_threads(threads)
        leaves = [tensor.detach().requires_grad_() for tensor in (x, other, weight, bias)]
        y = call(*leaves)
        return y, *torch.autograd.grad(y, leaves, dy, materialize_grads=True)

    @settings(phases=[Phase.generate], max_examples=3 if kernels.backend == "triton" else 12)
    @given(
        st.tuples(st.integers(2, 3), st.integers(2, most), st.integers(2, 90)),
        st.sampled_from(KERNEL_DTYPES),
        st.sampled_from([1, 3, 4]),
        st.randoms(),
    )
    def check(sizes, dtype, threads, random):
        shape = (*sizes[:2], 2 * sizes[2])
        x, dy = (kernels.randn(*shape, dtype=dtype) for _ in range(2))
        x[:, ::3] += 50  # neighbours that need the second look at their mean
        other = kernels.randn(
            *(n if i in (*dims, 2) else 1 for i, n in enumerate(shape)), dtype=dtype
        )
        weight, bias = (1 + kernels.randn(shape[2], dtype=dtype) / 8 for _ in range(2))
        whole = step(x, other, weight, bias, dy)
        if kernels.backend == "cpu":
            # torch itself sums the gradient of what it has broadcast.
            again, ours = step(x, other, weight, bias, dy, threads), [0, 1, 3, 4]
            ours += [] if name == "broadcast" else [2]
            assert_equal([again[i] for i in ours], [whole[i] for i in ours])
        sample, token = random.randrange(shape[0]), random.randrange(shape[1])
        one, every = [slice(sample, sample + 1), slice(token, token + 1)], slice(None)
        for part in (one, [one[0], every], [every, one[1]]):
            own = tuple(part[i] if i in dims else every for i in range(2))
            part = tuple(part)
            got = step(x[part].clone(), other[own].clone(), weight, bias, dy[part].clone())
            assert_equal(got[:2], [tensor[part] for tensor in whole[:2]])

    before = torch.get_num_threads()
    try:
        check()
    finally:
        torch.set_num_threads(before)
    assert kernels.calls.total() >= 3 * 8
