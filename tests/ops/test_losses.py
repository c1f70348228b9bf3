"""Both losses: values at the edges, errors, and the faults that fused losses have had."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import EVERY_ISA, INTERPRETED, ON_GPU
from torch.testing import assert_close

from normfuse import cross_entropy, linear_cross_entropy
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.ops.loss import CrossEntropy
from normfuse.runtime import route
from normfuse.runtime.loss import pieces
from normfuse.tools.bench.memory import kept_bytes, peak_bytes
from normfuse.tools.check.cases import Case

CPU = torch.device("cpu")
exactly = functools.partial(assert_close, rtol=0, atol=0, equal_nan=True)
close = functools.partial(assert_close, rtol=1e-5, atol=1e-6, equal_nan=True)


def stock(x, weight, labels, bias=None, *, scale=1.0, softcap=None, **options):
    z = F.linear(x, weight, bias).float() * scale
    return F.cross_entropy(softcap * torch.tanh(z / softcap) if softcap else z, labels, **options)


def whole(x, weight, labels, bias=None, **options):
    return cross_entropy(F.linear(x, weight, bias), labels, **options)


heads = pytest.mark.parametrize("ours", [whole, linear_cross_entropy])


@pytest.fixture
def small_pieces(monkeypatch):
    for name in ("_FEWEST_ROWS", "_MOST_ROWS", "_FEWEST_LOGITS"):
        monkeypatch.setattr(pieces, name, 8)
    monkeypatch.setitem(pieces._BLOCK_ELEMENTS, "cpu", 512)


def head_of(device="cpu", rows=45, width=16, classes=70, dtype=torch.float32):
    x = torch.randn(rows, width, device=device).to(dtype).requires_grad_()
    weight = (torch.randn(classes, width, device=device) / 4).to(dtype).requires_grad_()
    labels = torch.randint(classes, (rows,), device=device)
    labels[1::3] = -100
    return x, weight, labels


def results(function, *arguments, dy=None, **options):
    loss = function(*arguments, **options)
    leaves = [t for t in arguments if t.requires_grad]
    dy = torch.ones_like(loss) if dy is None else dy
    return [loss.detach(), *torch.autograd.grad(loss, leaves, dy)]


def error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


# ---- Values


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.sampled(5, only="interpreted")
def test_infinite_and_nan_logits_are_as_in_torch(target, dtype, smoothing):
    x, labels = target.randn(8, 4200, dtype=dtype), torch.full((8,), 4100, device=target.device)
    x[0, ::3] = x[1, :4099] = x[2, 4100] = x[3] = -math.inf
    x[4, 7], x[5, 7], x[6, -1] = math.inf, math.nan, math.nan
    x[7, :50] = torch.finfo(torch.float16).min
    options = {"reduction": "none", "label_smoothing": smoothing}
    y, dx = results(cross_entropy, x.requires_grad_(), labels, **options)
    wide = x.detach().double().requires_grad_()
    exact, dwide = results(F.cross_entropy, wide, labels, **options)
    close(y, exact.float())
    assert_close(dx, dwide.to(dtype), equal_nan=True)


def test_a_cap_holds_infinite_logits_and_keeps_a_nan(target):
    x = target.tensor([[math.inf, -math.inf, 0.5], [0.0, math.nan, 1.0]], grad=True)
    labels = torch.tensor([2, 2], device=target.device)
    close(
        results(cross_entropy, x, labels, softcap=3.0, reduction="none"),
        results(lambda x: F.cross_entropy(3 * (x / 3).tanh(), labels, reduction="none"), x),
    )


def test_a_nan_with_any_payload_shows(kernels):
    x = torch.zeros(3, 40, dtype=torch.int32, device=kernels.device)
    x[:, 5] = torch.tensor([0x7FC00101, 0x7FFFFFFF, -1])
    labels = torch.zeros(3, dtype=torch.int64, device=kernels.device)
    for cap in (None, 3.0):
        assert (
            cross_entropy(x.view(torch.float32), labels, reduction="none", softcap=cap)
            .isnan()
            .all()
        )


def test_rising_logits_and_equal_ones(target):
    x = torch.arange(20000.0, device=target.device) * target.tensor([[0.0], [1e-3], [1.0]])
    labels = torch.tensor([5, 5, 19990], device=target.device)
    options = {"reduction": "none", "label_smoothing": 0.2}
    got = results(cross_entropy, x.requires_grad_(), labels, **options)
    exact = results(F.cross_entropy, x.detach().double().requires_grad_(), labels, **options)
    assert_close(got, exact, rtol=1e-6, atol=1e-7, check_dtype=False)


@heads
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_label_ignored_is_as_in_torch(native, ours, reduction, dtype):
    x, weight, labels = head_of(native.device, dtype=dtype)
    given = x, weight, labels.fill_(-100)
    exactly(*(results(f, *given, reduction=reduction) for f in (ours, stock)))


def test_an_ignored_row_is_never_read_and_has_no_gradient(target):
    x, labels = target.randn(3, 40), torch.tensor([1, -100, 2], device=target.device)
    x[1] = math.nan
    dy = target.tensor([1.0, math.inf, 1.0])
    y, dx = results(cross_entropy, x.requires_grad_(), labels, reduction="none", dy=dy)
    assert y[1] == 0 and (target.backend == "reference" or not dx[1].any())


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=str)
def test_narrower_labels(native, dtype):
    x, labels = native.randn(5, 300), torch.tensor([0, 156, 3, 255, 9], device=native.device)
    exactly(cross_entropy(x, labels.to(dtype)), cross_entropy(x, labels))


@pytest.mark.parametrize("kernels", EVERY_ISA, indirect=True)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.sampled(3)
def test_a_gradient_large_enough_to_go_past_the_cache(kernels, dtype):
    shape = ((13 << 20) // (4099 * dtype.itemsize), 4099)  # with every alignment
    assert max(Case("", "cross_entropy", shape, dtype).run(CPU).values()) <= 1


@pytest.mark.parametrize("shape", [(37, 5000), (70001, 3)], ids=str)
def test_the_bits_depend_on_neither_the_threads_nor_the_batch(shape):
    x, labels = torch.randn(shape, requires_grad=True), torch.randint(shape[1], shape[:1])
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            found.append(results(cross_entropy, x, labels, label_smoothing=0.1))
    finally:
        torch.set_num_threads(before)
    exactly(found[1:], found[:1] * 2)
    close(found[0][0], F.cross_entropy(x, labels, label_smoothing=0.1))
    rows = functools.partial(results, cross_entropy, reduction="none")
    exactly(rows(x[5:], labels[5:]), [t[5:] for t in rows(x, labels)])


def test_shifted_logits_are_read_in_place():
    x, labels = torch.randn(4, 33, 1000, requires_grad=True), torch.randint(1000, (4, 33))
    assert peak_bytes(lambda: cross_entropy(x[:, :-1], labels[:, 1:]), CPU) < x.nbytes / 50
    got = results(lambda x: cross_entropy(x[:, :-1], labels[:, 1:]), x)
    close(got, results(lambda x: F.cross_entropy(x[:, :-1].mT, labels[:, 1:]), x))


@pytest.mark.slow
def test_more_than_two_to_the_31_logits():
    """They take 4 GB, and their gradient is written over them."""
    row = torch.randn(1, 262144, dtype=torch.bfloat16, requires_grad=True)
    labels, seen = torch.arange(8195), []
    logits = row.expand(8195, -1).contiguous()
    logits.register_hook(lambda gradient: seen.append(gradient[-1:].clone()))
    logits = logits.view(5, 1639, -1)
    losses = cross_entropy(logits, labels.view(5, -1), reduction="none")
    del logits
    losses.sum().backward()
    expected = results(cross_entropy, row, labels[-1:], reduction="none")
    exactly([losses.detach()[-1, -1:], *seen], expected)


# ---- Errors


@heads
@pytest.mark.parametrize("label", [70, -1, 2**40])
def test_a_label_out_of_range(ours, label):
    x, weight, labels = head_of()
    ours(x, weight, labels)
    labels[30] = label
    with pytest.raises(IndexError, match=rf"entropy: target has the label {label}, .* \[0, 70\)"):
        ours(x, weight, labels)


@pytest.mark.parametrize("kernels", [*EVERY_ISA, INTERPRETED, ON_GPU], indirect=True)
def test_the_kernels_themselves_follow_no_bad_label(kernels):
    """A GPU's assert stops nothing that is already running, and a label may change after it."""
    x, labels = kernels.randn(2, 40, grad=True), torch.tensor([2**40, -7], device=kernels.device)
    call = functools.partial(route.run, cross_entropy, CrossEntropy, tuple(CrossEntropy.Options()))
    if kernels.backend == "cpu":
        with pytest.raises(IndexError, match="target has the label 1099511627776"):
            call((x, labels))
    else:
        call((x, labels)).sum().backward()


