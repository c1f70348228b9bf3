"""Threads, forks, very large tensors and very long runs."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import normfuse
from normfuse.runtime import bound
from normfuse.tools.check.cases import Case

CPU = torch.device("cpu")
LIBC = ctypes.CDLL(None)
FORMS = [
    Case("", "layer_norm", (2, 64)),
    Case("", "rms_norm", (300, 256), torch.bfloat16),
    Case("", "add_layer_norm", (130, 833)),
    Case("", "add_rms_norm", (130, 512), torch.float16, {"return_sum": True}),
    Case("", "channel_layer_norm", (4, 96, 200), options={"dim": 1}),
    Case("", "gated_rms_norm", (130, 512), options={"group_size": 128}),
    Case("", "adaptive_layer_norm", (4, 50, 256), residual_shape=(4, 1, 256)),
]


def step_of(case):
    """A function that gives the case's outputs and gradients."""
    arguments, grads = case.build(CPU)
    leaves = [value for value in arguments.values() if torch.is_tensor(value)]
    grads = [grad for grad in grads if grad is not None]

    def step():
        outputs = getattr(normfuse, case.function)(**arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return [*(t.detach() for t in outputs), *torch.autograd.grad(outputs, leaves, grads)]

    return step


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_python_threads_at_once(calls, two_threads):
    steps = [step_of(case) for case in FORMS]
    expected = [step() for step in steps]

    def work(turn):
        if turn % 40 == 0:
            bound.cache.clear()  # under the other threads' feet
        return same(steps[turn % len(steps)](), expected[turn % len(steps)])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(700)))
    assert calls["backward"] > 600


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("threads_in_worker", [1, 2])
def test_workers_forked_after_threads_ran(calls, two_threads, threads_in_worker):
    x = torch.randn(4, 256, 512)
    expected = [normfuse.layer_norm(sample, 512) for sample in x]

    def collate(sample):
        torch.set_deterministic_debug_mode("default")  # its NaNs are written by torch's threads
        torch.set_num_threads(threads_in_worker)
        before = calls["forward"]
        y = normfuse.layer_norm(sample, 512)
        torch.set_num_threads(1)  # torch's own threaded operations hang in such a process
        return y, calls["forward"] - before

    options = {"num_workers": 2, "timeout": 30, "multiprocessing_context": "fork"}
    outputs, counts = zip(*DataLoader(x, None, collate_fn=collate, **options), strict=True)
    assert same(outputs, expected) and counts == (1,) * 4


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(calls):
    """Needs 9 GB. The last rows lie past any 32-bit offset."""
    x = torch.ones(2**19 + 3, 4096, dtype=torch.bfloat16)
    x[-5:] = end = torch.randn(5, 4096).bfloat16().requires_grad_()
    x, weight = x.detach().requires_grad_(), torch.randn(4096, requires_grad=True)
    y = normfuse.layer_norm(x, 4096, weight)
    expected = normfuse.layer_norm(end, 4096, weight)
    assert torch.equal(y[-5:], expected) and not y[:-5:1000].any()
    root = torch.autograd.graph.get_gradient_edge(y)
    del y
    dx, dweight = torch.autograd.grad([root], (x, weight), [x.detach()])
    dend, expected_dweight = torch.autograd.grad(expected, (end, weight), end.detach())
    assert torch.equal(dx[-5:], dend) and calls["backward"] == 2
    torch.testing.assert_close(dweight, expected_dweight)


@pytest.mark.slow
def test_a_row_of_more_than_2_to_the_31_elements(calls):
    x = torch.zeros(2**31 + 2**15, dtype=torch.bfloat16)
    x[-(2**15) :] = 3
    normfuse.rms_norm(x, x.shape, eps=0.0, out=x)
    assert x[-(2**15) :].unique().tolist() == [256] and not x[: 2**31 : 4096].any()
    assert calls["forward"] == 1


class HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in "_0 _1 _2 _3 mapped _5 _6 in_use _8 _9".split()
    )


def live_memory():
    """Bytes in C's heap, and objects in Python's. Resident memory drifts as heaps fragment."""
    gc.collect()
    LIBC.mallinfo2.restype = HeapFigures
    heap = LIBC.mallinfo2()
    return heap.in_use + heap.mapped, sys.getallocatedblocks()


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("total", [24_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_does_not_grow(total, calls):
    small = [Case(**{**vars(case), "shape": (4, *case.shape[1:-1], 128)}) for case in FORMS[:4]]
    small += [
        Case("", "add_layer_norm", (4, 64), options={"dropout_p": 0.1}),
        Case("", "layer_norm", (4, 64), options={"save_output": True}),
        Case("", "channel_rms_norm", (2, 8, 9), options={"dim": 1}),
        Case("", "gated_rms_norm", (4, 64)),
    ]
    steps, sizes = [step_of(case) for case in small], []
    for count in (2000, total):
        for turn in range(count):
            steps[turn % len(steps)]()
        calls.forwards.clear()
        sizes.append(live_memory())
    heap_bytes, objects = (after - before for before, after in zip(*sizes, strict=True))
    # The smallest leak in any one form would be total / 8 objects, or as many 32-byte chunks.
    assert heap_bytes < 2 * total and objects < total / 16
    assert calls["backward"] == total + 2000
