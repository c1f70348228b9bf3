"""A second name for an argument, where the original's differs from the one that was released."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

# TorchScript compiles the wrapped function's source, but looks its names up in this module.
import torch  # noqa: F401

Function = TypeVar("Function", bound=Callable[..., Any])


def also_called(name: str, alias: str) -> Callable[[Function], Function]:
    """Lets a caller write `alias=` for the parameter `name`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def either(*args: Any, **kwargs: Any) -> Any:
            if alias in kwargs:
                if name in kwargs:
                    raise TypeError(f"got both {name} and {alias}, which name one argument")
                kwargs[name] = kwargs.pop(alias)
            return function(*args, **kwargs)

        return cast(Function, either)

    return decorate
