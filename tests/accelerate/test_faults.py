"""Forwards that a fusion could silently change, crash or leak; and what `report` says of them."""

import __future__

import ast
import copy
import gc
import linecache
import pickle
import sys
import threading
import time
import warnings
import weakref

import forwards
import pytest
import torch
import torch.nn.functional as F
from architectures import tiny
from test_blocks import assert_alike, pair
from test_rewriting import Block, Rms, block
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normfuse import accelerate, report, restore
from normfuse.accelerate import marks
from normfuse.accelerate.plan.planning import TOO_SMALL
from normfuse.accelerate.probe import running
from normfuse.tools.bench import host
from normfuse.tools.bench.memory import kept_bytes


@pytest.fixture
def x():
    """Large enough for every fusion at the shipped sizes."""
    return torch.randn(8, 1024, 16, requires_grad=True)


def rows(model):
    return {(entry.name, entry.kind): entry.reason or entry.applied for entry in report(model)}


def with_leaf(leaf):
    module = block(lambda self, x: self.fc2(self.leaf(self.act(self.fc1(x)))))
    module.leaf = leaf
    return module


# ---- Silent changes


@pytest.mark.parametrize("rows", [2**n for n in range(7, 14)])
def test_a_dropout_after_an_add_norm_has_one_mask_with_gradients_or_without(rows):
    """Or a reentrant checkpoint would give the gradient of another function."""

    class Embeddings(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop = nn.LayerNorm(16), nn.Dropout(0.5)

        def forward(self, x, positions):
            return self.drop(self.norm(x + positions))

    def dropped(grad):
        torch.manual_seed(0)
        with torch.set_grad_enabled(grad):
            return model(*given) == 0

    model, given = accelerate(Embeddings()), torch.randn(2, rows, 16, requires_grad=True)
    assert torch.equal(dropped(True), dropped(False))


def test_a_child_that_is_the_identity_only_for_a_tensor(x):
    class First(nn.Module):
        def forward(self, x):
            return x[0] if isinstance(x, tuple) else x

    module = block(lambda self, x: self.fc2(self.act(self.fc1(x))) + self.leaf((x, None)))
    module.leaf = First()
    assert_alike(*pair(module), x)


@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
def test_a_parametrisation_runs_once_for_each_call(early, x):
    stock = Block()
    fused = copy.deepcopy(stock) if early else accelerate(copy.deepcopy(stock))
    for model in (stock, fused):
        torch.manual_seed(0)
        spectral_norm(model.fc1), spectral_norm(model.fc2), spectral_norm(model.norm)
    assert_alike(stock, accelerate(fused), x)
    report(fused)
    assert_close(dict(fused.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=1e-6)


def prune(h):
    h.data[..., ::2] = 0
    return h


def through_data(self, x):
    h = self.act(self.fc1(x))
    h.data[..., ::2] = 0
    return self.fc2(h)


def through_numpy(self, x):
    h = self.act(self.fc1(x))
    [each.detach().numpy().fill(1) for each in h[:1]]
    return self.fc2(h)


def through_a_helper(self, x):
    return self.fc2(prune(self.act(self.fc1(x))))


class Pruning(nn.Module):
    def forward(self, h):
        return prune(h)


class Halves(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(16, 32), nn.GELU())
        self.between, self.second = between, nn.Sequential(nn.Linear(32, 16))

    def forward(self, x):
        return self.second(self.between(self.first(x)))


class PrunedByParent(Halves):
    def forward(self, x):
        return self.second(prune(self.first(x)))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda f=f: block(f) for f in (through_data, through_numpy, through_a_helper)),
        lambda: with_leaf(Pruning()),
        lambda: Halves(Pruning()),
        lambda: PrunedByParent(None),
    ],
)
def test_an_activation_that_is_changed_behind_autograds_back(make, x, calls):
    assert_alike(*pair(make()), x)
    assert calls["activation"] == 2  # and not again for the last product


@pytest.mark.parametrize("name", ["first", "first.1", "between", "second", "second.0"])
def test_the_same_from_a_hook(name, x, calls):
    stock, fused = pair(Halves(nn.Identity()))
    assert_alike(stock, fused, x)
    assert calls["activation"] == 3
    for module in (stock.get_submodule(name), fused.get_submodule(name)):
        if name.startswith("first"):
            module.register_forward_hook(lambda module, args, y: prune(y) is None or None)
        else:
            module.register_forward_pre_hook(lambda module, args: prune(args[0]) is None or None)
    assert_alike(stock, fused, x)


