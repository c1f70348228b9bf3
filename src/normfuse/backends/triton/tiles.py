"""Pieces that the forward and backward kernels share.

A tile is `row` x `column`, in float32. Whatever belongs to a row or a column alone is loaded and
stored with one dimension: with two, the compiler repeats the load or moves the whole tile.
"""

import triton
import triton.language as tl

from normfuse.ops import dropout

_FIRST = tl.constexpr(dropout.MULTIPLIERS[0])
_SECOND = tl.constexpr(dropout.MULTIPLIERS[1])
_ANY_POLICY = tl.constexpr("")
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def inside(live, column, WIDTH: tl.constexpr):
    """The mask of a tile."""
    return live[:, None] & (column < WIDTH)[None, :]


@triton.jit
def starts(row, pitch, leap, UNIT: tl.constexpr, CHANNELS: tl.constexpr):
    """Where rows begin. Strides count UNITs, which tells the compiler how rows are aligned.

    `leap` leads to the next sample or group, which is the grid's second axis.
    """
    start = row if CHANNELS else row * pitch * UNIT
    if leap is not None:
        start += sample() * leap * UNIT
    return start


@triton.jit
def sample():
    return tl.program_id(1).to(tl.int64)


@triton.jit
def places(column, rows, CHANNELS: tl.constexpr):
    """How far columns lie from their row's start."""
    return column * rows if CHANNELS else column


@triton.jit
def gated(z, GATE: tl.constexpr):
    """A gate's factor and its slope."""
    if GATE == "one_plus":
        value, slope = z + 1, 1.0
    else:
        value, slope = logistic(z)
        if GATE != "sigmoid":
            value, slope = z * value, tl.fma(z, slope, value)
    return value, slope


@triton.jit
def logistic(t):
    """sigmoid(t) and its slope."""
    odds = tl.exp(-tl.abs(t))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    return tl.where(t < 0, smaller, larger), smaller * larger


@triton.jit
def load(tensor, start, column, mask, EVICT: tl.constexpr = _ANY_POLICY):
    """A tile whose rows begin `start` elements in, with zeros outside the mask."""
    values = tl.load(
        tensor + start[:, None] + column[None, :], mask, other=0.0, eviction_policy=EVICT
    )
    return values.to(tl.float32)


@triton.jit
def store(tensor, start, column, mask, values):
    narrowed = narrow(values, tensor.dtype.element_ty)
    tl.store(tensor + start[:, None] + column[None, :], narrowed, mask)


@triton.jit
def store_partial(partials, index, column, tile, WIDTH: tl.constexpr):
    tl.store(partials + index * WIDTH + column, tl.sum(tile, 0), column < WIDTH)


@triton.jit
def narrow(values, TYPE: tl.constexpr):
    """Round to nearest even."""
    if _INTERPRETED and TYPE == tl.bfloat16:  # the interpreter's own cast truncates
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        narrowed = (bits >> 16).to(tl.uint16).to(TYPE, bitcast=True)
    else:
        narrowed = values.to(TYPE)
    return narrowed


@triton.jit
def rounded(values, TYPE: tl.constexpr):
    """float32 values with the precision of TYPE."""
    return narrow(values, TYPE).to(tl.float32)


@triton.jit
def load_parameter(tensor, column, WIDTH: tl.constexpr):
    return tl.load(tensor + column, column < WIDTH, other=0.0)[None, :].to(tl.float32)


@triton.jit
def load_stats(stats, row, rows, MEANS: tl.constexpr):
    """rstd, shift and offset."""
    live = row < rows
    rstd = tl.load(stats + row, live, other=0.0)
    shift = tl.zeros_like(rstd)
    offset = shift
    if MEANS:
        shift = tl.load(stats + rows + row, live, other=0.0)
        offset = tl.load(stats + 2 * rows + row, live, other=0.0)
    return rstd, shift, offset


@triton.jit
def row_sum(tile):
    return tl.sum(tile, 1)


@triton.jit
def row_sums(first, second):
    """Two sums for the barriers of one."""
    if _INTERPRETED:  # the interpreter runs a custom reduction one element at a time
        sums = row_sum(first), row_sum(second)
    else:
        sums = tl.reduce((first, second), 1, _add_pairs)
    return sums


@triton.jit
def _add_pairs(a, b, c, d):
    return a + c, b + d


@triton.jit
def add_compensated(total, excess, term):
    """One step of Kahan's summation, whose error does not grow with the number of terms."""
    term -= excess
    updated = total + term
    excess = (updated - total) - term
    return updated, tl.where(tl.abs(updated) < float("inf"), excess, 0.0)


@triton.jit
def dropout_factors(seed, row, column, threshold, scale):
    """`normfuse.dropout.factors` for one tile."""
    first = tl.load(seed).to(tl.uint32)
    second = tl.load(seed + 1).to(tl.uint32)
    row, column = row.to(tl.uint32)[:, None], column.to(tl.uint32)[None, :]
    bits = _mix(column + _mix(row + first, second), _mix(row + second, first))
    return tl.where(bits.to(tl.int32, bitcast=True) >= threshold, scale, 0.0)


@triton.jit
def _mix(x, key):
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15) ^ key) * _SECOND


@triton.jit
def first_column(chunk, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Where a chunk begins. Columns take 64 bits only where they need them."""
    return tl.cast(chunk, tl.int64 if WIDTH >= 2**30 else tl.int32) * BLOCK
