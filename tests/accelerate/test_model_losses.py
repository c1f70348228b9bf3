"""The loss of a whole model: stock's values, at a lower peak, with or without the logits."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import tiny
from test_blocks import pair
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from normfuse import accelerate, report, verify
from normfuse.tools.bench.memory import peak_bytes

CLASSES, TOKENS = 2048, (4, 32)  # large enough for the shipped sizes
LOGITS = 4 * CLASSES * TOKENS[0] * TOKENS[1]


def causal(kind="llama", auto=AutoModelForCausalLM, **settings):
    return tiny(kind, auto, p=0.0, vocab_size=CLASSES, num_hidden_layers=1, **settings)


@pytest.fixture
def batch():
    tokens = torch.randint(3, CLASSES, TOKENS)
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(TOKENS) < 0.3, -100)}


def step(model, batch, factor=1.0, **more):
    model.zero_grad()
    loss = model(**batch, **more)[0]
    loss *= factor  # as Trainer does
    loss.backward()
    return {"loss": loss, **{n: p.grad for n, p in model.named_parameters() if p.requires_grad}}


def assert_stocks(stock, fused, batch, tolerance=2e-4, **more):
    got, expected = step(fused, batch, **more), step(stock, batch, **more)
    floor = max(t.norm() for name, t in expected.items() if name != "loss" and t is not None) / 100
    for name, value in expected.items():
        assert (got[name] is None) == (value is None), name
        if value is not None:
            assert got[name].dtype == value.dtype
            assert (got[name] - value).norm() <= tolerance * max(value.norm(), floor), name


def rows(model):
    return {e.kind: e.reason or e.applied for e in report(model) if "lo" in e.kind}


# ---- transformers

KINDS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 0.5},  # the logits are well past it
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},
    "phi": {},  # its head has a bias
    "mixtral": {"output_router_logits": True},
    "gpt2": {},
}


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_causal_model(kind, logits, batch, calls):
    stock = causal(kind, **KINDS[kind])
    fused = accelerate(copy.deepcopy(stock), logits=logits)
    assert_stocks(stock, fused, batch, factor=3.0)
    assert calls["cross_entropy"] >= 2 and set(rows(fused).values()) == {True}
    got, expected = (model(**batch).logits for model in (fused, stock))
    assert_close(got, expected if logits else None, rtol=1e-3, atol=1e-4)
    assert_close(fused.eval()(**batch).logits, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "cohere"])
def test_a_step_holds_the_logits_once_or_not_at_all(kind, logits):
    stock, tokens = (
        causal(kind, max_position_embeddings=512, **KINDS[kind]),
        torch.randint(9, (32, 64)),
    )
    fused, size = accelerate(copy.deepcopy(stock), logits=logits), 4 * CLASSES * tokens.numel()
    theirs, ours = (
        peak_bytes(lambda m=m: m(tokens, labels=tokens).loss.backward(), tokens.device) / size
        for m in (stock, fused)
    )
    layers = peak_bytes(lambda: fused.model(tokens)[0].sum().backward(), tokens.device) / size
    assert theirs > 3 and ours - layers < (1.1 if logits else 0.5)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("held", ["logits", "view", "hook", "gradient", "second loss", "twice"])
def test_logits_that_someone_still_has(kind, held, batch):
    def run(model):
        model.zero_grad()
        output, seen = model(**batch), []
        loss, logits = output.loss, output.logits
        del output
        if held == "hook":
            logits.register_hook(lambda gradient: seen.append(gradient.clone()))
        elif held == "gradient":
            seen += torch.autograd.grad(loss, logits, retain_graph=True)
        elif held == "second loss":
            loss = loss + logits.mean()
        elif held == "twice":
            loss.backward(retain_graph=True)
        else:
            seen.append(logits if held == "logits" else logits.detach()[0].numpy())
        del logits
        loss.backward()
        return seen, model.lm_head.weight.grad

    stock = causal(kind, **KINDS[kind])
    assert_close(run(accelerate(copy.deepcopy(stock))), run(stock), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": torch.tensor(1000)},
        {"shift_labels": torch.randint(CLASSES, TOKENS)},
        {"logits_to_keep": 20, "shift_labels": torch.randint(CLASSES, (TOKENS[0], 20))},
        {"ignore_index": 5, "shift_labels": torch.randint(9, TOKENS)},
        {"return_dict": False},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_losss_own_arguments(more, logits, batch, calls):
    stock = causal()
    assert_stocks(stock, accelerate(copy.deepcopy(stock), logits=logits), batch, **more)
    assert calls["cross_entropy"]


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_half_precision(how, logits, batch, calls):
    stock = causal("gemma2").to(torch.bfloat16 if how == "bfloat16" else torch.float32)
    with torch.autocast("cpu", enabled=how == "autocast", cache_enabled=False):
        assert_stocks(stock, accelerate(copy.deepcopy(stock), logits=logits), batch, tolerance=0.1)
    assert calls["cross_entropy"]


@pytest.mark.parametrize("how", ["lora", "hook"])
def test_an_adapted_or_hooked_head_is_called_once(how, batch, calls):
    stock, seen = causal(), []
    if how == "lora":
        config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        stock = peft.inject_adapter_in_model(config, stock)
    fused = accelerate(copy.deepcopy(stock), logits=False)
    for model in (stock, fused) if how == "hook" else ():
        model.lm_head.register_forward_hook(lambda module, args, y: seen.append(1) or 2 * y)
    assert_stocks(stock, fused, batch)
    assert calls["cross_entropy"] == 2 and len(seen) == 2 * (how == "hook")
    assert fused(**batch).logits is not None and rows(fused).get("no_logits") is not True


@pytest.mark.parametrize("kind", ["cohere", "gemma2"])
def test_a_selective_checkpoint_that_keeps_the_heads_product(kind, batch):
    def run(model):
        keeps = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        checkpoint(lambda: model(**batch).loss, use_reentrant=False, context_fn=keeps).backward()
        return model.lm_head.weight.grad

    stock = causal(kind, **KINDS[kind])
    assert_close(run(accelerate(copy.deepcopy(stock))), run(stock), rtol=1e-3, atol=1e-5)


def test_capped_logits_without_a_loss_may_be_changed(batch):
    def run(model):
        model(batch["input_ids"]).logits.div_(0.7).logsumexp(-1).mean().backward()
        return model.lm_head.weight.grad

    stock = causal("gemma2", **KINDS["gemma2"])
    assert_close(run(accelerate(copy.deepcopy(stock))), run(stock), rtol=1e-3, atol=1e-5)


def test_a_replaced_loss_function_and_the_keyword(batch, calls):
    stock = causal()
    fused, without = accelerate(copy.deepcopy(stock)), accelerate(copy.deepcopy(stock), loss=False)
    assert_stocks(stock, without, batch)
    stock.loss_function = fused.loss_function = lambda logits, **_: logits.square().mean()
    assert_stocks(stock, fused, batch)
    assert not calls["cross_entropy"] and rows(fused) == {
        "loss": "its loss function has been replaced"
    }
    with pytest.raises(ValueError, match="logits=False needs loss=True"):
        accelerate(stock, loss=False, logits=False)


@pytest.mark.parametrize("logits", [True, False])
def test_a_label_out_of_range_and_no_label_at_all(logits, batch):
    fused = accelerate(causal(), logits=logits)
    with pytest.raises(IndexError, match=f"target has the label {CLASSES}"):
        fused(batch["input_ids"], labels=torch.full(TOKENS, CLASSES))
    assert fused(batch["input_ids"], labels=torch.full(TOKENS, -100)).loss.isnan()


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_a_masked_model(kind, batch, calls):
    stock = causal(kind, AutoModelForMaskedLM)
    assert_stocks(stock, accelerate(copy.deepcopy(stock)), batch)
    assert calls["cross_entropy"] == 2 and not verify(stock, **batch).not_run


# ---- A forward of one's own


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 16), nn.Linear(16, CLASSES)
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1, reduction="sum")
        self.weights = torch.rand(CLASSES)


def flat(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    loss = F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), ignore_index=-100)
    return loss, logits


def shifted(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    kept = logits[..., :-1, :].contiguous()
    function = nn.CrossEntropyLoss()
    loss = function(kept.float().view(-1, CLASSES), labels[..., 1:].reshape(-1))
    return loss, logits


def capped(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    logits = 0.5 * torch.tanh(logits / 0.25)
    loss = self.criterion(logits.flatten(0, 1), labels.flatten())
    return loss, logits


def by_token(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses * input_ids).mean(), logits


def with_accuracy(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    loss = F.cross_entropy(logits.reshape(-1, CLASSES), labels.view(-1))
    return loss * (logits.argmax(-1) != labels).float().mean(), logits


def changed_afterwards(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    loss = F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))
    logits /= 2
    return loss, logits


def padded_classes(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids.flatten()))
    loss = F.cross_entropy(logits[:, :2000], labels.view(-1).clamp(max=1999))
    return loss, logits


def masked_after_the_cap(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    logits = torch.tanh(logits / 3) * 3
    if self.training:
        logits[..., 0] = -1e4
    loss = F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))
    return loss, logits


def penalised(loss, logits):
    return loss + logits.logsumexp(-1).square().mean(), logits


def passed_by_keyword(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    loss = F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))
    return penalised(loss=loss, logits=logits)


def read_from_a_tuple(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    loss = F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))
    output = (logits,) + (labels,)  # noqa: RUF005
    return loss + output[0].mean(), output[0]


def from_a_method(self, input_ids, labels):
    loss, logits = self.flat(input_ids, labels)
    return loss + logits.square().mean(), logits


def weighted(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), self.weights), logits


def soft(self, input_ids, labels):
    logits = self.head(self.embedding(input_ids))
    return self.criterion(logits.view(-1, CLASSES), self.weights.expand(labels.numel(), -1)), logits


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize(
    "forward",
    [
        *(flat, shifted, capped, by_token, with_accuracy, changed_afterwards, padded_classes),
        *(masked_after_the_cap, passed_by_keyword, read_from_a_tuple, from_a_method),
        *(weighted, soft),
    ],
)
def test_a_forward_of_ones_own(forward, logits, batch, calls):
    stock, fused = pair(
        type("Model", (Model,), {"forward": forward, "flat": flat})(), logits=logits
    )
    assert_stocks(stock, fused, batch)
    assert bool(calls["cross_entropy"]) == (forward not in (weighted, soft))
    assert (rows(fused)["loss"] is True) == bool(calls["cross_entropy"])
    skips = not logits and forward in (flat, shifted, capped)
    assert_close(fused(**batch)[1], None if skips else stock(**batch)[1])


# ---- Real training


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("logits", [True, False])
def test_trainer_on_a_real_model(logits, tmp_path):
    """Accumulation over uneven batches, LoRA, checkpointing, and a metric that reads the logits."""
    name = "HuggingFaceTB/SmolLM2-135M"
    text = transformers.AutoTokenizer.from_pretrained(name)(open(__file__).read())["input_ids"]
    samples = [text[128 * n : 128 * (n + 1)] for n in range(16)]
    data = [
        {"input_ids": each, "labels": [-100] * 5 * n + each[5 * n :]}
        for n, each in enumerate(samples)
    ]

    def trained(fuse):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4,
            learning_rate=1e-3, gradient_checkpointing=True, logging_steps=1, report_to=[],
            save_strategy="no", use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(
            accelerate(model, logits=logits) if fuse else model,
            arguments,
            train_dataset=data,
            eval_dataset=data[:2],
            compute_metrics=lambda found: {"top": float(found.predictions.max(-1).mean())},
        )
        trainer.train()
        batch = trainer.data_collator(data[:4])
        peak = peak_bytes(
            lambda: trainer.compute_loss(model.train(), dict(batch)).backward(), torch.device("cpu")
        )
        curve = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return curve, trainer.evaluate()["eval_top"], peak

    (curve, top, peak), (stock_curve, stock_top, stock_peak) = trained(True), trained(False)
    print(curve, stock_curve, peak, stock_peak)
    assert len(curve) == 4 and curve == pytest.approx(stock_curve, abs=1e-3)
    assert top == pytest.approx(stock_top, rel=1e-3) and peak < 0.6 * stock_peak