KINDS = (nn.LayerNorm,)


@pytest.mark.parametrize(
    "asks",
    [
        lambda self, x: self.norm(x) if type(self.norm) == nn.LayerNorm else x,  # noqa: E721
        lambda self, x: self.norm(x) if self.norm.__class__ in KINDS else x,
        lambda self, x: self.norm(x) * {nn.LayerNorm: 2}[type(self.norm)],
    ],
)
def test_a_forward_that_asks_for_a_childs_class(asks, x):
    stock, fused = pair(block(asks))
    assert_alike(stock, fused, x)
    assert rows(fused)["norm", "layer_norm"] == "a forward asks for its exact class"


def test_a_subclass_of_a_swapped_class_is_followed(x):
    stock, fused = pair(Block())
    for norm in (stock.norm, fused.norm):

        class Doubled(type(norm)):
            def forward(self, x):
                return 2 * super().forward(x)

        norm.__class__ = Doubled
    assert_alike(stock, fused, x)
    assert_alike(stock, copy.deepcopy(fused), x)
    assert_alike(stock, restore(fused), x)


STATE = threading.local()


class PerThread(nn.Module):
    def forward(self, x):
        return 2 * x if getattr(STATE, "doubles", False) else x


class UnderAutocast(nn.Module):
    def forward(self, x):
        return 2 * x if torch.is_autocast_enabled("cpu") else x


class Forgiving(nn.Module):
    def forward(self, x):
        try:
            return x.clamp(max=0.1)
        except:  # noqa: E722
            return x


@pytest.mark.parametrize("leaf", [PerThread, UnderAutocast, Forgiving])
def test_a_leaf_that_a_probe_would_see_otherwise_is_called(leaf, x, monkeypatch):
    monkeypatch.setattr(STATE, "doubles", True, raising=False)
    with torch.autocast("cpu"):
        assert_alike(*pair(with_leaf(leaf())), x, tolerance=0.05)


@pytest.mark.parametrize("in_place", [False, True])
def test_factors_are_evaluated_from_left_to_right(in_place, x):
    class Track(nn.LayerNorm):
        def forward(self, x):
            owner = self.owner[0]
            owner.level = owner.level.add_(1) if in_place else owner.level + 1
            return x

    stock, fused = pair(
        block(lambda self, x: (1 + self.level) * self.track(x) + self.fc2(self.act(self.fc1(x))))
    )
    for model in (stock, fused):
        model.level, model.track = torch.ones(16), Track(16, elementwise_affine=False)
        model.track.owner = [model]
    vars(fused)[marks.MARK] = marks.Mark(("adaptive_norm", "mlp"))
    assert_close(fused(x), stock(x), rtol=1e-4, atol=1e-4)


def attends_in_place(self, x):
    h = x * 1
    h += self.attention(h, h, h)[0]
    return h


@pytest.mark.parametrize(
    "forward",
    [
        attends_in_place,
        Block.forward,
        lambda self, x: self.fc2(self.drop(self.act(self.fc1(x)) * self.fc1(x))),
        lambda self, x: x + self.norm(self.drop(self.fc2(self.fc1(x.detach()))) + 1 * x.detach()),
    ],
)
@pytest.mark.parametrize("tokens", [2, 40, 300, 3000])
def test_a_reentrant_checkpoint_draws_the_same_masks(forward, tokens):
    module = block(forward)
    module.attention, module.drop.p = nn.MultiheadAttention(16, 2, 0.5), 0.5
    fused, x, results = accelerate(module), torch.randn(2, tokens, 16, requires_grad=True), []
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            torch.manual_seed(0)
            results.append(fused(x))
    assert_close(*results, rtol=1e-4, atol=1e-4)


class Replacing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        y = (F.silu if func is F.gelu else func)(*args, **({} if func is F.gelu else kwargs or {}))
        return y.clamp(-1, 1) if func is F.linear else y


def test_under_a_function_mode_stock_runs(x, calls):
    def inside(self, x):
        with Replacing():
            return self.norm(x + self.fc2(self.act(self.fc1(x))))

    assert_alike(*pair(block(inside)), x)
    with Replacing():
        assert_alike(*pair(Block()), x)
    assert not calls


