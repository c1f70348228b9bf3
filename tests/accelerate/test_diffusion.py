"""diffusers' models, and the rules that they brought, against stock."""

import copy
import subprocess
import sys

import diffusion_models
import pytest
import torch
import torch.nn.functional as F
from architectures import tiny
from conftest import INTERPRETED
from test_architectures import assert_same, errors
from test_blocks import assert_alike, kinds, pair
from torch import nn
from torch.testing import assert_close

from normfuse import accelerate, report, verify
from normfuse.accelerate.probe.running import noise
from normfuse.tools.bench.memory import SavedBytes

pytestmark = [
    pytest.mark.usefixtures("at_any_size"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Mismatch dtype"),
]

# The kinds whose kernels must run, in the models that `make test` runs.
QUICK = {
    "UNet2DConditionModel": {"group_norm", "layer_norm", "residual", "mlp"},
    "AutoencoderKL": {"group_norm"},
    "DiTTransformer2DModel": {"adaptive_norm", "residual", "mlp"},
    "FluxTransformer2DModel": {"adaptive_norm", "residual", "mlp", "rotary"},
}


def step(model, inputs, autocast=False):
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        y = model(**inputs)[0]
    (y.float() * noise(*y.shape)).sum().backward()
    return y.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in QUICK else pytest.mark.slow)
        for n in diffusion_models.MODELS
    ],
)
def test_a_model(name, calls):
    stock, inputs = diffusion_models.tiny(name)
    fused, expected = accelerate(copy.deepcopy(stock)), step(stock, inputs)
    got = step(fused, inputs)
    assert_same(got, expected)
    assert got[0].stride() == expected[0].stride() and calls["backward"] + calls["group_norm"] > 4
    missed = verify(fused, **inputs).not_run
    ran = {e.kind for e in report(fused) if e.applied and (e.name, e.kind) not in missed}
    assert ran >= QUICK.get(name, set())

    # oneDNN's bfloat16 gradients of such small 3-D convolutions can be garbage, in stock too.
    with torch.backends.mkldnn.flags(enabled=all(p.ndim < 5 for p in stock.parameters())):
        halves = [step(model, inputs, autocast=True) for model in (fused, stock)]
    assert halves[0][0].dtype == halves[1][0].dtype
    ours, theirs = (errors((y.float(), grads), expected) for y, grads in halves)
    assert ours[0] < 2 * theirs[0] + 0.01 and ours[1] < 3 * theirs[1] + 0.1

    if stock._supports_gradient_checkpointing:
        fused.enable_gradient_checkpointing()
        assert_same(step(fused, inputs), expected)

    if inputs.get("sample", torch.empty(0)).ndim == 4:
        inputs["sample"] = inputs["sample"].contiguous(memory_format=torch.channels_last)
        got, expected = (
            step(nn.Module.to(model, memory_format=torch.channels_last), inputs)
            if all(p.ndim < 5 for p in model.parameters())
            else step(model, inputs)
            for model in (fused, stock)
        )
        assert_same(got, expected)
        assert got[0].stride() == expected[0].stride()


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [INTERPRETED], indirect=True)
@pytest.mark.parametrize("name", diffusion_models.MODELS)
def test_a_model_on_triton(name, kernels):
    stock, inputs = diffusion_models.tiny(name)
    got, expected = step(accelerate(copy.deepcopy(stock)), inputs), step(stock, inputs)
    assert_same(got, expected)
    assert got[0].stride() == expected[0].stride()
    assert kernels.calls["backward"] + kernels.calls["group_norm"] > 4


