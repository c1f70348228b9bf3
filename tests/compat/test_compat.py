"""Each adapter against the behaviour of the interface that it replaces."""

import copy
import inspect
import io
import pickle
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import normfuse
from normfuse import report
from normfuse.compat import antmmf, apex, open_lm
from normfuse.compat.colossalai import LayerNorm1D
from normfuse.compat.ixformer import residual_bias_ln
from normfuse.compat.protenix import FusedLayerNorm, FusedLayerNormAffineFunction
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.tools.bench.memory import SavedBytes

F32, BF16 = torch.float32, torch.bfloat16
APEX_MODULES = [name for name in apex.__all__ if name[0].isupper()]
dtypes = pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64], ids=str)


def randomised(module, device="cpu"):
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0.5, 0.5)
    return module.to(device)


def assert_step(y, exact, leaves):
    """`exact` is in float64, from the same leaves."""
    incoming, tolerance = torch.randn_like(y), max(1e-5, 4 * torch.finfo(y.dtype).eps)
    ours = (y, *torch.autograd.grad(y, leaves, incoming))
    theirs = (exact, *torch.autograd.grad(exact, leaves, incoming.double()))
    for got, expected in zip(ours, theirs, strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm()


def wide(tensor, through=None):
    return None if tensor is None else tensor.to(through or tensor.dtype).double()


def assert_ran(target, dtype, count=1):
    count *= dtype != torch.float64
    assert (target.calls["forward"], target.calls["backward"]) == (count, count)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (FusedLayerNorm, "normalized_shape create_scale=True create_offset=True eps=1e-05"),
        (FusedLayerNormAffineFunction.apply, "input weight bias normalized_shape eps"),
        (
            residual_bias_ln,
            "input residual bias ln_weight ln_bias alpha=1 is_post_ln=True output=None "
            "training=False",
        ),
        (antmmf.replace_layer_norm, "module cur_name"),
        (antmmf.replace_linear_gelu, "module cur_name"),
        (antmmf.linear_gelu_forward, "input weight1 bias1 weight2 bias2"),
        (
            open_lm.LPLayerNorm,
            "normalized_shape eps=1e-05 elementwise_gain=True elementwise_bias=True device=None "
            "dtype=None",
        ),
        (open_lm.RmsNorm, "normalized_shape eps=1e-06 device=None dtype=None"),
        (
            apex.FusedRMSNorm,
            "normalized_shape eps=1e-05 elementwise_affine=True memory_efficient=False",
        ),
        (
            apex.MixedFusedLayerNorm,
            "normalized_shape eps=1e-05 memory_efficient=False elementwise_affine=True",
        ),
        (apex.fused_rms_norm, "input normalized_shape eps=1e-06 memory_efficient=False"),
        (
            apex.fused_layer_norm_affine,
            "input weight bias normalized_shape eps=1e-06 memory_efficient=False",
        ),
        (apex.FastLayerNorm, "hidden_size eps=1e-05 memory_efficient=False"),
        (LayerNorm1D, "normalized_shape eps=1e-05 bias=True dtype=None group=None"),
    ],
)
def test_signatures(function, expected):
    parameters = inspect.signature(function).parameters.values()
    assert " ".join(str(p.replace(annotation=p.empty)) for p in parameters) == expected


# ---- Protenix


@dtypes
@pytest.mark.parametrize("offset", [False, True])
@pytest.mark.parametrize("scale", [False, True])
def test_protenix(native, dtype, scale, offset):
    module = randomised(FusedLayerNorm(833, scale, offset), native.device)
    assert list(module.state_dict()) == ["weight"] * scale + ["bias"] * offset
    assert module.normalized_shape == torch.Size([833]) and module.eps == 1e-5
    x = native.randn(2, 9, 833, dtype=dtype, grad=True)
    with torch.autocast(native.device.type, BF16):
        y = module(x)
    rounded = [None if p is None else p.to(dtype) for p in (module.weight, module.bias)]
    assert y.dtype == dtype
    assert_step(y, F.layer_norm(wide(x), (833,), *map(wide, rounded)), [x, *module.parameters()])
    assert_ran(native, dtype)
    assert torch.equal(y, normfuse.layer_norm(x, 833, *rounded))
    arguments = (module.weight, module.bias, module.normalized_shape, module.eps)
    assert torch.equal(y, FusedLayerNormAffineFunction.apply(x, *arguments))


