"""The modules, and all that a swap must not disturb."""

import base64
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import normfuse
from normfuse import accelerate, report, restore, verify
from normfuse.accelerate import swap
from normfuse.runtime.autograd import KernelFunction

# An accelerated nn.LayerNorm(2, elementwise_affine=False), as the first release pickles it.
STORED = base64.b64decode(
    "gASVswIAAAAAAACMGG5vcm1mdXNlLmFjY2VsZXJhdGUuc3dhcJSMB3JlYnVpbGSUk5SMHnRvcmNoLm5uLm1vZHVsZXMu"
    "bm9ybWFsaXphdGlvbpSMCUxheWVyTm9ybZSTlIwKdG9yY2hfbm9ybZSGlFKUfZQojAh0cmFpbmluZ5SIjAtfcGFyYW1l"
    "dGVyc5R9lCiMBndlaWdodJROjARiaWFzlE51jAhfYnVmZmVyc5R9lIwbX25vbl9wZXJzaXN0ZW50X2J1ZmZlcnNfc2V0"
    "lI+UjBNfYmFja3dhcmRfcHJlX2hvb2tzlIwLY29sbGVjdGlvbnOUjAtPcmRlcmVkRGljdJSTlClSlIwPX2JhY2t3YXJk"
    "X2hvb2tzlGgWKVKUjBZfaXNfZnVsbF9iYWNrd2FyZF9ob29rlE6MDl9mb3J3YXJkX2hvb2tzlGgWKVKUjBpfZm9yd2Fy"
    "ZF9ob29rc193aXRoX2t3YXJnc5RoFilSlIwcX2ZvcndhcmRfaG9va3NfYWx3YXlzX2NhbGxlZJRoFilSlIwSX2Zvcndh"
    "cmRfcHJlX2hvb2tzlGgWKVKUjB5fZm9yd2FyZF9wcmVfaG9va3Nfd2l0aF9rd2FyZ3OUaBYpUpSMEV9zdGF0ZV9kaWN0"
    "X2hvb2tzlGgWKVKUjBVfc3RhdGVfZGljdF9wcmVfaG9va3OUaBYpUpSMGl9sb2FkX3N0YXRlX2RpY3RfcHJlX2hvb2tz"
    "lGgWKVKUjBtfbG9hZF9zdGF0ZV9kaWN0X3Bvc3RfaG9va3OUaBYpUpSMCF9tb2R1bGVzlH2UjBBub3JtYWxpemVkX3No"
    "YXBllEsChZSMA2Vwc5RHPuT4tYjjaPGMEmVsZW1lbnR3aXNlX2FmZmluZZSJjA9fbm9ybWZ1c2Vfa2luZHOUjApsYXll"
    "cl9ub3JtlIWUdWIu"
)


class Doubling(nn.LayerNorm):
    def forward(self, x):
        return 2 * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)


@pytest.fixture
def model():
    model = nn.Sequential(
        nn.LayerNorm(8), nn.Linear(8, 8), nn.RMSNorm(8), nn.LayerNorm(8, bias=False)
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model[3].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model


@pytest.fixture
def x():
    return torch.randn(5, 8)


modules = pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LayerNorm", {"normalized_shape": 8}),
        ("LayerNorm", {"normalized_shape": (5, 8), "bias": False, "eps": 0.1}),
        ("LayerNorm", {"normalized_shape": [8], "elementwise_affine": False}),
        ("RMSNorm", {"normalized_shape": 8}),
        ("RMSNorm", {"normalized_shape": (5, 8), "eps": 0.1, "elementwise_affine": False}),
    ],
)


@modules
def test_modules_are_torchs(name, arguments, x, calls):
    theirs, ours = getattr(nn, name)(**arguments), getattr(normfuse, name)(**arguments)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert_close(ours(x), theirs(x))
    assert_close(pickle.loads(pickle.dumps(ours))(x), theirs(x))
    assert calls["forward"] == 2


@modules
def test_scripted_modules(name, arguments, x, jit):
    module = getattr(normfuse, name)(**arguments)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    assert_close(jit.script(module)(x), module(x))


def test_outputs_and_gradients(model, x, native, at_any_size):
    model, x = model.to(native.device), x.to(native.device)
    results = []
    for each in (copy.deepcopy(model), accelerate(model)):
        y = each(x)
        y.cos().sum().backward()
        results.append([y, *(parameter.grad for parameter in each.parameters())])
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert native.calls == {"forward": 3, "backward": 3}


def test_nothing_else_about_the_model_changes(model, x, calls):
    def describe():
        return (
            [
                (name, id(p), p.requires_grad)
                for name, p in model.state_dict(keep_vars=True).items()
            ],
            [(id(module), type(module).__name__, module.training) for module in model.modules()],
            repr(model),
        )

    other, before, classes = copy.deepcopy(model), describe(), list(map(type, model))
    assert accelerate(model) is model
    assert describe() == before
    assert all(map(isinstance, model, classes))
    other(x)
    assert not calls

    accelerate(model)
    assert restore(model) is model
    assert describe() == before and list(map(type, model)) == classes
    assert vars(model[0]).keys() == vars(other[0]).keys()


def test_an_earlier_optimizer_and_later_attributes_take_effect(model, x):
    stock = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (stock, model)]
    accelerate(model)
    for each, optimizer in zip((stock, model), optimizers, strict=True):
        each[0].eps, each[3].bias = 0.5, nn.Parameter(torch.ones(8))
        each(x).cos().sum().backward()
        optimizer.step()
    assert_close(model.state_dict(), stock.state_dict())


