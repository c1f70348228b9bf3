"""Runs a grid. Worker processes compile their cells side by side, then take turns to time them."""

import multiprocessing
import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager

import torch

from normfuse.tools.bench import peers, worker
from normfuse.tools.bench.grids import Cell
from normfuse.tools.bench.results import Results

# glibc then keeps what is freed. Otherwise page faults swamp the kernels.
_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def run(
    results: Results,
    cells: Sequence[Cell],
    device: torch.device,
    peer_names: Sequence[str],
    warm_allocator: bool,
    advance: Callable[[str], None],
) -> None:
    """Fill `results`, which keeps what was measured if the run is cut short.

    `advance` is told of each cell twice: with "compiling" and with "timing".
    """
    names = []
    for name in peer_names:
        if missing := peers.missing(peers.PEERS[name]):
            results.skipped[name] = f"{' and '.join(missing)} not installed"
        else:
            names.append(name)

    count = min(len(cells), _most_workers(device))
    shuffled = random.Random(0).sample(cells, len(cells))  # evens out the compile times
    shares = [shuffled[index::count] for index in range(count)]
    with workers(count, device, warm_allocator) as pools:
        preparing = [
            pool.submit(worker.prepare, cell, device, names)
            for pool, share in zip(pools, shares, strict=True)
            for cell in share
        ]
        for future in as_completed(preparing):
            results.skipped.update(future.result())
            advance("compiling")

        turn = 0.01 if device.type == "cpu" else 0.003
        for pool, share in zip(pools, shares, strict=True):
            for cell in share:
                results.measurements += pool.submit(worker.measure, cell, device, turn).result()
                results.measurements.sort(key=lambda measurement: cells.index(measurement.cell))
                advance("timing")
            pool.shutdown()  # its allocator holds gigabytes


def _most_workers(device: torch.device) -> int:
    processors = os.cpu_count() or 1
    if device.type == "cpu":
        return min(processors, 4)
    return max(1, min(processors, torch.cuda.mem_get_info(device)[0] // (4 << 30)))


@contextmanager
def workers(
    count: int, device: torch.device, warm_allocator: bool, threads: int | None = None
) -> Iterator[list[ProcessPoolExecutor]]:
    """Fresh processes, because the allocator reads its settings when a process starts."""
    before = dict(os.environ)
    os.environ.update(_WARM_ALLOCATOR if warm_allocator else {}, TORCHINDUCTOR_COMPILE_THREADS="1")
    context = multiprocessing.get_context("spawn")
    setup = (device, threads or torch.get_num_threads())
    pools = [ProcessPoolExecutor(1, context, worker.start, setup) for _ in range(count)]
    try:
        yield pools
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)
        os.environ.clear()
        os.environ.update(before)
