"""Whatever torch's own function can be put through."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from forms import FORMS, step
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import normfuse
from normfuse import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from normfuse.tools.check.cases import OPERANDS, Case
from normfuse.tools.check.oracle import excesses

# (ours, torch's), each of (x, weight).
PAIRS = {
    "layer_norm": (
        lambda x, w: layer_norm(x, x.shape[-1:], w, w),
        lambda x, w: F.layer_norm(x, x.shape[-1:], w, w),
    ),
    "rms_norm": (
        lambda x, w: rms_norm(x, [x.shape[-1]], w),
        lambda x, w: F.rms_norm(x, [x.shape[-1]], w),
    ),
    "add_layer_norm": (
        lambda x, w: add_layer_norm(x, x.sin(), w, input_bias=w, alpha=2),
        lambda x, w: F.layer_norm(x + w + 2 * x.sin(), x.shape[-1:], w),
    ),
    "add_rms_norm": (
        lambda x, w: torch.mul(*add_rms_norm(x, x, w, return_sum=True)),
        lambda x, w: F.rms_norm(2 * x, x.shape[-1:], w) * 2 * x,
    ),
}
pairs = pytest.mark.parametrize(("ours", "torchs"), PAIRS.values(), ids=PAIRS)
close = functools.partial(assert_close, rtol=2e-4, atol=2e-5)


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(24))

    def forward(self, x):
        return self.function(x, self.weight)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def with_gradients(function, *tensors):
    y = function(*tensors)
    return y, *torch.autograd.grad(y.cos().sum(), tensors)


@pairs
@pytest.mark.sampled(3)
def test_compile_once_for_every_size(native, ours, torchs):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        x, w = native.randn(3, rows, 24, grad=True), native.randn(24, grad=True)
        with torch.compiler.set_stance(stance):
            close(with_gradients(compiled, x, w), with_gradients(torchs, x, w))
    with torch.no_grad():
        close(compiled(x, w), torchs(x, w))
    assert native.calls == {"forward": 3, "backward": 2}


@pytest.mark.parametrize(
    "case",
    [
        Case("", "layer_norm", (4, 3, 8), dims=2, mean=1e4, layout="transposed"),
        Case("", "rms_norm", (9, 200), torch.bfloat16, {"round_before_weight": True, "eps": 0.1}),
        Case("", "add_layer_norm", (3, 5, 24), options={"dropout_p": 0.3}, residual_shape=(5, 24)),
        Case(
            "", "add_rms_norm", (5, 24), options={"return_sum": True}, loss="h", frozen=("weight",)
        ),
        Case("", "layer_norm", (5, 24), torch.float64),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_compiled_accuracy(native, case):
    function = getattr(normfuse, case.function)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert max(excesses(compiled, *case.build(native.device)).values()) <= 1


def test_compiled_dropout_out_and_forced_backends(native):
    @torch.compile(fullgraph=True)
    def twice(x, out):
        sums = [add_rms_norm(x, x * 0, dropout_p=0.5, return_sum=True)[1] for _ in range(2)]
        layer_norm(x, 64, out=out)
        return sums

    x, out = native.randn(64, 64), native.randn(64, 64)
    first, second = twice(x, out)
    assert (first != second).float().mean().item() == pytest.approx(0.5, abs=0.05)
    close(out, F.layer_norm(x, (64,)))
    with normfuse.use_backend("reference"):
        twice(x, out)
    assert native.calls["forward"] == 3


def test_compiled_code_follows_each_threads_back_end(calls):
    compiled = torch.compile(lambda x: layer_norm(x, 8), fullgraph=True, backend="eager")

    def launches():
        calls.clear()
        compiled(torch.randn(3, 8))
        return calls["forward"]

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:

        def forcing():
            before = launches()
            with normfuse.use_backend("reference"):
                during = launches(), second.submit(launches).result(), launches()
            return before, *during, launches()

        assert first.submit(forcing).result() == (1, 0, 1, 0, 1)


def test_compile_around_function_transforms(native):
    ours, torchs = PAIRS["add_layer_norm"]
    x, w = native.randn(3, 24), native.randn(24)

    def per_sample(function):
        return torch.vmap(torch.func.grad(lambda x: function(x, w).cos().sum()))

    compiled = torch.compile(per_sample(ours), fullgraph=True, backend="aot_eager")
    close(compiled(x), per_sample(torchs)(x))


@pytest.mark.parametrize("form", FORMS)
def test_opcheck(native, form):
    """On the very calls that an observer is shown."""
    seen = []

    def policy(_, operator, *args, **kwargs):
        if operator.namespace == "normfuse":
            seen.append((operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return False

    call, tensors = FORMS[form](native.device)
    with create_selective_checkpoint_contexts(policy)[0]:
        with torch.no_grad():
            call(*tensors)
        call(*tensors)[0].sum().backward()
    assert [operator.name().rpartition("_")[2] for operator, _ in seen][:3:2] == [
        "forward",
        "backward",
    ]
    for operator, arguments in seen:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(3)
def test_every_operation_compiles_to_its_kernels(native, form):
    call, tensors = FORMS[form](native.device)
    expected = step(call, tensors)
    native.calls.clear()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    close(step(compiled, tensors), expected)
    assert native.calls.total() == 2


def _export(strict):
    def trace(module, x):
        shapes = ({0: torch.export.Dim("rows")},)
        program = torch.export.export(module, (x,), dynamic_shapes=shapes, strict=strict)
        assert "normfuse" not in program.graph_module.code
        return program.module()

    return trace


TRACERS = {
    "export": _export(False),
    "strict export": _export(True),
    "make_fx": lambda module, x: make_fx(module)(x),
    "make_fx before dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
}


@pairs
@pytest.mark.parametrize("tracer", [*TRACERS, "jit.trace"])
@pytest.mark.sampled(4, only="export")
def test_traces_hold_no_constants(ours, torchs, tracer, request):
    trace = TRACERS.get(tracer) or request.getfixturevalue("jit").trace
    module, example, x = Norm(ours), torch.randn(5, 24), torch.randn(7, 24)
    module(example)  # so that a remembered plan is there to be misused
    close(trace(module, example)(x), torchs(x, module.weight))


@pairs
def test_second_derivatives_through_the_kernels(kernels, ours, torchs):
    def penalised(function):
        x, w = tensors
        first = torch.autograd.grad(function(x, w).cos().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), tensors)

    tensors = kernels.randn(5, 24, grad=True), kernels.randn(24, grad=True)
    for _ in range(2):  # the second call takes a remembered route
        assert_close(penalised(ours), penalised(torchs), rtol=1e-3, atol=1e-3)
    assert kernels.calls["forward"] == 2


def test_second_derivatives_use_the_forwards_mask(native):
    def penalised(x):
        torch.manual_seed(1)
        y = add_layer_norm(x, x.sin(), dropout_p=0.4)
        (first,) = torch.autograd.grad(y.cos().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].float()

    x = native.randn(5, 24, grad=True)
    close(penalised(x), penalised(x.double()))
    assert native.calls["forward"] == 1


@pytest.mark.parametrize("without", [(), ("weight",), ("bias",)], ids=str)
@pytest.mark.parametrize("function", [name for name in OPERANDS if name in normfuse.__all__])
def test_gradcheck_in_float64(function, without):
    if function == "linear_cross_entropy" and "weight" in without:
        pytest.skip("its weight is required")
    case = Case("", function, (3, 6), torch.float64, without=without)
    arguments, _ = case.build(torch.device("cpu"))
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}

    def call(*values):
        return getattr(normfuse, function)(**arguments | dict(zip(tensors, values, strict=True)))

    assert gradcheck(call, [*tensors.values()], check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, [*tensors.values()], check_fwd_over_rev=True)


@pairs
def test_function_transforms(native, ours, torchs):
    x, w = native.randn(3, 24), native.randn(24)
    ours(x, w)

    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), w)).tangent

    for transform in (
        lambda f: torch.vmap(f, (0, None))(x, w),
        lambda f: torch.vmap(f, (None, 0))(x, x),
        lambda f: torch.func.jacrev(f, 1)(x, w),
        lambda f: torch.func.jacfwd(f)(x, w),
        lambda f: torch.func.functionalize(f)(x, w),
        lambda f: torch.autograd.functional.jacobian(f, (x, w), vectorize=True),
        dual,
    ):
        close(transform(ours), transform(torchs))


def test_vmap_follows_its_randomness_argument():
    def sums(x):
        return add_rms_norm(x, x, dropout_p=0.5, return_sum=True)[1]

    same, different = (
        torch.vmap(sums, randomness=r)(torch.ones(2, 99)) for r in ("same", "different")
    )
    assert torch.equal(*same) and not torch.equal(*different)


@pairs
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(native, ours, torchs, dtype):
    x, w = native.randn(5, 24, dtype=dtype), native.randn(24, dtype=dtype)
    outside = ours(x, w)
    with torch.autocast(native.device.type, torch.bfloat16):
        results = [
            ours(x, w),
            ours(x, w),
            torch.compile(ours, fullgraph=True, backend="eager")(x, w),
        ]
        assert {y.dtype for y in results} == {torchs(x, w).dtype}
    assert_close(results[0].to(dtype), outside)
    assert ours(x, w).dtype == dtype
    assert native.calls["forward"] == 5


def test_modes_see_standard_operations(calls):
    seen = []

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.randn(3, 8, requires_grad=True)
    y = layer_norm(x, 8)
    with Dispatch():
        layer_norm(x, 8)
        assert torch.ops.aten.sqrt.default in seen
        y.backward(x)
    with torch.overrides.BaseTorchFunctionMode():
        layer_norm(x, 8)
    assert calls == {"forward": 1}


def test_defaults_for_new_tensors_change_nothing(native):
    tensors = native.randn(5, 24, grad=True), native.randn(24, grad=True)
    ours, torchs = PAIRS["add_layer_norm"]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = with_gradients(ours, *tensors)
    finally:
        torch.set_default_dtype(torch.float32)
    close(got, with_gradients(torchs, *tensors))
    assert native.calls == {"forward": 1, "backward": 1}


def test_subclasses_meta_and_complex():
    class Tagged(torch.Tensor):
        pass

    x, w = torch.randn(3, 8), torch.randn(8)
    layer_norm(x, 8, w)
    assert type(layer_norm(x.as_subclass(Tagged), 8, w)) is Tagged
    assert type(layer_norm(x, 8, w.as_subclass(Tagged))) is Tagged
    y = add_layer_norm(x.to("meta"), x.to("meta"), dropout_p=0.1, out_dtype=torch.float16)
    assert (y.shape, y.dtype, y.is_meta) == (x.shape, torch.float16, True)
    z = torch.randn(3, 8, dtype=torch.complex64)
    close(rms_norm(z, 8), F.rms_norm(z, (8,)))


@pytest.mark.parametrize("width", [1, 8])
def test_lazily_negated_and_lazily_zero_tensors(native, width):
    x, w = native.randn(3, width, grad=True), native.randn(width)
    for _ in range(2):
        close(rms_norm(torch._neg_view(x), width, w), rms_norm(-x, width, w))
        close(rms_norm(x, width, torch._neg_view(w)), rms_norm(x, width, -w))
    y = rms_norm(x, width, eps=1.0)
    grads = [torch.autograd.grad(y, x, g, retain_graph=True) for g in (torch._neg_view(y), -y)]
    close(*grads)
    assert not torch.autograd.grad(rms_norm(x, width).sgn().sum(), x)[0].any()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors(layout):
    samples, w = [torch.randn(2, 8), torch.randn(5, 8)], torch.randn(8, requires_grad=True)
    y = layer_norm(torch.nested.nested_tensor(samples, layout=layout), 8, w, w)
    expected = [F.layer_norm(sample, (8,), w, w) for sample in samples]
    close(list(y.unbind()), expected)
    close(*(torch.autograd.grad(torch.cat(each).sum(), w) for each in (y.unbind(), expected)))


def test_a_transposed_jagged_tensor():
    samples = [torch.randn(length, 8, 16) for length in (3, 5)]
    x = torch.nested.nested_tensor(samples, layout=torch.jagged).transpose(1, 2)
    close(list(layer_norm(x, 16).unbind()), list(F.layer_norm(x, (16,)).unbind()))


def test_empty_rows_and_inference_mode(native):
    assert layer_norm(native.randn(3, 0), 0).shape == (3, 0)
    with torch.inference_mode():
        x = native.randn(3, 8)
        expected = F.layer_norm(x, (8,))
        close(layer_norm(x, 8, out=x), expected)