@pytest.mark.parametrize("eps", [1e-3, np.float32(0.25), 0.0, 1.0])
def test_fastfold_passes_eps_second(eps):
    module, x = FusedLayerNorm(64, eps), torch.randn(3, 64) / 30
    assert list(module.state_dict()) == ["weight", "bias"]
    assert_close(module(x), F.layer_norm(x, (64,), eps=float(eps)))
    with pytest.raises(TypeError, match="eps is given twice"):
        FusedLayerNorm(64, eps, eps=1e-6)


def test_protenix_takes_integers_as_flags():
    module = FusedLayerNorm(64, 0, 1)
    assert list(module.state_dict()) == ["bias"] and module.eps == 1e-5


@pytest.mark.parametrize(
    "kind",
    [
        FusedLayerNorm,
        open_lm.LayerNorm,
        open_lm.LPLayerNorm,
        open_lm.RmsNorm,
        LayerNorm1D,
        apex.FastLayerNorm,
        apex.MixedFusedRMSNorm,
    ],
)
def test_modules_reset_pickle_and_compile(kind):
    module, x = randomised(kind(8)), torch.randn(3, 8)
    assert torch.equal(pickle.loads(pickle.dumps(module))(x), module(x))
    assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))
    module.reset_parameters()
    assert_close(module.state_dict(), kind(8).state_dict())
    assert module.weight.eq(1).all() and not getattr(module, "bias", torch.zeros(1)).any()


@pytest.mark.parametrize(
    "make",
    [
        *(getattr(apex, name) for name in APEX_MODULES),
        lambda shape: apex.FusedLayerNorm(shape, elementwise_affine=False),
        lambda shape: apex.FusedRMSNorm(shape, elementwise_affine=False),
        *map(open_lm.get_norm_class, ("lp_layer_norm", "gain_only_lp_layer_norm", "rms_norm")),
        *map(open_lm.get_norm_class, ("gain_only_layer_norm", "no_wb_layer_norm")),
    ],
)
def test_modules_under_torchscript(make, jit):
    module, file = nn.Sequential(randomised(make((2, 8)))), io.BytesIO()
    jit.save(jit.script(module), file)
    scripted, x = jit.load(io.BytesIO(file.getvalue())), torch.randn(3, 2, 8, requires_grad=True)
    assert_step(scripted(x), module(x).double(), [x])
    assert_close(scripted(x.to(BF16)), module(x.to(BF16)), rtol=0.02, atol=0.02)


def test_both_spellings_of_a_keyword():
    x, weight, norm = torch.randn(3, 8), torch.randn(8, 8), apex.FastLayerNorm(8)
    assert torch.equal(norm(x=x), norm(x)) and torch.equal(norm(input=x), norm(x))
    by_name = open_lm.get_norm_class
    assert by_name(model_norm="rms_norm") is by_name(name="rms_norm") is open_lm.RmsNorm
    rest = {"weight1": weight, "bias1": None, "weight2": weight, "bias2": None}
    for keyword in ("input", "input_"):
        y = antmmf.linear_gelu_forward(**{keyword: x}, **rest)
        assert_close(y, F.gelu(x @ weight.T) @ weight.T)
    with pytest.raises(TypeError, match="got both input and x"):
        norm(x=x, input=x)


@pytest.mark.parametrize("kind", [apex.FusedRMSNorm, apex.MixedFusedRMSNorm, open_lm.RmsNorm])
def test_rms_norms_have_no_bias_to_initialise(kind):
    assert not hasattr(kind(8), "bias")


# ---- ixformer


@dtypes
@pytest.mark.parametrize("alpha", [None, 1.7])
def test_ixformer_trains_all_five_tensors(native, dtype, alpha):
    shapes = [(2, 5, 64)] * 2 + [(64,)] * 3
    leaves = [native.randn(*shape, dtype=dtype, grad=True) for shape in shapes]
    output = torch.empty_like(leaves[0])
    y = residual_bias_ln(*leaves, alpha, output=output, training=True)
    x, residual, bias, *affine = map(wide, leaves)
    assert y.data_ptr() == output.data_ptr() and not output.requires_grad
    assert_step(y, F.layer_norm((alpha or 1) * residual + x + bias, (64,), *affine), leaves)
    assert_ran(native, dtype)


