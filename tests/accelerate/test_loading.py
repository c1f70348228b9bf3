"""Models as they are really loaded: offloaded, emptied, adapted, quantised, and from diffusers."""

import copy
import subprocess
import sys
import warnings

import diffusers
import peft
import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_submodules
from architectures import tiny
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from test_transformers import applied, assert_alike, batch, step
from torch import nn
from torch.testing import assert_close

from normfuse import accelerate, report, restore, verify
from normfuse.tools.bench.memory import SavedBytes

pytestmark = pytest.mark.usefixtures("at_any_size")
either_order = pytest.mark.parametrize("early", [True, False], ids=["before", "after"])


@pytest.mark.parametrize(("kind", "activations"), [("llama", 0), ("gpt_neox", 2)])
def test_from_pretrained_with_offloading(kind, activations, tmp_path, calls):
    stock = tiny(kind).eval()
    stock.save_pretrained(tmp_path)
    places = {name: "disk" if name == "layers" else "cpu" for name, _ in stock.named_children()}
    model = transformers.AutoModel.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    assert model.layers[0].input_layernorm.weight.is_meta
    inputs = batch(stock)
    for change, norms in ((accelerate, 5), (restore, 0), (accelerate, 5)):
        calls.clear()
        assert_close(change(model)(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)
        assert calls["forward"] == norms and calls["activation"] == activations * bool(norms)
    assert sum(entry.applied for entry in report(model) if "norm" in entry.kind) == 5
    assert not applied(model, "residual")


def test_offloading_after_accelerate_and_taken_off_again(calls):
    from accelerate import cpu_offload

    stock = tiny("bert").eval()
    model, inputs = cpu_offload(accelerate(copy.deepcopy(stock)), "cpu"), batch(stock)
    assert_close(model(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)
    assert calls == {"forward": 5, "activation": 2}
    remove_hook_from_submodules(restore(model))
    model(**inputs)
    assert calls["forward"] == 5
    assert_close(accelerate(model)(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)
    assert calls["forward"] == 10


def emptied(model):
    """As ZeRO-3 does: every module has hooks, and a weight exists only while its module runs."""
    whole = {p: p.data for p in model.parameters()}

    def gather(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = whole[parameter]

    def release(module, _, output=None):
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.new_empty(0)
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda _: gather(module))

    for module in model.modules():
        module.register_forward_pre_hook(gather)
        module.register_forward_hook(release)
        release(module, None)
    return model


@either_order
@pytest.mark.parametrize(("kind", "activations"), [("llama", 0), ("bert", 2 * 3)])
def test_weights_that_exist_only_during_their_modules_call(kind, activations, early, calls):
    stock = tiny(kind, p=0.0)
    model, inputs = copy.deepcopy(stock), batch(stock)
    model = emptied(accelerate(model)) if early else accelerate(emptied(model))
    assert_alike(step(model, inputs), step(stock, inputs))
    assert calls["forward"] == calls["backward"] == 5 and calls["activation"] == activations


@either_order
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_every_kind_runs_under_lora(kind, checkpointed, early, calls):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    base = tiny(kind)
    stock, inputs = adapted(copy.deepcopy(base)), batch(base)
    fused = adapted(accelerate(base)) if early else accelerate(adapted(base))
    for model in (fused, stock) if checkpointed else ():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            model.gradient_checkpointing_enable()
    assert_alike(step(fused, inputs), step(stock, inputs))
    assert calls["forward"] == 5 + 4 * checkpointed
    assert len(applied(fused, "residual")) >= 2 and verify(fused, **inputs).not_run == ()


def hidden_tensors_saved(module, x):
    with SavedBytes(module.parameters()) as saved:
        module(x)
    return round(saved.total / (len(x) * 512 * 4))


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU])
def test_an_mlp_under_lora_saves_one_hidden_tensor(activation):
    mlp = nn.Sequential(nn.Linear(8, 512), activation(), nn.Dropout(1e-12), nn.Linear(512, 8))
    config = peft.LoraConfig(r=2, target_modules=["3"], init_lora_weights=False)
    model, x = peft.inject_adapter_in_model(config, mlp), torch.randn(64, 8, requires_grad=True)
    assert [hidden_tensors_saved(f(model), x) for f in (restore, accelerate)] == [3, 1]
    assert verify(model, x).not_run == ()


@pytest.mark.parametrize(("p", "counts"), [(0.0, [2, 1]), (0.1, [3, 2])])
@pytest.mark.parametrize("activation", ["gelu", "gelu-approximate"])
def test_diffusers_feed_forward(activation, p, counts):
    model, x = FeedForward(8, mult=64, dropout=p, activation_fn=activation), torch.randn(64, 8)
    assert [hidden_tensors_saved(f(model), x) for f in (restore, accelerate)] == counts
    assert verify(model, x).not_run == ()


@pytest.mark.parametrize("cross", [None, 16])
def test_diffusers_block_has_branches_between_its_additions_and_norms(cross):
    model = BasicTransformerBlock(16, 2, 8, cross_attention_dim=cross)
    x = torch.randn(2, 5, 16, requires_grad=True)
    assert applied(accelerate(model), "residual") == [""]
    assert verify(model, x, encoder_hidden_states=x).not_run == ()


@pytest.mark.filterwarnings("error")
def test_the_report_on_a_vae():
    vae = diffusers.AutoencoderKL(block_out_channels=(32,))
    text = " ".join(str(report(accelerate(vae))).split())
    assert "group_norm 27 0 a SiLU" in text and text.count("attention code of its own") == 1
    assert "Nothing to fuse" in str(report(nn.Linear(2, 2)))


def test_a_first_step_in_a_fresh_process_at_the_shipped_sizes():
    script = """
import copy, torch, normfuse
from architectures import tiny
from normfuse.accelerate.marks import mark_of
ran = set()
for kind in ("llama", "bert"):
    stock, tokens = tiny(kind), torch.randint(3, 60, (128, 64))
    grads = []
    for model in (normfuse.accelerate(copy.deepcopy(stock)), stock):
        model.gradient_checkpointing_enable()
        model(tokens)[0].sin().sum().backward()
        grads.append(model.get_input_embeddings().weight.grad)
        ran |= {f.kind for m in model.modules() for f in mark_of(m).findings if f.is_fused}
    assert (grads[0] - grads[1]).norm() < 1e-4 * grads[1].norm()
assert ran >= {"residual", "mlp", "attention"}, ran
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)
