"""Calls whose caller already knows all that the route would look up."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from normfuse import backends
from normfuse.ops.declaration import Operation
from normfuse.runtime import bound, route, selection

_MOST_KERNELS = 256


def normfuse() -> None:
    """Stands for the public function, whose name an error would have."""


class Kernel:
    """An operation with its options, on the back end that is in use when it is made."""

    def __init__(self, kind: type[Operation], options: tuple[Any, ...], routed: bool) -> None:
        """Unless it is `routed`, nobody may be watching, and all calls must have one route key."""
        self.kind, self._options, self._forced = kind, options, backends.forced.name
        self._routed = functools.partial(route.ROUTES[kind.NAME], normfuse, options)
        # Takes the operands, `out` and a seed.
        self.run: Callable[..., Any] = self._routed if routed else self._bind

    def _bind(self, *arguments: Any) -> Any:
        operands, device = arguments[:-2], arguments[0].device
        operation = route.validate(normfuse, self.kind, self._options, operands, None)
        backend = selection.choose(device, operation.obstacle(False))
        self.run = self._routed
        if backend != "reference":
            self.run = bound.bind(operation, backend, self._forced is not None, device).run
        return self.run(*arguments)

    def again(self, *arguments: Any) -> Tensor:
        """`run` for backward, which may be outside `use_backend`, or on another thread."""
        if self.run is not self._routed or self._forced is None:
            result: Tensor = self.run(*arguments)
            return result
        with backends.use_backend(self._forced):
            result = self.run(*arguments)
        return result


class Kernels(dict[Hashable, Kernel]):
    """A kernel for each width."""

    def __init__(self, kind: type[Operation], options: tuple[Any, ...]) -> None:
        self._settings = kind, options

    def __missing__(self, width: Hashable) -> Kernel:
        if len(self) >= _MOST_KERNELS:
            self.clear()
        return self.setdefault(width, Kernel(*self._settings, routed=False))
