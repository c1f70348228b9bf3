"""A training step of a Pairformer-style block, with torch's norms and with normfuse's.

    python examples/pairformer.py [TOKENS]

The block has a triangle update and a transition on the pairs, and a transition on the single
representation that is conditioned as in Protenix. normfuse's version fuses each addition with the
norm after it, and keeps only the norms' outputs, which the projections keep anyway.
"""

import sys

import torch
import torch.nn.functional as F
from rich import print
from torch import nn

import normfuse
from normfuse.tools.bench import clocks
from normfuse.tools.bench.memory import SavedBytes
from normfuse.tools.bench.present import race_table
from normfuse.tools.bench.results import Race

PAIR, SINGLE = 128, 384


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(PAIR) for _ in range(3))
        self.edges, self.mixed = nn.Linear(PAIR, 2 * PAIR), nn.Linear(PAIR, PAIR)
        self.pair_up, self.pair_down = nn.Linear(PAIR, 4 * PAIR), nn.Linear(2 * PAIR, PAIR)
        self.condition = nn.Linear(PAIR, 2 * SINGLE)
        self.single_up, self.single_down = (
            nn.Linear(SINGLE, 4 * SINGLE),
            nn.Linear(2 * SINGLE, SINGLE),
        )

    def forward(self, pair, single, kernels):
        left, right = self.edges(kernels.norm(pair, self.norms[0])).chunk(2, -1)
        triangles = torch.einsum("ikc,jkc->cij", left, right) / len(pair)
        update = self.mixed(kernels.norm(triangles.movedim(0, -1), self.norms[1]))
        normalized, pair = kernels.add_norm(update, pair, self.norms[2])
        pair = pair + self.pair_down(swiglu(self.pair_up(normalized)))
        conditioned = kernels.adaptive(single, *self.condition(pair.mean(1)).chunk(2, -1))
        return pair, single + self.single_down(swiglu(self.single_up(conditioned)))


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


class Torch:
    def norm(self, x, norm):
        return norm(x)

    def add_norm(self, x, residual, norm):
        return norm(total := x + residual), total

    def adaptive(self, x, scale, shift):
        return scale.sigmoid() * F.layer_norm(x, (SINGLE,)) + shift


class Normfuse:
    def norm(self, x, norm):
        return normfuse.layer_norm(x, PAIR, norm.weight, norm.bias, save_output=True)

    def add_norm(self, x, residual, norm):
        options = {"return_sum": True, "save_output": True}
        return normfuse.add_layer_norm(x, residual, norm.weight, norm.bias, **options)

    def adaptive(self, x, scale, shift):
        return normfuse.adaptive_layer_norm(x, scale, shift, sigmoid=True)


def race(tokens, dtype, device):
    block = Block().to(device, dtype)
    shapes = (tokens, tokens, PAIR), (tokens, SINGLE)
    inputs = [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
    leaves, grads, figures = [*inputs, *block.parameters()], [], {}

    def step(kernels):
        return torch.autograd.grad(block(*inputs, kernels), leaves, inputs)

    steps = {"torch": lambda: step(Torch()), "normfuse": lambda: step(Normfuse())}
    for name, run in steps.items():
        with SavedBytes(block.parameters()) as saved:
            grads.append(torch.cat([grad.flatten().double() for grad in run()]))
        figures[f"{name} MiB saved for backward"] = saved.total / 2**20
    figures["relative difference of gradients"] = float(torch.dist(*grads) / grads[0].norm())
    assert figures["relative difference of gradients"] < 30 * torch.finfo(dtype).eps
    return Race(f"{tokens} tokens in {dtype}", clocks.steps(steps, device, 3), figures)


if __name__ == "__main__":
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for dtype in (torch.bfloat16, torch.float32):
        print(race_table(race(int(sys.argv[1]) if sys.argv[1:] else 128, dtype, device)))
