"""Measurements, the figures drawn from them, and their JSON file."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from normfuse.tools.bench.grids import Cell

FORMAT = 1
OURS = "normfuse"
COPIES = ("copy", "negate")  # two ways to move the bytes; the faster is the yardstick


class Measurement(NamedTuple):
    cell: Cell
    mode: str  # "forward", "training" (forward plus backward) or "backward"
    clock: str  # "wall" or "kernel"
    bytes: int  # that must be read or written
    rounds: dict[str, list[float]]  # each contender's seconds a call

    def seconds(self, name: str = OURS) -> float:
        return statistics.median(self.rounds[name])

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.rounds if name != OURS and name not in COPIES]
        return min(peers, key=self.seconds, default=None)

    @property
    def ratios(self) -> list[float]:
        """The fastest peer's time over normfuse's, in each round."""
        theirs = self.rounds[self.fastest_peer] if self.fastest_peer else []
        return [peer / ours for peer, ours in zip(theirs, self.rounds[OURS], strict=False)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def copy_seconds(self) -> float:
        return min(map(self.seconds, COPIES))


class Race(NamedTuple):
    """A comparison that is no cell of a grid. The first contender is the baseline."""

    name: str
    rounds: dict[str, list[float]]  # each contender's seconds a call
    figures: dict[str, float]  # whatever else was measured; each name gives its unit

    def speedups(self, contender: str) -> list[float]:
        baseline = next(iter(self.rounds.values()))
        return [a / b for a, b in zip(baseline, self.rounds[contender], strict=True)]


@dataclass
class Results:
    machine: dict[str, Any]
    skipped: dict[str, str] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    races: list[Race] = field(default_factory=list)

    def series(self) -> Iterator[tuple[str, str, list[Measurement]]]:
        """The measurements of each mode and clock, in the grid's order."""
        for clock in ("kernel", "wall"):
            for mode in ("forward", "training", "backward"):
                found = [m for m in self.measurements if (m.mode, m.clock) == (mode, clock)]
                if found:
                    yield mode, clock, found

    def save(self, path: Path) -> None:
        records = [
            {
                **m._asdict(),
                "cell": m.cell._asdict(),
                "rounds": {name: [float(f"{s:.4g}") for s in r] for name, r in m.rounds.items()},
            }
            for m in self.measurements
        ]
        races = [race._asdict() for race in self.races]
        document = {"format": FORMAT, **vars(self), "measurements": records, "races": races}
        path.write_text(json.dumps(document, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != FORMAT:
                raise ValueError(f"its format is {document['format']}, expected {FORMAT}")
            records = document["measurements"]
            measurements = [Measurement(**{**r, "cell": Cell(**r["cell"])}) for r in records]
            races = [Race(**race) for race in document.get("races", ())]
            return cls(document["machine"], document["skipped"], measurements, races)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a results file of this release: {error}") from error


def geometric_mean(measurements: list[Measurement]) -> float:
    return statistics.geometric_mean(m.ratio for m in measurements)
