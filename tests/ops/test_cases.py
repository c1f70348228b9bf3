"""The table of cases against float64, on every back end and instruction set."""

import dataclasses
import math
import platform
import re
import signal
import subprocess
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from conftest import EVERY_ISA
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from relocation import Fenced

from normfuse.backends.cpu import library as cpu
from normfuse.ops import OPERATIONS
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.ops.glu import FUNCTIONS
from normfuse.ops.width_sharded import SHARDED
from normfuse.runtime import bound
from normfuse.runtime.activation import activate
from normfuse.tools.check.cases import CASES, LAYOUTS, OPERANDS, TABLES, Case
from normfuse.tools.check.oracle import excess, excesses


def assert_accurate(case, target):
    target.calls.clear()
    torch.manual_seed(0)
    shares = case.run(target.device)
    assert max(shares.values()) <= 1, shares
    wanted = set() if case.quantized else set(case.operands) - set(case.frozen)
    assert wanted <= shares.keys()
    if target.backend != "reference":
        if case.function == "linear_cross_entropy":  # which launches for each piece
            assert list(target.calls) == ["cross_entropy"] * all(case.shape)
            return
        own = "clamped_glu|glu|scaled_add|rotary|group_norm|activation|cross_entropy"
        if kernel := re.search(own, case.function):
            assert target.calls == {kernel[0]: 1 + bool(wanted)}
            return
        assert target.calls["forward"] == 1
        passed_on = wanted == {"shift"} and not target.calls["backward"]  # it may be dy itself
        assert passed_on or target.calls["backward"] == bool(wanted and "y" in case.loss)


def sampled(case):
    """The interpreter takes longest over calls with several launches or many operands."""
    costly = case.group in ("group_norm", "input_scale", "add_adaptive", "quantized")
    costly |= case.function.endswith("cross_entropy")
    marks = pytest.mark.sampled(7 if costly else 2, only="interpreted")
    return pytest.param(case, id=str(case), marks=marks)


