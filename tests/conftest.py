import os
import shlex
import warnings
from collections import Counter
from typing import NamedTuple

import interpreter
import pytest
import torch
from hypothesis import HealthCheck, settings
from relocation import Emulated
from thresholds import at_any_size  # noqa: F401

import normfuse
from normfuse import backends, dispatch, shaped
from normfuse.backends import cpu

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.quicken()  # on import, so that the distributed tests' ranks get it too

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
ON_GPU = pytest.param("triton-gpu", marks=GPU)
INTERPRETED = pytest.param(
    "triton-interpreted", marks=pytest.mark.skipif(HAS_GPU, reason="runs on the GPU instead")
)
EVERY_ISA = [f"cpu-{isa}" for isa in cpu.INSTRUCTION_SETS]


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
    cpu.load.cache_clear()
    backends.plan.cache_clear()
    backends.activation.cache_clear()
    backends._native_or_warn.cache_clear()
    dispatch.forget()
    shaped.forget()


def pytest_addoption(parser):
    parser.addoption("--library", help="another build of the CPU library to test")
    parser.addoption("--emulator", help="the command that starts emulator_host.cpp with a library")


@pytest.fixture(scope="session", autouse=True)
def _other_library(request):
    path, command = map(request.config.getoption, ("library", "emulator"))
    with pytest.MonkeyPatch.context() as context:
        if path or command:
            import tvm_ffi

            library = Emulated(shlex.split(command)) if command else tvm_ffi.load_module(path)
            context.setattr(tvm_ffi, "load_module", lambda _: library)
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
def calls(monkeypatch, fresh_backends):
    """How often the norm's forward and backward kernels ran, and the activation's."""
    # Here, because TRITON_INTERPRET must be settled first.
    from normfuse.backends.triton.launch import TritonActivation, TritonPlan

    counts = Counter()

    def counted(name, function):
        def wrapper(*args, **kwargs):
            result = function(*args, **kwargs)
            counts[name] += 1
            return result

        return wrapper

    def plan(*call):
        made = cpu.CpuPlan(*call)
        made.forward_kernel = counted("forward", made.forward_kernel)
        made.backward_kernel = counted("backward", made.backward_kernel)
        return made

    monkeypatch.setattr(cpu, "plan", plan)
    bind = cpu.activation
    monkeypatch.setattr(cpu, "activation", lambda *call: counted("activation", bind(*call)))
    monkeypatch.setattr(
        TritonActivation, "__call__", counted("activation", TritonActivation.__call__)
    )
    for name in ("forward", "backward"):
        launch = getattr(TritonPlan, f"launch_{name}")
        monkeypatch.setattr(TritonPlan, f"launch_{name}", counted(name, launch))
    return counts


def _forced(request, monkeypatch, calls):
    backend, _, variant = request.param.partition("-")
    if backend == "cpu":
        if variant not in cpu.load().supported:
            pytest.skip(f"this processor lacks {variant}")
        monkeypatch.setenv("NORMFUSE_CPU_ISA", variant)
        forget_backends()
        assert cpu.load().isa == variant
    with normfuse.use_backend(backend):  # which raises, where it cannot serve, and never falls back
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