def test_a_checkpoint_repeats_a_forward_that_ran_under_a_mode(x, calls):
    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    fused = accelerate(Block())
    with Passing():
        y = checkpoint(fused, x, use_reentrant=False)
    y.sum().backward()
    assert not calls
    checkpoint(fused, x, use_reentrant=False).sum().backward()
    assert calls["backward"] == 1


def test_first_calls_on_several_threads_leave_the_warnings_alone(x, tmp_path):
    files = [forwards.imported(tmp_path / f"m{n}.py", forwards.source(n)) for n in range(4)]
    models, before = [accelerate(file.Base()) for file in files], list(warnings.filters)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=accelerate, args=[file.Model()]) for file in files]
        threads += [threading.Thread(target=model.stack, args=[x]) for model in models]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before


def test_first_calls_on_several_threads_never_parse_at_once(x, monkeypatch):
    def parse(*args, original=ast.parse, **kwargs):
        inside.append(None)
        time.sleep(1e-3)
        counts.append(len(inside))
        inside.pop()
        return original(*args, **kwargs)

    model, inside, counts = accelerate(with_leaf(nn.Identity())), [], []
    monkeypatch.setattr(ast, "parse", parse)
    threads = [threading.Thread(target=model, args=[x]) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert set(counts) == {1}


# ---- Crashes and leaks


def test_an_activation_that_is_transposed_after_another_layers_call(x, at_any_size, calls):
    class Transposing(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.act, self.fc2 = nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)

        def forward(self, x):
            h = self.act(self.fc1(x))
            y = self.fc2(x)
            return h.transpose(1, 2) + y.transpose(1, 2)

    assert_alike(*pair(Transposing()), x)
    assert calls["activation"]


@pytest.mark.parametrize("early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", ["fc1", "act", "norm"])
def test_a_scripted_child_is_left(name, early, x, jit):
    stock, fused = pair(Block())
    child = getattr(stock, name)
    setattr(fused, name, jit.trace(child, x) if name == "norm" else jit.script(child))
    fused = accelerate(restore(fused)) if early else fused
    assert_close(fused(x), stock(x), rtol=1e-4, atol=1e-4)
    assert report(fused)


def with_a_comprehension(self, x):
    h = self.fc1(x)
    return self.fc2(self.act(h)), *[part.mean() for part in h.chunk(2, -1)]


def with_a_comprehension_inside(self, x):
    h = self.fc1(x)
    return self.fc2(self.act(h)) + sum([h.mean() for _ in range(2)])


def with_other_arithmetic(self, x):
    h = x + self.fc2(self.fc1(x))
    a = h * x
    b = h - x
    return self.norm(h) + a + b


def with_the_sum_twice(self, x):
    h = x + self.drop(self.fc2(self.fc1(x)))
    h = h + h
    return self.norm(h) * h


def gated_in_place(self, x):
    h = x * 1
    h += torch.sigmoid(h) * self.fc2(self.act(self.fc1(x)))
    return h


@pytest.mark.parametrize(
    "forward",
    [
        with_a_comprehension,
        with_a_comprehension_inside,
        with_other_arithmetic,
        with_the_sum_twice,
        gated_in_place,
    ],
)
def test_no_lazy_value_reaches_the_models_code(forward, x):
    assert_alike(*pair(block(forward)), x)


def test_a_forward_that_names_its_base_through_its_class(x):
    class Derived(Block):
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    assert_alike(*pair(Derived()), x)


def test_gradients_inside_and_after_inference_mode(x):
    stock, fused = pair(Block(Rms))
    with torch.inference_mode(), torch.enable_grad():
        assert_close(fused(x.detach()), stock(x.detach()), rtol=1e-4, atol=1e-4)
        made = x.detach() * 1
    assert_alike(stock.norm, fused.norm, made)


class Reduced(Block):
    def __reduce__(self):
        return Reduced, (), self.__dict__


@pytest.mark.parametrize("make", [lambda: torch.fx.symbolic_trace(nn.Sequential(Block())), Reduced])
def test_a_module_with_its_own_pickling(make, x, calls):
    stock, fused = pair(make())
    assert_close(pickle.loads(pickle.dumps(fused))(x), stock(x), rtol=1e-4, atol=1e-4)
    assert calls["forward"] == 1


def test_a_leaf_that_holds_a_closure_is_freed(x):
    class Scaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.width, self.function = 4, lambda x: x / self.width

        def forward(self, x):
            return self.function(x)

    model = accelerate(with_leaf(Scaling()))
    model(x)
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(each() is not None for each in references)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_ends_in_an_activation(reentrant, x):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(Halves(None) for _ in range(3))

        def forward(self, x):
            for part in self.parts:
                x = part.second(checkpoint(part.first, x, use_reentrant=reentrant))
            return x

    stock, fused = (kept_bytes(lambda m=m: m(x), x.device) for m in pair(Model()))
    assert fused <= stock


def test_a_leaf_that_counts_its_calls_is_declined_once(x, monkeypatch):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model, probes, real = accelerate(with_leaf(Counting())), [], running.isolated
    model(x)
    monkeypatch.setattr(running, "isolated", lambda probe: probes.append(1) or real(probe))
    model(x), model(x)
    assert model.leaf.calls == 3 and not probes


def test_rewriting_is_linear_in_the_branches_before_a_norm(x, tmp_path, calls):
    def work(count):
        tests = "".join(f"    if self.training:\n        k{n} = {n}\n" for n in range(count))
        text = f"def forward(self, x):\n    h = x + x.sin()\n{tests}    return self.norm(h) + h\n"
        model = block(forwards.imported(tmp_path / f"branches{count}.py", text).forward)
        return host.count_calls(lambda: accelerate(copy.deepcopy(model))(x), warm=0).total()

    work(1)
    assert work(24) < 2.5 * work(12) and len(calls.named("add_norm")) == 3


# ---- The report


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
def test_a_compiled_model_says_so_first(how):
    model = accelerate(Block())
    if how == "wrapped":
        model = torch.compile(model, backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    else:
        model.forward = torch.compile(model.forward, backend="eager")
    assert not any(entry.applied for entry in report(model))
    assert str(report(model)).startswith("The model is compiled")


def test_it_tells_what_ran_last(x):
    model = accelerate(Block())
    model.drop.p = 0.0
    assert set(rows(model).values()) == {True}
    model(x[:1, :1])
    assert set(rows(model).values()) == {TOO_SMALL}
    model(x)
    assert set(rows(model).values()) == {True}
    assert set(rows(pickle.loads(pickle.dumps(model))).values()) == {True}


def test_it_names_strides_that_no_kernel_takes():
    mlp = accelerate(nn.Sequential(nn.GELU(), nn.Linear(64, 4)))
    mlp(torch.randn(64, 64, 64, requires_grad=True).transpose(0, 1))
    assert rows(mlp) == {("", "mlp"): "its activation's input is not contiguous"}


def test_a_forward_without_source_has_true_rows():
    exec("def forward(self, x): return self.norm(self.fc2(F.gelu(self.fc1(x))))", scope := {"F": F})
    model = block(scope["forward"])
    del model.act
    assert [kind for name, kind in rows(accelerate(model)) if not name] == ["mlp"]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_it_counts_only_what_could_gain(kind):
    found = report(accelerate(tiny(kind, p=0.0, attn_implementation="sdpa")))
    assert {"attention", "unpad"}.isdisjoint(entry.kind for entry in found)
    assert kind != "llama" or all(entry.applied for entry in found)


CELL = """
import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)

    def forward(self, x: "Tensor"):
        return self.norm(x + self.fc2(F.gelu(self.fc1(x))))
"""


@pytest.mark.parametrize("flags", [0, __future__.annotations.compiler_flag])
def test_a_notebooks_cell_fuses_as_a_file_does(flags, x, calls, monkeypatch):
    name, scope = f"<cell {flags}>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(True), name))
    for statement in ast.parse(CELL).body:  # as IPython does
        exec(compile(ast.Module([statement], []), name, "exec", flags, True), scope)
    assert_alike(*pair(scope["Model"]()), x)
    assert calls.named("add_norm") and calls["activation"] == 3


# ---- The host


@pytest.mark.parametrize("kind", host.MODELS)
def test_a_layer_makes_few_more_python_calls_than_stock(kind):
    most = 1.7 if kind == "gpt2" else 1.5  # its attention has dropout, and its layers are called
    assert host.calls_a_layer(kind, True) <= most * host.calls_a_layer(kind, False)
