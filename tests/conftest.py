import ctypes
import os
import shlex
import subprocess
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from typing import NamedTuple

import interpreter
import pytest
import torch
from relocation import Emulated

import normfuse
from normfuse import backends
from normfuse.accelerate.marks import Mark
from normfuse.accelerate.plan import devices, sites
from normfuse.accelerate.recognize import group_norms
from normfuse.backends.cpu import library
from normfuse.runtime import bound, selection
from normfuse.runtime.kernels import Kernel

# The tests' subprocesses import the helpers too.
_paths = [os.path.dirname(interpreter.__file__), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.quicken()  # on import, so that the distributed tests' ranks get it too

# In this mode torch fills fresh memory with NaN, so a result that no kernel wrote cannot pass.
torch.set_deterministic_debug_mode("warn")

with suppress(ImportError):  # `make gpu` runs test_gpu.py without it
    from hypothesis import HealthCheck, settings

    unchecked = {"deadline": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, database=None, **unchecked)
    settings.load_profile("seeded")

GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
ON_GPU = pytest.param("triton-gpu", marks=GPU)
INTERPRETED = pytest.param(
    "triton-interpreted", marks=pytest.mark.skipif(HAS_GPU, reason="runs on the GPU instead")
)
EVERY_ISA = [f"cpu-{isa}" for isa in library.INSTRUCTION_SETS]


class Target(NamedTuple):
    backend: str
    device: torch.device
    calls: Counter

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device.type == "cpu"

    def randn(self, *shape, dtype=torch.float32, grad=False):
        return torch.randn(shape, device=self.device).to(dtype).requires_grad_(grad)

    def tensor(self, values, dtype=torch.float32, grad=False):
        return torch.tensor(values, dtype=dtype, device=self.device, requires_grad=grad)


def forget_backends():
    library.load.cache_clear()
    selection._native_or_warn.cache_clear()
    backends._warned.clear()
    devices._obstacles.clear()
    group_norms._layouts.clear()
    bound.cache.clear()
    sites.forget_decisions()


def pytest_addoption(parser):
    parser.addoption("--library", help="another build of the CPU library to test")
    parser.addoption("--emulator", help="the command that starts emulator_host.cpp with a library")
    parser.addoption("--sample", type=int, help="shifts the `sampled` tests; default: by commit")


def pytest_configure(config):
    if config.option.sample is None:
        inherited = getattr(config, "workerinput", {}).get("sample")  # a commit may land meanwhile
        config.option.sample = _of_the_commit(config) if inherited is None else inherited


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["sample"] = node.config.option.sample


def _of_the_commit(config):
    """A number from its hash, so that a commit always runs the same tests. 0 outside git."""
    with suppress(OSError, ValueError):
        command = ["git", "rev-parse", "HEAD"]
        found = subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True)
        return int(found.stdout[:6], 16)
    return 0


def pytest_report_header(config):
    return f"sampled tests: --sample {config.option.sample}"


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    if exitstatus == pytest.ExitCode.TESTS_FAILED:  # `-q` hides the header
        terminalreporter.write_line(pytest_report_header(config))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The `sampled` mark. Each commit and each back end starts its sample at another place."""
    seen, starts = Counter(), {}
    for item in items:
        mark = item.get_closest_marker("sampled")
        if mark is None or mark.kwargs.get("only", "") not in item.name:
            continue
        backend = str([item.callspec.params.get(name) for name in ("target", "kernels", "native")])
        start = starts.setdefault(backend, len(starts)) + config.option.sample
        if (seen[item.function, backend] + start) % mark.args[0]:
            item.add_marker(pytest.mark.slow)
        seen[item.function, backend] += 1


@pytest.fixture(scope="session", autouse=True)
def _other_library(request):
    path, command = map(request.config.getoption, ("library", "emulator"))
    with pytest.MonkeyPatch.context() as context:
        if path or command:
            import tvm_ffi

            other = Emulated(shlex.split(command)) if command else tvm_ffi.load_module(path)
            context.setattr(tvm_ffi, "load_module", lambda _: other)
            forget_backends()
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def jit():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit")
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        yield torch.jit


@pytest.fixture
def fresh_backends():
    forget_backends()
    yield
    forget_backends()


@pytest.fixture
def at_any_size(monkeypatch):
    """The switch that `verify` uses: fuse inputs that are too small for it to pay."""
    monkeypatch.setattr(Mark, "any_size", True)


class Launches(Counter):
    """`forwards` has each forward launch's operation. Norms that run again are `remade`."""

    def __init__(self, *counts):
        super().__init__(*counts)
        self.forwards, self.remade = [], 0

    def clear(self):
        super().clear()
        self.forwards, self.remade = [], 0

    def named(self, name):
        return [operation for operation in self.forwards if operation.NAME == name]


@contextmanager
def counting():
    """How often the norm's forward and backward kernels ran, and each other kind of kernel."""
    counts, remaking, again = Launches(), [], Kernel.again

    def noted(kernel, *arguments):
        remaking.append(kernel)
        try:
            return again(kernel, *arguments)
        finally:
            remaking.pop()

    def counted(bind):
        def binder(operation, direction, *others):
            def launch(*tensors):
                real(*tensors)
                if operation.KERNEL == "norm" and remaking:
                    counts.remade += 1
                    return
                counts[direction if operation.KERNEL == "norm" else operation.KERNEL] += 1
                counts.forwards += [operation] * (direction == "forward")

            real = bind(operation, direction, *others)
            return launch

        return binder

    with pytest.MonkeyPatch.context() as context:
        context.setattr(Kernel, "again", noted)
        for backend in map(backends.module, ("cpu", "triton")):
            context.setattr(backend, "bind", counted(backend.bind))
        forget_backends()
        yield counts
    forget_backends()


@contextmanager
def poisoned_heap():
    """The C++ kernels' scratch memory is not torch's. glibc can fill it with bytes that are NaN."""
    perturb, mallopt = -6, getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    mallopt(perturb, 0x100)  # a new block gets the complement of the low byte
    try:
        yield
    finally:
        mallopt(perturb, 0)


@pytest.fixture
def calls():
    with counting() as counts:
        yield counts


def _forced(request, monkeypatch, calls):
    backend, _, variant = request.param.partition("-")
    if backend == "cpu":
        if variant not in library.load().supported:
            pytest.skip(f"this processor lacks {variant}")
        monkeypatch.setenv("NORMFUSE_CPU_ISA", variant)
        forget_backends()
        assert library.load().isa == variant
    # A forced back end raises where it cannot serve, and never falls back.
    with normfuse.use_backend(backend), poisoned_heap():
        yield Target(backend, torch.device("cuda:0" if variant == "gpu" else "cpu"), calls)


@pytest.fixture(params=["reference", *EVERY_ISA, INTERPRETED, ON_GPU])
def target(request, monkeypatch, calls):
    """Every back end and instruction set, forced."""
    yield from _forced(request, monkeypatch, calls)


@pytest.fixture(params=[*EVERY_ISA, INTERPRETED, ON_GPU])
def kernels(request, monkeypatch, calls):
    """The same without the reference."""
    yield from _forced(request, monkeypatch, calls)


@pytest.fixture(params=["cpu", pytest.param("triton", marks=GPU)])
def native(request, calls):
    """Each device with the back end that it gets by default."""
    return Target(request.param, torch.device("cpu" if request.param == "cpu" else "cuda:0"), calls)
