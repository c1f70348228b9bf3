"""Many architectures of transformers against stock, in each way in which they are trained."""

import copy
import functools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from architectures import configuration, tiny
from conftest import INTERPRETED
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from normfuse import accelerate, report, verify
from normfuse.accelerate.probe.running import distance, noise

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::FutureWarning")

QUICK = "bert roberta modernbert llama qwen3 gemma2 mixtral gpt2 opt gpt_neox t5 bart vit".split()
SLOW = """
afmoe albert apertus apertus1p5_text arcee aria_text beam beit bert-generation big_bird
bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom camembert clip_vision_model codegen
cohere cohere2 cohere2_moe convbert cpmant ctrl cwm data2vec-text data2vec-vision deberta-v2
deepseek_v4 deit dinov2 dinov2_with_registers distilbert doge electra ergo ernie ernie4_5
ernie4_5_moe esm eurobert exaone exaone4 exaone_moe falcon falcon_mamba flaubert flex_olmo flint
fnet gemma gemma3_text gemma4_unified_text glm glm4 glm4_moe gpt-sw3 gpt_bigcode gpt_neox_japanese
gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared gte helium hrm_text
hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax ijepa inkling2_loop_text inkling2_text
inkling_text internlm3 iquestcoder jais2 jetmoe jina_embeddings_v3 kolibri1 laguna lara_mini
layoutlm led lfm2 lfm3 llama4_text longt5 m2m_100 mamba marian mbart megatron-bert mellum
mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral
modernbert-decoder moshi mpnet mpt mra mt5 mvp nanochat nemotron nllb-moe nomic_bert nystromformer
olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt param2moe pegasus pegasus_x persimmon phi phi3 plbart
prophetnet qwen2 qwen2_moe qwen3_moe rembert roberta-prelayernorm roformer rwkv sarvam_moe seed_oss
siglip_vision_model smollm3 solar_open squeezebert stablelm starcoder2 switch_transformers tapas
ultrabert umt5 vaultgemma vit_msn xglm xlm xlm-roberta xlm-roberta-xl xlnet yoso
""".split()


def inputs_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    real = torch.arange(8) >= torch.tensor([[0], [3], [5]])  # left padding
    inputs = {"input_ids": torch.randint(3, 60, real.shape), "attention_mask": real.long()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 60, real.shape)
    return inputs


def step(model, inputs, autocast=False):
    """The output and all gradients. In a shifted loss, the last padding predicts a real token."""
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        y = model(**inputs)[0]
    logits = y.float().flatten(1, -2) @ noise(y.shape[-1], 64) / 4
    labels = torch.arange(logits[..., 0].numel()).view(logits.shape[:2]) % 64
    if "input_ids" in inputs and logits.shape[:2] == inputs["input_ids"].shape:
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).backward()
    return y.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def errors(got, expected):
    """Of the output, and of the worst gradient. A tiny gradient is judged by the largest."""
    assert got[1].keys() == expected[1].keys() and len(got[1]) > 5
    floor = max(grad.norm() for grad in expected[1].values()) / 30
    each = [(got[1][n] - grad).norm() / grad.norm().clamp(floor) for n, grad in expected[1].items()]
    return distance(got[0], expected[0]), float(torch.stack(each).max())


def assert_same(got, expected):
    output, gradient = errors(got, expected)
    assert output < 2e-5 and gradient < 5e-4


def is_as_close_under_autocast(stock, fused, inputs):
    """Both are judged by how far they are from float32."""
    expected = step(stock, inputs)
    halves = [step(model, inputs, autocast=True) for model in (fused, stock)]
    assert halves[0][0].dtype == halves[1][0].dtype
    ours, theirs = (errors((y.float(), grads), expected) for y, grads in halves)
    return ours[0] < 2 * theirs[0] + 0.01 and ours[1] < 3 * theirs[1] + 0.1


def checkpointed_step(model, inputs):
    """Also how often the layers ran: once for the forward, and once to be recomputed."""
    model.gradient_checkpointing_enable()
    runs = []

    def counted(checkpoint, function, *args, **kwargs):
        return checkpoint(lambda *a, **k: runs.append(1) or function(*a, **k), *args, **kwargs)

    for module in model.modules():
        if checkpoint := vars(module).get("_gradient_checkpointing_func"):
            module._gradient_checkpointing_func = functools.partial(counted, checkpoint)
    return step(model, inputs), len(runs)


