"""Real weights and real sentences."""

import argparse
import copy
import decimal
import difflib
import inspect

import peft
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


def losses(model, tokens, rate, autocast):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, curve = torch.optim.AdamW(trained, lr=rate), []
    for batch in tokens:
        with torch.autocast("cpu", enabled=autocast):
            loss = model.train()(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_fine_tuning_gives_stocks_loss_curve(autocast, lora, checkpointing, monkeypatch, calls):
    monkeypatch.undo()  # at the shipped sizes
    name = "HuggingFaceTB/SmolLM2-135M"
    text = inspect.getdoc(argparse) + inspect.getdoc(decimal) + inspect.getdoc(difflib.Differ)
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    tokens = tokens[: 10 * 64].view(10, 2, 32).repeat(2, 1, 1)
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if lora:
        stock = peft.get_peft_model(stock, peft.LoraConfig(r=8, target_modules="all-linear"))
    if checkpointing:
        stock.gradient_checkpointing_enable()
    fused = accelerate(copy.deepcopy(stock))
    rate = 3e-4 if lora else 2e-5
    got, expected = (losses(model, tokens, rate, autocast) for model in (fused, stock))
    print(f"{expected[0]:.3f} to {expected[-1]:.3f}; differs by {(got - expected).abs().max():.1e}")
    assert_close(got, expected, rtol=0, atol=0.1 if autocast else 1e-3)
    assert expected[10:].mean() < expected[:10].mean() - 0.1
    assert min(calls["glu"], calls["rotary"], calls["backward"]) >= 2 * 30 * len(tokens)
