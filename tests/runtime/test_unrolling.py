"""The runtime's generated code: it passes the linter, stays short, and its key forgets nothing."""

import builtins
import dataclasses
import functools
import itertools
import json
import random
import subprocess
import sys
import textwrap

import forms
import pytest
import torch
from conftest import forget_backends

from normfuse import backends
from normfuse.ops import OPERATIONS
from normfuse.runtime import bound, route, unrolling
from normfuse.runtime.private import calls
from normfuse.tools.bench.host import count_calls
from normfuse.tools.check.cases import CASES, LAYOUTS

CPU = torch.device("cpu")
# A subclass that another class's `validate` returns has no route of its own.
ROUTED = [kind for kind in OPERATIONS if kind.__name__ != "SampleAdaptiveNorm"]


class RoutedError(Exception):
    pass


@pytest.fixture(scope="module")
def routed():
    """For each operation, the options and operands that the table's small cases give its route."""

    def note(function, kind, options, operands, *_):
        found[kind].append((tuple(kind.Options(*options)), operands))
        raise RoutedError

    found = {kind: [] for kind in ROUTED}
    with pytest.MonkeyPatch.context() as context:
        for kind in ROUTED:
            context.setitem(route.ROUTES[kind.NAME].__globals__, "miss", note)
        forget_backends()
        for case in CASES:
            if torch.Size(case.shape).numel() <= 8_000 and case.function != "linear_cross_entropy":
                routes = case.function != "cross_entropy"  # which in training binds its own call
                with pytest.raises(RoutedError), torch.set_grad_enabled(routes):
                    case.callee(**case.build(CPU)[0])
    for kind, each in found.items():  # the width-sharded ones, which add a group to the options
        for parent in [] if each else [p for p in kind.__mro__[1:] if found.get(p)][:1]:
            each += [((*options, None), operands) for options, operands in found[parent]]
    assert all(found.values())
    return found


def key_of(kind, options, operands):
    """The key that the operation's own route looks up, or None if it has none."""
    function = route.ROUTES[kind.NAME]
    scope = function.__globals__ | {"cache": {}, "miss": lambda *given: given[-1]}
    return type(function)(function.__code__, scope)(None, options, *operands, None, None)


def outcome(kind, options, operands):
    try:
        return route.validate(outcome, kind, options, operands, None)
    except (RuntimeError, TypeError, ValueError) as error:
        return error


# ---- The linter


def test_every_template_passes_the_linter_for_every_operation(routed, monkeypatch, tmp_path):
    def define(source, scope):
        written[textwrap.dedent(source), tuple(sorted(scope))] = None
        return real(source, scope)

    written, real = {}, unrolling.define
    monkeypatch.setattr(unrolling, "define", define)
    monkeypatch.setattr(bound.BoundCall, "launcher", lambda *_: None)
    unrolling.observed(calls.WATCHING)
    names = ("cache", "miss", "has_failed", "forced", "forcing", "any_autocast")
    for kind in OPERATIONS:
        unrolling.route(kind, **dict.fromkeys(names), watching=calls.WATCHING)
    operations = {outcome(kind, *given) for kind in routed for given in routed[kind]}
    assert {type(operation) for operation in operations} == set(OPERATIONS)
    for operation, backend in itertools.product(operations, ("cpu", "triton")):
        call = bound.BoundCall(operation, backend, False, CPU)
        assert call.run
        needs = tuple(dtype is not None for dtype in operation.dtypes)
        for others in () if operation.quantizes else (None, True):
            call.backward_for(needs, [True, *[others] * (len(operation.outputs) - 1)])
    forget_backends()

    functions = {source.split()[1].partition("(")[0] for source, _ in written}
    templates = [text for text in vars(unrolling).values() if str(text).startswith("\n    def ")]
    assert len(functions) == len(templates)
    for index, (source, scope) in enumerate(written):
        given = [name for name in scope if not name.startswith("__")]
        assert not set(given) & set(vars(builtins))
        (tmp_path / f"{index}.py").write_text(f"{' = '.join(given)} = None\n{source}")
    rules = ["--isolated", "--no-cache", "--select", "F,B,PLE", "--output-format", "json"]
    rules += ["--ignore", "F841"]  # a name that only other operations' expressions go on to use
    command = [sys.executable, "-m", "ruff", "check", "--exit-zero", *rules, tmp_path]
    for fault in json.loads(subprocess.check_output(command)):
        with open(fault["filename"]) as file:
            pytest.fail(f"{fault['code']} {fault['message']}, in\n{file.read()}")


# ---- The cost


@pytest.mark.parametrize("form", ["plain", "add with its sum", "glu", "activation", "rotary"])
def test_a_warm_call_enters_little_python(form, fresh_backends):
    """Whatever is added here, every layer of a model pays several times."""
    case = dataclasses.replace(forms.CASES[form], layout="heads" if "rot" in form else "dense")
    arguments = case.build(CPU)[0]
    case.callee(**arguments)
    call = next(iter(bound.cache.values()))
    operands = [arguments.get(name) for name in call.operation.names()]
    draws = call.operation.dropout_p > 0

    def entered():
        return count_calls(functools.partial(call.run, *operands, None, None))["call"] - draws

    # run, the Function's forward, the bound one, and one or two methods of the context.
    assert entered() == 3 + min(call.differentiable, 2)
    with torch.no_grad():
        assert entered() == 1


