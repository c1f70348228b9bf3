"""A public function inside a wrapper, which a module can hold and still be saved."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Wrapped:
    """Runs `call` under `function`'s name. It pickles as `maker(function, setting)`."""

    def __init__(self, call: Function, maker: Function, function: Function, setting: Any) -> None:
        functools.update_wrapper(self, function)
        self._call, self._recipe = call, (maker, (function, setting))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapped":
        """As for any function. A process group could not be copied."""
        return self
