"""Measurements, the figures drawn from them, and their JSON file."""

import json
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_origin, get_type_hints

from normfuse.tools.bench.grids import Cell

FORMAT = 1
OURS = "normfuse"
AGAIN = "stock again"  # a second stock model, whose speed-up is the noise
BYTES = "bytes alone"  # a yardstick, and no peer
COPIES = ("copy", "negate")  # two ways to move the bytes; the faster is the yardstick
_KINDS = {
    dict: "an object", list: "a list", str: "text", int: "an integer", float: "a number",
    bool: "true or false",
}  # fmt: skip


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
        peers = [name for name in self.rounds if name not in (OURS, BYTES, *COPIES)]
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
    def over_bytes(self) -> float | None:
        """normfuse's time over that of moving the bytes alone, if that was measured."""
        pairs = zip(self.rounds[OURS], self.rounds.get(BYTES, ()), strict=False)
        return statistics.median(a / b for a, b in pairs) if BYTES in self.rounds else None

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
        """Raises ValueError, naming the entry at fault. Any contender or figure is accepted."""
        try:
            document = _checked("the file", json.loads(path.read_bytes()), dict)
            if (found := _entry("", document, "format", int)) != FORMAT:
                raise ValueError(f"its format is {found}, expected {FORMAT}")
            records = _entry("", document, "measurements", list)
            races = _checked("races", document.get("races", []), list)
            return cls(
                _entry("", document, "machine", dict),
                _entry("", document, "skipped", dict),
                [_measurement(f"measurements[{i}]", record) for i, record in enumerate(records)],
                [_race(f"races[{i}]", record) for i, record in enumerate(races)],
            )
        except (RecursionError, ValueError) as error:
            unread = isinstance(error, (json.JSONDecodeError, UnicodeError, RecursionError))
            cause = f"it is not JSON ({error})" if unread else error
            raise ValueError(f"{path} is not a results file of this release: {cause}") from error


def geometric_mean(measurements: list[Measurement]) -> float:
    return statistics.geometric_mean(m.ratio for m in measurements)


def _checked(place: str, value: Any, kind: type) -> Any:
    found = type(value)
    if found is int and abs(value) >= 1 << 63:
        raise ValueError(f"{place} is too large")
    if found is not kind and (found, kind) != (int, float):
        shown = _KINDS[found] if found in (dict, list) else json.dumps(value)[:40]
        raise ValueError(f"{place} is {shown}, expected {_KINDS[kind]}")
    return value


def _entry(place: str, holder: dict[str, Any], name: str, kind: type) -> Any:
    if name not in holder:
        raise ValueError(f"{place or 'it'} has no {name!r}")
    return _checked(f"{place}.{name}".lstrip("."), holder[name], kind)


def _fields(place: str, record: Any, kind: Any) -> dict[str, Any]:
    """The record's value for each field of a named tuple, of the type that the field declares."""
    given = kind._field_defaults | _checked(place, record, dict)
    declared = {name: get_origin(hint) or hint for name, hint in get_type_hints(kind).items()}
    return {
        name: _entry(place, given, name, each if each in _KINDS else dict)
        for name, each in declared.items()
    }


def _check_rounds(place: str, rounds: dict[str, Any], needed: Iterable[str]) -> None:
    for name in (*needed, *rounds):
        times = _entry(f"{place}.rounds", rounds, name, list)
        if not times:
            raise ValueError(f"{place}.rounds.{name} is empty, expected times")
        for index, time in enumerate(times):
            # Within these bounds, no ratio of two overflows.
            if not 1e-100 < _checked(at := f"{place}.rounds.{name}[{index}]", time, float) < 1e100:
                raise ValueError(f"{at} is {time}, expected a positive time in seconds")


def _measurement(place: str, record: Any) -> Measurement:
    fields = _fields(place, record, Measurement)
    _check_rounds(place, fields["rounds"], (OURS, *COPIES))
    fields["cell"] = Cell(**_fields(f"{place}.cell", fields["cell"], Cell))
    return Measurement(**fields)


def _race(place: str, record: Any) -> Race:
    race = Race(**_fields(place, record, Race))
    _check_rounds(place, race.rounds, ())
    counts = sorted({len(times) for times in race.rounds.values()})
    if len(race.rounds) > 1 and (len(counts) > 1 or counts == [1]):
        raise ValueError(
            f"{place} has contenders with {' and '.join(map(str, counts))} rounds, "
            "expected the same number for each, and at least 2"
        )
    for name in race.figures:
        _entry(f"{place}.figures", race.figures, name, float)
    return race
