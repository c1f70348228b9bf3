"""Calls whose caller already knows all that the route would look up."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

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
        self.call: bound.BoundCall | None = None

    def _bind(self, *arguments: Any) -> Any:
        self.bind(*arguments[:-2])
        return self.run(*arguments)

    def bind(self, *operands: Any) -> bound.BoundCall | None:
        """None if only the reference serves."""
        device = operands[0].device
        operation = route.validate(normfuse, self.kind, self._options, operands, None)
        if (backend := selection.choose(device, operation.obstacle(False))) != "reference":
            self.call = bound.bind(operation, backend, self._forced is not None, device)
        self.run = self.call.run if self.call else self._routed
        return self.call

    def again(self, *arguments: Any) -> Any:
        """`run` for backward, which may be outside `use_backend`, or on another thread."""
        forced = self._forced if self.run is self._routed else None
        if forced is None:
            return self.run(*arguments)
        with backends.use_backend(forced):
            return self.run(*arguments)


class Kernels(dict[Hashable, Kernel]):
    """A kernel for each width."""

    def __init__(self, kind: type[Operation], options: tuple[Any, ...]) -> None:
        self._settings = kind, options

    def __missing__(self, width: Hashable) -> Kernel:
        if len(self) >= _MOST_KERNELS:
            self.clear()
        return self.setdefault(width, Kernel(*self._settings, routed=False))
