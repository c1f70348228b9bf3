"""Running a probe apart from its caller, and comparing what it gives."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from normfuse.backends import use_backend

Found = TypeVar("Found")


class Declined(BaseException):
    """Why a module is left alone. A forward's own `except Exception` must not swallow it."""


class Effectful(str):
    """The reason, for a function that tried to change something, or that failed."""


def isolated(probe: Callable[[], Found]) -> Found | str:
    """The probe's finding, or why there is none.

    It runs in a new thread, and so outside the caller's autocast, no_grad, modes and hooks.
    """
    found: list[Found | str] = [Effectful("it could not be run on a trial input")]

    def run() -> None:
        # The caller may be autograd's thread for a GPU, in a recomputation. A backward that was
        # queued for that thread would never start.
        with torch.autograd.set_multithreading_enabled(False), use_backend("reference"):
            try:
                found.append(probe())
            except Declined as reason:
                found.append(reason.args[0])
            except Exception:  # a forward may need anything
                return

    thread = threading.Thread(target=run, name="normfuse probe")
    thread.start()
    thread.join()
    return found[-1]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing can then be probed, or read on the host."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Normal float32 values on the CPU, whatever the defaults. torch's random state is not used."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def distance(got: Tensor, expected: Tensor) -> float:
    """Relative L2 error, which is infinite for another shape or dtype or for NaN."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return math.inf
    got, expected = got.detach().double(), expected.detach().double()
    error, size = float((got - expected).norm()), float(expected.norm())
    return 0.0 if error == 0 else error / size if size > 0 and math.isfinite(error) else math.inf


@contextlib.contextmanager
def unchanged(*tensors: Tensor) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    yield
    if not all(map(torch.equal, tensors, before)):
        raise Declined("it overwrites its input")


def gradients(output: Tensor, inputs: list[Tensor], incoming: Tensor) -> tuple[Tensor, ...]:
    """By autograd's own formulas: a hand-written backward could do anything to other gradients."""
    nodes = [output.grad_fn]
    for node in nodes:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Declined("it has a backward of its own")
        nodes.extend({n: 0 for n, _ in getattr(node, "next_functions", ()) if n not in nodes})
    # Through a scalar: given `grad_outputs`, autograd first spends a second importing sympy.
    return torch.autograd.grad((output * incoming).sum(), inputs, materialize_grads=True)
