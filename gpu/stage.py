"""What the stages share. Each writes its results as it gets them, because it may be cut short."""

import importlib.util
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures import TimeoutError as FuturesTimeout
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

from normfuse.tools import machine
from normfuse.tools.bench.results import Results


def _workers() -> int:
    return min(os.cpu_count() or 1, 16)


class Stage(NamedTuple):
    folder: Path
    deadline: float
    dry_run: bool
    device: torch.device

    @classmethod
    def start(cls) -> "Stage":
        dry_run = machine.join_dry_run()
        device = torch.device("cpu" if dry_run else "cuda:0")
        stage = cls(Path(sys.argv[1]), float(sys.argv[2]), dry_run, device)
        print(machine.device_name(device), machine.backend_status(device), machine.versions())
        return stage

    @property
    def has_time(self) -> bool:
        return time.time() < self.deadline

    def results(self) -> Results:
        status = machine.backend_status(self.device)
        return Results(
            {"device": machine.device_name(self.device), "back end": status, **machine.versions()}
        )

    def journal(self, name: str) -> Callable[..., None]:
        """Writes its keywords as one line of JSON."""
        path = self.folder / name
        path.write_text("")

        def write(**record: object) -> None:
            with path.open("a") as file:
                print(json.dumps(record), file=file)

        return write

    def tests(self, name: str, *arguments: str) -> bool:
        """Whether pytest passes. Its report is NAME.xml."""
        options = ["-v", "--tb=short", "-p", "no:cacheprovider"]
        if not self.dry_run and importlib.util.find_spec("xdist"):
            options += ["-n", str(_workers()), "--dist", "worksteal"]
        report = f"--junit-xml={self.folder / name}.xml"
        return pytest.main([*arguments, *options, report]) == pytest.ExitCode.OK

    def in_parallel(
        self, function: Callable[..., Any], items: Sequence[Any], deadline: float
    ) -> Iterator[tuple[Any, Any]]:
        """Each item with `function(item, device)`, as they end. Most of the time is compiling."""
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(1 if self.dry_run else _workers(), context, machine.join_dry_run)
        futures = {pool.submit(function, item, self.device): item for item in items}
        try:
            for future in as_completed(futures, deadline - time.time()):
                yield futures[future], future.result()
        except FuturesTimeout:
            pass
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in multiprocessing.active_children():
                worker.kill()
