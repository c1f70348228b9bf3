"""Accelerate a small transformer with one call, and compare it with the original."""

import torch
from rich import print
from torch import nn

from normfuse.tools.bench.models import Work, compare
from normfuse.tools.bench.present import race_table

WIDTH, HEADS, LAYERS = 128, 4, 4


class Block(nn.Module):
    """Pre-norm attention and MLP, with queries and keys normalised in each head."""

    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.query_norm = nn.RMSNorm(WIDTH // HEADS)
        self.key_norm = nn.RMSNorm(WIDTH // HEADS)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).unbind(2)
        heads = (t.transpose(1, 2) for t in (self.query_norm(q), self.key_norm(k), v))
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH)).eval()
    tokens = torch.randn(8, 64, WIDTH)
    # `compare` calls normfuse.accelerate on a copy of the model.
    report, race = compare("Inference", Work(model, lambda module: module(tokens)))
    print(report, race_table(race))
