"""Which back end serves a call. Each is a module with `describe`, `plan` and `activation`."""

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from normfuse.backends.plan import ActivationKernel, Plan, UnavailableError
from normfuse.ops.declaration import ActivationSpec, Spec
from normfuse.runtime.private.calls import constant_under_compile

NAMES = ("cpu", "triton", "reference")
NATIVE = {"cpu": "cpu", "cuda": "triton"}  # by device type; ROCm devices are "cuda" too


class _Forced(threading.local):
    def __init__(self) -> None:
        # Not a class attribute: torch.compile would guard on that, and miss each thread's changes.
        self.name: str | None = None


forced = _Forced()
# An entry for each open `use_backend` in any thread. Seeing it empty is quicker than `forced.name`.
forcing: list[str] = []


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


def choose(device: torch.device, obstacle: str | None) -> str:
    """The back end for a call. `obstacle` says what in the call no kernel covers, if anything."""
    name = forced.name
    if name is None:
        return "reference" if obstacle else _automatic(device)
    if name != "reference":
        reason = obstacle or why_unavailable(name, device)
        if reason:
            raise UnavailableError(f"the {name} back end cannot serve this call: {reason}")
    return name


def describe(name: str, device: torch.device) -> str:
    """One line on what the back end runs on this device. Raises UnavailableError if it cannot."""
    return str(importlib.import_module(f"{__name__}.{name}").describe(device))


@constant_under_compile
def why_unavailable(name: str, device: torch.device) -> str | None:
    try:
        describe(name, device)
    except UnavailableError as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=1024)
def plan(name: str, spec: Spec, device: torch.device, phase: str = "whole") -> Plan:
    made: Plan = importlib.import_module(f"{__name__}.{name}").plan(spec, device, phase)
    return made


@functools.lru_cache(maxsize=1024)
def activation(name: str, spec: ActivationSpec, device: torch.device) -> ActivationKernel:
    module = importlib.import_module(f"{__name__}.{name}")
    kernel: ActivationKernel = module.activation(spec, device)
    return kernel


@constant_under_compile
def _automatic(device: torch.device) -> str:
    return _native_or_warn(device)


@functools.cache
def _native_or_warn(device: torch.device) -> str:
    name = NATIVE.get(device.type)
    if name is None:
        return "reference"
    reason = why_unavailable(name, device)
    if reason is None:
        return name
    warnings.warn(f"normfuse uses its slow reference on {device}: {reason}", stacklevel=2)
    return "reference"
