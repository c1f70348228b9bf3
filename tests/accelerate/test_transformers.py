"""`accelerate` on small random models of transformers, against the stock ones."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from architectures import tiny
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForMaskedLM
from transformers.models.bert import modeling_bert
from transformers.models.llama import modeling_llama

from normfuse import accelerate, report, restore, verify
from normfuse.accelerate.attention import Packing
from normfuse.accelerate.integrations import layer_probe
from normfuse.accelerate.probe.running import distance
from normfuse.accelerate.rules import registry
from normfuse.compat import apex

pytestmark = [
    pytest.mark.usefixtures("at_any_size"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
]

ENCODERS = (
    "bert roberta xlm-roberta electra camembert ernie data2vec-text distilbert albert mpnet "
    "deberta deberta-v2 mobilebert modernbert roformer megatron-bert convbert esm"
).split()
MASKS = {
    "right": ["111111", "111000", "100000"],
    "left": ["111111", "000111", "011111"],
    "scattered": ["101101", "010010", "111111"],
    "an empty row": ["111100", "000000", "111111"],
    "long": ["1" * 60, "1" * 30 + "0" * 30, "0" * 20 + "1" * 40],
}


def batch(model, mask="right"):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    real = torch.tensor([list(map(int, row)) for row in MASKS[mask]])
    inputs = {"input_ids": torch.randint(3, 60, real.shape), "attention_mask": real}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 60, (3, 4))
    return inputs


def step(model, inputs, kept=1):
    """The first output where `kept` is 1, and all gradients of a loss on that."""
    y = model(**inputs)[0] * kept
    model.zero_grad()
    (y * torch.linspace(-1, 1, y.numel()).view(y.shape).sin()).sum().backward()
    return {"y": y, **{n: p.grad for n, p in model.named_parameters() if p.grad is not None}}


def assert_alike(got, expected):
    assert got.keys() == expected.keys() and len(expected) > 1
    scale = max(float(t.detach().abs().max()) for t in expected.values())
    assert_close(got["y"], expected["y"], rtol=1e-4, atol=2e-5)
    assert_close(got, expected, rtol=1e-3, atol=2e-5 * scale)


def applied(model, kind):
    return [entry.name for entry in report(model) if entry.applied and entry.kind == kind]


@pytest.fixture
def packed(monkeypatch):
    """The number of tokens in each call of packed attention."""
    counts, attend = [], Packing.attend
    monkeypatch.setattr(Packing, "attend", lambda *a: counts.append(a[2].shape[2]) or attend(*a))
    return counts


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("kind", ENCODERS)
def test_unpad_on_any_encoder(kind):
    stock = tiny(kind)
    fused, inputs = accelerate(copy.deepcopy(stock), unpad=True), batch(stock)
    real = inputs["attention_mask"][..., None]
    assert_alike(step(fused, inputs, real), step(stock, inputs, real))


def test_convnext_and_mamba_2(calls):
    sizes = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4}
    for stock, kind, count, norms in (
        (tiny("convnext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2), "channel_norm", 2, 5),
        (tiny("mamba2", **sizes), "gated_norm", 2, 5),
    ):
        calls.clear()
        fused, inputs = accelerate(copy.deepcopy(stock)), batch(stock)
        assert_alike(step(fused, inputs), step(stock, inputs))
        assert len(applied(fused, kind)) == count and calls["forward"] == norms


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("use", ["encoder", "decoder", "cross"])
def test_bert(implementation, use, calls):
    settings = {"is_decoder": use != "encoder", "add_cross_attention": use == "cross"}
    stock = tiny("bert", attn_implementation=implementation, **settings)
    fused, inputs = accelerate(copy.deepcopy(stock)), batch(stock)
    if use == "cross":
        inputs["encoder_hidden_states"] = torch.randn(3, 6, 32)
        inputs["encoder_attention_mask"] = inputs["attention_mask"].flip(0)
    assert_alike(step(fused, inputs), step(stock, inputs))
    attentions = 4 if use == "cross" else 2
    assert len(applied(fused, "residual")) == attentions + 2 + 1  # with the embeddings
    assert calls["backward"] == attentions + 2 + 1
    # Forward, again for backward, and backward. No product recomputes the embeddings' dropout.
    assert calls["activation"] == 3 * (attentions + 2) + 2


def test_eager_attention_runs_on_sdpa_unless_its_weights_are_wanted(monkeypatch):
    stock = tiny("bert", attn_implementation="eager").eval()
    fused, inputs = accelerate(copy.deepcopy(stock)), batch(stock)
    seen, sdpa = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **kwargs: seen.append(1) or sdpa(*args, **kwargs),
    )
    for wanted, count in ((False, 2), (True, 0), (False, 2)):
        seen.clear()
        got, expected = (each(**inputs, output_attentions=wanted) for each in (fused, stock))
        assert_close(dict(got), dict(expected))
        assert len(seen) == count and len(got.attentions or ()) == 2 - count


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("mask", MASKS)
def test_unpad(implementation, mask, packed):
    stock = tiny("bert", attn_implementation=implementation)
    fused, inputs = accelerate(copy.deepcopy(stock), unpad=True), batch(stock, mask)
    real = inputs["attention_mask"]
    packed.clear()
    assert_alike(step(fused, inputs), step(stock, inputs, real[..., None]))
    assert packed == [real.sum()] * 2
    states = fused(**inputs, output_hidden_states=True).hidden_states
    assert [state.shape[:2] for state in states] == [real.shape] * 3
    assert verify(fused, **inputs).output_error < 1e-5


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "electra", "distilbert", "ernie"])
def test_unpad_reaches_berts_family(kind, packed):
    model = accelerate(tiny(kind), unpad=True)
    packed.clear()
    model(**batch(model))
    assert packed == [10, 10]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("mask", ["left", "scattered", "long"])
def test_unpad_with_rotary_tables_and_a_sliding_window(implementation, mask):
    stock = tiny("modernbert", attn_implementation=implementation, local_attention=4)
    fused, inputs = accelerate(copy.deepcopy(stock), unpad=True), batch(stock, mask)
    real = inputs["attention_mask"]
    assert len(applied(fused, "unpad")) == 2
    with FlopCounterMode(display=False) as ours:
        got = step(fused, inputs)
    with FlopCounterMode(display=False) as theirs:
        assert_alike(got, step(stock, inputs, real[..., None]))
    assert ours.get_total_flops() < 0.9 * theirs.get_total_flops()
    assert verify(fused, **inputs).output_error < 1e-5


def test_unpad_gives_the_same_zeros_where_it_cannot_skip(packed):
    model = accelerate(tiny("bert").eval(), unpad=True)
    inputs = batch(model)
    expected = model(**inputs)[0]
    assert_close(torch.compile(model, backend="eager")(**inputs)[0], expected)
    shapes = []
    model.encoder.layer[1].output.register_forward_hook(lambda m, a, y: shapes.append(y.shape))
    assert_close(model(**inputs)[0], expected)
    assert shapes == [(3, 6, 32)]


def test_unpad_leaves_decoders_and_other_masks_alone(packed):
    decoder = accelerate(tiny("bert", is_decoder=True), unpad=True)
    assert "unpad" not in {entry.kind for entry in report(decoder)}
    stock = tiny("bert")
    inputs = batch(stock) | {"attention_mask": torch.ones(3, 1, 6, 6, dtype=torch.bool).tril()}
    fused = accelerate(copy.deepcopy(stock), unpad=True)
    packed.clear()
    assert_alike(step(fused, inputs), step(stock, inputs))
    assert not packed


def test_unpad_under_modes_transforms_and_second_derivatives():
    stock = tiny("bert")
    fused, inputs = accelerate(copy.deepcopy(stock), unpad=True), batch(stock)
    name, seconds = "encoder.layer.0.intermediate.dense.weight", []
    expected = step(stock, inputs, real := inputs["attention_mask"][..., None])
    with torch.inference_mode():
        assert_close(fused(**inputs)[0], expected["y"], rtol=1e-4, atol=2e-5)
    with FlopCounterMode(display=False):
        assert_alike(step(fused, inputs), expected)
    with torch.autocast("cpu"):
        assert verify(fused, **inputs).gradients == 39
    for model in (fused, stock):
        weight = model.get_parameter(name)
        loss = (model(**inputs)[0] * real).sin().sum()
        (first,) = torch.autograd.grad(loss, weight, create_graph=True)
        seconds += torch.autograd.grad(first.square().sum(), weight)
    assert_close(*seconds, rtol=1e-3, atol=1e-2)


def test_other_internals_are_skipped_with_a_reason(monkeypatch):
    def scaled(module, query, key, value, attention_mask, scaling=None, dropout=0.0, **kwargs):
        return standard(module, query, key, value, attention_mask, 2 * scaling, dropout)

    standard = modeling_bert.eager_attention_forward
    monkeypatch.setattr(modeling_bert, "eager_attention_forward", scaled)
    stock = tiny("bert", attn_implementation="eager")
    fused, inputs = accelerate(copy.deepcopy(stock), unpad=True), batch(stock)
    reasons = {entry.reason for entry in report(fused) if entry.kind in ("attention", "unpad")}
    assert reasons == {"its eager attention is not the standard one"}
    assert_alike(step(fused, inputs), step(stock, inputs))


@pytest.mark.parametrize("p", [0.0, 1e-12])
def test_a_query_that_sees_no_key_has_stocks_gradient(p):
    stock = tiny("opt", transformers.AutoModelForCausalLM, p, "eager")
    inputs = batch(stock, "left")
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    fused = accelerate(copy.deepcopy(stock))
    assert "model.decoder.layers.0" in applied(fused, "attention")
    assert_alike(step(fused, inputs), step(stock, inputs))


@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize("mask", ["right", "long"])
def test_eager_attention_keeps_its_second_derivative(unpad, mask):
    stock = tiny("bert", p=0.0, attn_implementation="eager")
    fused, inputs, seconds = accelerate(copy.deepcopy(stock), unpad=unpad), batch(stock, mask), []
    for model in (fused, stock):
        weights = [p for name, p in model.named_parameters() if "self" in name and p.ndim == 2]
        loss = (model(**inputs)[0] * inputs["attention_mask"][..., None]).sin().mean()
        firsts = torch.autograd.grad(loss, weights, create_graph=True)
        seconds.append(torch.autograd.grad(sum(g.square().sum() for g in firsts), weights))
    assert max(map(distance, *seconds)) < 1e-4
    assert not verify(fused, **inputs).not_run


def test_another_default_dtype(monkeypatch):
    monkeypatch.setattr(layer_probe, "_verdicts", {})
    monkeypatch.setattr(registry._eager, "_verdicts", {})
    torch.set_default_dtype(torch.bfloat16)
    try:
        model = accelerate(tiny("bert", attn_implementation="eager"), unpad=True)
        assert all(entry.applied for entry in report(model))
        assert not verify(model, **batch(model)).not_run
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_helper_replaced_later_is_followed(monkeypatch):
    stock = tiny("llama")
    fused, inputs = accelerate(copy.deepcopy(stock)), batch(stock)
    before = fused(**inputs)[0]
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, -k))
    assert_alike(got := step(fused, inputs), step(stock, inputs))
    assert distance(got["y"], before) > 0.01


@pytest.mark.parametrize("size", [2, 3])
def test_chunking_switched_on_after_unpad(size):
    stock = tiny("bert")
    fused, inputs = accelerate(copy.deepcopy(stock), unpad=True), batch(stock)
    fused(**inputs)
    for layer in (*fused.encoder.layer, *stock.encoder.layer):
        layer.chunk_size_feed_forward = size
    assert_alike(step(fused, inputs), step(stock, inputs, inputs["attention_mask"][..., None]))


def test_unpad_declines_a_layer_that_mixes_tokens_in_training_alone():
    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True) if self.training else x

    stock = tiny("bert")
    stock.encoder.layer[0].output.dropout = Mixing()
    fused, inputs = accelerate(copy.deepcopy(stock).eval(), unpad=True).train(), batch(stock)
    real = inputs["attention_mask"][..., None]
    assert_alike(step(fused, inputs, real), step(stock, inputs, real))


def test_replicas_share_their_layers_verdicts(monkeypatch, packed):
    def replica(module):  # as DataParallel makes one at each step
        twin = module._replicate_for_data_parallel()
        twin._modules.update({name: replica(child) for name, child in module.named_children()})
        vars(twin).update({name: p * 1 for name, p in module.named_parameters(recurse=False)})
        return twin

    model = accelerate(tiny("bert"), unpad=True)
    monkeypatch.setattr(layer_probe, "_probe", None)
    packed.clear()
    inputs = batch(model)
    assert_close(replica(model)(**inputs)[0], model(**inputs)[0])
    assert packed == [10] * 4


def test_bert_on_apexs_norms(calls):
    stock = tiny("bert")
    for module in list(stock.modules()):
        if hasattr(module, "LayerNorm"):
            module.LayerNorm = apex.FusedLayerNorm(32)
    fused, inputs = accelerate(copy.deepcopy(stock)), batch(stock)
    assert_alike(step(fused, inputs), step(stock, inputs))
    assert len(applied(fused, "residual")) == len(applied(fused, "layer_norm")) == 5
    assert not verify(fused, **inputs).not_run


def test_a_counter_around_a_checkpointed_forward():
    stock = tiny("bert")
    fused, inputs, grads = accelerate(copy.deepcopy(stock)), batch(stock), []
    for model in (fused, stock):
        model.gradient_checkpointing_enable()
        with FlopCounterMode(display=False):
            y = model(**inputs)[0]
        y.sin().sum().backward()
        grads.append(model.embeddings.word_embeddings.weight.grad)
    assert distance(*grads) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bart", "vit"])
def test_an_addition_inside_a_layer_is_fused_with_the_next_norm(kind):
    model = accelerate(tiny(kind))
    assert len(applied(model, "residual")) >= 2
    assert not verify(model, **batch(model)).not_run


@pytest.mark.parametrize("before", [False, True])
def test_the_report_follows_a_layers_settings(before):
    model = accelerate(tiny("opt", do_layer_norm_before=before))
    assert len(applied(model, "residual")) == (0 if before else 2)
    assert not verify(model, **batch(model)).not_run


def test_the_report_on_llama():
    text = " ".join(str(report(accelerate(tiny("llama", p=0.0)))).split())
    assert "11 of 13 fused" in text and "rms_norm 5 0" in text and "rotary 2 0" in text
    assert "attention 2 layers.*.self_attn it runs SDPA" in text and "unpad" not in text


# ---- What a swap must not disturb


@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_before_and_after(lora_first, unpad, calls):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    base = tiny("bert")
    stock, inputs = with_lora(copy.deepcopy(base)), batch(base)
    fused = with_lora(base if lora_first else accelerate(base, unpad=unpad))
    fused = accelerate(fused, unpad=unpad) if lora_first else fused
    real = inputs["attention_mask"][..., None]
    assert_alike(step(fused, inputs, real), step(stock, inputs, real))
    assert calls["forward"] == 5
    merged = (each.merge_and_unload()(**inputs)[0] * real for each in (fused, stock))
    assert_close(*merged, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("unpad", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant, unpad, calls):
    model = accelerate(tiny("bert", p=0.2), unpad=unpad)
    inputs, results = batch(model), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(step(model, inputs))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(*results)
    assert calls["forward"] == 5 + 5 + 4


def test_a_saved_model_loads_without_normfuse(tmp_path):
    model = accelerate(tiny("bert", AutoModelForMaskedLM).eval(), unpad=True)
    model.save_pretrained(tmp_path)
    script = (
        "import sys, torch, transformers; sys.modules['normfuse'] = None\n"
        "model = transformers.AutoModelForMaskedLM.from_pretrained(sys.argv[1])\n"
        "torch.save(model(torch.arange(9)[None])[0], sys.argv[1] + '/y.pt')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_close(model(torch.arange(9)[None])[0], torch.load(tmp_path / "y.pt"))
    assert model.config.architectures == ["BertForMaskedLM"]


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_compile_has_no_new_graph_break(kind):
    stock = tiny(kind).eval()
    fused, inputs = accelerate(copy.deepcopy(stock)), batch(stock)
    torch.compiler.reset()
    got = torch.compile(fused, fullgraph=True, backend="aot_eager")(**inputs)[0]
    assert_close(got, stock(**inputs)[0])


def test_weight_decay_groups_initialisation_and_generation():
    stock = tiny("llama", transformers.AutoModelForCausalLM).eval()
    fused = accelerate(copy.deepcopy(stock))
    groups = transformers.Trainer.get_decay_parameter_names
    assert groups(None, fused) == groups(None, stock)
    prompt = torch.arange(3, 9)[None]
    assert torch.equal(*(each.generate(prompt, max_new_tokens=12) for each in (fused, stock)))
    assert fused.model.norm.variance_epsilon == stock.model.norm.variance_epsilon
    fused._init_weights(norm := accelerate(type(stock.model.norm)(8).to_empty(device="cpu")))
    assert norm.weight.eq(1).all()
    assert list(map(type, restore(fused).modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_a_fine_tune_follows_the_stock_loss_curve(p, calls):
    stock = tiny("bert", AutoModelForMaskedLM, p)
    tokens = (torch.randint(60, (32, 1)) + torch.arange(12)) % 60 + 3
    real = torch.arange(12) < torch.randint(6, 13, (32, 1))
    hidden = real & (torch.rand(32, 12) < 0.3)
    inputs = {"input_ids": tokens.masked_fill(hidden, 1), "attention_mask": real}
    curves = []
    for model in (accelerate(copy.deepcopy(stock), unpad=True), stock):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
        for _ in range(60):
            losses.append(model(**inputs, labels=tokens.masked_fill(~hidden, -100)).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach().view(-1, 10).mean(1))
    assert_close(*curves, rtol=0.05 if p else 1e-3, atol=0)
    assert curves[0][-1] < 0.6 * curves[0][0] and calls["backward"] == 60 * 6