def test_ixformer_fills_one_buffer_at_every_step(native):
    output = native.randn(5, 64)
    leaves = [native.randn(64, grad=True) for _ in range(3)]
    for _ in range(3):
        x, residual = native.randn(5, 64), native.randn(5, 64)
        y = residual_bias_ln(x, residual, *leaves, output=output, training=True)
        bias, *affine = map(wide, leaves)
        exact = F.layer_norm(wide(residual) + wide(x) + bias, (64,), *affine)
        assert_step(y.square(), exact.square(), leaves)
        assert torch.equal(output, y) and output.grad_fn is None
    assert residual_bias_ln(x, residual, *leaves, output=output) is output

    # The original would differentiate the first step at the second's values.
    first = residual_bias_ln(x, residual, *leaves, output=output, training=True).square()
    residual_bias_ln(x, x, *leaves, output=output, training=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.sum().backward()


def test_ixformer_overwrites_an_activation_inside_the_graph(native):
    x, residual = (native.randn(5, 64, grad=True) for _ in range(2))
    residual_bias_ln(hidden := 2 * x, residual, None, None, None, output=hidden, training=True)
    assert_step(hidden, F.layer_norm(2 * wide(x) + wide(residual), (64,)), [x, residual])


def test_ixformer_in_inference_and_where_the_original_raises(native):
    x, residual = (native.randn(5, 64, grad=True) for _ in range(2))
    y, total = residual_bias_ln(x, residual, None, None, None, 2, is_post_ln=False)
    assert y.grad_fn is None and total.grad_fn is None and torch.is_grad_enabled()
    assert_close((y, total), (F.layer_norm(2 * residual + x, (64,)), 2 * residual + x))
    large = native.tensor([[60000, 50000]], torch.float16)  # the sum needs float32
    assert residual_bias_ln(large, large, None, None, None).tolist() == [[1, -1]]


# ---- open_lm


@dtypes
@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [
        ("default_layer_norm", nn.LayerNorm, ["weight", "bias"]),
        ("lp_layer_norm", open_lm.LPLayerNorm, ["weight", "bias"]),
        ("gain_only_lp_layer_norm", open_lm.LPLayerNorm, ["weight"]),
        ("gain_only_layer_norm", open_lm.LayerNorm, ["weight"]),
        ("no_wb_layer_norm", open_lm.LayerNorm, []),
        ("rms_norm", open_lm.RmsNorm, ["weight"]),
    ],
)
def test_open_lm(native, dtype, name, kind, keys):
    module = randomised(open_lm.get_norm_class(name)(48, eps=0.1), native.device).to(dtype)
    assert isinstance(module, kind) and list(module.state_dict()) == keys
    x = native.randn(7, 48, dtype=dtype, grad=True)
    if name == "rms_norm":
        exact = F.rms_norm(wide(x), (48,), wide(module.weight), 0.1)
    else:
        exact = F.layer_norm(wide(x), (48,), wide(module.weight), wide(module.bias), 0.1)
    assert_step(module(x), exact, [x, *module.parameters()])
    assert_ran(native, dtype)


def test_open_lm_flags_and_names():
    module = open_lm.LayerNorm((2, 4), elementwise_gain=False, dtype=BF16)
    assert module.weight is None and module.bias.dtype == BF16 and module.elementwise_bias
    assert "(2, 4), eps=1e-05, elementwise_gain=False, elementwise_bias=True" in repr(module)
    with pytest.raises(ValueError, match=r"^Unsupported model-norm: batch$"):
        open_lm.get_norm_class("batch")


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_open_lm_low_precision(native, dtype):
    module, x = randomised(open_lm.LPLayerNorm(48), native.device), native.randn(7, 48)
    with torch.autocast(native.device.type, dtype):
        y = module(x)
    x_, weight, bias = (t.to(dtype) for t in (x, module.weight, module.bias))
    assert_close(y, normfuse.layer_norm(x_, 48, weight, bias), rtol=0, atol=0)
    assert module(x).dtype == F32


@pytest.mark.parametrize("shape", [48, (7, 48)], ids=str)
@pytest.mark.parametrize(("dtype", "weights"), [(BF16, F32), (F32, BF16), (BF16, torch.float16)])
def test_open_lm_rms_rounds_then_promotes(native, shape, dtype, weights):
    module = randomised(open_lm.RmsNorm(shape, dtype=weights), native.device)
    x = native.randn(7, 48, dtype=dtype)
    assert_close(module(x), F.rms_norm(x.float(), (48,), eps=1e-6).to(dtype) * module.weight)


