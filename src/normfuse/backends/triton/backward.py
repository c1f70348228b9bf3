"""The backward kernels.

    g = dy * (weight + weight_offset)
    dh += (g - mean(g) - n * mean(g * n)) * rstd          RMSNorm has no mean(g)
    dresidual = alpha * dh        dinput = dropout(dh)
    dinput_bias, dweight, dbias = the sums over rows of dinput, dy * n and dy

A gate after the norm multiplies dy first, and one before it multiplies dh last. Where y was kept,
n = (y - bias) / (weight + weight_offset).

`backward` makes all of these in one sweep. Each program owns BLOCK columns, loops over tiles of
ROWS rows, and writes one float32 partial of each sum; `finish` adds those in a fixed order. Where
a row is wider than BLOCK or split between devices, `row_means` runs first.
An operand that is None is compiled out.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles

_STRIDES = [f"{name}_{kind}" for name in ("dy", "dh", "kept") for kind in ("pitch", "leap")]


@triton.jit(
    do_not_specialize=["rows", "threshold", *_STRIDES], do_not_specialize_on_alignment=["means"]
)
def backward(
    dy, dh, kept, stats, weight, bias, means, seed, dinput, dresidual, partials,
    rows: tl.int64, dy_pitch: tl.int64, dh_pitch: tl.int64, kept_pitch: tl.int64,
    dy_leap, dh_leap, kept_leap, alpha, weight_offset, threshold, scale,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    CENTER: tl.constexpr, KEEPS_N: tl.constexpr, CHANNELS: tl.constexpr, GATE: tl.constexpr,
    STAGES: tl.constexpr, N: tl.constexpr,
    DINPUT_BIAS: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = (tl.program_id(0) // CHUNKS).to(tl.int64)
    programs = tl.num_programs(0) // CHUNKS
    column = tiles.first_column(tl.program_id(0) % CHUNKS, WIDTH, BLOCK)
    column += tl.arange(0, BLOCK)
    place = tiles.places(column, rows, CHANNELS)
    if dy_leap is not None:
        stats += tiles.sample() * rows * (3 if CENTER else 1)
        if means is not None:
            means += tiles.sample() * rows * 2
        if weight is not None and not CHANNELS:
            weight += tiles.sample() * WIDTH
    dinput_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    dweight, dbias = dinput_bias, dinput_bias

    for first in tl.range(program * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)
        live = row < rows
        mask = tiles.inside(live, column, WIDTH)
        rstd, shift, offset = tiles.load_stats(stats, row, rows, CENTER and not KEEPS_N)
        dy_start = tiles.starts(row, dy_pitch, dy_leap, UNIT, CHANNELS)
        dh_start = tiles.starts(row, dh_pitch, dh_leap, UNIT, CHANNELS)
        starts = (dy_start, dh_start, tiles.starts(row, kept_pitch, kept_leap, UNIT, CHANNELS))
        grad, n, gain, factor, slope = _terms(
            dy, dh, kept, weight, bias, starts, (rstd, shift, offset), column, place, mask,
            weight_offset, WIDTH, KEEPS_N, GATE,
        )  # fmt: skip
        if DWEIGHT:
            dweight = tl.fma(grad, tiles.rounded(n, N), dweight)
        if DBIAS:
            dbias += grad
        if dinput is not None or dresidual is not None or DINPUT_BIAS:
            g = grad * gain
            if means is None:
                mean_g, mean_gn = _means(g, g * n, WIDTH, CENTER)
            else:
                mean_g = tl.load(means + row, live, other=0.0)
                mean_gn = tl.load(means + rows + row, live, other=0.0)
            grad = tl.fma(n, -mean_gn[:, None], g - mean_g[:, None]) * rstd[:, None]
            if dh is not None and GATE == "none":
                grad += tiles.load(dh, dh_start, place, mask)
            start = row * WIDTH if dy_leap is None else dy_start  # with samples, dy is dense
            if dresidual is not None:
                if GATE == "none":
                    other = alpha * grad
                else:
                    other = slope * (grad if GATE == "silu_first" else n * gain)
                tiles.store(dresidual, start, place, mask, other)
            if GATE == "silu_first":
                grad *= factor
            if seed is not None:
                grad *= tiles.dropout_factors(seed, row, column, threshold, scale)
            if dinput is not None:
                tiles.store(dinput, start, place, mask, grad)
            if DINPUT_BIAS:
                dinput_bias += grad

    # partials is [needed gradient, sample, program, column].
    program += tiles.sample() * programs
    programs *= tl.num_programs(1)
    if DINPUT_BIAS:
        tiles.store_partial(partials, program, column, dinput_bias, WIDTH)
        program += programs
    if DWEIGHT:
        tiles.store_partial(partials, program, column, dweight, WIDTH)
        program += programs
    if DBIAS:
        tiles.store_partial(partials, program, column, dbias, WIDTH)


@triton.jit(do_not_specialize=["rows", *_STRIDES], do_not_specialize_on_alignment=["means"])
def row_means(
    dy, dh, kept, stats, weight, bias, means,
    rows: tl.int64, dy_pitch: tl.int64, dh_pitch: tl.int64, kept_pitch: tl.int64,
    dy_leap, dh_leap, kept_leap, weight_offset,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    CENTER: tl.constexpr, KEEPS_N: tl.constexpr, CHANNELS: tl.constexpr, GATE: tl.constexpr,
):  # fmt: skip
    """mean(g) and mean(g * n) of ROWS wide rows."""
    if dy_leap is not None:
        stats += tiles.sample() * rows * (3 if CENTER else 1)
        means += tiles.sample() * rows * 2
        if weight is not None and not CHANNELS:
            weight += tiles.sample() * WIDTH
    # Backwards, so that the rows which `backward` reads first are still cached.
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    moments = tiles.load_stats(stats, row, rows, CENTER and not KEEPS_N)
    starts = (
        tiles.starts(row, dy_pitch, dy_leap, UNIT, CHANNELS),
        tiles.starts(row, dh_pitch, dh_leap, UNIT, CHANNELS),
        tiles.starts(row, kept_pitch, kept_leap, UNIT, CHANNELS),
    )
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    dot = total
    for chunk in range((WIDTH + BLOCK - 1) // BLOCK):
        column = tiles.first_column(chunk, WIDTH, BLOCK) + tl.arange(0, BLOCK)
        place, mask = tiles.places(column, rows, CHANNELS), tiles.inside(live, column, WIDTH)
        grad, n, gain, _, _ = _terms(
            dy, dh, kept, weight, bias, starts, moments, column, place, mask,
            weight_offset, WIDTH, KEEPS_N, GATE,
        )  # fmt: skip
        total += grad * gain
        dot = tl.fma(grad * gain, n, dot)
    mean_g, mean_gn = _means(total, dot, WIDTH, CENTER)
    tl.store(means + row, mean_g, live)
    tl.store(means + rows + row, mean_gn, live)


@triton.jit(do_not_specialize=["programs"])
def finish(
    partials, first, second, third, programs: tl.int64,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add up the partials of up to three parameter gradients, and round each to its own dtype."""
    column = tiles.first_column(tl.program_id(0), WIDTH, BLOCK) + tl.arange(0, BLOCK)
    sample, which = tiles.sample(), tl.program_id(2)
    before = (which * tl.num_programs(1) + sample) * programs
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    excess = total
    for start in range(0, programs, ROWS):
        program = start + tl.arange(0, ROWS)
        mask = tiles.inside(program < programs, column, WIDTH)
        part = tiles.load(partials, (before + program) * WIDTH, column, mask)
        total, excess = tiles.add_compensated(total, excess, part)
    result = tl.sum(total, 0)
    _store_sum(first, which == 0, sample, column, result, WIDTH)
    _store_sum(second, which == 1, sample, column, result, WIDTH)
    _store_sum(third, which == 2, sample, column, result, WIDTH)


