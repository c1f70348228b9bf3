"""Results as tables."""

import statistics
from collections.abc import Iterator
from statistics import median, quantiles

from rich.table import Table
from rich.text import Text

from normfuse.tables import table
from normfuse.tools.bench.grids import OPERATIONS, Cell
from normfuse.tools.bench.models import HELD
from normfuse.tools.bench.results import AGAIN, Measurement, Race, Results, geometric_mean

CONTENDERS = {AGAIN: "stock again (the noise)", "compile": "torch.compile alone"}
_MODES = {"forward": "forward", "training": "forward + backward", "backward": "backward"}


def tables(results: Results) -> Iterator[Table | Text]:
    for mode, clock, measurements in results.series():
        columns: tuple[str, ...] = (
            "cell",
            "µs",
            "fastest peer",
            "its µs",
            "ratio",
            "spread",
            "GB/s",
            "copy GB/s",
        )
        yield table(f"{_MODES[mode]}, {clock} time", columns, map(_row, measurements))
    summary = [
        (title, len(group), f"{geometric_mean(group):.2f}x", f"{worst.ratio:.2f}x", worst.cell)
        for title, group in groups(results)
        for worst in [min(group, key=lambda measurement: measurement.ratio)]
    ]
    if summary:
        columns = ("", "cells", "geometric mean", "worst", "in")
        yield table("Against the fastest peer in each cell", columns, summary)
    if rows := list(_over_bytes(results)):
        columns = ("", "cells", "geometric mean", "worst", "in")
        yield table("Time over the bytes alone, from a million elements", columns, rows)
    yield from map(race_table, results.races)
    yield Text(", ".join(f"{name}: {value}" for name, value in results.machine.items()))
    for name, reason in results.skipped.items():
        yield Text(f"skipped {name}: {reason}")


def race_table(race: Race) -> Table:
    rows = [(f"{name} time", _duration(median(r))) for name, r in race.rounds.items()]
    for name in list(race.rounds)[1:]:
        rows.append((f"{name} speed-up", _speedup(race, name)))
    rows += [(name, _figure(value)) for name, value in race.figures.items()]
    return table(race.name, ("measure", "value"), rows)


def job_tables(race: Race) -> Iterator[Table]:
    """Of `models.compare`'s race: a row for each contender, and then the other figures."""
    figures, rows = dict(race.figures), []
    peaks = {name: figures.pop(f"{name} peak MiB", None) for name in race.rounds}
    totals = {name: figures[HELD] + peak for name, peak in peaks.items() if peak is not None}
    for name, rounds in race.rounds.items():
        speed = _duration(median(rounds)), "" if name == "stock" else _speedup(race, name)
        total = totals.get(name)
        memory = (_figure(total), f"{total / totals['stock']:.0%}") if total else ("", "")
        rows.append((CONTENDERS.get(name, name), *speed, *memory))
    yield table(race.name, ("", "time", "speed-up", "whole peak, MiB", "of stock's"), rows)
    yield table("", ("measure", "value"), [(name, _figure(n)) for name, n in figures.items()])


def groups(results: Results) -> Iterator[tuple[str, list[Measurement]]]:
    """What is averaged together. Dropout stands apart, because it would inflate the mean."""
    for family in dict.fromkeys(operation.family for operation in OPERATIONS.values()):
        for mode, clock, measurements in results.series():
            group = [m for m in measurements if m.ratios and _family(m) == family]
            if group:
                yield f"{family and family + ', '}{_MODES[mode]}, {clock} time", group


def _over_bytes(results: Results) -> Iterator[tuple[object, ...]]:
    ratios: dict[str, list[tuple[float, Cell]]] = {}
    for mode, clock, measurements in results.series():
        for m in measurements:
            if m.over_bytes and m.cell.rows * m.cell.width >= 1e6:
                title = f"{_family(m) or 'norms'}, {m.cell.dtype}, {_MODES[mode]}, {clock} time"
                ratios.setdefault(title, []).append((m.over_bytes, m.cell))
    for title, group in sorted(ratios.items()):
        mean, (worst, cell) = statistics.geometric_mean(each for each, _ in group), max(group)
        yield title, len(group), f"{mean:.2f}", f"{worst:.2f}", cell


def _family(measurement: Measurement) -> str:
    operation = OPERATIONS.get(measurement.cell.operation)
    return operation.family if operation else ""


def _speedup(race: Race, name: str) -> str:
    low, middle, high = quantiles(race.speedups(name), method="inclusive")
    return f"{middle:.2f}x (quartiles {low:.2f}-{high:.2f})"


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def _row(m: Measurement) -> tuple[object, ...]:
    race = ("",) * 4
    if m.fastest_peer:
        spread = f"{min(m.ratios):.2f}-{max(m.ratios):.2f}"
        race = (m.fastest_peer, f"{m.seconds(m.fastest_peer) * 1e6:.1f}", f"{m.ratio:.2f}x", spread)
    speeds = (f"{m.bytes / seconds / 1e9:.0f}" for seconds in (m.seconds(), m.copy_seconds))
    return (m.cell, f"{m.seconds() * 1e6:.1f}", *race, *speeds)
