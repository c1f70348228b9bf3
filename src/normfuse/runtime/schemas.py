"""An operation as the arguments of its registered operators, and back."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from normfuse.ops.declaration import Operation, Shape
from normfuse.runtime.private.calls import constant_under_compile

NAMESPACE = "normfuse"
_GROUP = dist.ProcessGroup | None
_TYPES: dict[object, str] = {
    bool: "bool",
    str: "str",
    int: "int",
    float: "float",
    torch.dtype: "ScalarType",
    Shape: "SymInt[]",
    _GROUP: "str?",  # by its name
}
_groups: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def operator(operation: Operation, suffix: str) -> Any:
    return getattr(getattr(torch.ops, NAMESPACE), operation.NAME + suffix)


def operands_schema(kind: type[Operation]) -> str:
    operands = [f"Tensor{'?' * each.optional} {each.name}" for each in kind.OPERANDS]
    return ", ".join([*operands, "Tensor? seed"])


def settings_schema(kind: type[Operation]) -> str:
    dtypes = [f"ScalarType? {name}_dtype" for name in kind.names()]
    options = [f"{_TYPES[field.type]} {field.name}" for field in dataclasses.fields(kind)[1:]]
    return ", ".join(["str backend", "bool strict", *dtypes, *options])


def settings(operation: Operation, backend: str, strict: bool) -> list[Any]:
    values = [getattr(operation, name) for name in _option_names(type(operation))]
    for index, value in enumerate(values):
        if isinstance(value, dist.ProcessGroup):
            _groups[value.group_name], values[index] = value, value.group_name
    return [backend, strict, *operation.dtypes, *values]


def from_settings(kind: type[Operation], settings: Sequence[Any]) -> tuple[Operation, str, bool]:
    backend, strict, *rest = settings
    count = len(kind.OPERANDS)
    options: dict[str, Any] = {"dtypes": tuple(rest[:count])}
    for field, value in zip(dataclasses.fields(kind)[1:], rest[count:], strict=True):
        if field.type == _GROUP and value is not None:
            value = _groups[value]
        options[field.name] = tuple(value) if field.type == Shape else value
    return kind(**options), backend, strict


@constant_under_compile
def _option_names(kind: type[Operation]) -> tuple[str, ...]:
    """The fields after `dtypes`."""
    return tuple(field.name for field in dataclasses.fields(kind)[1:])
