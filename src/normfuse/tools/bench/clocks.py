"""Timing. Contenders take turns over several rounds, so that drift falls on all of them alike."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

Calls = Mapping[str, Callable[[], object]]
Rounds = dict[str, list[float]]  # seconds a call, in each round

_IDLE_SECONDS = 0.06  # a thread pool spins for a while after its work, and would slow another's


def wall(
    calls: Calls, device: torch.device, turn: float, own_threads: Collection[str] = ()
) -> Rounds:
    """Wall time of back-to-back calls, host overhead included, in turns of `turn` seconds."""
    run = functools.partial(_mean_seconds, device)
    counts = {name: int(turn / min(run(call, 1) for _ in range(3))) for name, call in calls.items()}
    rounds: Rounds = {name: [] for name in calls}
    for index in range(11 if device.type == "cpu" else 5):  # a CPU's times vary more
        # In a new order, because whoever follows a peer finds the input in the cache.
        for name, call in random.Random(index).sample(list(calls.items()), len(calls)):
            idle = _IDLE_SECONDS if name in own_threads else 0
            time.sleep(idle)
            if counts[name] or idle:  # wake its threads and fill the caches
                run(call, 1 + counts[name] // 4)
            rounds[name].append(run(call, max(1, counts[name])))
            time.sleep(idle)
    return rounds


def steps(calls: Calls, device: torch.device, seconds: float, least: int = 5) -> Rounds:
    """Wall time of long calls, one a turn, for `seconds` each and at least `least` rounds."""
    rounds: Rounds = {name: [] for name in calls}
    order, first = list(calls), next(iter(rounds.values()))
    while len(first) < least or (sum(first) < seconds and len(first) < 200):
        for name in order:
            rounds[name].append(_mean_seconds(device, calls[name], 1))
        order.reverse()
    return rounds


def _mean_seconds(device: torch.device, call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / count


def kernel(calls: Calls) -> Rounds:
    """GPU time of one call, replayed as a CUDA graph after L2 is cleared. Needs a side stream."""
    graphs = {}
    for name, call in calls.items():
        call()
        graphs[name] = graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        call()
        graph.capture_end()
    clutter = torch.zeros(256 << 18, device="cuda")

    def replay(graph: torch.cuda.CUDAGraph) -> list[Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        clutter.sum()  # by reading, so that no dirty line is left for the call to write back
        start.record()
        graph.replay()
        end.record()
        return [start, end]

    rounds: Rounds = {name: [] for name in calls}
    for _ in range(5):
        events = {name: [replay(graph) for _ in range(3)] for name, graph in graphs.items()}
        torch.cuda.synchronize()
        for name, pairs in events.items():
            rounds[name].append(statistics.median(a.elapsed_time(b) for a, b in pairs) / 1e3)
    return rounds
