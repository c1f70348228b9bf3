"""Counting memory: what autograd keeps for backward, and the most that a call holds at once."""

import itertools
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile


class SavedBytes(torch.autograd.graph.saved_tensors_hooks):
    """Within it, adds up the storage that is saved for backward, other than that of `ignored`."""

    def __init__(self, ignored: Iterable[Tensor] = ()) -> None:
        self._ignored = {tensor.untyped_storage().data_ptr() for tensor in ignored}
        self._saved: dict[int, torch.UntypedStorage] = {}  # held, so that no address is reused
        super().__init__(self._note, lambda tensor: tensor)

    def __enter__(self) -> "SavedBytes":  # type: ignore[override]
        super().__enter__()
        return self

    def _note(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._ignored:
            self._saved[storage.data_ptr()] = storage
        return tensor.detach()

    @property
    def total(self) -> int:
        return sum(storage.nbytes() for storage in self._saved.values())


def kept_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The tensor memory that the call's result holds on to."""
    held = []
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        held.append(run())
        return torch.cuda.memory_allocated(device) - before
    return sum(_changes(lambda: held.append(run())))


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory in use during the call, beyond what was in use before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    return max(itertools.accumulate(_changes(run), initial=0))


def profiled(device: torch.device, **options: bool) -> Any:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    # torch 2.11 warns about later cycles, and there are none. Its remedy, acc_events, is slow.
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    return profile(activities=activities, **options)  # type: ignore[arg-type]


def _changes(run: Callable[[], object]) -> list[int]:
    """The bytes of each allocation on the CPU, and minus those of each release, in order."""
    with profiled(torch.device("cpu"), profile_memory=True) as profiler:
        run()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_bytes())["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]")
    return [int(size) for _, size in changes]