@triton.jit
def _terms(
    dy, gate, kept, weight, bias, starts, moments, column, place, mask, weight_offset,
    WIDTH: tl.constexpr, KEEPS_N: tl.constexpr, GATE: tl.constexpr,
):  # fmt: skip
    """The gradient of n * gain, n, the gain, the gate's factor, and its slope times what it gates.

    For a gate after the norm, that last has dy in place of what it gates.
    """
    dy_start, gate_start, kept_start = starts
    rstd, shift, offset = moments
    n, grad = tiles.load(kept, kept_start, place, mask), tiles.load(dy, dy_start, place, mask)
    gain, factor, slope = 1.0, 1.0, 0.0
    if weight is not None:
        gain = tiles.load_parameter(weight, column, WIDTH) + weight_offset
    if GATE != "none":
        factor, slope = tiles.gated(tiles.load(gate, gate_start, place, mask), GATE)
        if GATE == "silu_first":
            n, slope = n * factor, n * slope
        else:
            grad, slope = grad * factor, grad * slope
    if not KEEPS_N:
        n = (n - shift[:, None] - offset[:, None]) * rstd[:, None]
    if bias is not None:
        n = tl.where(mask, (n - tiles.load_parameter(bias, column, WIDTH)) * (1 / gain), 0.0)
    return grad, n, gain, factor, slope


@triton.jit
def _means(g, gn, WIDTH: tl.constexpr, CENTER: tl.constexpr):
    if CENTER:
        total, dot = tiles.row_sums(g, gn)
    else:
        dot = tiles.row_sum(gn)
        total = tl.zeros_like(dot)
    return total * (1.0 / WIDTH), dot * (1.0 / WIDTH)


@triton.jit
def _store_sum(gradient, ours, sample, column, total, WIDTH: tl.constexpr):
    if gradient is not None:
        narrowed = tiles.narrow(total, gradient.dtype.element_ty)
        if ours:
            tl.store(gradient + sample * WIDTH + column, narrowed, column < WIDTH)
