"""Writes random modules to real files, in the many ways in which people write a forward."""

import importlib.util
import random
import textwrap

WIDTH = 16
HEADER = f"""
import contextlib
import functools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

FLAG, EPS, LOG, DRAWS = True, 1e-6, [], random.Random()


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        LOG.append("decorator")
        return function(*args, **kwargs)

    return wrapper


def scaled(function):
    @functools.wraps(function)
    def wrapper(self, *args):
        return [0.5 * each for each in function(self, *args)]

    return wrapper


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones({WIDTH}))

    def forward(self, x):
        h = x.float()
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.LayerNorm({WIDTH}, elementwise_affine=False)
        self.gain = nn.Parameter(torch.ones(1, 1, {WIDTH}))

    def forward(self, x):
        return self.inner(x) * (self.gain + 1)


class UnitRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.root = nn.Parameter(torch.ones({WIDTH})), {WIDTH} ** 0.5

    def forward(self, x):
        return F.normalize(x, dim=-1) * self.root * self.gain


class Channels(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class WrittenGelu(nn.Module):
    def forward(self, x):
        return x * 0.5 * (1 + torch.erf(x / 2**0.5))


def quick_gelu(x):
    return x * torch.sigmoid((1.702 if FLAG else 1.5) * x)


class Geglu(nn.Module):
    def forward(self, x):
        up, gate = x.chunk(2, -1)
        return up * F.gelu(gate) if FLAG else up * gate.sin()


def turn(q, k, cos, sin):
    def swapped(x):
        return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)

    return q * cos + swapped(q) * sin, k * cos + swapped(k) * sin


def handed_over(module, x):
    return module.fc1(module.act3(module.fc0(x)) * x)


def pruned(h):
    h.data[..., ::2] = 0
    return h


class Squashing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        y = func(*args, **kwargs or {{}})
        return y.tanh() if func in (F.linear, F.gelu, F.layer_norm) else y


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones({WIDTH}))

    def forward(self, x):
        return x * self.gamma


class Logger(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        strides = [step for step, size in zip(x.stride(), x.shape) if size > 1]
        LOG.append((self.name, x.dtype, strides, x.requires_grad))
        self.total += x.detach().float().square().mean()
        return x.sin()


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc0, self.fc1 = nn.Linear({WIDTH}, {WIDTH}), nn.Linear({WIDTH}, {WIDTH}, bias=False)
        self.narrow = nn.Linear({WIDTH} + 1, {WIDTH})
        self.drop0, self.drop1 = nn.Dropout(1e-12), nn.Dropout(0.0)
        self.act0, self.act1, self.act2 = nn.GELU(), WrittenGelu(), nn.GELU("tanh")
        self.act3, self.wide = nn.SiLU(), nn.Linear({WIDTH}, 2 * {WIDTH})
        self.bare, self.layer_scale = nn.LayerNorm({WIDTH}, 1e-6, False), LayerScale()
        self.group = nn.GroupNorm(1, 5)
        self.angles = torch.arange({WIDTH}.0)[None]
        self.relu = nn.ReLU(inplace=True)
        self.norm0, self.norm1 = nn.LayerNorm({WIDTH}), Rms()
        self.norm2 = nn.RMSNorm({WIDTH}, 1e-6)
        self.norm3, self.norm4, self.channels = Wrapped(), UnitRows(), Channels({WIDTH})
        self.gain = nn.Parameter(torch.ones({WIDTH}))
        self.log0, self.log1 = Logger("log0"), Logger("log1")
        self.stack = nn.Sequential(
            nn.Linear({WIDTH}, 24), nn.GELU(), nn.Dropout(1e-12), nn.Linear(24, {WIDTH})
        )
        self.norms = nn.ModuleList([nn.LayerNorm({WIDTH}), Rms()])
        self.early, self.geglu = True, Geglu()
        self.conv, self.divisor = nn.Conv1d({WIDTH}, {WIDTH}, 1), 1.0

    def curve(self, x):
        return F.gelu(x) if self.early else self.act3(x)

    def clamped(self, x):
        limit = 0.5 if self.early else 1
        gate, up = x[..., ::2].clamp(max=limit), x[..., 1::2].clamp(-limit, limit)
        return self.act3(gate) * (up + 1)

    def branch(self, x):
        return self.drop0(self.fc0(x))
"""
CHILDREN = (
    "fc0 fc1 drop0 drop1 act0 act1 act2 act3 wide bare group norm0 norm1 norm2 log0 stack "
    "geglu conv norm3 norm4 channels"
).split()

