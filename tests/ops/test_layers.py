"""What is particular to `glu` and the rotary functions."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from test_memory import allocated
from torch.testing import assert_close

from normfuse import (
    adaptive_rms_norm,
    gated_rms_norm,
    glu,
    rotary,
    rotary_layer_norm,
    rotary_rms_norm,
)
from normfuse.runtime.activation import activate
from normfuse.tools.bench.memory import SavedBytes


def as_llama_writes_it(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def test_a_quarter_turn(target):
    x, zeros = target.tensor([1, 2, 3, 4, 5]), target.tensor([0] * 4)
    assert rotary(x, zeros, zeros + 1).tolist() == [-3, -4, 1, 2, 5]
    assert rotary(x, zeros, zeros + 1, interleaved=True).tolist() == [-2, 1, -4, 3, 5]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tables", [torch.bfloat16, torch.float32], ids=str)
def test_the_dtype_and_strides_are_the_expressions(target, packed, tables):
    q = target.randn(2, 5, 3 * (1 + packed), 16, dtype=torch.bfloat16)[:, :, :3].transpose(1, 2)
    cos, sin = target.randn(2, 2, 1, 5, 16, dtype=tables)
    expected = as_llama_writes_it(q, cos, sin)
    for y in (rotary(q, cos, sin), rotary_rms_norm(q, cos, sin)):
        assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())


def test_views_are_read_in_place_and_only_inputs_are_saved(native):
    gate, up = native.randn(256, 1024, dtype=torch.bfloat16, grad=True).chunk(2, -1)
    q, table = gate.unflatten(-1, (8, 64)).transpose(0, 1), native.randn(256, 64).bfloat16()
    for call in (
        lambda: glu(gate, up),
        lambda: rotary(q, table, table),
        lambda: rotary_rms_norm(q, table, table),
    ):
        assert allocated(call, native.device) == pytest.approx(1, abs=0.01)
        with SavedBytes([gate, table]) as saved:
            assert call().requires_grad
        assert saved.total == 0
    assert native.calls == {"glu": 3, "rotary": 6}


def test_tables_that_need_a_gradient_get_it(native):
    leaves = [native.randn(*shape, grad=True) for shape in ((3, 5, 8), (5, 8), (5, 8))]
    rotary(leaves[0], leaves[1].detach(), leaves[2].detach())  # a bound call that must not be used
    losses = (each(*leaves).sin().sum() for each in (rotary, as_llama_writes_it))
    assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


def test_past_the_kernels_ranks_and_widths(native):
    for shape in ((2, 3, 2, 5, 8), (2, 4098)):
        x, table = native.randn(*shape), native.randn(shape[-1])
        assert_close(rotary(x, table, table), as_llama_writes_it(x, table, table))


@pytest.mark.parametrize("grad", [False, True])
def test_an_operand_as_out(target, grad):
    leaves = [target.randn(3, 5, 16, grad=grad) for _ in range(2)]
    table = target.randn(5, 12)
    for call, index in (
        (lambda a, b, **out: glu(a, b, **out), 1),
        (lambda a, b, **out: rotary(a, table, table, **out), 0),
        (lambda a, b, **out: rotary_layer_norm(a, table, table, interleaved=True, **out), 0),
    ):
        copies = [leaf.transpose(0, 1) * 1 for leaf in leaves]
        copies = [copy.transpose(0, 1) for copy in copies]
        results = call(*copies, out=copies[index]), call(*leaves)
        assert results[0] is copies[index]
        assert_close(*results)
        if grad:
            assert_close(*(torch.autograd.grad(y.sin().sum(), leaves[0]) for y in results))


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "sigmoid"])
def test_glu_far_out_and_on_nan(target, function):
    gate = target.tensor([-1e4, 0, 1e4, math.nan])
    expected = [0, 1, 2, math.nan] if function == "sigmoid" else [0, 0, 2e4, math.nan]
    y = glu(gate, torch.full_like(gate, 2), function=function)
    assert_close(y, target.tensor(expected), equal_nan=True)


CURVES = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}
# Each of ours, with torch's. They take a gate and a tensor of its shape.
GATES = {
    **{
        name: (functools.partial(glu, function=name), lambda z, x, f=f: f(z) * x)
        for name, f in CURVES.items()
    },
    **{
        f"norm, {name}": (
            lambda z, x, name=name: gated_rms_norm(x, z, function=name),
            lambda z, x, name=name: F.rms_norm(x, (20,)) * CURVES[name](z),
        )
        for name in ("silu", "sigmoid")
    },
    **{
        name: (
            lambda z, x, rows=rows: adaptive_rms_norm(x, z[:rows], None, sigmoid=True),
            lambda z, x, rows=rows: F.rms_norm(x, (20,)) * z[:rows].sigmoid(),
        )
        for name, rows in (("a scale for each row", 2), ("one scale", 1))
    },
    **{
        f"activation, {name}": (
            lambda z, x, name=name: activate(z, None, name, 0.0) * x,
            lambda z, x, f=f: f(z) * x,
        )
        for name, f in (("relu", F.relu), ("gelu", F.gelu), ("gelu_tanh", CURVES["gelu_tanh"]))
    },
}


@pytest.mark.parametrize("name", GATES)
def test_a_nan_in_a_gate_reaches_the_gradients_as_in_torch(target, name):
    gate, x = target.randn(2, 2, 20)
    gate[0, 3] = gate[0, 19] = math.nan
    leaves = gate.requires_grad_(), x.requires_grad_()
    got, expected = (torch.autograd.grad(f(*leaves).sum(), leaves) for f in GATES[name])
    assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-5)


def test_second_derivatives(native):
    leaves = [native.randn(*shape, grad=True) for shape in ((3, 5, 8), (8,))]
    table, seconds = native.randn(5, 8), []
    for model in (
        lambda x, w: glu(rotary_rms_norm(x, table, table, w), rotary(x, table, table)),
        lambda x, w: (
            F.silu(as_llama_writes_it(F.rms_norm(x, (8,), w), table, table))
            * as_llama_writes_it(x, table, table)
        ),
    ):
        firsts = torch.autograd.grad(model(*leaves).sum(), leaves, create_graph=True)
        seconds.append(torch.autograd.grad(sum(g.square().sum() for g in firsts), leaves))
    assert_close(*seconds, rtol=1e-3, atol=1e-3)
    assert native.calls["rotary"] == 4  # forward, and the backward that makes no graph


X, TABLE = torch.ones(2, 3, 8), torch.ones(3, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: glu(X, X[0]), ValueError, r"glu: up has shape \(3, 8\), expected gate's"),
        (lambda: glu(X, X.to("meta")), ValueError, "expected cpu, where gate is"),
        (lambda: glu(X, X, function="relu"), ValueError, "function is 'relu', expected one of"),
        (lambda: glu(X, X, function=F.silu), ValueError, "function is <function silu"),
        (lambda: glu(X[:, 1:], X[:, 1:], out=X[:, :2]), ValueError, "that of gate or up"),
        (lambda: gated_rms_norm(X, X, function="gelu"), ValueError, "function is 'gelu'"),
        (lambda: rotary(X, TABLE[:2], TABLE), ValueError, r"cos has shape \(2, 8\), expected rows"),
        (lambda: rotary(X, TABLE, X[None]), ValueError, "sin has shape"),
        (lambda: rotary(X, TABLE[:, :3], TABLE), ValueError, "cos has 3 columns, expected an even"),
        (lambda: rotary(X[..., :4], TABLE, TABLE), ValueError, "even number from 2 to 4"),
        (lambda: rotary(X, TABLE, TABLE[:, :4]), ValueError, "sin has 4 columns, expected as many"),
        (lambda: rotary(X, TABLE, None), TypeError, "sin is NoneType, expected a tensor"),
        (lambda: rotary_rms_norm(X, TABLE, TABLE, TABLE), ValueError, "weight has shape"),
    ],
)
def test_errors_when_warm(call, error, message):
    glu(X, X), rotary(X, TABLE, TABLE), rotary_rms_norm(X, TABLE, TABLE, TABLE[0])
    with pytest.raises(error, match=message):
        call()
