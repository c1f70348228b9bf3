"""Real weights and real sentences."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from normfuse import accelerate, report, verify

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("at_any_size")]

SENTENCES = [
    "translate English to German: The tide was out, and the boats lay in the mud.",
    "Hello",
]


def inputs_for(name):
    if "vit" in name:
        return {"pixel_values": torch.rand(1, 3, 224, 224)}
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    return inputs | ({"decoder_input_ids": inputs["input_ids"]} if "t5" in name else {})


@pytest.mark.parametrize(
    ("name", "norms", "kinds"),
    [
        pytest.param(  # MiniLM is a smaller BERT
            "google-bert/bert-base-uncased",
            25,
            {"layer_norm", "residual", "attention", "mlp"},
            marks=pytest.mark.slow,
        ),
        ("sentence-transformers/all-MiniLM-L6-v2", 13, {"residual", "mlp", "unpad"}),
        ("distilbert/distilgpt2", 13, {"layer_norm", "attention", "mlp"}),
        ("google-t5/t5-small", 32, {"rms_norm"}),
        ("google/vit-base-patch16-224", 25, {"layer_norm", "mlp"}),
    ],
)
def test_outputs_and_gradients(name, norms, kinds, calls):
    model = accelerate(AutoModel.from_pretrained(name), unpad="unpad" in kinds)
    assert kinds <= {entry.kind for entry in report(model) if entry.applied}
    result = verify(model, **inputs_for(name))
    assert result.output_error < 1e-5 and result.gradient_error < 2e-4
    # A model with dropout runs twice.
    assert calls["forward"] == calls["backward"] == norms * (1 if "vit" in name else 2)


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("distilbert/distilgpt2", AutoModelForCausalLM),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM),
    ],
)
def test_greedy_decoding_gives_the_same_tokens(name, auto, calls):
    stock, prompt = auto.from_pretrained(name), inputs_for(name)["input_ids"][:1]
    models = (accelerate(copy.deepcopy(stock)), stock)
    assert_close(*(model.generate(prompt, max_new_tokens=16, do_sample=False) for model in models))
    assert calls["forward"] > 100
