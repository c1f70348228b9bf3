"""The promises for the channel, gated and adaptive norms, and for `save_output`."""

import math

import pytest
import torch
import torch.nn.functional as F
from test_memory import allocated
from test_same_bits import assert_equal, results
from torch import nn
from torch.testing import assert_close

import normfuse
from normfuse import adaptive_layer_norm, channel_layer_norm, gated_rms_norm, layer_norm
from normfuse.tools.bench.memory import SavedBytes
from normfuse.tools.check.cases import Case

SHAPE = (4, 256, 128)  # as many elements as test_memory counts in
FORMS = {
    "channels": Case("", "channel_layer_norm", SHAPE, options={"dim": 1}),
    "gate after": Case("", "gated_rms_norm", SHAPE),
    "groups": Case("", "gated_rms_norm", SHAPE, options={"gate_first": True, "group_size": 32}),
    "samples": Case("", "adaptive_layer_norm", SHAPE, residual_shape=(4, 1, 128)),
    "shared": Case("", "adaptive_rms_norm", SHAPE, residual_shape=(256, 128)),
    "each row": Case("", "adaptive_layer_norm", SHAPE, options={"sigmoid": True}),
    "save_output": Case(
        "", "add_layer_norm", SHAPE, options={"save_output": True, "return_sum": True}
    ),
}
forms = pytest.mark.parametrize("case", FORMS.values(), ids=FORMS)
variants = pytest.mark.parametrize("case", list(FORMS.values())[:-1], ids=list(FORMS)[:-1])


def call_of(case, device):
    """A function of the case's tensors that gives y, and those tensors."""
    arguments, _ = case.build(torch.device(device))
    names = [name for name, value in arguments.items() if torch.is_tensor(value)]

    def call(*tensors):
        y = getattr(normfuse, case.function)(**arguments | dict(zip(names, tensors, strict=True)))
        return y[0] if isinstance(y, tuple) else y

    return call, [arguments[name] for name in names]


@variants
def test_memory(native, case):
    call, tensors = call_of(case, native.device)
    with torch.no_grad():
        assert allocated(lambda: call(*tensors), native.device) == pytest.approx(2, abs=0.02)
    with SavedBytes(tensors) as saved:
        call(*tensors)
    assert saved.total < 0.04 * tensors[0].nbytes and native.calls["forward"] == 3