X, W, T = torch.ones(2, 3, 8), torch.ones(5, 8), torch.zeros(2, 3, dtype=torch.int64)
BAD = {
    "input is list": (TypeError, {"input": [1.0]}),
    "input has dtype torch.int64": (TypeError, {"input": X.long()}),
    r"input has shape \(\)": (ValueError, {"input": X.sum()}),
    "input has layout": (TypeError, {"input": X.to_sparse()}),
    "target is NoneType": (TypeError, {"target": None}),
    "target has dtype torch.float32": (TypeError, {"target": X}),
    r"target has shape \(3, 2\), expected \(2, 3\)": (ValueError, {"target": T.T}),
    r"target has shape \(6,\)": (ValueError, {"target": T.flatten()}),
    "target is on meta": (ValueError, {"target": T.to("meta")}),
    "ignore_index is 1.5": (TypeError, {"ignore_index": 1.5}),
    "ignore_index is 18446744073709551616": (TypeError, {"ignore_index": 2**64}),
    "reduction is 'max'": (ValueError, {"reduction": "max"}),
    "label_smoothing is 2": (ValueError, {"label_smoothing": 2}),
    "scale is 0": (ValueError, {"scale": 0}),
    "softcap is -1": (ValueError, {"softcap": -1}),
    "softcap is nan": (ValueError, {"softcap": math.nan}),
    r"weight has shape \(8, 5\)": (ValueError, {"weight": W.T}),
    r"weight has shape \(0, 8\)": (ValueError, {"weight": W[:0]}),
    "weight has dtype torch.bfloat16": (TypeError, {"weight": W.bfloat16()}),
    r"bias has shape \(8,\), expected \(5,\)": (ValueError, {"bias": W[0]}),
}


