"""The models behind tests/released. Stored pickles name these classes, so none may change."""

import types

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDTH)), 1e-6

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Gated(Rms):
    def forward(self, x, gate):
        x = x * F.silu(gate)
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 1)).permute(0, 2, 1)


class Output(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        return self.norm(self.drop(self.dense(x)) + residual)


def eager_attention_forward(
    module, query, key, value, attention_mask, scaling=None, dropout=0.0, **kwargs
):
    scores = torch.matmul(query, key.transpose(2, 3)) * scaling
    if attention_mask is not None:
        scores = scores + attention_mask
    weights = F.dropout(F.softmax(scores, dim=-1), p=dropout, training=module.training)
    return torch.matmul(weights, value).transpose(1, 2).contiguous(), weights


class Registry:
    def get_interface(self, name, default):
        return default


ALL_ATTENTION_FUNCTIONS = Registry()


class Attention(nn.Module):
    """Written as in transformers, whose own classes change from release to release."""

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(_attn_implementation="eager", hidden_size=WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        q, k, v = self.qkv(hidden_states).unflatten(-1, (3, 2, -1)).transpose(1, 3).unbind(2)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface("eager", eager_attention_forward)
        result, weights = attend(self, q, k, v, attention_mask, dropout=0.0, scaling=0.5, **kwargs)
        return result.flatten(2), weights


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.output = Attention(), Output()

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        attended, _ = self.attention(hidden_states, attention_mask, **kwargs)
        return self.output(attended, hidden_states)


class EveryHandler(nn.Module):
    """One module for each way in which `accelerate` could swap a class."""

    def __init__(self):
        super().__init__()
        self.rms, self.gated, self.channels = Rms(), Gated(), ChannelsFirst(WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 16, activation="gelu")
        self.layers = nn.ModuleList([Layer()])
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))

    def forward(self, x):
        x = self.gated(self.rms(x), x)
        x = self.channels(x.mT.contiguous()).mT.contiguous()
        return self.mlp(self.layers[0](self.encoder(x)))


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def apply_rotary(x, cos, sin):
    return x * cos + rotate_half(x) * sin


class LaterKinds(nn.Module):
    """The kinds that the second release added: GroupNorm, adaptive norms, gates and rotary."""

    def __init__(self):
        super().__init__()
        self.groups = nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU())
        self.norm, self.head_norm = nn.LayerNorm(WIDTH, elementwise_affine=False), Rms()
        self.packed, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        first = x[:, :1]
        x = self.groups(x)
        x = self.norm(x) * (1 + first) + first
        angles = torch.linspace(0, 2, 3 * WIDTH).view(3, WIDTH)
        cos, sin = angles.cos(), angles.sin()
        x = apply_rotary(self.head_norm(x), cos, sin)
        gate, up = self.packed(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)