@pytest.mark.parametrize("shape", [8, (1, 8)], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., :8].transpose(1, 2),
        lambda x: x[..., ::2].permute(2, 0, 1, 3),
        lambda x: x.transpose(2, 3),
        lambda x: x[..., 8:],
        lambda x: x[:1, ..., :8].expand(2, -1, -1, -1),
    ],
)
def test_open_lm_rms_keeps_the_order_of_strides(native, shape, view):
    module = randomised(open_lm.RmsNorm(shape), native.device)
    x = view(leaf := native.randn(2, 3, 8, 16, grad=True))
    exact = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * module.weight
    assert module(x).stride() == exact.stride()
    assert_step(module(x), exact.double(), [leaf, module.weight])


def test_open_lm_rms_is_traced_and_compiled_with_those_strides():
    module, x = randomised(open_lm.RmsNorm(8)), torch.randn(2, 3, 4, 8).transpose(1, 2)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), module(x), check_stride=True)
    assert_close(torch.vmap(module)(x), module(x))
    assert_close(torch.fx.symbolic_trace(module)(x), module(x))


# ---- ColossalAI, on one rank


@dtypes
@pytest.mark.parametrize("bias", [False, True])
def test_colossalai_honours_bias_at_any_width(native, dtype, bias):
    module = randomised(LayerNorm1D(1000, 0.1, bias, dtype), native.device)
    assert list(module.state_dict()) == ["weight"] + ["bias"] * bias
    x = native.randn(7, 1000, dtype=dtype, grad=True)
    exact = F.layer_norm(wide(x), (1000,), wide(module.weight), wide(module.bias), 0.1)
    assert_step(module(x), exact, [x, *module.parameters()])
    assert_ran(native, dtype)


# ---- apex


@dtypes
@pytest.mark.parametrize("efficient", [False, True])
@pytest.mark.parametrize("name", APEX_MODULES)
def test_apex(native, dtype, name, efficient):
    module = getattr(apex, name)(48, 0.1, memory_efficient=efficient).to(native.device)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1)
    assert list(module.state_dict()) == ["weight"] + ["bias"] * ("Layer" in name)
    x = native.randn(7, 48, dtype=dtype, grad=True)
    if "Layer" in name:
        exact = F.layer_norm(wide(x), (48,), wide(module.weight), wide(module.bias), 0.1)
    else:
        exact = F.rms_norm(wide(x), (48,), wide(module.weight), 0.1)
    with SavedBytes([x, *module.parameters()]) as saved:
        y = module(x)
    assert y.dtype == (F32 if "Mixed" in name else dtype)
    if dtype != torch.float64:
        assert (saved.total >= y.nbytes) == efficient  # it is y that is kept, and not x
    assert_step(y.to(dtype), exact, [x, *module.parameters()])
    assert_ran(native, dtype)


