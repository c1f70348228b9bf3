"""From the formulas of a result's columns to the kernel's options, and its two tables.

y[0] = x[0] * c[0] - x[2] * s[0]
y[1] = x[1] * c[1] - x[3] * s[1]        in halves, with the tables
y[2] = x[2] * c[0] + x[0] * s[0]        cat([c, c], -1) and cat([s, s], -1)
y[3] = x[3] * c[1] + x[1] * s[1]
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.accelerate.probe.columns import Formula, Rows, Trace
from normfuse.accelerate.probe.running import Declined
from normfuse.accelerate.probe.tables import Table
from normfuse.functional import rotary
from normfuse.ops.declaration import KERNEL_DTYPES

_OTHER = "it is no rotary embedding that the kernel computes"
_MOST_PARTS = 4  # since each is a launch
_MOST_PIECES = 8  # of tables, in one that is made of them


class Part(NamedTuple):
    """Columns that one kernel takes. It turns as many as its tables have."""

    width: int
    interleaved: bool = False
    cos: int | None = None  # its place among the tables. The sines follow


class Turn(NamedTuple):
    place: int  # of its input
    dtype: torch.dtype
    contiguous: bool  # or else it has its input's order of strides
    gathers: bool  # whether it takes neighbouring pairs, and returns them as halves
    parts: tuple[Part, ...]

    @property
    def is_one_kernel(self) -> bool:
        return len(self.parts) == 1 and not self.gathers

    def __call__(self, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
        if self.gathers:
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        pieces = x.split([part.width for part in self.parts], -1) if self.parts[1:] else [x]
        results = [
            piece.to(self.dtype)
            if at is None
            else rotary(piece, *tables[at : at + 2], interleaved=paired, out_dtype=self.dtype)
            for piece, (_, paired, at) in zip(pieces, self.parts, strict=True)
        ]
        return torch.cat(results, -1) if results[1:] else results[0]


class _Entry(NamedTuple):
    table: str
    column: int
    scale: float


def order_of(x: Tensor) -> tuple[int, ...]:
    dims = [dim for dim, size in enumerate(x.shape) if size > 1]
    return tuple(sorted(dims, key=x.stride().__getitem__, reverse=True))


def turn(tables: list[Table], y: Rows) -> Turn:
    """Adds the tables that it needs to the list."""
    x, formulas, width = y.input.sample, y.formulas, y.input.sample.shape[-1]
    is_reordered = list(y.input.order) != sorted(y.input.order)
    if is_reordered or y.columns != (width,) or y.dtype not in KERNEL_DTYPES:
        raise Declined("its result has another shape, or a dtype with no kernel")
    coarsest = max(torch.finfo(each).eps for each in (x.dtype, y.dtype))
    if any(torch.finfo(each).eps > coarsest for each in y.input.dtypes):
        raise Declined("it rounds to a narrower dtype on the way")
    if (
        gathers := width > 2
        and width % 2 == 0
        and _sources(formulas[0]) == {0, 1} != _sources(formulas[1])
    ):
        formulas = [
            {(n // 2 + n % 2 * (width // 2), factor): v for (n, factor), v in each.items()}
            for each in formulas
        ]
    parts: list[Part] = []
    for start, end, step in _blocks(formulas):
        if step:
            parts.append(Part(end - start, step == 1, len(tables)))
            entries = [_entries(formulas, n, start, step) for n in range(start, end)]
            tables += [
                _table(y.input.trace, each, step == 1) for each in zip(*entries, strict=True)
            ]
        else:
            last = parts.pop() if parts else Part(0)
            parts.append(last._replace(width=last.width + 1))
    if len(parts) > _MOST_PARTS or all(part.cos is None for part in parts):
        raise Declined(_OTHER)
    if parts[1:] and y.dtype == y.input.trace.unjoinable:
        raise Declined("autocast would refuse to join its parts")
    found = Turn(y.input.place, y.dtype, y.sample.is_contiguous(), gathers, tuple(parts))
    is_dense = y.sample.untyped_storage().nbytes() == y.sample.nbytes
    follows = found.is_one_kernel and order_of(x) == order_of(y.sample)
    if not (is_dense and (found.contiguous or follows)):
        raise Declined("its result has other strides")
    return found


def _sources(formula: Formula) -> set[int]:
    return {column for column, _ in formula}


def _blocks(formulas: Sequence[Formula]) -> Iterator[tuple[int, int, int]]:
    """Ranges of columns, with the distance within their pairs. It is 0 for one that passes."""
    start = 0
    while start < len(formulas):
        passes = formulas[start] == {(start, None): 1}
        step = max(_sources(formulas[start])) - start
        if not (passes or 0 < 2 * step <= len(formulas) - start):
            raise Declined(_OTHER)
        end = start + (2 * step or 1)
        while step == 1 and end < len(formulas) and _sources(formulas[end]) == {end, end + 1}:
            end += 2
        yield start, end, step
        start = end


def _entries(formulas: Sequence[Formula], n: int, start: int, step: int) -> tuple[_Entry, _Entry]:
    """A column's cosine and sine."""
    sign = 1 if (n - start) // step % 2 else -1
    terms = {column: (factor, scale) for (column, factor), scale in formulas[n].items()}
    if len(formulas[n]) != 2 or terms.keys() != {n, n - sign * step}:
        raise Declined(_OTHER)
    (cos, cos_scale), (sin, sin_scale) = terms[n], terms[n - sign * step]
    if cos is None or sin is None:
        raise Declined(_OTHER)
    return _Entry(*cos, cos_scale), _Entry(*sin, sign * sin_scale)


def _table(trace: Trace, entries: Sequence[_Entry], interleaved: bool) -> Table:
    def joined(runs: list[list[_Entry]]) -> Table:
        if len(runs) > _MOST_PIECES:
            raise Declined(_OTHER)
        pieces = [_piece(trace, run, len(run) < len(entries)) for run in runs]
        return trace.apply("cat", torch.cat, pieces, -1) if pieces[1:] else pieces[0]

    if len(runs := _runs(entries)) == 1 or not interleaved:
        return joined(runs)
    lanes = [joined(_runs(entries[lane::2])) for lane in (0, 1)]
    table: Table = trace.apply("stack", torch.stack, lanes, -1).flatten(-2)
    return table


def _runs(entries: Sequence[_Entry]) -> list[list[_Entry]]:
    """Each is a slice of one table, with one scale."""
    runs: list[list[_Entry]] = []
    for entry in entries:
        run = runs[-1] if runs else [entry]
        step = (run[1] if run[1:] else entry).column - run[0].column
        if step > 0 and entry == run[-1]._replace(column=run[-1].column + step):
            run.append(entry)
        else:
            runs.append([entry])
    return runs


def _piece(trace: Trace, run: Sequence[_Entry], is_joined: bool) -> Table:
    table, first, scale = Table(trace, run[0].table), run[0].column, run[0].scale
    if len(run) < table.sample.shape[-1]:
        step = run[1].column - first if run[1:] else 1
        table = table[..., first : run[-1].column + 1 : step]  # type: ignore[index]
    is_refused = is_joined and table.dtype == trace.unjoinable
    if table.dtype not in KERNEL_DTYPES or abs(scale) != 1 or is_refused:
        table = table if table.dtype == torch.float32 else table.float()
    return table if scale == 1 else table.mul(scale)
