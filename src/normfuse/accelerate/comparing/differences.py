"""How far a run is from stock's, and how far rounding can take it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate.comparing.pins import Pin, Pins
from normfuse.accelerate.comparing.trials import Runner, Trial

_FLOAT32 = torch.finfo(torch.float32).eps
# The relative differences that float32's rounding explains in a deep model: outputs, gradients.
_AGREEMENT = (1000 * _FLOAT32, 4000 * _FLOAT32)
# Within one module, this many spacings of the coarsest type, or this many times stock's own noise.
_SPACINGS, _NOISES = 2, 2
_MOST_NOISY_RUNS = 3
# Far more than the kernels err in float32, so that whatever they might tip over, this does too.
_LEAST_JITTER = 16 * _FLOAT32
# Some gradients, such as a key bias's, are zero but for rounding. They are judged by the largest.
_FLOOR = 1 / 100
_MATMUL_SPACINGS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


class Difference(NamedTuple):
    """L2 norms."""

    error: float  # infinite for another shape or dtype, or for other values that are not finite
    size: float  # of stock's tensor


class Subject(NamedTuple):
    is_gradient: bool
    name: str
    pin: Pin | None = None


Differences = dict[Subject, Difference]


def judged(
    model: nn.Module, stock: Runner, fused: Runner, expected: Trial, drops: bool
) -> tuple[float, float]:
    """The largest relative difference of an output, and of a gradient. Raises AssertionError."""
    found = _of_trial(fused(), expected)
    if _first_excess(found, {}, 0.0) is not None:
        pins = Pins(model, stock, fused, drops)
        tensors = (*model.parameters(), *expected.outputs.values(), *pins.values.values())
        found, spacing = _pinned(pins, fused), _spacing(tensors, expected)
        noise, seeds = dict[Subject, float](), list(range(_MOST_NOISY_RUNS))
        while (message := _first_excess(found, noise, spacing)) is not None:
            if not seeds:
                raise AssertionError(message)
            noisy = _pinned(pins, stock, max(spacing / 2, _LEAST_JITTER), seeds.pop())
            for subject, (error, _) in noisy.items():
                noise[subject] = max(noise.get(subject, 0.0), error if error < math.inf else 0.0)
    worst, floor = [0.0, 0.0], _largest_gradient(found) * _FLOOR
    for subject, (error, size) in found.items():
        size = max(size, floor * subject.is_gradient, math.ulp(0))
        worst[subject.is_gradient] = max(worst[subject.is_gradient], error / size)
    return worst[0], worst[1]


def _first_excess(found: Differences, noise: dict[Subject, float], spacing: float) -> str | None:
    floor = _largest_gradient(found) * _FLOOR
    for subject, (error, size) in found.items():
        is_gradient, name, pin = subject
        own = noise.get(subject, 0.0)
        if is_gradient and own >= size / 4:  # it is all rounding, or it is zero
            size, own = max(size, floor), 4 * own
        allowed = max(
            _AGREEMENT[is_gradient] * max(size, floor * is_gradient),
            _SPACINGS * spacing * size,
            _NOISES * own,
        )
        if error > allowed:
            size = size or 1.0
            where = f" where it {pin.way} {pin.module}" if pin else ""
            return (
                f"verify: {'the gradient of ' * is_gradient}{name} differs by "
                f"{error / size:.1e}{where}, expected at most {allowed / size:.1e}"
            )
    return None


def _pinned(pins: Pins, run: Runner, jitter: float = 0.0, seed: int = 0) -> Differences:
    found: Differences = {}

    def compare(pin: Pin, got: Tensor, value: Tensor) -> None:
        found[Subject(pin.is_gradient, "output", pin)] = _difference(got, value)

    with pins.held(compare, jitter, seed):
        trial = run()
    return found | _of_trial(trial, pins.expected)


def _of_trial(got: Trial, expected: Trial) -> Differences:
    outputs = {
        Subject(False, f"output{name}"): _difference(got.outputs.get(name), tensor)
        for name, tensor in expected.outputs.items()
    }
    return outputs | {
        Subject(True, name): _difference(got.gradients.get(name), tensor)
        for name, tensor in expected.gradients.items()
    }


def _difference(got: Tensor | None, expected: Tensor) -> Difference:
    def norm(tensor: Tensor) -> float:
        return float(tensor.nan_to_num(0, 0, 0).norm())

    wide = torch.float32 if expected.is_mps else torch.float64  # which MPS lacks
    size = norm(expected.to(wide))
    if got is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return Difference(math.inf, size)
    if not torch.equal(got.isfinite(), expected.isfinite()):
        return Difference(math.inf, size)
    return Difference(norm(got.to(wide) - expected.to(wide)), size)


def _largest_gradient(found: Differences) -> float:
    sizes = (size for s, (_, size) in found.items() if s.is_gradient and s.pin is None)
    return max(sizes, default=0.0)


def _spacing(tensors: Iterable[Tensor], expected: Trial) -> float:
    """Of the coarsest type that the model computes in. One-byte weights are only stored."""
    dtypes = {t.dtype for t in tensors if t.is_floating_point() and t.itemsize > 1}
    spacings = [_FLOAT32]
    for device in {tensor.device.type for tensor in expected.outputs.values()} - {"meta"}:
        dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
        library = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
        spacings.append(_MATMUL_SPACINGS.get(library.matmul.fp32_precision, 0.0))
    return max(*spacings, *(torch.finfo(dtype).eps for dtype in dtypes))
