"""The backward kernels.

    g = dy * (weight + weight_offset)
    dh += (g - mean(g) - n * mean(g * n)) * rstd          RMSNorm has no mean(g)
    dresidual = alpha * dh        dinput = dropout(dh)
    dinput_bias, dweight, dbias = the sums over rows of dinput, dy * n and dy

`backward` makes all of these in one sweep. Each program owns BLOCK columns, loops over tiles of
ROWS rows, and writes one float32 partial of each sum; `finish` adds those in a fixed order. Where
a row is wider than BLOCK or split between devices, `row_means` runs first.
An operand that is None is compiled out.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles


@triton.jit(
    do_not_specialize=["rows", "dy_pitch", "dh_pitch", "kept_pitch", "threshold"],
    do_not_specialize_on_alignment=["means"],
)
def backward(
    dy, dh, kept, stats, weight, seed, means, dinput, dresidual, partials,
    rows: tl.int64, dy_pitch: tl.int64, dh_pitch: tl.int64, kept_pitch: tl.int64,
    alpha, weight_offset, threshold, scale,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, CENTER: tl.constexpr, KEEPS_N: tl.constexpr, N: tl.constexpr,
    DINPUT_BIAS: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = (tl.program_id(0) // CHUNKS).to(tl.int64)
    programs = tl.num_programs(0) // CHUNKS
    column = tiles.first_column(tl.program_id(0) % CHUNKS, WIDTH, BLOCK)
    column += tl.arange(0, BLOCK)
    dinput_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    dweight, dbias = dinput_bias, dinput_bias

    for first in tl.range(program * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)
        live = row < rows
        mask = tiles.inside(live, column, WIDTH)
        rstd, shift, offset = tiles.load_stats(stats, row, rows, CENTER and not KEEPS_N)
        n = _load_n(kept, row * kept_pitch * UNIT, column, mask, rstd, shift, offset, KEEPS_N)
        grad = tiles.load(dy, row * dy_pitch * UNIT, column, mask)
        if DWEIGHT:
            dweight = tl.fma(grad, tiles.rounded(n, N), dweight)
        if DBIAS:
            dbias += grad
        if dinput is not None or dresidual is not None or DINPUT_BIAS:
            g = _weighted(grad, weight, weight_offset, column, WIDTH)
            if means is None:
                mean_g, mean_gn = _means(g, g * n, WIDTH, CENTER)
            else:
                mean_g = tl.load(means + row, live, other=0.0)
                mean_gn = tl.load(means + rows + row, live, other=0.0)
            grad = tl.fma(n, -mean_gn[:, None], g - mean_g[:, None]) * rstd[:, None]
            if dh is not None:
                grad += tiles.load(dh, row * dh_pitch * UNIT, column, mask)
            if dresidual is not None:
                tiles.store(dresidual, row * WIDTH, column, mask, alpha * grad)
            if seed is not None:
                grad *= tiles.dropout_factors(seed, row, column, threshold, scale)
            if dinput is not None:
                tiles.store(dinput, row * WIDTH, column, mask, grad)
            if DINPUT_BIAS:
                dinput_bias += grad

    # partials is [needed gradient, program, column].
    if DINPUT_BIAS:
        tiles.store_partial(partials, program, column, dinput_bias, WIDTH)
        program += programs
    if DWEIGHT:
        tiles.store_partial(partials, program, column, dweight, WIDTH)
        program += programs
    if DBIAS:
        tiles.store_partial(partials, program, column, dbias, WIDTH)


@triton.jit(
    do_not_specialize=["rows", "dy_pitch", "kept_pitch"], do_not_specialize_on_alignment=["means"]
)
def row_means(
    dy, kept, stats, weight, means, rows: tl.int64, dy_pitch: tl.int64, kept_pitch: tl.int64,
    weight_offset,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    CENTER: tl.constexpr, KEEPS_N: tl.constexpr,
):  # fmt: skip
    """mean(g) and mean(g * n) of one wide row."""
    # Backwards, so that the rows which `backward` reads first are still cached.
    row = rows - 1 - tl.program_id(0) + tl.zeros((1,), tl.int64)
    rstd, shift, offset = tiles.load_stats(stats, row, rows, CENTER and not KEEPS_N)
    total = tl.zeros((1, BLOCK), tl.float32)
    dot = total
    for chunk in range((WIDTH + BLOCK - 1) // BLOCK):
        column = tiles.first_column(chunk, WIDTH, BLOCK) + tl.arange(0, BLOCK)
        mask = tiles.inside(row < rows, column, WIDTH)
        grad = tiles.load(dy, row * dy_pitch * UNIT, column, mask)
        g = _weighted(grad, weight, weight_offset, column, WIDTH)
        n = _load_n(kept, row * kept_pitch * UNIT, column, mask, rstd, shift, offset, KEEPS_N)
        total += g
        dot = tl.fma(g, n, dot)
    mean_g, mean_gn = _means(total, dot, WIDTH, CENTER)
    tl.store(means + row, mean_g)
    tl.store(means + rows + row, mean_gn)


@triton.jit(do_not_specialize=["programs"])
def finish(
    partials, first, second, third, programs: tl.int64,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add up the partials of up to three parameter gradients, and round each to its own dtype."""
    column = tiles.first_column(tl.program_id(0), WIDTH, BLOCK) + tl.arange(0, BLOCK)
    which = tl.program_id(1)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    excess = total
    for start in range(0, programs, ROWS):
        program = start + tl.arange(0, ROWS)
        mask = tiles.inside(program < programs, column, WIDTH)
        part = tiles.load(partials, (which * programs + program) * WIDTH, column, mask)
        total, excess = tiles.add_compensated(total, excess, part)
    result = tl.sum(total, 0)
    _store_sum(first, which == 0, column, result, WIDTH)
    _store_sum(second, which == 1, column, result, WIDTH)
    _store_sum(third, which == 2, column, result, WIDTH)


@triton.jit
def _load_n(kept, start, column, mask, rstd, shift, offset, KEEPS_N: tl.constexpr):
    n = tiles.load(kept, start, column, mask)
    if not KEEPS_N:
        n = (n - shift[:, None] - offset[:, None]) * rstd[:, None]
    return n


@triton.jit
def _weighted(dy, weight, weight_offset, column, WIDTH: tl.constexpr):
    if weight is not None:
        dy *= tiles.load_parameter(weight, column, WIDTH) + weight_offset
    return dy


@triton.jit
def _means(g, gn, WIDTH: tl.constexpr, CENTER: tl.constexpr):
    if CENTER:
        total, dot = tiles.row_sums(g, gn)
    else:
        dot = tiles.row_sum(gn)
        total = tl.zeros_like(dot)
    return total * (1.0 / WIDTH), dot * (1.0 / WIDTH)


@triton.jit
def _store_sum(gradient, ours, column, total, WIDTH: tl.constexpr):
    if gradient is not None:
        narrowed = tiles.narrow(total, gradient.dtype.element_ty)
        if ours:
            tl.store(gradient + column, narrowed, column < WIDTH)