# {v}, {w} and {u} are variables. {L}, {A}, {D}, {N} and {G} are children: a linear layer, an
# activation, a dropout, a norm and a logger.
STATEMENTS = [
    "{v} = {L}({w})",
    "{v} = {A}({w})",
    "{v} = {D}({w})",
    "{v} = {N}({w})",
    "{v} = {G}({w})",
    "{v} = {w} + {u}",
    "{v} = {w}",
    "{v}, {w} = {w}, {v}",
    "{v} = {N}({D}({L}({w})) + {u})",
    "{v} = {N}({u} + {D}({w}))",
    "{v} = {L}({D}({N}({u} + {w})))",
    "{v} = {N}({L}({w}) + {G}({u}))",
    "{v} = {N}({G}({u}) + self.branch({w}))",
    "{v} = {N}(self.branch({w}) + {u}[:1])",
    "{v} = {L}({w}) + ({u} + {v})",
    "{v} = {L}({w})\n{v} = {D}({v})\n{v} = {N}({v} + {u})",
    "{v} = {L}({w})\n{u} = {A}({v})",
    "{v} = {L}({D}({A}({L}({w}))))",
    "{v} = {L}({w})\n{v} = {A}({v})\n{v} = F.dropout({v}, 1e-12, self.training)\n{v} = {L}({v})",
    "{v} = {L}({D}(self.relu({L}({w}))))",
    "{v} = {L}({D}(F.relu({w})))",
    "{v} = F.gelu({L}({w}), approximate='tanh') * {u}.tanh()",
    "{v} = {L}({A}({L}({w})) * {L}({u}))",
    "{v} = {A}({w}) * {L}({u})",
    "g = {w} * 1\n{v} = {A}(g) * self.relu(g)",
    "{v} = {G}({u}) * F.silu({L}({w}), inplace=True)",
    "g = {A}({L}({w}))\n{v} = {L}({u})\nif self.early:\n    {v} = {D}(g * {v})",
    "{w} = {w} * 1\ng = torch.sigmoid({w})\n{w}.mul_(2)\n{v} = g * {u}",
    "g, r = self.wide({w}).chunk(2, dim=-1)\n{v} = {L}({A}(g) * r)",
    "g, r = self.wide({w}).chunk(2, -1)\n{v} = g * {A}(r)\n{u} = g + {u}",
    "{v} = {L}({D}(quick_gelu({L}({w}))))",
    "{v} = {w} * 1\n{u} = quick_gelu({v} * 1) + self.curve({v} * 1)\n{v}.mul_(2)",
    "{v} = {L}({w})\n{v} = self.curve({v})\n{v} = {L}({v})",
    "g = {A}({L}({w}))\n{v} = g * self.curve({L}({u}))",
    "{v} = {L}(self.geglu(self.wide({w})))",
    "{v} = {L}(self.clamped(self.wide({w})))",
    "{v} = {G}(self.conv({A}({w}.transpose(1, 2)))).transpose(1, 2)",
    "{v} = {G}({u}) + {w}.mean(1)[:, None] * {D}({L}({w}))",
    "{v} = {u} + self.layer_scale({L}({w}))\n{v} += {w}",
    "g = self.gain * {L}({w})\ng = g.permute(0, 2, 1)\ng = {u}.transpose(1, 2) + {D}(g)\n"
    "{v} = {G}(g).transpose(1, 2)",
    "g = {w}.transpose(1, 2).mul(self.gain[:, None]) + {u}.transpose(1, 2)\n"
    "{v} = {G}(g).transpose(1, 2)",
    "{v} = {D}({L}({w})) / self.divisor\n{v} *= 2",
    "{v} = handed_over(self, {w})",
    "{v} = self.act3(self.group({w}))",
    "{v} = {u} + self.gain * {L}(F.silu(self.group({w})))",
    "{v} = self.conv(self.act3(self.group({w})).transpose(1, 2)).transpose(1, 2)",
    "{v} = self.group({w})\nif FLAG:\n    {v} = F.silu({v}, inplace=True)",
    "{v} = self.bare({w}) * (1 + {u}[:, :1]) + {v}[:, 1:2]",
    "{v} = (1 + {u}.mean(1))[:, None] * self.bare({w})",
    "g = self.bare({w})\n{v} = torch.sigmoid({L}({u})) * g + {L}({u})",
    "{v} = {N}({w} + self.layer_scale({D}({L}({u}))))",
    "r = {u}.mean(1)\ng = r.unsqueeze(1) * {L}({w})\n{v} = g + {v}\ng = self.bare({v})\n"
    "if self.early:\n    g = g * (1 + r[:, None]) + r[:, None]\n{v} = {v} + {L}(g)",
    "{v} = {w} + {u}\ng = self.bare({v})\n{v} = {v} * 2\n{u} = g * (1 + {w})",
    "{v} = {L}({w})\nif FLAG:\n    {v} = {A}({v})\nelse:\n    {u} = {G}({u})",
    "{v}, {w} = turn({N}({v}), {N}({w}), self.angles.cos().to(x), self.angles.sin().to(x))",
    "cos, sin = self.angles.cos().to(x), self.angles.sin().to(x)\n"
    "q = {N}({v}).transpose(0, 1)\nk = {N}({L}({u})).transpose(0, 1)\n{w} = {L}({w})\n"
    "q, k = turn(q, k, cos, sin)\n{v}, {u} = q.transpose(0, 1), k.transpose(0, 1)",
    "{v} = {w} + {u}\nr = {v}\n{v} = {N}({v})\n{v} = r + {L}({v})",
    "{v} = {w} + self.branch({u})\n{v} = {v} + self.helper({N}({v}))",
    "{v} = {w} + {u}\nif self.early:\n    {v} = {N}({v})",
    "{v} = {w} + {u}\nif {v}.ndim == 2 or not FLAG:\n    {u} = {N}({v})\n"
    "{w} = {N}({v})\n{v} = {v} * 1",
    "{v} = {w} + {u}\n{w} = {N}({v})\n{v} += {w}",
    "{v} = {w} + {u}\nr = {v}\n{v} = {N}({v})\nr.mul_(0.5)\n{v} = {v} + r",
    "{v} = {w} + {u}\n{w} = {N}({v})\nif {v}.requires_grad:\n"
    "    {v}.register_hook(lambda g: 2 * g)",
    "{v} = {w} + {u}\n{w} = {N}({v})\nif not self.early:\n    {v}.mul_(2)\n{v} = {v} * 1",
    "{v} = {N}({w} + {u})\n{v} *= 0.5",
    "{v} = {L}({A}({L}({w})))\n{v} += {u}",
    "{v} = {w} * 1\n{u} = {A}({v})\n{v}[:, 0] = 1",
    "{v} = {w} * 1\n{u} = {L}({D}({v}))\n{v}.add_(1)",
    "{v} = {w}.transpose(0, 1).contiguous().transpose(0, 1)",
    "{v} = {w}.flatten(0, 1).view(x.shape)",
    "{v} = ({w} + {u}).reshape(x.shape)",
    "{v} = {w}.transpose(1, 2).contiguous().transpose(1, 2) + {L}({u})\n"
    "{v} = {v} + {G}({N}({v}))\n{u} = {G}({v})",
    "{v} = {D}({w}.transpose(0, 1).contiguous().transpose(0, 1)) * self.gain + {u}\n"
    "{v} = {v} + {G}({N}({v}))",
    "{v} = {w} + {D}({L}({u}))\n{v} = {v}.reshape(-1, {v}.shape[-1])\n"
    "{v} = {G}({v} + {L}({N}({v}))).reshape(x.shape)",
    "{v} = {G}({N}(({L}({w}) + {u}).flatten(0, 1))).reshape(x.shape)",
    "{v} = {N}(({w} + {u}[:1]).contiguous().view(x.shape))",
    "g = {w}.transpose(1, 2) + {u}.transpose(1, 2)\n"
    "{v} = {G}(g * self.channels(g)).transpose(1, 2)",
    "{v} = {w} + {L}({N}({w}))",
    "r = {w}\ng = {N}({w})\n{u} = {G}({u})\n{v} = {D}({L}(g)) + r",
    "g = {N}({w})\n{v} = {w} + {u}\nif FLAG:\n    {v} = {N}({v} + g) + {w}",
    "r = {w} * 1\ng = {N}(r)\nif r.requires_grad:\n    r.register_hook(lambda g: 2 * g)\n"
    "{v} = r + {L}(g)",
    "r = {w} * 1\ng = {N}(r).detach()\nself.relu(r)\n{v} = r + g",
    "{v} = {w} + {u}\n{v} = {v} + {L}(F.layer_norm({v}, x.shape[-1:], self.gain))",
    "{v} = {w} + {L}(F.rms_norm({w}, [len(self.gain)], eps=EPS))",
    "{v} = F.layer_norm({w}, (16,)) * (1 + {u}[:, :1]) + {v}[:, 1:2]",
    "{v} = {A}(F.group_norm({w}, 1, eps=EPS))",
    "{v} = self.stack({w})",
    "{v} = self.helper({w})",
    "{v} = self.__private({w})",
    "{v} = super().branch({w}) + {u}",
    "{v} = checkpoint(self.branch, {w} * 1, use_reentrant=False)",
    "child = {A}\n{v} = child({L}({w}))",
    "for norm in self.norms:\n    {v} = norm({v} + {L}({w}))",
    "{v} = sum([{L}(each) for each in ({w}, {u})])",
    "g = {L}({w})\n{v} = {A}(g) + sum([each.mean() for each in g.chunk(2, -1)])",
    "g = {w} + {u}\n{v} = {N}(g) * sum(g.mean() for _ in range(2))",
    "g = {w} + {u}\nr = g * {u}\n{w} = g - r\n{v} = {N}(g)",
    "{v} = {w} + {D}({L}({u}))\n{v} = {v} + {L}({N}({v})) * {v}",
    "{v} = {L}(pruned({A}({L}({w})) * {L}({u})))",
    "g = {N}({w})\ng.data.mul_(0.5)\n{v} = {L}(g)",
    "g = {N}({w})\n{v} = {L}(g) * {L}(g[:, :1]) + {L}(g.float().to(g))",
    "{v} = {w} * 1\n{v} += torch.sigmoid({v}) * {L}({u})",
    "{v} = {N}({w}) if type(self.norm0) is nn.LayerNorm else {u}",
    "{v} = F.linear({A}({L}({w})), self.narrow.weight[:, 1:])",
    "peek = lambda: {v}\n{v} = {L}({w})\n{v} = {A}({v})\n{u} = peek() + {u}",
    "def bump():\n    nonlocal {v}\n    {v} = {v} * 0.5\n{v} = {L}({w})\nbump()\n{v} = {A}({v})",
    "{v} = {A}({u} := {L}({w}))",
    "{v} = {L}({w}) if FLAG else {D}({u})",
    "try:\n    {v} = {L}({w})\n    {v} = self.narrow({v})\n"
    "except RuntimeError:\n    LOG.append('caught')",
    "with contextlib.suppress(AttributeError):\n    {v} = {L}({w})\n    {v} = self.absent({v})",
]
CONDITIONS = [
    "FLAG",
    "self.early",
    "self.training",
    "DRAWS.random() < 0.5",
    "torch.is_grad_enabled()",
    "x.shape[1] > 4",
]
COMPOUNDS = [
    "if {test}:\n{0}",
    "if {test}:\n{0}\nelse:\n{1}",
    "if {test}:\n{0}\n    return [a, {N}(b + c)]",
    "for _ in range(2):\n{0}",
    "for _ in range(2):\n{0}\n    if {test}:\n        continue\n{1}",
    "while True:\n{0}\n    break",
    "with torch.no_grad():\n    {v} = {N}({L}({w}) + {u})",
    "with torch.autocast('cpu', enabled=False):\n    {v} = {N}({L}({w}.to(x.dtype)) + {u})",
    "with contextlib.nullcontext():\n{0}",
    "with Squashing():\n    {v} = {N}({L}({A}({L}({w}))) + {u})",
    "try:\n{0}\nfinally:\n{1}",
    "try:\n{0}\n    if {test}:\n        raise KeyError\n{1}\nexcept KeyError:\n    {v} = {G}({w})",
    "match self.early:\n    case True:\n        {v} = {L}({w})\n        {v} = {A}({v})",
]
HELPERS = [
    "x = {L}(x)\nx = {A}(x)\nreturn {D}({L}(x))",
    "if FLAG:\n    return {L}(x)\nreturn {N}(x + {L}(x))",
    "with torch.no_grad():\n    return {L}(x)",
    "return x + {D}({G}(x))",
]
DECORATORS = ["", "", "@logged", "@scaled\n@logged", "@torch.enable_grad()"]
_KINDS = {"L": ("fc", 2), "A": ("act", 4), "D": ("drop", 2), "N": ("norm", 5), "G": ("log", 2)}