@pytest.mark.parametrize("attention", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize(
    "kind", [*QUICK, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)]
)
def test_an_architecture(kind, attention, calls, at_any_size):
    stock = tiny(kind, attn_implementation=attention)
    fused, inputs = accelerate(copy.deepcopy(stock)), inputs_for(stock)
    expected = step(stock, inputs)
    assert_same(step(fused, inputs), expected)
    norms = sum(entry.applied and entry.kind.endswith("_norm") for entry in report(fused))
    assert calls["backward"] >= max(2, norms // 2)

    # A rounding can change a router's choice, in stock too. So experts get a second input.
    has_experts = any("expert" in name for name, _ in stock.named_parameters())
    assert is_as_close_under_autocast(stock, fused, inputs) or (
        has_experts and is_as_close_under_autocast(stock, fused, inputs_for(stock))
    )

    if stock.supports_gradient_checkpointing:
        (got, ours), (expected, theirs) = (checkpointed_step(m, inputs) for m in (fused, stock))
        assert_same(got, expected)
        layers = any(isinstance(each, GradientCheckpointingLayer) for each in stock.modules())
        assert ours == theirs and (ours >= 4 or not layers)


@pytest.mark.parametrize("kind", QUICK)
def test_an_architecture_at_the_shipped_sizes(kind, calls):
    """One model meets a batch on each side of the limits, and between them."""
    stock = tiny(kind)
    fused, inputs = accelerate(copy.deepcopy(stock)), inputs_for(stock)
    for copies in (1, 16, 192, 1):
        batch = {name: torch.cat([x] * copies) for name, x in inputs.items()}
        calls.clear()
        assert_same(step(fused, batch), step(stock, batch))
        assert copies < 192 or (calls["backward"] >= 4 and calls.remade >= 2)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [INTERPRETED], indirect=True)
@pytest.mark.parametrize("kind", [*QUICK, *SLOW])
def test_an_architecture_on_triton(kind, kernels, at_any_size):
    stock = tiny(kind)
    fused, inputs = accelerate(copy.deepcopy(stock)), inputs_for(stock)
    assert_same(step(fused, inputs), step(stock, inputs))
    assert kernels.calls["backward"] >= 2


def small(kind, auto=AutoModel):
    """The model and its inputs, if stock can run it at a small size."""
    try:
        if (config := configuration(kind, 0.0)).sub_configs or config.is_encoder_decoder:
            return None
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > 30e6:
                return None
        model, inputs = tiny(kind, auto, p=0.0), {"input_ids": torch.randint(3, 60, (3, 9))}
        inputs |= {} if auto is AutoModel else {"labels": inputs["input_ids"]}
        model.eval()(**inputs)[0].sum().backward()
    except Exception:
        return None
    return model, inputs


@pytest.mark.slow
def test_the_share_of_decoders_with_each_fusion():
    """The counts of docs/fusions.md. A kind counts where `verify` saw its kernel run."""
    counts = {"dense": Counter(), "experts": Counter()}
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if (built := small(kind)) and getattr(built[0].config, "is_decoder", True):
            model, inputs = built
            missed = verify(accelerate(model), **inputs).not_run
            ran = {e.kind for e in report(model) if e.applied and (e.name, e.kind) not in missed}
            experts = any("expert" in name for name, _ in model.named_parameters())
            counts["experts" if experts else "dense"].update(["types", *ran])
            print(kind, "lacks", *sorted({"mlp", "residual", "rotary"} - ran))
    print(counts)
    total = counts["dense"] + counts["experts"]
    shares = [total[kind] / total["types"] for kind in ("mlp", "residual", "rotary")]
    assert total["types"] >= 111 and shares[0] >= 0.8 and min(shares) >= 0.78
    for family, fewest in {"dense": (58, 55, 55), "experts": (36, 32, 36)}.items():
        found = [counts[family][kind] for kind in ("mlp", "residual", "rotary")]
        assert all(a >= b for a, b in zip(found, fewest, strict=True)), (family, found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("auto", "kinds"),
    [
        (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        (AutoModelForMaskedLM, MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    ],
    ids=["causal", "masked"],
)
def test_the_share_of_types_whose_loss_fuses(auto, kinds, calls, at_any_size):
    """The counts of docs/fusions.md. Every loss and gradient is stock's, with or without logits."""

    def trained(model, inputs):
        torch.manual_seed(0)
        (output := model.train()(**inputs)).loss.backward()
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        return (output.loss.detach(), gradients), output.logits is None

    counts = Counter()
    for kind, (stock, inputs) in ((k, built) for k in kinds if (built := small(k, auto))):
        stock.zero_grad()
        twins = [accelerate(copy.deepcopy(stock), logits=logits) for logits in (True, False)]
        expected, _ = trained(stock, inputs)
        calls.clear()
        for twin in twins:
            got, has_none = trained(twin, inputs)
            assert_same(got, expected)
        counts.update(types=1, fused=bool(calls["cross_entropy"]), without_logits=has_none)
        print(kind, bool(calls["cross_entropy"]), has_none)
    print(counts)
    assert counts["types"] > 30 and counts["fused"] >= 0.85 * counts["types"]
