"""Pieces that the forward and backward kernels share.

A tile is `row` x `column`, in float32. Whatever belongs to a row or a column alone is loaded and
stored with one dimension: with two, the compiler repeats the load or moves the whole tile.
"""

import functools
import inspect

import triton
import triton.language as tl

from normfuse.ops import dropout

_FIRST = tl.constexpr(dropout.MULTIPLIERS[0])
_SECOND = tl.constexpr(dropout.MULTIPLIERS[1])
_ANY_POLICY = tl.constexpr("")
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def kernel(function, aligned=True):
    """`triton.jit`, for which no count, stride or threshold is a reason to compile again."""
    names = inspect.signature(function).parameters
    counts = ("rows", "samples", "size_1", "size_2", "threshold")
    numbers = [name for name in names if name in counts or name.endswith("_stride")]
    pointers = [name for name in names if name.endswith("_ptr") and not aligned]
    return triton.jit(function, do_not_specialize=numbers, do_not_specialize_on_alignment=pointers)


@functools.cache
def at_any_address(jitted):
    """The same kernel, compiled with no knowledge of its pointers' alignment."""
    return kernel(jitted.fn, aligned=False)


@triton.jit
def inside(live, column, WIDTH: tl.constexpr):
    """The mask of a tile."""
    return live[:, None] & (column < WIDTH)[None, :]


@triton.jit
def sample_and_program(samples, LAYOUT: tl.constexpr):
    """This program's sample or group, its place among that one's programs, and their number."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    sample = tl.cast(0, tl.int64)
    if LAYOUT != "rows":
        programs //= samples.to(tl.int32)
        sample, program = (program // programs).to(tl.int64), program % programs
    return sample, program, programs


@triton.jit
def dense_starts(row, sample, rows, samples, WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    """Where rows begin in a contiguous tensor."""
    if LAYOUT == "channels":
        start = sample * rows * WIDTH + row
    elif LAYOUT == "groups":
        start = (row * samples + sample) * WIDTH
    else:
        start = (sample * rows + row) * WIDTH
    return start


@triton.jit
def starts(dense, row, sample, stride, batch_stride, UNIT: tl.constexpr):
    """Where rows begin. Strides count UNITs, which tells the compiler how rows are aligned."""
    start = dense
    if stride is not None:
        start = row * stride * UNIT
    if batch_stride is not None:
        start += sample * batch_stride * UNIT
    return start


@triton.jit
def modulation_starts(
    dense, row, sample, stride, UNIT: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr
):
    """The same for a scale or shift, which has a row for each row, or one for each sample."""
    if LAYOUT == "rows":
        start = starts(dense, row, sample, stride, None, UNIT)
    else:
        start = starts(sample * WIDTH, sample, sample, stride, None, UNIT)
    return start


@triton.jit
def load_modulation(pointer, column, mask, WIDTH: tl.constexpr, LAYOUT: tl.constexpr):
    if LAYOUT == "rows":
        values = load(pointer, column, mask)
    else:
        values = load_parameter(pointer, column, WIDTH)
    return values


@triton.jit
def numbers(row, sample, rows, samples, LAYOUT: tl.constexpr):
    """Rows' places among all of a call's rows, whatever their sample."""
    return dense_starts(row, sample, rows, samples, 1, LAYOUT)


@triton.jit
def input_scale_starts(
    number, sample, stride, UNIT: tl.constexpr, WIDTH: tl.constexpr, PER: tl.constexpr
):
    """Where each row's input_scale begins."""
    start = 0
    if PER == "scalar":
        start = number
    elif PER == "sample":
        start = starts(sample * WIDTH, sample, sample, stride, None, UNIT)
    elif PER == "element":
        start = starts(number * WIDTH, number, sample, stride, None, UNIT)
    return start


@triton.jit
def load_input_scale(pointer, column, live, WIDTH: tl.constexpr, PER: tl.constexpr):
    if PER == "scalar":
        # Zeros past the last column stay zeros, even if it is not finite.
        values = tl.where(
            (column < WIDTH)[None, :], tl.load(pointer, live, other=0.0)[:, None], 0.0
        )
    elif PER == "element":
        values = load(pointer, column, inside(live, column, WIDTH))
    else:
        values = load_parameter(pointer, column, WIDTH)
    return values


@triton.jit
def places(column, rows, LAYOUT: tl.constexpr):
    """How far columns lie from their row's start."""
    return column * rows if LAYOUT == "channels" else column


@triton.jit
def load(rows, column, mask, EVICT: tl.constexpr = _ANY_POLICY):
    """A tile from a pointer to each of its rows, with zeros outside the mask."""
    values = tl.load(rows[:, None] + column[None, :], mask, other=0.0, eviction_policy=EVICT)
    return values.to(tl.float32)


@triton.jit
def store(rows, column, mask, values):
    tl.store(rows[:, None] + column[None, :], narrow(values, rows.dtype.scalar.element_ty), mask)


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
def inverse_deviation(variance, eps):
    # A GPU's rsqrt takes a subnormal for zero, so a tiny value is scaled up by 2^48 first.
    total = tl.maximum(variance, 0.0) + eps
    root = tl.where(total < 1e-30, 16777216.0, 1.0)
    rstd = tl.rsqrt(total * root * root) * root
    # An infinite variance would give zeros, and hide the overflow.
    return tl.where(variance < float("inf"), rstd, float("nan"))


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
def column_sums(tile):
    """A GPU adds them up as a tree. The interpreter goes down the rows, so it gets two levels."""
    if _INTERPRETED and tile.shape[0] > 256:
        tile = tl.sum(tl.reshape(tile, (32, tile.shape[0] // 32, tile.shape[1])), 1)
    return tl.sum(tile, 0)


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
def dropout_factors(seed, row, column, threshold, keep_scale):
    """`normfuse.ops.dropout.factors` for one tile."""
    first = tl.load(seed).to(tl.uint32)
    second = tl.load(seed + 1).to(tl.uint32)
    row, column = row.to(tl.uint32)[:, None], column.to(tl.uint32)[None, :]
    bits = _mix(column + _mix(row + first, second), _mix(row + second, first))
    return tl.where(bits.to(tl.int32, bitcast=True) >= threshold, keep_scale, 0.0)


@triton.jit
def _mix(x, key):
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15) ^ key) * _SECOND


@triton.jit
def first_column(chunk, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Where a chunk begins. Columns take 64 bits only where they need them."""
    return tl.cast(chunk, tl.int64 if WIDTH >= 2**30 else tl.int32) * BLOCK