def test_the_library_does_not_import_diffusers():
    code = (
        "import sys, torch, normfuse, normfuse.tools.cli;"
        "normfuse.accelerate(torch.nn.GroupNorm(2, 4))(torch.ones(2, 4, 3));"
        "sys.exit('diffusers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def saved_tensors(model, x, *others):
    """How many tensors of x's size the model saves besides its arguments."""
    with SavedBytes([x, *others, *model.parameters()]) as saved:
        model(x, *others)
    return saved.total // x.nbytes


LAYOUTS = {
    "contiguous": lambda: torch.randn(2, 8, 6, 6),
    "channels last": lambda: torch.randn(2, 6, 6, 8).permute(0, 3, 1, 2),
    "channels last in 3d": lambda: torch.randn(2, 3, 4, 4, 8).movedim(-1, 1),
    "transposed tokens": lambda: torch.randn(2, 40, 8).transpose(1, 2),
    "a slice": lambda: torch.randn(2, 8, 6, 12)[..., ::2],
}


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_group_norm_and_silu_are_one_kernel(layout, inplace, calls):
    stock, fused = pair(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(inplace)))
    x = LAYOUTS[layout]().requires_grad_()
    assert_alike(stock, fused, x)
    assert calls["group_norm"] == 2 and fused(x).stride() == stock(x).stride()
    assert saved_tensors(fused, x) < saved_tensors(stock, x)


def test_a_group_norm_that_stock_refuses_raises_stocks_error():
    with pytest.raises(RuntimeError, match="Expected weight to be a vector"):
        accelerate(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))(torch.randn(2, 6, 4, 4))


class DitBlock(nn.Module):
    def __init__(self, affine=False):
        super().__init__()
        self.norm = nn.LayerNorm(16, elementwise_affine=affine)
        self.attention, self.modulation = nn.Linear(16, 16), nn.Linear(16, 48)

    def forward(self, x, condition):
        gate, scale, shift = self.modulation(condition).chunk(3, 1)
        x = x + gate.unsqueeze(1) * self.attention(x)
        y = self.norm(x) * (1 + scale[:, None]) + shift[:, None]
        return x * y


@pytest.mark.parametrize("affine", [False, True])
def test_a_gate_a_sum_and_an_adaptive_norm_are_one_kernel(affine, calls):
    (stock, fused), inputs = pair(DitBlock(affine)), (torch.randn(3, 50, 16), torch.randn(3, 16))
    assert_alike(stock, fused, *inputs)
    assert calls == {"forward": 1, "backward": 1}
    assert saved_tensors(fused, *inputs) == saved_tensors(stock, *inputs) - (not affine)
    (entry,) = [entry for entry in report(fused) if entry.kind == "adaptive_norm"]
    assert entry.applied != affine and ("weight of its own" in entry.reason) == affine


def test_protenixs_adaptive_norm(calls):
    class AdaptiveLayerNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.of_a, self.of_s = nn.LayerNorm(16, elementwise_affine=False), nn.LayerNorm(8)
            self.scale, self.shift = nn.Linear(8, 16), nn.Linear(8, 16, bias=False)

        def forward(self, a, s):
            a = self.of_a(a)
            s = self.of_s(s)
            return torch.sigmoid(self.scale(s)) * a + self.shift(s)

    stock, fused = pair(AdaptiveLayerNorm())
    inputs = torch.randn(3, 50, 16, requires_grad=True), torch.randn(3, 50, 8)
    assert_alike(stock, fused, *inputs)
    assert "adaptive_norm" in kinds(fused) and not verify(fused, *inputs).not_run
    assert saved_tensors(fused, *inputs) == saved_tensors(stock, *inputs) - 1


def test_layer_scale_joins_the_next_norm(calls):
    model = accelerate(tiny("dinov2", p=0.0))
    assert verify(model, torch.randn(2, 3, 32, 32)).gradient_error < 1e-4
    assert [each.input_scale_per for each in calls.named("scaled_add_norm")] == ["column"] * 2


def test_geglu_saves_its_projection_alone():
    from diffusers.models.attention import FeedForward

    (stock, fused), x = pair(FeedForward(16)), torch.randn(3, 50, 16, requires_grad=True)
    assert_alike(stock, fused, x)
    assert (saved_tensors(fused, x), saved_tensors(stock, x)) == (8, 16)


def test_convnext_in_bfloat16_fuses_its_channel_norms():
    stock = tiny("convnext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2).bfloat16()
    fused, x = accelerate(copy.deepcopy(stock)), torch.randn(2, 3, 32, 32).bfloat16()
    assert "channel_norm" in kinds(fused)
    assert_close(*(F.normalize(model(x)[0].float()) for model in (fused, stock)), atol=0.03, rtol=0)
