"""Results as a chart. matplotlib is optional, so it loads on use."""

import importlib
import math
from pathlib import Path
from statistics import median
from typing import Any

from normfuse.tools.bench import jobs, present
from normfuse.tools.bench.results import OURS, Race, Results, geometric_mean

_COLOURS = {"stock": "0.7", "compile": "tab:orange", "liger": "tab:green", OURS: "tab:blue"}


def can_draw(results: Results) -> bool:
    return bool(results.measurements or _timed_jobs(results))


def draw(results: Results, path: Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure((11, 4.6), layout="constrained")
    figure.suptitle(f"normfuse on {results.machine['device']}", parse_math=False)
    (_cells if results.measurements else _jobs)(results, figure)
    figure.savefig(path, dpi=110)


def _cells(results: Results, figure: Any) -> None:
    """One dot a cell: its speed-up over the fastest peer, by shape."""
    groups = list(present.groups(results))[:2]
    panels = figure.subplots(1, max(1, len(groups)), sharey=True, squeeze=False)[0]
    for axes, (title, group) in zip(panels, groups, strict=False):
        shapes = list(dict.fromkeys(m.cell.shape_name for m in group))
        operations = list(dict.fromkeys(m.cell.operation for m in group))
        for index, operation in enumerate(operations):
            dots = [m for m in group if m.cell.operation == operation]
            nudge = 0.15 * (index - (len(operations) - 1) / 2)
            places = [shapes.index(m.cell.shape_name) + nudge for m in dots]
            axes.scatter(places, [m.ratio for m in dots], s=16, label=operation)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_title(f"{title}: geometric mean {geometric_mean(group):.2f}x", fontsize=10)
        axes.set_xticks(range(len(shapes)), shapes, rotation=40, ha="right", fontsize=8)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("speed-up over the fastest peer\n(a dot for each dtype)")
    if groups:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _jobs(results: Results, figure: Any) -> None:
    """A bar for each contender in each job: its peak, and its time."""
    races = _timed_jobs(results)
    names = [name for name in _COLOURS if any(name in race.rounds for race in races)]
    measures = {"Peak memory, without weights and their gradients": _peak, "Step time": _time}
    panels = figure.subplots(1, len(measures), sharey=True)
    for axes, (title, measure) in zip(panels, measures.items(), strict=True):
        for index, name in enumerate(names):
            places = [row + (index + 1) / (len(names) + 1) - 0.5 for row in range(len(races))]
            shares = [measure(race, name) if name in race.rounds else math.nan for race in races]
            style = {"color": _COLOURS[name], "label": present.CONTENDERS.get(name, name)}
            axes.bar_label(axes.barh(places, shares, 0.9 / (len(names) + 1), **style), fmt=" %.0f")
        axes.set(title=title, xlabel="% of stock's: less is better", xmargin=0.1)
    panels[0].set_yticks(range(len(races)), [jobs.JOBS[race.name].title for race in races])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _timed_jobs(results: Results) -> list[Race]:
    return [race for race in results.races if race.name in jobs.JOBS and race.rounds]


def _peak(race: Race, name: str) -> float:
    return 100 if name == "stock" else race.figures[f"{name} peak, % of stock's"]


def _time(race: Race, name: str) -> float:
    return 100 / median(race.speedups(name))
