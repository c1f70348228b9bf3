"""The rotary kernel, for both directions, with or without a norm before it.

    y = z * cos + turn(z) * sin        z is the input or its norm; turn maps (a, b) to (-b, a)
    dz = dy * cos - turn(dy * sin)

A row is held as three tiles: a, b, and the columns that pass through. So the thread that writes a
pair has read it, and y may be the input. Each program loops over tiles of ROWS rows, and writes one
float32 partial of each parameter gradient. A tensor has a stride for each of three leading
dimensions, of which the last RANK exist. launcher.py says how arguments are named.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles


@tiles.kernel
def rotary(
    input_ptr, cos_ptr, sin_ptr, weight_ptr, bias_ptr, y_ptr, dy_ptr, dinput_ptr, partials_ptr,
    rows: tl.int64, size_1: tl.int64, size_2: tl.int64,
    input_0_stride, input_1_stride, input_2_stride, cos_0_stride, cos_1_stride, cos_2_stride,
    sin_0_stride, sin_1_stride, sin_2_stride, y_0_stride, y_1_stride, y_2_stride,
    dy_0_stride, dy_1_stride, dy_2_stride, dinput_0_stride, dinput_1_stride, dinput_2_stride,
    eps, weight_offset, UNIT: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, ROTATED: tl.constexpr, HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr, NORMALIZES: tl.constexpr, CENTER: tl.constexpr,
    ROUNDING: tl.constexpr, SUMS_DWEIGHT: tl.constexpr, SUMS_DBIAS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    dweight = (
        tl.zeros((ROWS, HALF_BLOCK), tl.float32),
        tl.zeros((ROWS, HALF_BLOCK), tl.float32),
        tl.zeros((ROWS, REST_BLOCK), tl.float32),
    )
    dbias = dweight
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)
        live, at = row < rows, _indices(row, size_1, size_2, RANK)
        start = _starts(at, cos_0_stride, cos_1_stride, cos_2_stride, UNIT)
        cos = _load(cos_ptr + start, live, ROTATED, ROTATED, HALF_BLOCK, 1, INTERLEAVED)
        start = _starts(at, sin_0_stride, sin_1_stride, sin_2_stride, UNIT)
        sin = _load(sin_ptr + start, live, ROTATED, ROTATED, HALF_BLOCK, 1, INTERLEAVED)
        if input_ptr is not None:
            start = _starts(at, input_0_stride, input_1_stride, input_2_stride, UNIT)
            n = _load(input_ptr + start, live, WIDTH, ROTATED, HALF_BLOCK, REST_BLOCK, INTERLEAVED)
        gain = (1.0, 1.0, 1.0)
        if NORMALIZES:
            n, rstd = _normalize(n, eps, WIDTH, ROTATED, CENTER)
            rounded = (
                tiles.rounded(n[0], ROUNDING),
                tiles.rounded(n[1], ROUNDING),
                tiles.rounded(n[2], ROUNDING),
            )
            if weight_ptr is not None:
                gain = _parameter(weight_ptr, WIDTH, ROTATED, HALF_BLOCK, REST_BLOCK, INTERLEAVED)
                gain = _plus(gain, (weight_offset, weight_offset, weight_offset))

        if dy_ptr is None:
            z = _times(rounded, gain) if NORMALIZES else n
            if bias_ptr is not None:
                bias = _parameter(bias_ptr, WIDTH, ROTATED, HALF_BLOCK, REST_BLOCK, INTERLEAVED)
                z = _plus(z, bias)
            y = (tl.fma(z[0], cos[0], -z[1] * sin[0]), tl.fma(z[1], cos[1], z[0] * sin[1]), z[2])
            start = _starts(at, y_0_stride, y_1_stride, y_2_stride, UNIT)
            _store(y_ptr + start, live, y, WIDTH, ROTATED, INTERLEAVED)
        else:
            start = _starts(at, dy_0_stride, dy_1_stride, dy_2_stride, UNIT)
            a, b, rest = _load(
                dy_ptr + start, live, WIDTH, ROTATED, HALF_BLOCK, REST_BLOCK, INTERLEAVED
            )
            dz = (tl.fma(a, cos[0], b * sin[1]), tl.fma(b, cos[1], -a * sin[0]), rest)
            if SUMS_DWEIGHT:
                # Without an eps, a row past the last would be NaN.
                dweight = _plus(dweight, _where(live, _times(dz, rounded)))
            if SUMS_DBIAS:
                dbias = _plus(dbias, dz)
            if dinput_ptr is not None:
                if NORMALIZES:
                    g = _times(dz, gain)
                    mean_gn = -_sum(_times(g, n)) * (1.0 / WIDTH)
                    if CENTER:
                        mean_g = -_sum(g) * (1.0 / WIDTH)
                        g = _plus(g, (mean_g, mean_g, mean_g))
                    dz = _plus(g, _times(n, (mean_gn, mean_gn, mean_gn)))
                    dz = _times(dz, (rstd, rstd, rstd))
                start = _starts(at, dinput_0_stride, dinput_1_stride, dinput_2_stride, UNIT)
                _store(dinput_ptr + start, live, dz, WIDTH, ROTATED, INTERLEAVED)

    if SUMS_DWEIGHT:
        _store_partial(partials_ptr + program * WIDTH, dweight, WIDTH, ROTATED, INTERLEAVED)
        program += tl.num_programs(0)
    if SUMS_DBIAS:
        _store_partial(partials_ptr + program * WIDTH, dbias, WIDTH, ROTATED, INTERLEAVED)


@triton.jit
def _indices(row, size_1, size_2, RANK: tl.constexpr):
    """In 32 bits, because a division in 64 would cost more than the row."""
    last = row.to(tl.uint32)
    first, middle = tl.zeros_like(last), tl.zeros_like(last)
    if RANK > 1:
        middle, last = last // size_2.to(tl.uint32), last % size_2.to(tl.uint32)
    if RANK > 2:
        first, middle = middle // size_1.to(tl.uint32), middle % size_1.to(tl.uint32)
    return first.to(tl.int64), middle.to(tl.int64), last.to(tl.int64)


@triton.jit
def _starts(at, first, middle, last, UNIT: tl.constexpr):
    return (at[0] * first + at[1] * middle + at[2] * last) * UNIT


@triton.jit
def _load(
    rows, live, WIDTH: tl.constexpr, ROTATED: tl.constexpr, HALF_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    if INTERLEAVED:
        column = tl.arange(0, 2 * HALF_BLOCK)
        pairs = tiles.load(rows, column, tiles.inside(live, column, ROTATED))
        a, b = tl.split(tl.reshape(pairs, (pairs.shape[0], HALF_BLOCK, 2)))
    else:
        column = tl.arange(0, HALF_BLOCK)
        mask = tiles.inside(live, column, ROTATED // 2)
        a, b = tiles.load(rows, column, mask), tiles.load(rows + ROTATED // 2, column, mask)
    rest = tl.zeros((a.shape[0], REST_BLOCK), tl.float32)
    if WIDTH > ROTATED:
        beyond = tl.arange(0, REST_BLOCK)
        rest = tiles.load(rows + ROTATED, beyond, tiles.inside(live, beyond, WIDTH - ROTATED))
    return a, b, rest


@triton.jit
def _parameter(
    pointer, WIDTH: tl.constexpr, ROTATED: tl.constexpr, HALF_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    one = tl.zeros((1,), tl.int32)
    return _load(pointer + one, one == 0, WIDTH, ROTATED, HALF_BLOCK, REST_BLOCK, INTERLEAVED)


@triton.jit
def _store(rows, live, row, WIDTH: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr):
    a, b, rest = row
    if INTERLEAVED:
        column = tl.arange(0, 2 * a.shape[1])
        pairs = tl.reshape(tl.join(a, b), (a.shape[0], 2 * a.shape[1]))
        tiles.store(rows, column, tiles.inside(live, column, ROTATED), pairs)
    else:
        column = tl.arange(0, a.shape[1])
        mask = tiles.inside(live, column, ROTATED // 2)
        tiles.store(rows, column, mask, a)
        tiles.store(rows + ROTATED // 2, column, mask, b)
    if WIDTH > ROTATED:
        beyond = tl.arange(0, rest.shape[1])
        tiles.store(rows + ROTATED, beyond, tiles.inside(live, beyond, WIDTH - ROTATED), rest)


@triton.jit
def _store_partial(
    pointer, sums, WIDTH: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr
):
    one = tl.zeros((1,), tl.int32)
    row = (tl.sum(sums[0], 0)[None, :], tl.sum(sums[1], 0)[None, :], tl.sum(sums[2], 0)[None, :])
    _store(pointer + one, one == 0, row, WIDTH, ROTATED, INTERLEAVED)


@triton.jit
def _normalize(h, eps, WIDTH: tl.constexpr, ROTATED: tl.constexpr, CENTER: tl.constexpr):
    """n, with zeros past the last column, and rstd. The mean is taken away twice, as two floats."""
    if CENTER:
        for _ in tl.static_range(2):
            mean = tl.div_rn(_sum(h), WIDTH * 1.0)
            paired = (tl.arange(0, h[0].shape[1]) < ROTATED // 2)[None, :]
            passed = (tl.arange(0, h[2].shape[1]) < WIDTH - ROTATED)[None, :]
            h = (
                tl.where(paired, h[0] - mean, 0.0),
                tl.where(paired, h[1] - mean, 0.0),
                tl.where(passed, h[2] - mean, 0.0),
            )
    rstd = tiles.inverse_deviation(_sum(_times(h, h)) * (1.0 / WIDTH), eps)
    return _times(h, (rstd, rstd, rstd)), rstd


@triton.jit
def _sum(row):
    return (tiles.row_sum(row[0] + row[1]) + tiles.row_sum(row[2]))[:, None]


@triton.jit
def _plus(x, y):
    return x[0] + y[0], x[1] + y[1], x[2] + y[2]


@triton.jit
def _times(x, y):
    return x[0] * y[0], x[1] * y[1], x[2] * y[2]


@triton.jit
def _where(live, x):
    mask = live[:, None]
    return tl.where(mask, x[0], 0.0), tl.where(mask, x[1], 0.0), tl.where(mask, x[2], 0.0)
