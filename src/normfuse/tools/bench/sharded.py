"""The width-sharded norm beside gathering each row and normalising it whole, on two ranks."""

import datetime
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse import distributed, layer_norm
from normfuse.tools.bench import clocks
from normfuse.tools.bench.grids import Shape
from normfuse.tools.bench.results import OURS, Race

RANKS = 2
SHAPES = ((2048, 8192), (2048, 2048))
_PAYLOAD = {"all_gather": 1, "all_reduce": 0, "broadcast": 0}  # the argument that is sent


def races(pools: Sequence[Executor], device: torch.device, shapes: Sequence[Shape]) -> list[Race]:
    """Each pool's process becomes a rank. The times are the first rank's."""
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "store").as_uri()
        ranks = [pool.submit(_rank, i, meeting, device, shapes) for i, pool in enumerate(pools)]
        first, *_ = [rank.result() for rank in ranks]
    return first


@contextmanager
def collectives() -> Iterator[list[int]]:
    """Lists the bytes that this rank hands to each collective."""
    sizes: list[int] = []

    def counted(function: Callable[..., Any], place: int, *args: Any, **kwargs: Any) -> Any:
        sizes.append(args[place].nbytes)
        return function(*args, **kwargs)

    counters: dict[str, Any] = {
        name: functools.partial(counted, getattr(dist, name), place)
        for name, place in _PAYLOAD.items()
    }
    with mock.patch.multiple(dist, **counters):
        yield sizes


def _rank(rank: int, meeting: str, device: torch.device, shapes: Sequence[Shape]) -> list[Race]:
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, meeting, datetime.timedelta(minutes=2), RANKS, rank)
    try:
        return [_race(shape, train, device) for shape in shapes for train in (False, True)]
    finally:
        dist.destroy_process_group()


def _race(shape: Shape, train: bool, device: torch.device) -> Race:
    rows, width = shape
    torch.manual_seed(0)
    weight, bias = (torch.randn(width, device=device, requires_grad=train) for _ in range(2))
    x, dy = (_own(torch.randn(rows, width, device=device)) for _ in range(2))
    mine = [t.detach().requires_grad_(train) for t in (x, _own(weight), _own(bias))]
    sharded = distributed.width_sharded(layer_norm)

    def ours() -> list[Tensor]:
        y = sharded(mine[0], width // RANKS, mine[1], mine[2])
        return [y, *torch.autograd.grad(y, mine, dy)[:1]] if train else [y]

    def gathering() -> list[Tensor]:
        """With normfuse's kernels too, so that only the method differs."""
        whole = _gathered(x).requires_grad_(train)
        y = layer_norm(whole, width, weight, bias)
        grads = torch.autograd.grad(y, (whole, weight, bias), _gathered(dy))[:1] if train else ()
        return [result.chunk(RANKS, -1)[dist.get_rank()] for result in (y, *grads)]

    contenders, results = {"gather": gathering, OURS: ours}, []
    figures: dict[str, float] = {}
    for name, call in contenders.items():
        with collectives() as sizes:
            results.append(call())
        figures |= {f"{name} collectives": len(sizes), f"{name} bytes sent a rank": sum(sizes)}
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    name = f"layer_norm float32 {rows}x{width}, {'forward + backward' if train else 'forward'}"
    return Race(name, clocks.steps(contenders, device, 0, least=21), figures)


def _own(whole: Tensor) -> Tensor:
    return whole.chunk(RANKS, -1)[dist.get_rank()].contiguous()


def _gathered(part: Tensor) -> Tensor:
    parts = [torch.empty_like(part) for _ in range(RANKS)]
    dist.all_gather(parts, part)
    return torch.cat(parts, -1)