@pytest.mark.parametrize("autocast", [None, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", apex.__all__)
def test_apex_functions_and_autocast(native, monkeypatch, name, dtype, autocast):
    """The CPU's autocast stands in for CUDA's, which is the one that apex follows."""
    monkeypatch.setattr(apex, "_ROUNDS_ON", native.device.type)
    centers, x = "layer" in name.lower(), native.randn(7, 48, dtype=dtype, grad=True)
    with torch.autocast(native.device.type, autocast, autocast is not None):
        if name in APEX_MODULES:
            module = randomised(getattr(apex, name)(48, 1e-6), native.device)
            y, parameters = module(x), [*module.parameters()]
        else:
            count = ("affine" in name) * (1 + centers)
            parameters = [native.randn(48, grad=True) for _ in range(count)]
            y = getattr(apex, name)(x, *parameters, (48,))
    assert y.dtype == (autocast or (F32 if "mixed" in name.lower() else dtype))
    first, *others = (t.to(autocast or t.dtype) for t in (x, *parameters))
    ours = normfuse.layer_norm if centers else normfuse.rms_norm
    assert native.calls == {"forward": 1}
    assert torch.equal(y, ours(first, 48, *others, eps=1e-6, out_dtype=y.dtype))
    theirs = F.layer_norm if centers else F.rms_norm
    exact = theirs(wide(first), (48,), *map(wide, others), eps=1e-6)
    assert_step(y.to(BF16 if dtype == BF16 else y.dtype), exact, [x, *parameters])


def test_apex_rounds_nothing_under_the_cpus_autocast():
    module, x = randomised(apex.FusedLayerNorm(48)), torch.randn(7, 48)
    with torch.autocast("cpu", BF16):
        y = module(x)
    assert torch.equal(y, module(x))


@pytest.mark.parametrize("kind", [apex.MixedFusedLayerNorm, apex.MixedFusedRMSNorm])
def test_apex_mixed_classes_need_their_parameters(kind):
    assert kind(normalized_shape=8, elementwise_affine=True).weight.shape == (8,)
    with pytest.raises(RuntimeError, match="elementwise_affine is False, expected True"):
        kind(8, elementwise_affine=False)


def test_apex_without_parameters():
    module, x = apex.FusedLayerNorm((2, 4), elementwise_affine=False), torch.randn(3, 2, 4)
    assert not module.state_dict() and module.weight is None
    assert_close(module(x), F.layer_norm(x, (2, 4)))


# ---- AntMMF


def mlp(*drops):
    first = nn.Sequential(nn.Linear(8, 64), nn.GELU(), *map(nn.Dropout, drops[:1]))
    return nn.Sequential(first, nn.Linear(64, 8), *map(nn.Dropout, drops[1:]))


def fused_kinds(model):
    return {entry.kind for entry in report(model) if entry.applied}


def test_antmmf_strategies():
    def model():
        parts = nn.MultiheadAttention(8, 2), nn.LayerNorm(8), mlp(), nn.BatchNorm1d(8)
        return nn.ModuleList(parts)

    assert antmmf.is_atorch_available(raise_error=False, log="needed for the pass")
    assert antmmf.replace_speedup_op(usual := model()) is usual
    assert fused_kinds(usual) == {"attention", "layer_norm"} and type(usual[3]) is nn.BatchNorm1d
    flags = {"replace_mha": False, "replace_layernorm": False, "replace_linear_gelu": True}
    antmmf.replace_speedup_op(
        other := model(), types.SimpleNamespace(**flags, replace_sync_batchnorm=True)
    )
    assert fused_kinds(other) == {"mlp"} and type(other[3]) is nn.SyncBatchNorm
    assert fused_kinds(antmmf.replace_layer_norm(model(), "root")) == {"layer_norm"}


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 3, 5, 8)], ids=str)
def test_antmmf_siblings_keep_their_weights_at_any_rank(shape, at_any_size, calls):
    stock = nn.Sequential(mlp(), nn.Sequential(nn.Sequential(mlp(0.5), mlp(0.5, 0.5)))).eval()
    fused, x = copy.deepcopy(stock), torch.randn(shape)
    for _ in range(2):
        antmmf.replace_linear_gelu(fused, "root")
    assert_close(fused(x), stock(x))
    assert calls["activation"] == 3 and fused.state_dict().keys() == stock.state_dict().keys()


def test_antmmf_keeps_dropouts(calls):
    fused, x = antmmf.replace_linear_gelu(mlp(0.25, 0.5), "root"), torch.randn(4096, 8)
    assert fused[0](x).eq(0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert fused(x).eq(0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert calls["activation"] == 2  # the last dropout follows no activation, and is torch's


def test_antmmf_keeps_norms_state_and_attentions_arguments(native, at_any_size):
    stock = nn.ModuleList([nn.LayerNorm(8, dtype=BF16), nn.MultiheadAttention(8, 2, 1e-12)])
    stock.to(native.device)[0].requires_grad_(False)
    norm, attention = fused = antmmf.replace_speedup_op(copy.deepcopy(stock))
    assert_close(fused.state_dict(), stock.state_dict())
    assert not norm.weight.requires_grad
    q, k, v = (native.randn(length, 2, 8) for length in (3, 5, 5))
    masks = {"attn_mask": native.randn(3, 5), "key_padding_mask": native.randn(2, 5)}
    assert_close(attention(q, k, v, **masks), stock[1](q, k, v, **masks))


@dtypes
def test_antmmf_linear_gelu_forward(native, dtype):
    shapes = [(2, 5, 8), (32, 8), (32,), (6, 32), (6,)]
    leaves = [native.randn(*shape, dtype=dtype, grad=True) for shape in shapes]
    x, weight1, bias1, weight2, bias2 = map(wide, leaves)
    exact = F.linear(F.gelu(F.linear(x, weight1, bias1)), weight2, bias2)
    assert_step(antmmf.linear_gelu_forward(*leaves), exact, leaves)
    assert native.calls["activation"] == (0 if dtype == torch.float64 else 3)
    with torch.autocast(native.device.type, BF16):
        y = antmmf.linear_gelu_forward(*(leaf.float() for leaf in leaves))
    assert y.dtype == BF16
    y.sum().backward()