def _filled(draw, template, *blocks):
    for letter, (name, count) in _KINDS.items():
        while f"{{{letter}}}" in template:
            template = template.replace(f"{{{letter}}}", f"self.{name}{draw.randrange(count)}", 1)
    v, w, u = draw.sample("abc", 3) if draw.random() < 0.6 else draw.choices("abc", k=3)
    return template.format(*blocks, v=v, w=w, u=u, test=draw.choice(CONDITIONS))


def _block(draw, length, depth):
    lines = []
    for _ in range(length):
        if depth < 2 and draw.random() < 0.25:
            inner = [_block(draw, draw.randint(1, 2), depth + 1) for _ in range(2)]
            lines.append(_filled(draw, draw.choice(COMPOUNDS), *inner))
        else:
            lines.append(_filled(draw, draw.choice(STATEMENTS)))
    return textwrap.indent("\n".join(lines), "    ")


def source(seed):
    draw = random.Random(seed)
    methods = [
        f"{draw.choice(DECORATORS)}\ndef forward(self, x, y):\n    a, b, c = x, y, x * y",
        _block(draw, draw.randint(2, 6), 0),
        f"    return [{', '.join(draw.sample('abc', draw.randint(1, 3)))}]",
    ]
    for name in ("helper", "__private"):
        body = textwrap.indent(_filled(draw, draw.choice(HELPERS)), "    ")
        methods.append(f"{draw.choice(DECORATORS[:3])}\ndef {name}(self, x):\n{body}")
    return HEADER + "\n\nclass Model(Base):\n" + textwrap.indent("\n".join(methods), "    ") + "\n"


def imported(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
