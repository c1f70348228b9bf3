"""The back ends. Each is a package with `describe` and `bind`, imported on first use."""

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from normfuse.backends import reference
from normfuse.backends.errors import CaptureError, KernelError, UnavailableError
from normfuse.ops.declaration import Launcher, Operation, Shape

NAMES = ("cpu", "triton", "reference")
NATIVE = {"cpu": "cpu", "cuda": "triton"}  # by device type; ROCm devices are "cuda" too


class _Forced(threading.local):
    def __init__(self) -> None:
        # Not a class attribute: torch.compile would guard on that, and miss each thread's changes.
        self.name: str | None = None


forced = _Forced()
# An entry for each open `use_backend` in any thread. Seeing it empty is quicker than `forced.name`.
forcing: list[str] = []
_warned: dict[torch.device, str] = {}  # of the first kernel that failed on each device


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's norms on "cpu", "triton" or "reference".

    A call that the back end cannot serve raises RuntimeError, in place of using the reference.
    """
    if name not in NAMES:
        raise ValueError(f"use_backend: name is {name!r}, expected one of {NAMES}")
    previous, forced.name = forced.name, name
    forcing.append(name)
    try:
        yield
    finally:
        forcing.pop()
        forced.name = previous


def module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def describe(name: str, device: torch.device) -> str:
    """One line on what the back end runs on this device. Raises UnavailableError if it cannot."""
    return str(module(name).describe(device))


def why_unavailable(name: str, device: torch.device) -> str | None:
    try:
        describe(name, device)
    except UnavailableError as error:
        return str(error)
    return None


def failure_on(device: torch.device) -> str | None:
    """Why the reference stands in for one of the device's kernels, if it has had to."""
    return _warned.get(device)


def bind(
    name: str,
    device: torch.device,
    strict: bool,
    operation: Operation,
    direction: str,
    names: Sequence[str | None],
) -> Launcher:
    """A function that takes the named tensors, and fills the results among them.

    Those with the input's shape must have dense rows, evenly spaced in each sample or group.
    """
    launch: Launcher = module(name).bind(operation, direction, names, device)
    if operation.quantizes and operation.out_dtype.is_floating_point:
        launch = _with_bytes(names.index("y"), launch)
    if operation.folds:
        launch = _folding(operation, direction, names, launch)
    if name == "cpu" or strict:
        return launch
    return _with_stand_in(launch, reference.bind(operation, direction, names), device)


def _with_bytes(place: int, launch: Launcher) -> Launcher:
    """The kernels make float8's bits themselves, because not every GPU has the type."""
    return lambda *tensors: launch(
        *tensors[:place], tensors[place].view(torch.int8), *tensors[place + 1 :]
    )


def _folding(
    operation: Operation, direction: str, names: Sequence[str | None], launch: Launcher
) -> Launcher:
    """Gives the tensors the shapes of the operation's layout. Only what is read may be copied."""
    kinds = [operation.describe(name)[0] if name else None for name in names]
    reshapes = [Tensor.view if n in operation.writes(direction) else Tensor.reshape for n in names]

    @functools.lru_cache(64)
    def targets(shape: torch.Size) -> list[tuple[int, Shape]]:
        folds = [(i, per) for i, per in enumerate(kinds) if per in ("element", "column", "sample")]
        shapes = [(index, operation.folded(per, tuple(shape))) for index, per in folds]
        return [(index, to) for index, to in shapes if to is not None]

    def fold(*given: Any) -> None:
        tensors = list(given)
        for index, to in targets(given[0].shape):
            if given[index].shape != to:
                tensors[index] = reshapes[index](given[index], *to)
        launch(*tensors)

    return fold


def _with_stand_in(launch: Launcher, stand_in: Launcher, device: torch.device) -> Launcher:
    def guarded(*tensors: Any) -> None:
        try:
            launch(*tensors)
            return
        except KernelError as error:
            if device not in _warned:
                if not isinstance(error, CaptureError):
                    _warned[device] = str(error)
                warnings.warn(
                    f"normfuse uses its slow reference on {device}: {error}", stacklevel=2
                )
        stand_in(*tensors)

    return guarded
