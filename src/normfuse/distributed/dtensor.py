"""The public functions on DTensors: placements become a layout, and the kernels run on shards."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from normfuse import dispatch
from normfuse.distributed import shards
from normfuse.ops.declaration import OPERAND_NAMES, Operands, Request, resolve


def run(request: Request, operands: Operands, out: Tensor | None) -> Any:
    """NotImplemented for what is left to DTensor's own handling of the reference."""
    spec, dims = resolve(request, *operands, out)
    given = dict(zip((*OPERAND_NAMES, "out"), (*operands, out), strict=True))
    mesh = next(t.device_mesh for t in given.values() if isinstance(t, DTensor))
    for name, tensor in given.items():
        if tensor is not None and not (isinstance(tensor, DTensor) and tensor.device_mesh == mesh):
            raise TypeError(f"{request.name}: expected {name} to be a DTensor on {mesh}, as others")
    if dispatch.uncovered(spec, operands) == dispatch.BROADCAST_DROPOUT:
        return NotImplemented

    input, residual, *parameters = cast(Sequence[Any], dispatch.broadcast(operands))
    others = input.placements if residual is None else residual.placements
    placements = [_settled(*pair) for pair in zip(input.placements, others, strict=True)]
    first = input.ndim - dims  # of the normalised dimensions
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

    local = [_local(t, placements) for t in (input, residual)]
    local += [_local(parameter, of_parameters) for parameter in parameters]
    if request.normalized_shape is not None:
        request = request._replace(normalized_shape=local[0].shape[first:])
    results = shards.run(
        shards.Layout(rows, columns, copies), request, cast(Operands, tuple(local)), None
    )
    whole = torch.empty(input.shape, device="meta")
    y, *h = (
        DTensor.from_local(result, mesh, placements, shape=whole.shape, stride=whole.stride())
        for result in (results if spec.return_sum else [results])
    )
    result = y if out is None else out.copy_(y)
    return (result, *h) if h else result


def _settled(input: Placement, residual: Placement) -> Placement:
    """The input's placement. A pending sum has to be made, and goes where the residual is."""
    return next((each for each in (input, residual) if not each.is_partial()), Replicate())


def _local(tensor: DTensor | None, placements: list[Placement]) -> Any:
    if tensor is None:
        return None
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local()
