"""Random ways to write a rotary embedding, against stock, as the calls change."""

import copy
import random

import pytest
import rotations
import torch
from conftest import INTERPRETED, ON_GPU

from normfuse import accelerate
from normfuse.accelerate.probe.running import distance, noise
from normfuse.accelerate.recognize.turns import order_of

pytestmark = pytest.mark.usefixtures("at_any_size")


def heads(choices, shape, dtype, device):
    """Dense, as a transposed view, or as a part of a joined projection."""
    batch, count, tokens = shape
    x = torch.randn(batch, tokens, 2, count, rotations.WIDTH, device=device).to(dtype)
    x = choices.choice([x[:, :, 0], x[:, :, 0].clone()]).transpose(1, 2)
    return choices.choice([x, x.contiguous()]).requires_grad_()


def given(choices, tables, batch, tokens, pairs, device):
    rows = choices.choice([1, batch])
    if tables == "cached":
        return choices.choice([None, torch.randint(40, (rows, tokens), device=device)])
    if tables in rotations.NEEDS_A_MODULE:
        return choices.randrange(30)
    c, s = torch.randn(2, rows, pairs, tokens + 3 * (tables == "angles"), device=device).mT
    c, s = choices.choice([(c, s), (c.contiguous(), s.contiguous())])
    c, s = choices.choice([(c, s), (c.expand(batch, -1, -1), s.expand(batch, -1, -1))])
    forms = {"joined": torch.cat([s, c], -1), "angles": c, "complex": torch.complex(c, s)}
    return forms.get(tables, choices.choice([tuple, list])((c, s)))


def step(model, q, k, given, autocast):
    with torch.autocast(q.device.type, torch.bfloat16, autocast):
        results = model(q, k, given)
    loss = sum((y * noise(*y.shape).to(y)).sum() for y in results)
    return results, torch.autograd.grad(loss, [q, k])


def check(seed, folder, target, count):
    module, tables, pairs, is_rotation = rotations.drawn(seed, folder)
    stock, choices = module.Attention().to(target.device), random.Random(seed)
    fused = accelerate(copy.deepcopy(stock))
    for _ in range(count):
        batch, tokens = choices.choice([1, 2, 3]), choices.choice([1, 2, 3, 8, 9])
        dtype = choices.choice([torch.float32, torch.float32, torch.bfloat16])
        for model in (stock, fused):
            model.norm.to(dtype)
        q, k = (heads(choices, (batch, n, tokens), dtype, target.device) for n in (3, 1))
        call = q, k, given(choices, tables, batch, tokens, pairs, target.device)
        autocast = choices.random() < 0.25
        target.calls.clear()
        got, expected = (step(model, *call, autocast) for model in (fused, stock))
        assert bool(target.calls["rotary"]) == is_rotation
        for ours, theirs in zip(sum(got, ()), sum(expected, ()), strict=True):
            assert distance(ours, theirs) < (2e-5 if dtype == torch.float32 else 2e-2)
        assert [*map(order_of, got[0])] == [*map(order_of, expected[0])]
    assert len(module.CALLS) in (0, 4 * count)


@pytest.mark.sampled(9)
@pytest.mark.parametrize("seed", range(216))
def test_a_generated_rotation(seed, tmp_path, native):
    check(seed, tmp_path, native, 6)


@pytest.mark.sampled(6, only="interpreted")
@pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)
@pytest.mark.parametrize("seed", [seed for seed in range(24) if seed % 5 != 4])
def test_a_generated_rotation_on_triton(seed, tmp_path, kernels):
    check(seed, tmp_path, kernels, 3)