@pytest.mark.parametrize("message", BAD)
def test_an_error_names_the_argument(message):
    kind, changed = BAD[message]
    good = {linear_cross_entropy: {"input": X, "weight": W, "target": T}}
    if not {"weight", "bias"} & changed.keys():
        good[cross_entropy] = {"input": X, "target": T}
    for function, given in good.items():
        function(**given)
        with pytest.raises(kind, match=f"^{function.__name__}: {message}"):
            function(**given | changed)


# ---- In training


@heads
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_each_row_gets_its_own_gradient_and_the_loss_may_change_in_place(
    native, small_pieces, ours, reduction, frozen
):
    def changed(function, *given):
        loss = function(*given, reduction=reduction)
        loss *= 2
        return loss

    x, weight, labels = head_of(native.device)
    given = x, weight.requires_grad_(not frozen), labels
    dy = native.randn(45) if reduction == "none" else native.tensor(-0.3)
    got, expected = (results(functools.partial(changed, f), *given, dy=dy) for f in (ours, stock))
    assert_close(got, expected, rtol=1e-5, atol=1e-5)


@heads
def test_uneven_micro_batches_equal_one_batch(native, small_pieces, ours):
    x, weight, labels = head_of(native.device)
    for rows in (slice(3), slice(3, 4), slice(4, 5), slice(5, None)):  # the third is all ignored
        (ours(x[rows], weight, labels[rows], reduction="sum") / (labels >= 0).sum()).backward()
    close([x.grad, weight.grad], results(stock, x, weight, labels)[1:])


@heads
@pytest.mark.parametrize(
    "options", [{"softcap": 30.0}, {"scale": 0.0625}, {"scale": 8, "softcap": 5}]
)
def test_a_cap_a_scale_and_a_bias_with_logits_far_past_the_cap(native, small_pieces, ours, options):
    x, weight, labels = head_of(native.device)
    given = (40 * x).detach().requires_grad_(), weight, labels, native.randn(70, grad=True)
    assert F.linear(*given[:2]).max() > 100
    for got, expected in zip(*(results(f, *given, **options) for f in (ours, stock)), strict=True):
        assert error(got, expected) < 1e-5


