"""Models of timm, litgpt, torchtune and x-transformers against stock."""

import copy
from collections import Counter

import libraries
import pytest
import torch
from conftest import INTERPRETED, ON_GPU
from test_architectures import assert_same, errors
from torch.testing import assert_close

from normfuse import accelerate, report
from normfuse.accelerate.probe.running import noise

pytestmark = [pytest.mark.slow, libraries.installed, pytest.mark.usefixtures("at_any_size")]

ONE_OF_EACH = ["timm/eva02", "litgpt/qwen3", "torchtune/llama3_2", "x_transformers/xpos"]


def pair(name, device="cpu"):
    model, inputs = libraries.build(name)
    return model.to(device), accelerate(copy.deepcopy(model)), [x.to(device) for x in inputs]


def step(model, inputs, autocast=False):
    model.zero_grad()
    with torch.autocast(inputs[0].device.type, torch.bfloat16, autocast):
        y = model(*inputs)
    (y * noise(*y.shape).to(y)).sum().backward()
    return y.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_alike(stock, fused, inputs):
    got, expected = step(fused, inputs), step(stock, inputs)
    assert_same(got, expected)
    assert got[0].stride() == expected[0].stride()
    return expected


@pytest.mark.parametrize("name", libraries.MODELS)
def test_a_model(name):
    stock, fused, inputs = pair(name)
    expected = assert_alike(stock, fused, inputs)
    halves = [step(model, inputs, autocast=True) for model in (fused, stock)]
    assert halves[0][0].dtype == halves[1][0].dtype
    ours, theirs = (errors((y.float(), grads), expected) for y, grads in halves)
    assert ours[0] < 2 * theirs[0] + 0.01 and ours[1] < 3 * theirs[1] + 0.1


@pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_model_on_triton(name, kernels, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_alike(*pair(name, kernels.device))
    assert kernels.calls["rotary"] == 8  # for queries and keys, in two layers and two directions


def test_the_share_of_models_whose_rotary_embedding_fuses(calls):
    """The counts of docs/fusions.md. Each model that is left has a row that says why."""
    counts = Counter()
    for name in libraries.ROTARY:
        stock, fused, inputs = pair(name)
        calls.clear()
        assert_alike(stock, fused, inputs)
        rows = [entry for entry in report(fused) if entry.kind == "rotary"]
        assert rows and any(row.applied for row in rows) == bool(calls["rotary"])
        assert all(row.applied or "because" in row.reason for row in rows)
        counts[name.partition("/")[0], bool(calls["rotary"])] += 1
        print(name, calls["rotary"], *{row.reason for row in rows})
    print(counts)
    fewest = {"timm": 8, "litgpt": 10, "torchtune": 8, "x_transformers": 4}
    assert all(counts[library, True] >= count for library, count in fewest.items())


@pytest.mark.parametrize("name", ["litgpt/llama3", "torchtune/llama2", "torchtune/qwen2"])
def test_decoding_with_a_cache(name, calls):
    stock, fused, (tokens,) = pair(name)
    for model in (stock, fused):
        if name.startswith("litgpt"):
            model.set_kv_cache(len(tokens))
        else:
            model.setup_caches(len(tokens), torch.float32)
    for positions in torch.arange(libraries.TOKENS).split([7, 1, 1, 3]):
        given = {"input_pos": positions}
        if name.startswith("torchtune"):
            visible = torch.arange(32) <= positions[:, None]
            given = {"input_pos": positions[None], "mask": visible.expand(len(tokens), -1, -1)}
        with torch.no_grad():
            got, expected = (m.eval()(tokens[:, positions], **given) for m in (fused, stock))
        assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert calls["rotary"] == 16