@forms
def test_thread_counts(native, case):
    arguments, grads = case.build(native.device)
    expected, threads = results(case.function, arguments, grads), torch.get_num_threads()
    try:
        for count in (1, 3, 4):
            torch.set_num_threads(count)
            assert_equal(results(case.function, arguments, grads), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_position_does_not_depend_on_its_neighbours(kernels, dtype):
    x, dy = (kernels.randn(2, 200, 70, dtype=dtype) for _ in range(2))
    x[..., ::3] += 50

    def step(x, dy):
        y = channel_layer_norm(x := x.clone(memory_format=torch.contiguous_format).requires_grad_())
        return y, torch.autograd.grad(y, x, dy)[0]

    some = (slice(1, 2), slice(None), slice(34, 36))
    assert_equal(step(x[some], dy[some]), [each[some] for each in step(x, dy)])


def test_constant_rows_overflow_and_nan(kernels):
    x, bias = kernels.randn(1, 40, 5), kernels.randn(40)
    x[..., 0], x[0, 0, 1] = 1234.567, 1e30
    y = channel_layer_norm(x, None, bias)[0]
    assert torch.equal(y[:, 0], bias) and y[:, 1].isnan().all() and y[:, 2:].isfinite().all()
    x, gate = kernels.tensor([[1, -1, 1, -1]]), kernels.tensor([[math.nan, -1e4, 1e4, 0]])
    y = adaptive_layer_norm(x, gate, None, 0.0, sigmoid=True)
    assert_close(y, kernels.tensor([[math.nan, 0, 1, -0.5]]), equal_nan=True)
    y = gated_rms_norm(x, gate, None, 0.0)
    assert_close(y, kernels.tensor([[math.nan, 0, 1e4, 0]]), equal_nan=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_the_modules_keep_the_memory_format(native, name, layout):
    ours, theirs = getattr(normfuse, f"{name}2d")(32), getattr(nn, name)(32)
    nn.init.normal_(theirs.weight)
    ours.to(native.device).load_state_dict(theirs.to(native.device).state_dict())
    x = native.randn(4, 32, 32, 32, grad=True).contiguous(memory_format=layout)
    y, expected = ours(x), theirs(x.movedim(1, -1)).movedim(-1, 1)
    assert_close(y, expected)
    assert y.stride() == torch.autograd.grad(y, x, y)[0].stride() == x.stride()
    with torch.no_grad():
        assert allocated(lambda: ours(x), native.device) == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("name", ["LayerNorm2d", "RMSNorm2d"])
def test_scripted_modules(name, jit):
    module, x = getattr(normfuse, name)(8), torch.randn(2, 8, 3, 5)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    assert_close(jit.script(module)(x), module(x))


@forms
@pytest.mark.sampled(4)
def test_tracers_and_transforms(case):
    call, tensors = call_of(case, "cpu")
    expected = call(*tensors)
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")(*tensors)
    assert_close(compiled, expected)
    grads = (torch.autograd.grad(y.sin().sum(), tensors) for y in (compiled, expected))
    assert_close(*grads, rtol=1e-4, atol=1e-3)
    batched = torch.func.vmap(call, (0, *[None] * (len(tensors) - 1)))
    assert_close(batched(tensors[0][None], *tensors[1:])[0], expected)
    assert_close(call(*(t.double() for t in tensors)).float(), expected)
    assert call(*(t.to("meta") for t in tensors)).shape == SHAPE


def test_export_and_fx():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = normfuse.LayerNorm2d(6)

        def forward(self, x):
            x = gated_rms_norm(self.norm(x), x, group_size=4)
            return adaptive_layer_norm(x, x[:, :1], x[:, 1:2])

    model, x = Model(), torch.randn(5, 6, 8)
    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(model, (torch.randn(3, 6, 8),), dynamic_shapes=shapes)
    for traced in (exported.module(), torch.fx.symbolic_trace(model)):
        assert_close(traced(x), model(x))


@forms
def test_second_derivatives(native, case):
    call, tensors = call_of(case, native.device)
    seconds = []
    for leaves in (tensors, [t.detach().double().requires_grad_() for t in tensors]):
        firsts = torch.autograd.grad(call(*leaves).sin().sum(), leaves, create_graph=True)
        seconds.append(torch.autograd.grad(sum(g.square().mean() for g in firsts), leaves))
    for got, expected in zip(*seconds, strict=True):
        assert (got - expected).norm() < 1e-4 * expected.norm()
    assert native.calls["forward"] == 1


def test_one_tensor_as_input_and_gate(native):
    x = native.randn(3, 16, grad=True)
    (expected,) = torch.autograd.grad((F.rms_norm(x, (16,)) * F.silu(x)).sum(), x)
    for create_graph in (False, True):
        (got,) = torch.autograd.grad(gated_rms_norm(x, x).sum(), x, create_graph=create_graph)
        assert_close(got, expected)


ONES = torch.ones(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gated_rms_norm(ONES, ONES[0]), ValueError, r"gate has shape \(3, 8\), expected"),
        (lambda: gated_rms_norm(ONES, None), TypeError, "gate is NoneType, expected a tensor"),
        (lambda: gated_rms_norm(ONES, ONES.long()), TypeError, "gate has dtype torch.int64"),
        (lambda: gated_rms_norm(ONES, ONES.to("meta")), ValueError, "gate is on meta"),
        (lambda: gated_rms_norm(ONES, ONES, group_size=3), ValueError, "3, expected a divisor of"),
        (lambda: gated_rms_norm(ONES, ONES, group_size=0), ValueError, "group_size is 0"),
        (lambda: gated_rms_norm(ONES, ONES, group_size=2.0), TypeError, "group_size is 2.0"),
        (lambda: gated_rms_norm(ONES, ONES, ONES[0, 0, :4], group_size=4), ValueError, "weight"),
        (
            lambda: adaptive_layer_norm(ONES, ONES[:, 0], None),
            ValueError,
            r"scale has shape \(2, 8",
        ),
        (lambda: adaptive_layer_norm(ONES[0], ONES[0], ONES), ValueError, "shift has shape"),
        (lambda: adaptive_layer_norm(ONES, None, None), TypeError, "scale is NoneType"),
        (lambda: adaptive_layer_norm(ONES, ONES, ONES, -1), ValueError, "eps is -1"),
        (lambda: channel_layer_norm(ONES, ONES[0, 0]), ValueError, r"\(8,\), expected \(3,\)"),
        (lambda: channel_layer_norm(ONES, dim=3), ValueError, "dim is 3, expected a dimension"),
        (lambda: channel_layer_norm(ONES, dim=None), TypeError, "dim is None"),
        (lambda: channel_layer_norm([1.0]), TypeError, "input is list"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=rf"_norm: .*{message}"):
        call()


# ---- save_output


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_a_norm_before_a_linear_keeps_nothing_of_its_own(native, name):
    x, sizes = native.randn(64, 512, grad=True), []
    for saves in (False, True):
        model = nn.Sequential(getattr(normfuse, name)(512, save_output=saves), nn.Linear(512, 2))
        for _ in range(2):
            with SavedBytes(model.to(native.device).parameters()) as saved:
                model(x).sum().backward()
        sizes.append(saved.total / x.nbytes)
    assert sizes == pytest.approx([2, 1], abs=0.02) and native.calls["backward"] == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("weight", "bias"), [(0, 0), (0, 1), (1e-4, 1), (1e-38, 0)])
def test_a_tiny_weight_is_never_silently_wrong(kernels, dtype, weight, bias):
    x, dy = (kernels.randn(5, 32, dtype=dtype, grad=True) for _ in range(2))
    leaves = [x, *(kernels.tensor([v, *[1.0] * 31], grad=True) for v in (weight, bias))]
    got, expected = (
        torch.autograd.grad(layer_norm(x, 32, *leaves[1:], save_output=saves), leaves, dy)
        for saves in (True, False)
    )
    if kernels.backend == "cpu":
        assert_equal(got, expected)
    else:
        assert got[0].isnan().all() and got[1][0].isnan()


def test_the_error_grows_as_documented_and_a_changed_output_raises(native):
    x, dy = (native.randn(64, 256, grad=True) for _ in range(2))
    weight, bias = (native.tensor([value] * 256, grad=True) for value in (0.01, 1.0))
    got, expected = (
        torch.autograd.grad(layer_norm(x, 256, weight, bias, save_output=saves), weight, dy)[0]
        for saves in (True, False)
    )
    assert 1e-6 < (got - expected).norm() / expected.norm() < 1e-7 * (1 + 100)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        layer_norm(x, 256, weight, save_output=True).relu_().sum().backward()
