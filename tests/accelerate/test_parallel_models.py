"""Accelerated models under DDP and FSDP2, against one process. `on_training` runs on every rank."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from conftest import counting
from ranks import Ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from normfuse import accelerate, report
from normfuse.accelerate.marks import fuse_at_any_size
from normfuse.tools.bench.memory import kept_bytes


@pytest.fixture(scope="module")
def two():
    yield (started := Ranks(2))
    started.stop()


def on_training(kind, wrapper, early, folder):
    from architectures import tiny

    def build():
        model = tiny(kind)
        model.pooler = None  # DDP expects a gradient for every parameter
        return model

    def wrapped(model):
        model = accelerate(model, unpad=True) if early else model
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            if wrapper == "checkpointed fsdp":
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", FutureWarning)
                    model.gradient_checkpointing_enable()
            mesh = init_device_mesh("cpu", (2,))
            for layer in model.encoder.layer if kind == "bert" else model.layers:
                for module in (layer.intermediate, layer) if wrapper == "fine fsdp" else [layer]:
                    fully_shard(module, mesh=mesh)
            fully_shard(model, mesh=mesh)
        return model if early else accelerate(model, unpad=True)

    def train(model, samples):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for tokens, real in zip(data[:, samples], masks[:, samples], strict=True):
            y = model(tokens, attention_mask=real)[0] * real[..., None]
            (y - targets[samples]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def weights(model):
        state = get_model_state_dict(model)
        return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}

    data, targets = torch.randint(1, 50, (3, 4, 6)), torch.randn(4, 6, 32)
    masks = torch.arange(6) < torch.randint(2, 6, (3, 4, 1))
    stock = build()
    model = wrapped(copy.deepcopy(stock))
    fuse_at_any_size(model)
    with counting() as calls:
        train(model, slice(dist.get_rank(), None, 2))
    sums = len(calls.named("add_norm"))
    gelus = sum(each.function == "gelu" for each in calls.named("activation"))
    train(stock, slice(None))
    layers = 3 * 2 * (2 if wrapper == "checkpointed fsdp" else 1)  # steps, layers, recomputation
    if kind == "bert":
        # The embeddings have a sum too, and backward makes each layer's activation again.
        assert (sums, gelus) == (2 * layers + 3, layers + 3 * 2)
    else:
        assert (sums, gelus) == (layers, 0)
    assert sum(entry.applied for entry in report(model)) >= (13 if kind == "bert" else 7)
    assert_close(weights(model), stock.state_dict(), rtol=1e-4, atol=1e-5)

    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    for fresh in (wrapped(build()), build()):
        dcp.load(state := get_model_state_dict(fresh), checkpoint_id=folder)
        set_model_state_dict(fresh, state)
        assert_close(weights(fresh), weights(model), rtol=0, atol=0)


def on_a_loss(head_is_a_unit, logits):
    from test_model_losses import CLASSES, causal

    def sharded(model):
        mesh = init_device_mesh("cpu", (2,))
        for module in [*model.model.layers, *[model.lm_head] * head_is_a_unit, model]:
            fully_shard(module, mesh=mesh)
        return model

    # Large enough for the shipped sizes.
    stock = causal(hidden_size=256, intermediate_size=512, use_cache=False)
    tokens = torch.randint(3, CLASSES, (2, 16, 32))[dist.get_rank()]
    models, found = [accelerate(copy.deepcopy(stock), logits=logits), stock], []
    with counting() as calls:
        for model in map(sharded, models):
            model(tokens, labels=tokens).loss.backward()
            gradients = [p.grad.full_tensor() for p in model.parameters()]
            kept = kept_bytes(lambda m=model: m(tokens, labels=tokens).loss, tokens.device)
            found.append((gradients, kept))
    (got, ours), (expected, theirs) = found
    assert max((a - b).norm() / b.norm() for a, b in zip(got, expected, strict=True)) < 2e-4
    # Two norms' results and a gate's are 2 MiB. Stock keeps them, and as much again on their way.
    assert calls["cross_entropy"] and theirs - ours > 4 << 20
    has_logits = models[0](tokens, labels=tokens).logits is not None
    assert has_logits == (logits or head_is_a_unit)


@pytest.mark.parametrize(("head_is_a_unit", "logits"), [(0, True), (0, False), (1, False)])
def test_a_sharded_models_loss_and_recomputation(two, head_is_a_unit, logits):
    two(on_a_loss, head_is_a_unit, logits)


@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("kind", "wrapper"),
    [
        *(("bert", each) for each in ("ddp", "fsdp", "fine fsdp", "checkpointed fsdp")),
        ("llama", "checkpointed fsdp"),
    ],
)
def test_an_accelerated_model_trains_and_checkpoints(two, kind, wrapper, early, tmp_path):
    two(on_training, kind, wrapper, early, tmp_path)