# ---- The key


def other_option(value, rng):
    """Most often one that is equal, since only those can share a key."""
    if isinstance(value, tuple) and value and type(value[0]) is int:
        return rng.choice([tuple(map(float, value)), (*value[:-1], float(value[-1])), value[-1]])
    if isinstance(value, (int, float)):
        equal = [each(value) for each in (bool, int, float) if each(value) == value]
        return rng.choice([*equal, *equal, 1, 0, -value])
    return value


def other_tensor(tensor, rng, change):
    shape = list(tensor.shape)
    if change == "gradient":
        trains = not tensor.requires_grad and tensor.is_floating_point()
        return tensor.detach().requires_grad_(trains)
    if change == "layout":
        return rng.choice([*LAYOUTS.values()])(tensor) if shape else tensor
    if change == "rank":
        shape = rng.choice([[1, *shape], [2, *shape], shape[1:], []])
    elif shape:
        dim = rng.randrange(len(shape))
        shape[dim] = rng.choice([0, 1, 1, 2, shape[dim] // 2, 2 * shape[dim]])
    return tensor.new_zeros(shape).requires_grad_(tensor.requires_grad)


def neighbour(kind, options, operands, rng):
    """A call with one change: to an option, or to one operand, or to all those of its shape."""
    change = rng.choice(["option", "gradient", "layout", "rank", "rank", "size", "size", "size"])
    if change == "option":  # `center` is not the caller's to give
        given = kind.Options(*options)
        name = rng.choice([name for name in given._fields if name != "center"])
        return tuple(given._replace(**{name: other_option(getattr(given, name), rng)})), operands
    chosen, seed = rng.choice([t for t in operands if t is not None]), rng.random()
    together = rng.random() < 0.5
    return options, tuple(
        other_tensor(t, random.Random(seed), change)
        if t is chosen or (together and t is not None and t.shape == chosen.shape)
        else t
        for t in operands
    )


def is_refused(operation, backend, operands):
    if operation.obstacle(False):  # then no bound call is cached
        return True
    try:
        bound.bind(operation, backend, True, CPU).run(*operands, None, None)
    except unrolling.MISFITS:
        return True
    return False


def faults(kind, given):
    """Calls that share a key with an earlier one, and that its bound call would serve wrongly."""
    rng, seen, shared = random.Random(0), {}, 0
    sharded = "group" in kind.Options._fields  # whose calls would make collectives
    for first in rng.choices(given, k=30):
        family, invalid = [first], []
        for _ in range(40):
            family.append(neighbour(kind, *rng.choice(family[:8]), rng))
        for options, operands in family:
            with torch.set_grad_enabled(grad := rng.random() < 0.8):
                key, found = key_of(kind, options, operands), outcome(kind, options, operands)
            described = options, [None if t is None else tuple(t.shape) for t in operands], found
            if isinstance(found, Exception):
                invalid.append((key, grad, operands, described))
            elif key is not None:
                shared += key in seen
                if seen.setdefault(key, found) != found:
                    yield *described, seen[key]
        for key, grad, operands, described in invalid:
            for backend in ("cpu", "triton") if key in seen and not sharded else ():
                with torch.set_grad_enabled(grad):
                    refused = is_refused(seen[key], backend, operands)
                if not refused:
                    yield *described, backend
    assert shared >= 100


@pytest.fixture
def unlaunched(monkeypatch, fresh_backends):
    """Triton's kernels check nothing, so here they need not run."""
    monkeypatch.setattr(backends.module("triton"), "bind", lambda *_: lambda *_: None)


@pytest.mark.parametrize("kind", ROUTED, ids=lambda kind: kind.NAME)
def test_equal_keys_validate_alike(kind, routed, unlaunched):
    """Or else the bound call refuses the one that does not validate."""
    assert next(faults(kind, routed[kind]), None) is None


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("rotary", "input.ndim, "),
        ("rotary", " and torch.is_grad_enabled()"),
        ("rotary", "sin.shape[-1],"),
        ("scaled_add_norm", ", input_scale.requires_grad"),
        ("channel_norm", ", kind.channels_last(input, {dim})"),
        ("group_norm", "type({num_groups}), "),
    ],
)
def test_a_term_left_out_of_a_key_is_found(name, term, routed, monkeypatch, unlaunched):
    (kind,) = [kind for kind in ROUTED if name == kind.NAME]
    assert term in kind.KEY
    monkeypatch.setattr(kind, "KEY", kind.KEY.replace(term, ""))
    scope = route.ROUTES[name].__globals__
    names = ("cache", "miss", "has_failed", "forced", "forcing", "any_autocast")
    weakened = unrolling.route(kind, **{n: scope[n] for n in names}, watching=calls.WATCHING)
    monkeypatch.setitem(route.ROUTES, name, weakened)
    assert next(faults(kind, routed[kind]), None) is not None