@heads
def test_both_gradients_of_a_tied_head_add_up(native, small_pieces, ours):
    def model(function, weight):
        return function(F.embedding(labels.abs() % 70, weight).tanh(), weight, labels.roll(1))

    _, weight, labels = head_of(native.device)
    close(*(results(functools.partial(model, f), weight) for f in (ours, stock)))


@heads
def test_no_float16_gradient_underflows_before_the_scale_arrives(native, small_pieces, ours):
    """Each row's label is certain to its weight, so only the other classes give a gradient."""
    x, weight = torch.ones(24, 1, device=native.device), torch.zeros(50, 1, device=native.device)
    weight[0], labels = 19.0, torch.zeros(24, dtype=torch.int64, device=native.device)
    scaler = torch.amp.GradScaler(native.device.type, 2.0**20)
    optimizer = torch.optim.SGD([weight.requires_grad_()])
    with torch.autocast(native.device.type, torch.float16):
        loss = ours(x, weight, labels)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert torch.tensor(math.exp(-19)).half() == 0
    assert_close(weight.grad[1:], torch.full_like(weight[1:], math.exp(-19)), rtol=2e-3, atol=0)


@heads
def test_autocast_gives_stocks_values_and_dtypes(native, small_pieces, ours):
    given = *head_of(native.device), native.randn(70, grad=True)
    with torch.autocast(native.device.type, torch.bfloat16):
        pairs = zip(*(results(f, *given) for f in (ours, stock)), strict=True)
    for got, expected in pairs:
        assert got.dtype == expected.dtype and error(got, expected) < 5e-3


def test_the_weights_gradient_errs_no_more_for_many_pieces(native, monkeypatch, small_pieces):
    x, weight, labels = head_of(native.device, rows=1536, dtype=torch.bfloat16)
    x = (x.detach() + 1).requires_grad_()  # so that the pieces' terms do not cancel
    wide = [t.detach().double().requires_grad_() for t in (x, weight)]
    exact = results(lambda x, weight: F.cross_entropy(x @ weight.T, labels), *wide)[2]
    many = error(results(linear_cross_entropy, x, weight, labels)[2], exact)
    assert native.calls["cross_entropy"] == 2 * 128
    assert many < 1.2 * error(results(stock, x, weight, labels)[2], exact)


def products_of(step):
    with torch.profiler.profile(with_flops=True) as profiler:
        step()
    return sum(event.flops for event in profiler.events() if event.name.endswith("mm"))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_frozen_head_gets_no_buffer_and_no_product_and_ignored_rows_no_work(monkeypatch):
    x, weight, labels = head_of(rows=30, width=256, classes=2000)
    assert kept_bytes(lambda: linear_cross_entropy(x, weight, labels), CPU) > weight.nbytes
    monkeypatch.setattr(pieces, "_add_product", None)
    step = functools.partial(results, linear_cross_entropy, x, weight.detach(), labels)
    assert peak_bytes(step, CPU) < weight.nbytes / 4
    assert products_of(step) == 2 * (2 * 20 * weight.numel())


def test_pieces_are_large_enough_for_quick_products_and_far_smaller_than_the_logits():
    x, weight, labels = head_of(rows=1024, width=8, classes=8000)
    operation = CrossEntropy.of_head("", x, weight, labels, None, CrossEntropy.Options())
    assert [len(rows) for rows in pieces._pieces(operation, labels, 8)] == [228, 228, 227]
    assert [len(rows) for rows in pieces._pieces(operation, labels, 4096)] == [683]
    step = functools.partial(results, linear_cross_entropy, x, weight, labels.abs())
    assert peak_bytes(step, CPU) < 0.27 * 1024 * 8000 * 4


@heads
def test_a_retained_graph_gives_the_same_gradients_twice(native, small_pieces, ours):
    x, weight, labels = head_of(native.device)
    loss = 3 * ours(x, weight, labels)
    first = [t.clone() for t in torch.autograd.grad(loss, (x, weight), retain_graph=True)]
    exactly(list(torch.autograd.grad(loss, (x, weight))), first)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
