"""The plain and the add norms, for plain tensors that are each one rank's part of a whole."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from normfuse import functional
from normfuse.distributed import groups, shards
from normfuse.distributed.groups import Group
from normfuse.ops.add import AddNorm
from normfuse.ops.declaration import Operation
from normfuse.ops.plain import PlainNorm
from normfuse.runtime.wrapped import Wrapped

Function = TypeVar("Function", bound=Callable[..., Any])

# Each function's operation, and whether it centres.
_OPERATIONS: dict[Any, tuple[type[Operation], bool]] = {
    functional.layer_norm: (PlainNorm, True),
    functional.rms_norm: (PlainNorm, False),
    functional.add_layer_norm: (AddNorm, True),
    functional.add_rms_norm: (AddNorm, False),
}
_SIGNATURES = {function: inspect.signature(function) for function in _OPERATIONS}


def sequence_parallel(function: Function, group: Group = None) -> Function:
    """One of the plain or add norms, for ranks that hold different rows and the same parameters.

    Forward sends nothing. Backward sums the parameters' gradients over the group.
    """
    return _for_layout(sequence_parallel, function, group, shards.Layout(rows=[group]))


def width_sharded(function: Function, group: Group = None) -> Function:
    """One of the plain or add norms, for ranks that hold different columns of the same rows.

    Every shape and parameter is this rank's part. Each direction has one small collective.
    """
    return _for_layout(width_sharded, function, group, shards.Layout(columns=[group]))


def _for_layout(maker: Any, function: Function, group: Group, layout: shards.Layout) -> Function:
    groups.checked(caller := maker.__name__, group)
    if function not in _SIGNATURES:
        names = ", ".join(f"normfuse.{each.__name__}" for each in _SIGNATURES)
        raise TypeError(f"{caller}: function is {function!r}, expected one of {names}")

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = _SIGNATURES[function].bind(*args, **kwargs)
        bound.apply_defaults()
        (kind, center), given = _OPERATIONS[function], dict(bound.arguments)
        if given.pop("input_scale", None) is not None:
            raise ValueError(f"{caller}: {function.__name__} has an input_scale, expected None")
        operands, out = tuple(given.pop(name, None) for name in kind.names()), given.pop("out")
        if isinstance(given.get("normalized_shape"), list):
            given["normalized_shape"] = tuple(given["normalized_shape"])
        options = kind.Options(center=center, **given)
        return shards.run(layout, function, kind, options, operands, out)

    return cast(Function, Wrapped(call, maker, function, group))
