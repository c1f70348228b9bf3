"""Of other libraries' models that add and then normalise in one forward, how many have that fused.

Stock's own run decides which models those are, with none of normfuse's code. A model counts if one
call of a module adds two floating-point tensors, and then gives that sum or a view of it to a norm:
a child whose class has LayerNorm or RMSNorm in its name or a base's, or torch's function.
"""

import copy
import re
from collections import Counter
from contextlib import ExitStack

import libraries
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normfuse import accelerate, report
from normfuse.accelerate.probe.running import distance, noise

pytestmark = [pytest.mark.slow, libraries.installed, pytest.mark.filterwarnings("ignore")]

_SIZES = r"test zepto atto femto pico nano xx tiny _ti _t\b xs small _s\b [btms]0 base".split()


def is_norm(module):
    return any(re.search("(?i)(layer|rms)norm", kind.__name__) for kind in type(module).__mro__)


class Sums(TorchFunctionMode):
    """Notes the classes of the modules that add and then normalise."""

    def __init__(self):
        super().__init__()
        self.found, self._calls = set(), []

    def enter(self, module, args):
        if is_norm(module) and args:
            self._normalised(args[0])
        self._calls.append((module, []))

    def leave(self, *_):
        self._calls.pop()

    def _normalised(self, x):
        module, sums = self._calls[-1]
        if any(x.untyped_storage() is h.untyped_storage() for h in sums) and not is_norm(module):
            self.found.add(type(module).__name__)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").strip("_")
        if name in ("layer_norm", "rms_norm"):
            self._normalised(args[0])
        elif name in ("add", "radd", "iadd") and self._calls:
            if all(isinstance(x, Tensor) and x.is_floating_point() for x in args[:2]):
                self._calls[-1][1].append(result)
        return result


def adders(model, inputs):
    with ExitStack() as stack, torch.no_grad(), Sums() as sums:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(sums.enter))
            stack.enter_context(module.register_forward_hook(sums.leave))
        model(*inputs)
    return sums.found


def timms_families():
    """From each of timm's files, the model whose name says that it is the smallest."""

    def rank(name):
        return [not re.search(word, name) for word in _SIZES], len(name), name

    timm = libraries.imported("timm")
    for names in filter(None, (timm.list_models(module=file) for file in timm.list_modules())):
        with torch.device("meta"):
            model = timm.create_model(name := min(names, key=rank))
        if any(map(is_norm, model.modules())) and sum(map(torch.numel, model.parameters())) < 1e8:
            size = model.default_cfg["input_size"]
            smaller = {"img_size": 256} if size[-1] > 1000 else {}
            model = timm.create_model(name, num_classes=10, **smaller).eval()
            for vector in (each for each in model.parameters() if each.ndim == 1):
                vector.data += 0.05 * torch.randn_like(vector)
            yield f"timm's families/{name}", model, (noise(1, *(3, 256, 256) if smaller else size),)


def the_sample():
    return ((name, *libraries.build(name)) for name in libraries.MODELS)


def step(model, inputs):
    y = model(*inputs)
    y = y if isinstance(y, Tensor) else y[0]
    leaves = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad((y * noise(*y.shape)).sum(), leaves, materialize_grads=True)
    return y.detach(), gradients


def assert_stocks(name, got, expected):
    assert got[0].stride() == expected[0].stride() and distance(got[0], expected[0]) < 1e-4, name
    floor = max(each.norm() for each in expected[1]) / 100
    for ours, stock in zip(got[1], expected[1], strict=True):
        assert (ours - stock).norm() <= 2e-3 * stock.norm().clamp(floor), name


@pytest.mark.parametrize("models", [the_sample, timms_families])
def test_the_share_of_models_with_a_fused_addition(models, calls, at_any_size):
    """The counts of docs/fusions.md."""
    counted, fused, built = Counter(), Counter(), Counter()
    for name, stock, inputs in models():
        for module in stock.modules():  # whose masks would differ
            module.training &= not re.search("Drop", type(module).__name__)
        built[library := name.partition("/")[0]] += 1
        if not (classes := adders(stock, inputs)):
            continue
        calls.clear()
        model = accelerate(copy.deepcopy(stock))
        assert_stocks(name, step(model, inputs), step(stock, inputs))
        ran = any("residual" in each.names() for each in calls.forwards if each.KERNEL == "norm")
        counted[library] += 1
        fused[library] += ran
        if not ran:
            owners = {n for n, each in model.named_modules() if type(each).__name__ in classes}
            why = {e.reason for e in report(model) if e.name in owners and e.kind == "residual"}
            print(name, sorted(classes), why)
            assert why and (all(why) or calls["scaled_add"]), name
    print({each: f"{fused[each]} of {counted[each]}, of {built[each]} built" for each in built})
    assert fused.total() >= 0.85 * counted.total()
