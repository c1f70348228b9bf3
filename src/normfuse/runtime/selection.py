"""Which back end serves a call."""

import functools
import warnings

import torch

from normfuse import backends
from normfuse.backends import forced
from normfuse.backends.errors import UnavailableError
from normfuse.runtime.private.calls import constant_under_compile


def choose(device: torch.device, obstacle: str | None) -> str:
    """`obstacle` says what in the call no kernel covers, if anything."""
    name = forced.name
    if name is None:
        return "reference" if obstacle else _automatic(device)
    if name != "reference":
        reason = obstacle or _why_unavailable(name, device)
        if reason:
            raise UnavailableError(f"the {name} back end cannot serve this call: {reason}")
    return name


@constant_under_compile
def _why_unavailable(name: str, device: torch.device) -> str | None:
    return backends.why_unavailable(name, device)


@constant_under_compile
def _automatic(device: torch.device) -> str:
    return _native_or_warn(device)


@functools.cache
def _native_or_warn(device: torch.device) -> str:
    name = backends.NATIVE.get(device.type)
    if name is None:
        return "reference"
    reason = backends.why_unavailable(name, device)
    if reason is None:
        return name
    warnings.warn(f"normfuse uses its slow reference on {device}: {reason}", stacklevel=2)
    return "reference"
