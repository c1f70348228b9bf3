"""Stores what the installed normfuse makes, in a folder named after its commit.

    PYTHONPATH=tests/support python tests/released/make.py COMMIT

Run it once for each release, with that release installed. A stored folder never changes.
"""

import functools
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import released_models
import torch
import typer
from released_models import WIDTH
from torch import nn

import normfuse
from normfuse import distributed
from normfuse.compat import apex, colossalai, open_lm, protenix

ADAPTERS = ("antmmf", "apex", "colossalai", "ixformer", "open_lm", "protenix")
NAMESPACES = ("normfuse", "normfuse.distributed", *(f"normfuse.compat.{a}" for a in ADAPTERS))
APEX_MODULES = [name for name in apex.__all__ if name[0].isupper()]

MODULES = {
    "LayerNorm": functools.partial(normfuse.LayerNorm, WIDTH, save_output=True),
    "RMSNorm": functools.partial(normfuse.RMSNorm, WIDTH),
    "LayerNorm2d": functools.partial(normfuse.LayerNorm2d, 3),
    "RMSNorm2d": functools.partial(normfuse.RMSNorm2d, 3),
    "distributed.LayerNorm": functools.partial(distributed.LayerNorm, WIDTH, mode="width"),
    "distributed.RMSNorm": functools.partial(distributed.RMSNorm, WIDTH, mode="sequence"),
    **{f"apex.{name}": functools.partial(getattr(apex, name), WIDTH) for name in APEX_MODULES},
    "colossalai.LayerNorm1D": functools.partial(colossalai.LayerNorm1D, WIDTH),
    "open_lm.LayerNorm": functools.partial(open_lm.LayerNorm, WIDTH, elementwise_bias=False),
    "open_lm.LPLayerNorm": functools.partial(open_lm.LPLayerNorm, WIDTH),
    "open_lm.RmsNorm": functools.partial(open_lm.RmsNorm, WIDTH),
    "protenix.FusedLayerNorm": functools.partial(protenix.FusedLayerNorm, WIDTH, False),
    "accelerated": lambda: normfuse.accelerate(released_models.EveryHandler(), unpad=True),
    "GroupNorm": functools.partial(normfuse.GroupNorm, 1, 3, activation="silu"),
    "accelerated later": lambda: normfuse.accelerate(released_models.LaterKinds()),
}
BENCHMARKS = {
    "norms": ("--quick", "--op", "add_rms_norm", "--dtype", "float32", "--shape", "4x32"),
    "adapters": ("adapters",),
    "models": ("models", "--quick", "--work", "llama-float32"),
}


class EveryFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        y = normfuse.rms_norm(normfuse.layer_norm(x, WIDTH, self.w, self.b), [WIDTH], self.w)
        y, h = normfuse.add_rms_norm(y, x, self.w, alpha=0.5, return_sum=True, weight_offset=1.0)
        y = normfuse.add_layer_norm(y, h, self.w, self.b, input_bias=self.b)
        y = normfuse.channel_rms_norm(normfuse.channel_layer_norm(y), self.w, dim=2)
        y = normfuse.gated_rms_norm(y, x, self.w, gate_first=True, group_size=4)
        y = normfuse.adaptive_layer_norm(y, x[:, :1], h[:, :1])
        return normfuse.adaptive_rms_norm(y, x, None, sigmoid=True)


class LaterFunctions(EveryFunction):
    def forward(self, x):
        first, table = x[:, :1], x[0].detach()
        y = normfuse.glu(normfuse.group_norm(x, 1, activation="silu"), x, function="gelu")
        y = normfuse.rotary(y, table, table, interleaved=True)
        y = normfuse.rotary_rms_norm(y, table, table, self.w)
        y = normfuse.rotary_layer_norm(y, table, table, self.w, self.b)
        y = normfuse.add_rms_norm(y, x, self.w, input_scale=first)
        y = normfuse.add_adaptive_layer_norm(y, x, first, first, input_scale=self.w)
        y = normfuse.add_adaptive_rms_norm(y, x, x, None, sigmoid=True)
        return y * normfuse.quantized(normfuse.rms_norm, torch.int8)(table, WIDTH)[1]


def step(module, x):
    """The output, and the gradient of the input and of each parameter."""
    y = module(x := x.clone().requires_grad_())
    return [y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])]


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, getattr(p.default, "__name__", repr(p.default))] for p in found]


def surface():
    """The parameters of each public function, constructor and method, and the command's flags."""
    found = {}
    for namespace in NAMESPACES:
        module = importlib.import_module(namespace)
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{namespace}.{name}"] = parameters_of(value)
            if isinstance(value, type) and issubclass(value, nn.Module):
                found[f"{namespace}.{name}.forward"] = parameters_of(value.forward)
            elif hasattr(value, "apply"):
                found[f"{namespace}.{name}.apply"] = parameters_of(value.apply)
    app = importlib.import_module("normfuse.__main__").app
    for name, command in typer.main.get_command(app).commands.items():
        found[f"normfuse {name}"] = [
            [" ".join(p.opts + p.secondary_opts), p.param_type_name, repr(p.default)]
            for p in command.params
        ]
    return found


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    modules = {name: build().eval() for name, build in MODULES.items()}
    modules["fx"] = torch.fx.symbolic_trace(EveryFunction())
    modules["fx later"] = torch.fx.symbolic_trace(LaterFunctions())
    for module in modules.values():
        for parameter in module.parameters():
            nn.init.normal_(parameter, 0.5, 0.3)
    x = torch.randn(2, 3, WIDTH)
    torch.save(modules, folder / "modules.pt")
    torch.save({name: each.state_dict() for name, each in modules.items()}, folder / "states.pt")
    torch.save((x, {name: step(each, x) for name, each in modules.items()}), folder / "values.pt")
    torch.save(normfuse.report(modules["accelerated"]), folder / "report.pt")
    torch.save(normfuse.verify(modules["accelerated"], x), folder / "verification.pt")
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in surface().items())
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, arguments in BENCHMARKS.items():
        command = [sys.executable, "-m", "normfuse", "bench"]
        subprocess.run([*command, *arguments, "--output", folder / f"{name}.json"], check=True)
        shown = subprocess.check_output([*command, "--load", folder / f"{name}.json"])
        (folder / f"{name}.txt").write_bytes(shown)
    (folder / "norms.png").unlink()
