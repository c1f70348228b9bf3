"""Random rotary embeddings, as source: each takes one way to write each of its steps."""

import importlib.util
import random
import textwrap

# For `x` of `[batch, heads, tokens, WIDTH]`: from the argument `given` and the module's buffers,
# to `c` and `s`, which have a column for each of the `n // 2` pairs.
TABLES = {
    "two": "c, s = given",
    "checked": """
        c, s = given
        if c.dim() != 3 or c.shape != s.shape:
            raise ValueError(f"tables of {c.shape} and {s.shape}")
    """,
    "joined": "s, c = given.chunk(2, -1)",
    "angles": "angles = given[..., -x.shape[-2] :, :]\nc, s = angles.cos(), angles.sin()",
    "complex": "c, s = given.real, given.imag",
    "cached": """
        rows = self.cache[: x.size(2)] if given is None else self.cache[given]
        c, s = rows.view(-1, x.size(2), n // 2, 2).unbind(-1)
    """,
    "offset": "c, s = self.cache[None, given : given + x.shape[2]].unbind(3)",
    "computed": """
        angles = torch.outer(torch.arange(x.shape[2], device=x.device).float(), self.rates)[None]
        c, s = torch.cos(angles), torch.sin(angles)
    """,
}
NEEDS_A_MODULE = ("cached", "offset", "computed")
HEADS = ["c, s = c[:, None], s[:, None]", "c, s = (t.unsqueeze(1) for t in (c, s))"]
CHANGES = [
    "",
    "s = -s",
    "c, s = c * 1.001, s / 2",
    "c, s = c.to(x.dtype), s.type_as(x)",
    "c, s = (c, s) if x.shape[2] < 6 else (s, c)",
]
CASTS = ["z = x[..., :n]", "z = x.float()[:, :, :, :n]", "z = x.narrow(-1, 0, n).double()"]
# From `z` to `y`.
TURNS = {
    "halves": """
        a, b = z.chunk(2, -1)
        y = z * torch.cat([c, c], -1) + torch.cat([-b, a], dim=-1) * torch.cat([s, s], -1)
    """,
    "tables first": """
        other = z.roll(n // 2, -1)
        y = c.repeat(1, 1, 1, 2) * z + torch.cat([-s, s], 3) * other
    """,
    "half-width": """
        a, b = z[..., : n // 2], z[..., n // 2 :]
        y = torch.cat((a * c - b * s, b * c + a * s), -1)
    """,
    "stacked": """
        pairs = z.reshape(*z.shape[:-1], -1, 2)
        a, b = pairs[..., 0], pairs[..., 1]
        y = torch.stack([a * c - b * s, a * s + b * c], -1).flatten(3)
    """,
    "neighbours": """
        other = torch.stack([-z[..., 1::2], z[..., ::2]], 4).reshape(z.shape)
        y = torch.addcmul(z * c.repeat_interleave(2, -1), other, s.repeat_interleave(2, -1))
    """,
    "complex": """
        numbers = torch.view_as_complex(z.float().unflatten(-1, (-1, 2)))
        y = torch.view_as_real(numbers * torch.complex(c.float(), s.float())).flatten(-2)
    """,
    "matrices": """
        m = torch.stack([c, -s, s, c], -1).unflatten(-1, (2, 2))
        pairs = z.unflatten(-1, (-1, 1, 2))
        y = (m[..., 0] * pairs[..., 0] + m[..., 1] * pairs[..., 1]).flatten(-2)
    """,
    "two axes": """
        done = []
        for part, u, v in zip(z.chunk(2, -1), c.chunk(2, -1), s.chunk(2, -1)):
            a, b = part.chunk(2, -1)
            done += [a * u - b * v, b * u + a * v]
        y = torch.cat(done, -1)
    """,
    "tokens first": """
        (a, b), c, s = z.permute(2, 0, 1, 3).chunk(2, -1), c.permute(2, 0, 1, 3), s.movedim(2, 0)
        a, b = (a * c - b * s).transpose(0, 1), (b * c + a * s).transpose(1, 0)
        y = torch.cat([a.transpose(1, 2), b.transpose(-2, -3)], -1)
    """,
    "exchanged": """
        v, c, s = z.transpose(1, 2), c.transpose(1, 2), s.transpose(1, 2)
        y = v * c.tile(2) + v.roll(n // 2, 3) * torch.cat([-s, s], -1)
        y = y.transpose(2, 1)
    """,
    "gathered": """
        a, b = z[..., ::2], z[..., 1::2]
        y = torch.cat([a * c - b * s, b * c + a * s], -1)
    """,
}
ENDS = ["y.type_as(x)", "(y * 0.5).to(x.dtype)", "y.to(x).contiguous()"]
# Each leaves something that no kernel computes, though a small trial might not show it.
SPOILERS = [
    "y = y.clamp(-100, 100)",
    "y = y + 1e-3",
    "y = y + z * 1e-3",
    "y = y.flip(2)",
    "y = y.roll(1, -1)",
    "y = y.detach() + y * 0",
    "y = y.to(torch.int32).float() + y",
    "y = torch.cat([y[:, :, :6], y[:, :, 6:] * 2], 2)",
    "y = torch.cat(y.split(6, 2)[::-1], 2)",
    "y = y * 2 if c.sum() > 0 else y",
    "y = y * z",
    "y.mul_(2)",
    "z.clone()[..., 0] = 0",
    "y = y.transpose(0, 2).reshape(y.shape)",
    "CALLS.append(1)",
]
CALLEES = {
    "function": "rope({}, given)",
    "method": "self.rope({}, given=given)",
    "child": "self.child({}, given)",
    "child's method": "self.child.rope({}, given)",
}
WIDTH = 16
_FILE = """
import torch
from torch import nn

CALLS = []

def rope(x, given):
{function}

class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.randn(40, {n} // 2, 2))
        self.register_buffer("rates", torch.rand({n} // 2))

    def rope(self, x, given):
{method}

class Rotary(Tables):
    def forward(self, x, given):
        return self.rope(x, given)

class Attention(Tables):
    def __init__(self):
        super().__init__()
        self.child, self.norm = Rotary(), nn.{norm}({width})

    def forward(self, q, k, given):
        q = self.norm(q)
        rope_q = {q}
        rope_k = {k}
        return rope_q, rope_k
"""


def drawn(seed, folder):
    """A model's module; what its tables are made from; its pairs; and whether it is a rotation."""
    choices = random.Random(seed)
    tables, turn = (list(each)[seed % len(each)] for each in (TABLES, TURNS))
    callee = choices.choice(list(CALLEES)[tables in NEEDS_A_MODULE :])
    n = WIDTH if turn == "gathered" else choices.choice([WIDTH, WIDTH // 2])
    spoiler = SPOILERS[seed // 5 % len(SPOILERS)] if seed % 5 == 4 else ""
    steps = [f"n = {n}", TABLES[tables], *map(choices.choice, (HEADS, CHANGES, CASTS))]
    steps += [TURNS[turn], spoiler, f"y = {choices.choice(ENDS)}"]
    steps += ["return torch.cat([y, x[..., n:]], -1) if n < x.shape[-1] else y"]
    body = "\n".join(textwrap.dedent(step).strip() for step in steps if step)
    source = _FILE.format(
        function=textwrap.indent(body, " " * 4),
        method=textwrap.indent(body, " " * 8),
        norm=choices.choice(["Identity", "LayerNorm"]),
        n=n,
        width=WIDTH,
        **{name: CALLEES[callee].format(name) for name in "qk"},
    )
    (path := folder / f"rotation_{seed}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module, tables, n // 2, not spoiler
