"""Times the tiles around each rule's. tiles.txt gets the winners, as entries of tuning.MEASURED."""

import functools
import itertools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import normfuse
from gpu.stage import Stage
from normfuse.backends.triton import tuning
from normfuse.backends.triton.gpu import Gpu
from normfuse.backends.triton.tuning import Tile
from normfuse.runtime import bound
from normfuse.tools.bench import clocks
from normfuse.tools.bench.grids import Cell, large_shape
from normfuse.tools.check.outcome import outcome_of

_TYPE = "bfloat16"
_WIDTHS = (4096, 1024, 8192, 256, 16384)
_OPERATIONS = ("rms_norm", "layer_norm", "add_rms_norm")
_LEAST_GAIN = 1.03
_ELEMENTS_A_THREAD = range(4, 65)


class Trial(NamedTuple):
    cell: Cell
    key: tuple[str, str, str, str, int]
    tile: Tile

    @property
    def direction(self) -> str:
        return self.key[1]


def main(stage: Stage) -> bool:
    shapes = [(2, 64)] if stage.dry_run else [large_shape(width, _TYPE) for width in _WIDTHS]
    operations = _OPERATIONS[: 1 if stage.dry_run else None]
    cells = [Cell(operation, _TYPE, *shape) for shape in shapes for operation in operations]
    groups = [each for cell in cells for each in _trials(cell, stage.device)]
    groups = [group[:2] for group in groups] if stage.dry_run else groups

    # Workers check each tile's accuracy, which leaves its kernel in Triton's cache on the disk.
    write, accurate, right = stage.journal("sweep.jsonl"), defaultdict(list), True
    compiled_by = stage.deadline - (stage.deadline - time.time()) / 3
    for trial, (share, detail) in stage.in_parallel(
        check, [*itertools.chain(*groups)], compiled_by
    ):
        if share <= 1:
            accurate[trial.cell, trial.key].append(trial.tile)
        else:
            write(key=trial.key, tile=trial.tile, failure=detail)
            print(f"FAILED {trial}: {detail}")
            right = False

    if not stage.dry_run:
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default one
    entries, timed = stage.folder / "tiles.txt", 0
    entries.write_text("")
    for rule, *others in groups:
        tiles = accurate[rule.cell, rule.key]
        if not stage.has_time or rule.tile not in tiles:
            continue
        seconds = _times([rule, *(trial for trial in others if trial.tile in tiles)], stage.device)
        for tile, taken in seconds.items():
            write(key=rule.key, tile=tile, seconds=taken, by_rule=tile == rule.tile)
        best, timed = min(seconds, key=seconds.__getitem__), timed + 1
        if (gain := seconds[rule.tile] / seconds[best]) >= _LEAST_GAIN or stage.dry_run:
            with entries.open("a") as file:
                print(f"    {rule.key}: Tile{tuple(best)},  # {gain:.2f}x", file=file)
    print(f"{timed} of {len(groups)} kernels were swept:\n{entries.read_text()}")
    return right and timed > 0


def _trials(cell: Cell, device: torch.device) -> Iterator[list[Trial]]:
    """For each direction, the rule's tile and then its neighbours."""
    operation, gpu = _operation_of(cell, device), Gpu.of(device)
    for direction in ("forward", "backward"):
        rule, key = (
            tuning.tiles(operation, direction, gpu)[0],
            tuning.key_of(operation, direction, gpu),
        )
        tiles = [
            *(rule._replace(threads=threads) for threads in (rule.threads // 2, rule.threads * 2)),
            *(rule._replace(rows=rows) for rows in (rule.rows // 2, rule.rows * 2)),
            rule._replace(rows=rule.rows * 2, threads=rule.threads * 2),
            *(rule._replace(stages=stages) for stages in (1, 2, 3, 4) if direction == "backward"),
        ]
        fitting = [
            tile
            for tile in tiles
            if 64 <= tile.threads <= 512
            and tile.rows * tile.block // tile.threads in _ELEMENTS_A_THREAD
        ]
        yield [Trial(cell, key, tile) for tile in dict.fromkeys([rule, *fitting])]


def _operation_of(cell: Cell, device: torch.device) -> Any:
    """From a call with no rows, which launches nothing."""
    case = cell._replace(rows=0).case()
    bound.cache.clear()
    with torch.no_grad():
        getattr(normfuse, case.function)(**case.build(device)[0])
    return next(iter(bound.cache.values())).operation


@contextmanager
def _using(trial: Trial) -> Iterator[None]:
    before = dict(tuning.MEASURED)
    tuning.MEASURED[trial.key] = trial.tile
    bound.cache.clear()
    try:
        yield
    finally:
        tuning.MEASURED.clear()
        tuning.MEASURED.update(before)


def check(trial: Trial, device: torch.device) -> tuple[float, str]:
    with _using(trial):
        return outcome_of(trial.cell._replace(rows=min(trial.cell.rows, 77)).case(), device)


def _times(trials: list[Trial], device: torch.device) -> dict[Tile, float]:
    case = trials[0].cell.case()
    arguments, incoming = case.build(device)
    leaves = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    grads = [grad for grad in incoming if grad is not None]
    seconds = {}
    for trial in trials:
        with _using(trial), normfuse.use_backend("triton"):
            call = functools.partial(getattr(normfuse, case.function), **arguments)
            if trial.direction == "backward":
                call = functools.partial(
                    torch.autograd.grad, call(), leaves, grads, retain_graph=True
                )
            calls = {"": call}
            rounds = (
                clocks.kernel(calls) if device.type == "cuda" else clocks.steps(calls, device, 0, 1)
            )
        seconds[trial.tile] = statistics.median(rounds[""])
    return seconds


if __name__ == "__main__":
    sys.exit(not main(Stage.start()))
