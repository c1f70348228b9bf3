"""A short grid against eager, torch.compile and Liger, and then the losses.

`normfuse bench --load` shows it.
"""

import sys

import torch

from gpu.stage import Stage
from normfuse.tools.bench import losses
from normfuse.tools.bench.grids import OPERATIONS, Cell, grid, large_shape
from normfuse.tools.bench.run import run

_TYPE = "bfloat16"
_SHAPES = [(8192, 2048), *(large_shape(width, _TYPE) for width in (128, 768, 4096, 16384))]
_PLAIN = ("rms_norm", "layer_norm", "add_rms_norm")
_OTHERS = [name for name, operation in OPERATIONS.items() if operation.shapes]
_CELLS = [
    *(Cell(name, _TYPE, *shape) for name in _PLAIN for shape in _SHAPES),
    Cell("layer_norm", _TYPE, *large_shape(833, _TYPE)),
    Cell("dropout", _TYPE, *large_shape(768, _TYPE)),
    # Each other operation, at its first model's shape.
    *grid(torch.device("cuda"), _OTHERS, [_TYPE], quick=True),
]
_LOSSES: list[losses.Logits | losses.Head] = [
    losses.Logits(4096, 128256, _TYPE),
    losses.Logits(8192, 50257, _TYPE),
    losses.Head(4096, 2048, 128256, _TYPE),
]
_DRY_LOSSES: list[losses.Logits | losses.Head] = [losses.Logits(2, 32), losses.Head(2, 8, 32)]


def main(stage: Stage) -> bool:
    cells = [_CELLS[0]._replace(rows=2, width=32)] if stage.dry_run else _CELLS
    peers = ["eager", "liger"] if stage.dry_run else ["eager", "compile", "liger"]
    results = stage.results()
    run(
        results,
        cells,
        stage.device,
        peers,
        False,
        lambda _: results.save(stage.folder / "grid.json"),
    )
    for name, reason in results.skipped.items():
        print(f"skipped {name}: {reason}")
    for m in results.measurements:
        against = f", {m.ratio:.2f}x {m.fastest_peer}" if m.fastest_peer else ""
        speed = f"{m.copy_seconds / m.seconds():.0%} of copy speed"
        print(f"{m.cell}, {m.mode}, {m.clock} time: {m.seconds() * 1e6:.1f} µs, {speed}{against}")
    for cell in _DRY_LOSSES if stage.dry_run else _LOSSES:
        results.races.append(race := losses.race(cell, stage.device, not stage.dry_run))
        results.save(stage.folder / "grid.json")
        print(f"{race.name}:", ", ".join(f"{n} {v:.2f}" for n, v in race.figures.items()))
    return bool(results.measurements)


if __name__ == "__main__":
    sys.exit(not main(Stage.start()))