def test_hooks_from_before_and_after(model, x):
    seen = []
    model[0].register_forward_pre_hook(lambda *_: seen.append("before"))
    accelerate(model)
    model[0].register_forward_hook(lambda *_: seen.append("after"))
    model(x)
    assert seen == ["before", "after"]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_fused_and_independent(model, x, duplicate, calls, at_any_size):
    expected = model(x)
    twin = duplicate(accelerate(model))
    nn.init.zeros_(model[0].weight)
    assert_close(twin(x), expected)
    assert calls["forward"] == 3
    assert twin[3].weight is twin[0].weight
    assert b"normfuse" not in pickle.dumps(restore(twin))


def test_a_stored_pickle_opens(calls, at_any_size):
    assert pickle.loads(STORED)(torch.tensor([1.0, 3.0])).tolist() == pytest.approx([-1, 1], 1e-4)
    assert calls["forward"] == 1


def test_a_data_parallel_replica_uses_its_own_parameters(model, x, calls, at_any_size):
    replica = accelerate(model)[2]._replicate_for_data_parallel()
    replica.weight = torch.zeros(8)
    assert not replica(x).any()
    assert calls["forward"] == 1


def test_wrappers_added_after_the_swap(model, x, calls, at_any_size):
    accelerate(model)
    parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    inner = model[0].forward
    model[0].forward = lambda x: inner(x)  # as offloading libraries do
    fused = copy.deepcopy(model)(x)
    assert calls["forward"] == 2  # only its own code may read a parametrized weight
    assert_close(restore(model)(x), fused)
    assert calls["forward"] == 2


def test_the_report_gives_each_reason():
    patched = nn.LayerNorm(8)
    patched.forward = lambda x: x
    parts = {"[red]a": nn.RMSNorm(8), "b": Doubling(8), "c": normfuse.LayerNorm(8), "d": patched}
    model = nn.ModuleDict(parts | {"stack": nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))})
    assert report(accelerate(model, norms=False))[0][2:] == (
        False,
        "accelerate has not run on it with norms=True",
    )
    assert [(e.name, e.kind, e.applied, e.reason) for e in report(accelerate(model))] == [
        ("[red]a", "rms_norm", True, ""),
        ("b", "norm", False, "its outputs match no LayerNorm or RMSNorm"),
        ("c", "layer_norm", True, "it is normfuse's own"),
        ("d", "layer_norm", False, "its forward was replaced on the instance"),
        ("stack.0", "layer_norm", True, ""),
        ("stack.1", "layer_norm", True, ""),
    ]
    text = str(report(model))
    assert "4 of 6 fused" in text and "stack" not in text
    text = str(report(restore(model)))
    assert "[red]a" in text and text.count("stack.*") == 1


def test_a_failure_partway_changes_nothing(model, monkeypatch):
    def apply(module, *arguments):
        if module is model[3]:
            raise MemoryError
        return real(module, *arguments)

    accelerate(model[0])
    before, real = [(type(m), set(vars(m))) for m in model], swap.apply
    monkeypatch.setattr(swap, "apply", apply)
    with pytest.raises(MemoryError):
        accelerate(model)
    assert [(type(m), set(vars(m))) for m in model] == before


def test_verify_leaves_the_model_and_names_what_differs(model, x, monkeypatch):
    assert verify(model, x)[2:] == (1, 4)
    assert model.training and type(model[0]) is nn.LayerNorm and model[1].weight.grad is None
    real = KernelFunction.forward
    wrong = staticmethod(lambda *given: (real(*given)[0].mul_(1.01).add_(x, alpha=0.01),))
    monkeypatch.setattr(KernelFunction, "forward", wrong)
    with pytest.raises(AssertionError, match="verify: output differs by"):
        verify(accelerate(model), x)
    assert all(entry.applied for entry in report(model))


def test_every_kind_of_block_survives_a_pickle(at_any_size, calls):
    layer = nn.TransformerDecoderLayer(16, 2, 32, 1e-12, "gelu")
    mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    twins, x = saved_and_loaded(accelerate(nn.ModuleList([layer, mlp]))), torch.randn(3, 2, 16)
    assert_close(twins[1](twins[0](x, x)), restore(mlp)(restore(layer)(x, x)))
    assert calls == {"forward": 3, "activation": 4}


@pytest.mark.parametrize("function", [accelerate, report, restore, verify])
def test_something_that_is_no_model(function):
    with pytest.raises(TypeError, match=r"model is dict, expected a torch\.nn\.Module"):
        function({})


def test_torchscript_takes_an_accelerated_model(model, x, calls, jit):
    expected = model(x)
    assert_close(jit.script(accelerate(model))(x), expected)
    assert not calls


def test_compilers_take_an_accelerated_model(model, x, calls, at_any_size):
    expected = model(x)
    accelerate(model)
    assert_close(
        torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x), expected
    )
    assert_close(torch.export.export(model, (x + 1,)).module()(x), expected)
    assert_close(torch.func.vmap(model)(x), expected)
    assert not calls  # each of them sees the original forward
    assert_close(torch.fx.symbolic_trace(model)(x), expected)
    assert calls["forward"] == 3


def test_a_model_built_on_meta(model, x, calls, at_any_size):
    empty = accelerate(copy.deepcopy(model).to("meta"))
    assert empty(x.to("meta")).shape == x.shape
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_close(empty(x), model(x))
    assert calls["forward"] == 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_with_padding(calls):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16)).eval()
    encoder.layers[1].norm1.register_forward_hook(lambda *_: None)  # children get nested tensors
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        assert_close(accelerate(encoder)(x, src_key_padding_mask=padding), expected)
    assert (
        calls["forward"] == 1
    )  # the last norm: a nested tensor would take a launch for each sample
