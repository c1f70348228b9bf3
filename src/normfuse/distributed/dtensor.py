"""The public functions on DTensors: placements become a layout, and the kernels run on shards."""

from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from normfuse.distributed import shards
from normfuse.ops.add import BROADCAST_DROPOUT
from normfuse.ops.declaration import Operands, Operation
from normfuse.ops.width_sharded import SHARDED
from normfuse.runtime import route


def run(
    function: route.Function, kind: type[Operation], options: Any, operands: Operands, out: Any
) -> Any:
    """NotImplemented for what is left to DTensor's own handling of the reference."""
    given = dict(zip((*kind.names(), "out"), (*operands, out), strict=True))
    mesh = next((t.device_mesh for t in given.values() if isinstance(t, DTensor)), None)
    if mesh is None or kind not in SHARDED:
        return NotImplemented
    operation = route.validate(function, kind, options, operands, out)
    for name, tensor in given.items():
        if tensor is not None and not (isinstance(tensor, DTensor) and tensor.device_mesh == mesh):
            raise TypeError(
                f"{function.__name__}: expected {name} to be a DTensor on {mesh}, as others"
            )
    if operation.obstacle(compiling=False) == BROADCAST_DROPOUT or operation.quantizes:
        return NotImplemented

    names = [o.name for o in kind.OPERANDS if o.per == "element" and given[o.name] is not None]
    elements = [given[name] for name in names]
    if len({tensor.shape for tensor in elements}) > 1:
        elements = list(torch.broadcast_tensors(*elements))
    given.update(zip(names, elements, strict=True))
    placements = [_settled(*each) for each in zip(*(t.placements for t in elements), strict=True)]
    input = elements[0]
    first = input.ndim - len(operation.columns)  # of the normalised dimensions
    rows, columns, copies, of_parameters = [], [], [], []
    for index, placement in enumerate(placements):
        group = mesh.get_group(index)
        of_parameters.append(cast(Placement, Replicate()))
        if type(placement) is Replicate:
            copies.append(group)
        elif type(placement) is not Shard:
            return NotImplemented
        elif placement.dim < first:
            rows.append(group)
        else:
            columns.append(group)
            of_parameters[-1] = Shard(placement.dim - first)
    if len(columns) > 1:
        return NotImplemented

    local = tuple(
        _local(given[operand.name], placements if operand.per == "element" else of_parameters)
        for operand in kind.OPERANDS
    )
    options = kind.Options(*options)
    if "normalized_shape" in options._fields:
        options = options._replace(normalized_shape=local[0].shape[first:])
    results = shards.run(shards.Layout(rows, columns, copies), function, kind, options, local, None)
    whole = torch.empty(input.shape, device="meta")
    y, *h = (
        DTensor.from_local(result, mesh, placements, shape=whole.shape, stride=whole.stride())
        for result in (results if isinstance(results, tuple) else [results])
    )
    result = y if out is None else out.copy_(y)
    return (result, *h) if h else result


def _settled(*placements: Placement) -> Placement:
    """The input's placement. A pending sum has to be made, and goes where the residual is."""
    return next((each for each in placements if not each.is_partial()), Replicate())


def _local(tensor: DTensor | None, placements: list[Placement]) -> Any:
    if tensor is None:
        return None
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local()