@pytest.mark.parametrize("case", [sampled(case) for case in CASES])
def test_case(case, target):
    if target.interpreted and case.group == "rows":
        case = dataclasses.replace(case, shape=(case.shape[0] // 12, case.shape[1]))
    if target.interpreted and case.shape[-1] > 60000:  # backward has no further regime out there
        case = dataclasses.replace(case, frozen=OPERANDS[case.function])
    assert_accurate(case, target)


def test_the_table_has_every_operation(fresh_backends):
    """But for the width-sharded ones, which need several ranks."""
    for case in CASES:
        if math.prod(case.shape) < 10_000:
            case.callee(**case.build(torch.device("cpu"))[0])
    reached = {type(call.operation) for call in bound.cache.values()}
    assert reached == set(OPERATIONS) - set(SHARDED.values())


def test_a_batch_of_gradients():
    """As a vectorised Jacobian has. That older vmap lacks `flatten` and slices of everything."""
    for case in (c for c in CASES if 0 < math.prod(c.shape) < 10_000 and not c.quantized):
        given = case.build(torch.device("cpu"))[0]
        y = y[0] if isinstance(y := case.callee(**given), tuple) else y
        leaves = [t for t in given.values() if getattr(t, "requires_grad", False)]
        if y.requires_grad:
            batch = torch.stack([y, y]).detach()
            torch.autograd.grad(y, leaves, batch, allow_unused=True, is_grads_batched=True)


def test_fresh_memory_is_nan(kernels):
    assert torch.empty(1000, device=kernels.device).isnan().all()
    if platform.libc_ver()[0] == "glibc":
        assert numpy.isnan(numpy.empty(100_000, numpy.float32)).all()  # which is malloc's


def test_no_result_of_a_few_sums_can_fail_by_chance(calls):
    """A GPU draws other data from a seed than the CPU does."""
    cpu, tried = torch.device("cpu"), 0
    for case in CASES:
        if 0 < math.prod(case.shape) < 20_000:
            leaves = [t for t in case.build(cpu)[0].values() if getattr(t, "requires_grad", False)]
            if any(leaf.numel() < 8 for leaf in leaves):
                tried += 1
                assert max(max(case.run(cpu, seed).values()) for seed in range(40)) <= 1, str(case)
    assert tried >= 8


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("function", "options", "width"),
    [
        ("layer_norm", {}, 1024),
        ("add_rms_norm", {"return_sum": True}, 128),
        ("add_layer_norm", {"dropout_p": 0.1}, 512),
    ],
)
@pytest.mark.sampled(4)
def test_calls_large_enough_to_write_past_the_cache(kernels, function, options, width, dtype):
    if kernels.interpreted:
        pytest.skip("too large for the interpreter")
    rows = (13 << 20) // (width * dtype.itemsize) + 1
    assert_accurate(Case("", function, (rows, width), dtype, options, mean=0), kernels)


@st.composite
def random_cases(draw):
    function = draw(st.sampled_from(list(OPERANDS)[:4]))
    names, dtypes = st.sampled_from(OPERANDS[function]), st.sampled_from(KERNEL_DTYPES)
    leading = draw(st.lists(st.integers(1, 6), max_size=2))
    optional = {
        "eps": st.sampled_from([0.0, 1e-12, 1e-3]),
        "weight_offset": st.sampled_from([1.0, -0.25]),
        "round_before_weight": st.just(True),
        "out_dtype": dtypes,
    }
    if function.startswith("add_"):
        optional |= {
            "alpha": st.sampled_from([-1.0, 0.3, 2.0]),
            "dropout_p": st.sampled_from([0.1, 0.7]),
            "return_sum": st.just(True),
        }
    options = draw(st.fixed_dictionaries({}, optional=optional))
    if "return_sum" in options and draw(st.booleans()):
        options["sum_dtype"] = draw(dtypes)
    return Case(
        "random",
        function,
        (*leading, draw(st.integers(8, 1100))),
        draw(dtypes),
        options,
        draw(st.dictionaries(names, dtypes, max_size=2)),
        without=tuple(draw(st.sets(st.sampled_from(["input_bias", "weight", "bias"])))),
        frozen=tuple(draw(st.sets(names))),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        mean=draw(st.sampled_from([0.0, 1.0, -5.0])),
    )


@st.composite
def random_variants(draw):
    function = draw(st.sampled_from(list(OPERANDS)[4:9]))
    names, dtypes = st.sampled_from(OPERANDS[function]), st.sampled_from(KERNEL_DTYPES)
    leading = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    size, groups = draw(st.integers(8, 150)), draw(st.integers(1, 3))
    shape, of_scale = [*leading, size * groups], None
    if function.startswith("channel"):
        options = {"dim": draw(st.integers(0, len(leading)))}
        shape.insert(options["dim"], shape.pop())
    elif function.startswith("gated"):
        options = {"gate_first": draw(st.booleans()), "group_size": size}
    else:
        options = {"sigmoid": draw(st.booleans())}
        of_scale = (*(draw(st.sampled_from([1, n])) for n in leading), shape[-1])
    return Case(
        "random",
        function,
        tuple(shape),
        draw(dtypes),
        options,
        draw(st.dictionaries(names, dtypes, max_size=1)),
        without=tuple(draw(st.sets(st.sampled_from(["weight", "bias"])))),
        frozen=tuple(draw(st.sets(names))),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        residual_shape=of_scale,
    )


@st.composite
def random_layers(draw):
    function = draw(st.sampled_from(list(OPERANDS)[9:13]))
    names, dtypes = st.sampled_from(OPERANDS[function]), st.sampled_from(KERNEL_DTYPES)
    leading, width = draw(st.lists(st.integers(1, 7), max_size=3)), draw(st.integers(8, 200))
    options, table = {"function": draw(st.sampled_from(FUNCTIONS))}, None
    if function != "glu":
        options, rotated = {"interleaved": draw(st.booleans())}, draw(st.integers(1, width // 2))
        table = [draw(st.sampled_from([1, size])) for size in leading]
        table = (*table[draw(st.integers(0, len(leading))) :], 2 * rotated)
    return Case(
        "random",
        function,
        (*leading, width),
        draw(dtypes),
        options,
        draw(st.dictionaries(names, dtypes, max_size=1)),
        without=tuple(draw(st.sets(st.sampled_from(["weight", "bias"])))),
        frozen=(*TABLES, *draw(st.sets(names))),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        residual_shape=table,
    )


@st.composite
def random_groups(draw):
    names, dtypes = st.sampled_from(OPERANDS["group_norm"]), st.sampled_from(KERNEL_DTYPES)
    positions = draw(st.lists(st.integers(1, 14), max_size=3))
    groups, size = draw(st.integers(1, 4)), draw(st.integers(-(-8 // math.prod(positions)), 20))
    return Case(
        "random",
        "group_norm",
        (draw(st.integers(1, 3)), groups * size, *positions),
        draw(dtypes),
        {"num_groups": groups, "activation": draw(st.sampled_from([None, "silu"]))},
        draw(st.dictionaries(names, dtypes, max_size=1)),
        without=tuple(draw(st.sets(st.sampled_from(["weight", "bias"])))),
        frozen=tuple(draw(st.sets(names))),
        layout=draw(st.sampled_from([*LAYOUTS, *["channels_last"] * 4])),
        mean=draw(st.sampled_from([0.0, 1.0, -5.0])),
    )


@st.composite
def random_scaled(draw):
    function = draw(st.sampled_from([name for name in OPERANDS if name.startswith("add_")]))
    names = st.sampled_from([*OPERANDS[function], "input_scale"])
    dtypes = st.sampled_from(KERNEL_DTYPES)
    leading = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    width = draw(st.integers(32, 200))

    def pattern(last):
        return (*(draw(st.sampled_from([1, size])) for size in leading), last)

    optional = {"alpha": st.just(0.3), "dropout_p": st.just(0.2), "return_sum": st.just(True)}
    frozen, of_input_scale = draw(st.sets(names)), pattern(draw(st.sampled_from([width, width, 1])))
    if math.prod(of_input_scale) < 8:  # so few sums could be nearly all cancellation
        frozen |= {"input_scale"}
    return Case(
        "random",
        function,
        (*leading, width),
        draw(dtypes),
        draw(st.fixed_dictionaries({}, optional=optional)),
        draw(st.dictionaries(names, dtypes, max_size=1)),
        without=tuple(draw(st.sets(st.sampled_from(["input_bias", "weight", "bias"])))),
        frozen=tuple(frozen),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        scale_shape=pattern(width),
        input_scale_shape=of_input_scale,
        quantized=draw(st.sampled_from([None, None, None, torch.int8, torch.float8_e4m3fn])),
    )


@pytest.mark.parametrize(
    "cases", [random_cases, random_variants, random_layers, random_groups, random_scaled]
)
def test_random_calls(target, cases):
    count = 15 if target.backend == "triton" else 100
    count //= 3 if cases in (random_groups, random_scaled) else 1

    @settings(phases=[Phase.generate], max_examples=count)
    @given(cases())
    def check(case):
        assert_accurate(case, target)

    check()


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("kernels", EVERY_ISA, indirect=True)
def test_tensors_beside_an_unmapped_page(kernels, side, step, monkeypatch):
    """Every input and output of each kernel call. A stray read or write ends the process."""
    library = cpu.load()
    fenced = Fenced(library.module, side)
    with monkeypatch.context() as context:
        context.setattr(cpu, "load", lambda: library._replace(module=fenced))
        for case in CASES[::step]:
            assert_accurate(case, kernels)

        @settings(phases=[Phase.generate], max_examples=100 if step == 1 else 50)
        @given(
            random_cases() | random_variants() | random_layers() | random_groups() | random_scaled()
        )
        def check(case):
            assert_accurate(case, kernels)
            x = kernels.randn(*case.shape, dtype=case.dtype, grad=True)
            activate(x, kernels.randn(case.shape[-1], grad=True), "gelu", 0.1).backward(x)

        check()
    assert fenced.calls > 2 * len(CASES) / step


@pytest.mark.parametrize(("side", "offset"), [("start", -1), ("end", 10)])
def test_the_fence_faults(side, offset):
    code = f"import ctypes, relocation; t = relocation.beside_a_fence(10, {side!r}); "
    code += f"print(t.sum(), flush=True); ctypes.string_at(t.data_ptr() + {offset}, 2)"
    run = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE)
    assert run.stdout.startswith(b"tensor(0)") and -run.returncode in (
        signal.SIGSEGV,
        signal.SIGBUS,
    )


def test_the_rule_rejects_torchs_large_means():
    def layer_norm(**arguments):
        return F.layer_norm(**arguments)

    arguments, _ = Case("", "layer_norm", (6, 833), mean=1e4).build(torch.device("cpu"))
    assert excesses(layer_norm, arguments)["y"] > 10


def test_the_rule_rejects_truncation_and_nan():
    exact = torch.randn(1000, dtype=torch.float64)
    truncated = (exact.float().view(torch.int32) & -65536).view(torch.float32)
    assert excess(exact.bfloat16(), exact, torch.bfloat16, 1.25) == pytest.approx(0.8)
    assert excess(truncated, exact, torch.bfloat16, 1.25) > 1.5
    assert excess(exact * math.nan, exact, torch.float32, 1.25) == math.inf
