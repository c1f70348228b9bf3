"""torch's own forwards and functions, told apart from patches made before or after this import."""

import sys
from types import BuiltinFunctionType

import torch.nn.functional as F


def forward(kind: type) -> object:
    """The forward that torch gave a class, or an object that equals nothing if it is patched."""
    return _unpatched(vars(kind)["forward"], kind.__module__)


def function(name: str) -> object:
    """The same for a function of `torch.nn.functional`."""
    return _unpatched(getattr(F, name), F.__name__)


def builtin(found: object) -> object:
    """The same for a function that torch implements in C++."""
    return found if isinstance(found, BuiltinFunctionType) else object()


def _unpatched(found: object, module: str) -> object:
    # `functools.wraps` copies a function's names, but not its globals.
    own = getattr(found, "__globals__", None) is vars(sys.modules[module])
    return found if own or isinstance(found, BuiltinFunctionType) else object()


def is_torchs(function: object) -> bool:
    return home(function).startswith("torch.")


def home(function: object) -> str:
    """The name of the module in which a Python function was written."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))
