"""Residual blocks, MLPs, and torch's attention and transformer layers, against stock."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normfuse import accelerate, report, verify
from normfuse.accelerate.attention import attend
from normfuse.tools.bench.memory import SavedBytes

pytestmark = pytest.mark.usefixtures("at_any_size")


def pair(module, device="cpu", **options):
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0, 0.3)
    return module.to(device), accelerate(copy.deepcopy(module), **options)


def step(module, *args, **kwargs):
    outputs = module(*args, **kwargs)
    outputs = [t for t in (outputs if isinstance(outputs, tuple) else [outputs]) if t is not None]
    leaves = [t for t in (*args, *module.parameters()) if torch.is_tensor(t) and t.requires_grad]
    loss = sum(output.float().cos().sum() for output in outputs)
    return *outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_alike(stock, fused, *args, tolerance=2e-4, **kwargs):
    got, expected = step(fused, *args, **kwargs), step(stock, *args, **kwargs)
    scale = max(float(t.detach().abs().max()) for t in expected)
    assert_close(got, expected, rtol=tolerance, atol=tolerance * max(1, scale) / 10)


def kinds(model):
    return {entry.kind for entry in report(model) if entry.applied}


# ---- Residual blocks

BLOCKS = {
    "bert": lambda m, x, r: m.norm(m.drop(m.dense(x)) + r),
    "swapped": lambda m, x, r: m.norm(r + F.dropout(m.dense(x), m.p, m.training)),
    "no dropout": lambda m, x, r: m.norm(m.dense(x) + r),
    "scaled": lambda m, x, r: m.norm(m.drop(m.dense(x)) + 2 * r),
}
NOT_BLOCKS = {
    "pre-norm": lambda m, x, r: m.norm(m.drop(m.dense(x))) + r,
    "no residual": lambda m, x, r: m.norm(m.drop(m.dense(x))),
    "dropout last": lambda m, x, r: m.norm(m.drop(m.dense(x) + r)),
    "alpha": lambda m, x, r: m.norm(torch.add(m.dense(x), r, alpha=2)),
}


def block(forward, norm=nn.LayerNorm, p=0.0):
    module = type("SelfOutput", (nn.Module,), {"forward": forward})()
    module.dense, module.drop, module.norm = nn.Linear(12, 16), nn.Dropout(p), norm(16)
    module.p = p
    return module


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("name", [*BLOCKS, *NOT_BLOCKS])
def test_residual_blocks(name, norm, native):
    p = NEARLY_NONE if name == "dropout last" else 0.0  # at a rate of zero it is not there
    stock, fused = pair(block((BLOCKS | NOT_BLOCKS)[name], norm, p), native.device, norms=False)
    assert_alike(stock, fused, native.randn(3, 5, 12, grad=True), native.randn(3, 5, 16, grad=True))
    assert ("residual" in kinds(fused)) == (name in BLOCKS) == native.calls["backward"]


@pytest.mark.parametrize("name", ["bert", "swapped"])
def test_a_block_drops_in_training_alone(name):
    stock, fused = pair(block(BLOCKS[name], p=0.25))
    x, residual = torch.randn(400, 12), torch.randn(400, 16)
    assert_alike(stock.eval(), fused.eval(), x, residual)
    fused.dense.weight.data[:, :] = torch.eye(16, 12)
    fused.train()(x.requires_grad_(), residual).cos().sum().backward()
    assert x.grad.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("child", ["dense", "drop", "norm"])
@pytest.mark.parametrize("late", [False, True])
def test_a_hooked_child_is_called(child, late):
    stock = block(BLOCKS["bert"])
    fused = accelerate(copy.deepcopy(stock)) if late else copy.deepcopy(stock)
    for each in (stock, fused):
        getattr(each, child).register_forward_hook(lambda module, args, y: y.roll(1, -1))
    assert_alike(stock, accelerate(fused), torch.randn(3, 12), torch.randn(3, 16))


def test_children_pruned_or_replaced_later_and_a_broadcast_residual():
    stock, fused = pair(block(BLOCKS["bert"]))
    assert_alike(stock, fused, torch.randn(3, 12), torch.randn(2, 3, 16))
    for each in (stock, fused):
        prune.l1_unstructured(each.dense, "weight", 0.5)
        each.drop = nn.Tanh()
    assert_alike(stock, fused, torch.randn(3, 12), torch.randn(3, 16))


# ---- MLPs


class NewGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Named(nn.Module):
    def __init__(self, first, gelu, drop, second):
        super().__init__()
        self.fc2, self.fc1, self.act, self.drop = second, first, gelu, drop

    def forward(self, x):
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


MLPS = {
    "flat": nn.Sequential,
    "nested": lambda *parts: nn.Sequential(nn.Sequential(*parts[:3]), parts[3], nn.Dropout(0.0)),
    "named": Named,
}


def mlp(shape, gelu=nn.GELU, p=0.0):
    return MLPS[shape](nn.Linear(8, 256), gelu(), nn.Dropout(p), nn.Linear(256, 8))


@pytest.mark.parametrize("gelu", [nn.GELU, lambda: nn.GELU("tanh"), NewGelu, QuickGelu])
@pytest.mark.parametrize("shape", MLPS)
@pytest.mark.parametrize("size", [(8,), (2, 3, 5, 8)], ids=str)
def test_mlps(shape, gelu, size, native):
    stock, fused = pair(mlp(shape, gelu), native.device)
    assert_alike(stock, fused, native.randn(*size, grad=True), tolerance=3e-5)
    assert native.calls["activation"] == 3


@pytest.mark.parametrize("shape", MLPS)
@pytest.mark.parametrize("autocast", [False, True])
def test_an_mlp_keeps_one_hidden_tensor_where_stock_keeps_three(shape, autocast):
    x, sizes = torch.randn(512, 8), []
    for each in pair(mlp(shape, p=0.1)):
        with SavedBytes(each.parameters()) as saved, torch.autocast("cpu", enabled=autocast):
            y = each(x)
        y.sum().backward()
        sizes.append(round(saved.total / (512 * 256 * y.itemsize)))
    assert sizes == [3, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(reentrant, calls):
    _, fused = pair(mlp("named", p=0.3))
    x, grads = torch.randn(9, 8, requires_grad=True), []
    for run in (fused, lambda x: checkpoint(fused, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(x).cos().sum().backward()
        grads.append([p.grad for p in fused.parameters()])
        fused.zero_grad()
    assert_close(*grads, rtol=0, atol=0)
    assert calls["activation"]


def test_each_child_of_a_sequential_runs_once_whatever_it_returns():
    seen = []
    stock, fused = pair(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LSTM(8, 8), nn.Identity()))
    fused[2].register_forward_hook(lambda *_: seen.append(1))
    x = torch.randn(4, 8)
    assert_close(fused(x), stock(x))
    assert seen == [1]


# ---- nn.MultiheadAttention

NEARLY_NONE = 1e-12  # takes the dropout path, and drops nothing


def attention_masks(batch, heads, targets, sources):
    padding = torch.arange(sources) >= torch.tensor([sources, 2, 4])[:batch, None]
    causal = torch.ones(targets, sources, dtype=torch.bool).triu(1)
    yield {}
    yield {"key_padding_mask": padding}
    yield {"key_padding_mask": torch.randn(batch, sources)}
    yield {"attn_mask": causal, "is_causal": True}
    yield {"attn_mask": causal, "key_padding_mask": padding, "is_causal": True}
    yield {"attn_mask": torch.randn(batch * heads, targets, sources)}


@pytest.mark.parametrize("p", [0.0, NEARLY_NONE])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"kdim": 6, "vdim": 10}, {"bias": False}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
def test_multihead_attention(options, batch_first, p, calls):
    stock, fused = pair(nn.MultiheadAttention(8, 2, p, batch_first=batch_first, **options))

    def tokens(count, width):
        return torch.randn((3, count, width) if batch_first else (count, 3, width)).requires_grad_()

    q, k, v = tokens(5, 8), tokens(7, stock.kdim), tokens(7, stock.vdim)
    inputs = [(q, k, v)] if "kdim" in options else [(q, k, v), (q, k, k), (q, q, q)]
    weights = [{"need_weights": False}, {}, {"average_attn_weights": False}]
    for args, returned in itertools.product(inputs, weights):
        for masks in attention_masks(3, 2, 5, args[1].shape[batch_first]):
            calls.clear()
            assert_alike(stock, fused, *args, **masks, **returned)
            assert bool(calls["activation"]) == bool(p)


def test_attention_without_a_batch_and_with_nothing_to_see():
    stock, fused = pair(nn.MultiheadAttention(8, 2, NEARLY_NONE))
    x, hidden = torch.randn(5, 8), torch.ones(5, 5, dtype=torch.bool).triu()
    assert_alike(stock, fused, x, x, x, key_padding_mask=hidden[2])
    assert_alike(stock, fused, x, x, x, attn_mask=hidden, need_weights=False)
    got, expected = (each(x, x, x, attn_mask=hidden) for each in (fused, stock))
    assert_close(got, expected, equal_nan=True)
    with pytest.raises(RuntimeError, match="shape of the 2D attn_mask"):
        fused(x, x, x, attn_mask=hidden[:2])


def test_attention_dropout_keeps_no_mask_and_returns_the_weights_it_used():
    x, sizes = torch.randn(256, 2, 8), []
    stock, fused = pair(nn.MultiheadAttention(8, 2, 0.25))
    for each in (stock, fused):
        with SavedBytes() as saved:
            each(x, x, x, need_weights=False)
        sizes.append(round(saved.total / (4 * 256 * 256 * 4)))
    assert sizes == [3, 1]
    y, weights = fused(x, x, x, average_attn_weights=False)
    assert weights.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    v = F.linear(x, fused.in_proj_weight, fused.in_proj_bias)[..., 16:].unflatten(-1, (2, 4))
    assert_close(y, fused.out_proj(torch.einsum("bhts,sbhd->tbhd", weights, v).flatten(2)))


# ---- nn.Transformer


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("activation", ["relu", "gelu", nn.SiLU()], ids=str)
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_transformer_layers(activation, norm_first, batch_first, native):
    options = {"norm_first": norm_first, "batch_first": batch_first}
    model = nn.Transformer(16, 2, 2, 2, 32, NEARLY_NONE, activation, **options)
    stock, fused = pair(model, native.device)
    source, target = (native.randn(3, 3, 16, grad=True) for _ in range(2))
    padding = native.tensor([[0, 0, 0], [0, 0, 1], [1, 0, 0]], torch.bool)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = model.generate_square_subsequent_mask(3, native.device)
    assert_alike(stock, fused, source, target, **masks)
    assert native.calls["backward"] == 2 * 2 + 2 * 3 + 2
    with torch.no_grad():
        assert_close(fused.eval()(source, target, **masks), stock.eval()(source, target, **masks))


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_layer_under_autocast(norm_first, native):
    layer = nn.TransformerDecoderLayer(16, 2, 32, activation="gelu", norm_first=norm_first)
    x = native.randn(5, 3, 16, grad=True)
    with torch.autocast(native.device.type, torch.bfloat16):
        assert verify(layer.to(native.device), x, x).gradients == 20
    assert native.calls["backward"] == 2 * 3 * 3  # with and without dropout: free, watched, pinned


def test_a_replaced_attention_gets_the_masks_that_stock_gives():
    class Attention(nn.Module):
        def forward(self, q, k, v, key_padding_mask, **_):
            return v * key_padding_mask.T.exp()[..., None], None

    stock, fused = pair(nn.TransformerEncoderLayer(16, 2, 32, 0.0))
    stock.self_attn = fused.self_attn = Attention()
    assert_alike(stock, fused, torch.randn(5, 3, 16), src_key_padding_mask=torch.rand(3, 5) < 0.5)


def test_a_layer_with_its_own_block_runs_it(calls):
    class Layer(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return -super()._ff_block(x)

    stock, fused = pair(Layer(16, 2, 32, 0.0), norms=False)
    assert_alike(stock, fused, torch.randn(5, 3, 16))
    assert report(fused)[0] == ("", "residual", True, "") and calls["backward"] == 2


def test_attention_dropout_rounds_its_mask_as_autocast_does():
    """float32's lowest value is minus infinity in bfloat16, and such a row attends to nothing."""
    qkv, mask = torch.randn(3, 1, 2, 4, 8), torch.zeros(4, 4)
    mask[1] = torch.finfo().min
    with torch.autocast("cpu"):
        got, expected = attend(*qkv, mask, 1e-12), F.scaled_dot_product_attention(*qkv, mask)
    assert_close(got, expected, rtol=0.02, atol=0.02)
