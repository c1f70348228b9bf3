"""The backward kernels.

    g = dy * (weight + weight_offset)
    dh += (g - mean(g) - n * mean(g * n)) * rstd          RMSNorm has no mean(g)
    dresidual = alpha * dh        dinput = input_scale * dropout(dh)
    dinput_scale = dropout(dh) * (input + input_bias), summed where input_scale is broadcast
    dinput_bias, dweight, dbias = the sums over rows of dinput, dy * n and dy

A gate or scale after the norm multiplies dy first, and a gate before it multiplies dh last. Where y
was saved, n = (y - bias) / (weight + weight_offset).

`backward` makes all of these in one sweep. Each program owns BLOCK columns, loops over tiles of
ROWS rows, and writes one float32 partial of each sum; `finish` adds those in a fixed order. Where
a row is wider than BLOCK or split between devices, `row_means` runs first.
launcher.py says how arguments are named.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles
from normfuse.backends.triton.curves import curve


@tiles.kernel
def backward(
    dy_ptr, dh_ptr, saved_ptr, gate_ptr, scale_ptr, weight_ptr, bias_ptr, seed_ptr, stats_ptr,
    input_ptr, input_bias_ptr, input_scale_ptr, means_ptr,
    dinput_ptr, dresidual_ptr, dgate_ptr, dscale_ptr, dinput_scale_ptr, partials_ptr,
    rows: tl.int64, samples: tl.int64, dy_stride, dy_batch_stride, dh_stride, dh_batch_stride,
    input_stride, input_batch_stride, input_scale_stride,
    saved_stride, saved_batch_stride, gate_stride, gate_batch_stride, scale_stride,
    alpha, weight_offset, threshold, keep_scale,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, LAYOUT: tl.constexpr, CENTER: tl.constexpr, PLANES: tl.constexpr,
    SAVED: tl.constexpr, LEAST: tl.constexpr, RATIO: tl.constexpr, FUNCTION: tl.constexpr,
    GATE_FIRST: tl.constexpr, ROUNDING: tl.constexpr, PHASE: tl.constexpr,
    SUMS_DINPUT_BIAS: tl.constexpr, SUMS_DWEIGHT: tl.constexpr, SUMS_DBIAS: tl.constexpr,
    SUMS_DSCALE: tl.constexpr, SUMS_DSHIFT: tl.constexpr, SUMS_DINPUT_SCALE: tl.constexpr,
    INPUT_SCALE_PER: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rows *= STEP
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    sample, program, programs = tiles.sample_and_program(samples, LAYOUT)
    chunk = program % CHUNKS
    column = tiles.first_column(chunk, WIDTH, BLOCK) + tl.arange(0, BLOCK)
    program, programs = (program // CHUNKS).to(tl.int64), programs // CHUNKS
    place = tiles.places(column, rows, LAYOUT)
    stats_ptr += sample * rows * PLANES
    if means_ptr is not None:
        means_ptr += sample * rows * 2
    if (weight_ptr is not None and gate_ptr is not None) and LAYOUT == "groups":
        weight_ptr += sample * WIDTH
    # A thread holds neighbouring positions of a channel, so it can add those up as it goes.
    FOLDS: tl.constexpr = LAYOUT == "channels"
    dinput_bias = tl.zeros((1 if FOLDS else ROWS, BLOCK), tl.float32)
    dweight, dbias, dscale, dshift = dinput_bias, dinput_bias, dinput_bias, dinput_bias
    dinput_scale = dinput_bias
    LEARNS: tl.constexpr = SUMS_DINPUT_SCALE or dinput_scale_ptr is not None

    for first in tl.range(program * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)
        live = row < rows
        mask = tiles.inside(live, column, WIDTH)
        dense = tiles.dense_starts(row, sample, rows, samples, WIDTH, LAYOUT)
        moments = tiles.load_stats(stats_ptr, row, rows, CENTER and SAVED != "n" and SAVED != "y")
        dy, grad, n, gain, factor, slope = _terms(
            dy_ptr, saved_ptr, gate_ptr, scale_ptr, weight_ptr, bias_ptr, dy_stride,
            dy_batch_stride, saved_stride, saved_batch_stride, gate_stride, gate_batch_stride,
            scale_stride, (dense, row, sample), moments, column, place, mask, weight_offset,
            UNIT, WIDTH, LAYOUT, SAVED, LEAST, RATIO, FUNCTION, GATE_FIRST,
        )  # fmt: skip
        if SUMS_DWEIGHT and FOLDS:
            dweight += tl.sum(grad * tiles.rounded(n, ROUNDING), 0)[None, :]
        elif SUMS_DWEIGHT:
            dweight = tl.fma(grad, tiles.rounded(n, ROUNDING), dweight)
        if SUMS_DBIAS:
            dbias += tl.sum(dy, 0)[None, :] if FOLDS else dy
        if SUMS_DSCALE:
            dscale = tl.fma(slope, n, dscale)
        if SUMS_DSHIFT:
            dshift += dy
        if dscale_ptr is not None:
            tiles.store(dscale_ptr + dense, place, mask, slope * n)
        if dgate_ptr is not None and not GATE_FIRST:
            tiles.store(dgate_ptr + dense, place, mask, slope * (n * gain))
        if (
            (dinput_ptr is not None or (dresidual_ptr is not None or LEARNS))
            or (SUMS_DINPUT_BIAS or (dgate_ptr is not None and GATE_FIRST))
        ):  # fmt: skip
            g = grad * gain
            if PHASE == "apply":
                mean_g, mean_gn = _load_means(stats_ptr + 3 * rows, row, rows)
            elif means_ptr is not None:
                mean_g, mean_gn = _load_means(means_ptr, row, rows)
            else:
                mean_g, mean_gn = _means(g, g * n, WIDTH, CENTER)
            dh = tl.fma(n, -mean_gn[:, None], g - mean_g[:, None]) * moments[0][:, None]
            if dh_ptr is not None:
                start = tiles.starts(dense, row, sample, dh_stride, dh_batch_stride, UNIT)
                dh += tiles.load(dh_ptr + start, place, mask)
            if dresidual_ptr is not None:
                tiles.store(dresidual_ptr + dense, place, mask, alpha * dh)
            if GATE_FIRST:
                if dgate_ptr is not None:
                    tiles.store(dgate_ptr + dense, place, mask, slope * dh)
                dh *= factor
            number = tiles.numbers(row, sample, rows, samples, LAYOUT)
            if seed_ptr is not None:
                dh *= tiles.dropout_factors(seed_ptr, number, column, threshold, keep_scale)
            if LEARNS:
                start = tiles.starts(dense, row, sample, input_stride, input_batch_stride, UNIT)
                branch = tiles.load(input_ptr + start, place, mask)
                if input_bias_ptr is not None:
                    branch += tiles.load_parameter(input_bias_ptr, column, WIDTH)
                if SUMS_DINPUT_SCALE:
                    dinput_scale = tl.fma(dh, branch, dinput_scale)
                elif INPUT_SCALE_PER == "element":
                    tiles.store(dinput_scale_ptr + dense, place, mask, dh * branch)
                else:  # each chunk of a row has its own
                    dot = tiles.row_sum(dh * branch)
                    tl.store(dinput_scale_ptr + number * CHUNKS + chunk, dot, live)
            if input_scale_ptr is not None:
                at = input_scale_ptr + tiles.input_scale_starts(
                    number, sample, input_scale_stride, UNIT, WIDTH, INPUT_SCALE_PER
                )
                dh *= tiles.load_input_scale(at, column, live, WIDTH, INPUT_SCALE_PER)
            if dinput_ptr is not None:
                tiles.store(dinput_ptr + dense, place, mask, dh)
            if SUMS_DINPUT_BIAS:
                dinput_bias += dh

    # partials is [sum, sample, program, column], with the sums in the order of the operands.
    program += sample * programs
    each = samples * programs
    if SUMS_DINPUT_BIAS:
        tiles.store_partial(partials_ptr, program, column, dinput_bias, WIDTH)
        program += each
    if SUMS_DINPUT_SCALE:
        tiles.store_partial(partials_ptr, program, column, dinput_scale, WIDTH)
        program += each
    if SUMS_DWEIGHT:
        tiles.store_partial(partials_ptr, program, column, dweight, WIDTH)
        program += each
    if SUMS_DBIAS:
        tiles.store_partial(partials_ptr, program, column, dbias, WIDTH)
    if SUMS_DSCALE:
        tiles.store_partial(partials_ptr, program, column, dscale, WIDTH)
        program += each
    if SUMS_DSHIFT:
        tiles.store_partial(partials_ptr, program, column, dshift, WIDTH)


@tiles.kernel
def row_means(
    dy_ptr, saved_ptr, gate_ptr, scale_ptr, weight_ptr, bias_ptr, stats_ptr, means_ptr,
    rows: tl.int64, samples: tl.int64, dy_stride, dy_batch_stride,
    saved_stride, saved_batch_stride, gate_stride, gate_batch_stride, scale_stride, weight_offset,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr, CENTER: tl.constexpr, PLANES: tl.constexpr, SAVED: tl.constexpr,
    LEAST: tl.constexpr, RATIO: tl.constexpr, FUNCTION: tl.constexpr, GATE_FIRST: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """mean(g) and mean(g * n) of ROWS wide rows: into `means`, or else the last planes of stats."""
    rows *= STEP
    sample, program, programs = tiles.sample_and_program(samples, LAYOUT)
    stats_ptr += sample * rows * PLANES
    means = stats_ptr + 3 * rows if means_ptr is None else means_ptr + sample * rows * 2
    if (weight_ptr is not None and gate_ptr is not None) and LAYOUT == "groups":
        weight_ptr += sample * WIDTH
    # Backwards, so that the rows which `backward` reads first are still cached.
    row = (programs - 1 - program).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    dense = tiles.dense_starts(row, sample, rows, samples, WIDTH, LAYOUT)
    moments = tiles.load_stats(stats_ptr, row, rows, CENTER and SAVED != "n" and SAVED != "y")
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    dot = total
    for chunk in range((WIDTH + BLOCK - 1) // BLOCK):
        column = tiles.first_column(chunk, WIDTH, BLOCK) + tl.arange(0, BLOCK)
        place, mask = tiles.places(column, rows, LAYOUT), tiles.inside(live, column, WIDTH)
        terms = _terms(
            dy_ptr, saved_ptr, gate_ptr, scale_ptr, weight_ptr, bias_ptr, dy_stride,
            dy_batch_stride, saved_stride, saved_batch_stride, gate_stride, gate_batch_stride,
            scale_stride, (dense, row, sample), moments, column, place, mask, weight_offset,
            UNIT, WIDTH, LAYOUT, SAVED, LEAST, RATIO, FUNCTION, GATE_FIRST,
        )  # fmt: skip
        g = terms[1] * terms[3]
        total += g
        dot = tl.fma(g, terms[2], dot)
    mean_g, mean_gn = _means(total, dot, WIDTH, CENTER)
    tl.store(means + row, mean_g, live)
    tl.store(means + rows + row, mean_gn, live)


@tiles.kernel
def finish(
    partials_ptr, first_ptr, second_ptr, third_ptr, rows: tl.int64, samples: tl.int64,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add up each sample's `rows` partials of up to three sums, and round each to its own dtype."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    column = tiles.first_column(tl.program_id(0) % CHUNKS, WIDTH, BLOCK) + tl.arange(0, BLOCK)
    sample, which = (tl.program_id(0) // CHUNKS).to(tl.int64), tl.program_id(1)
    before = (which * samples + sample) * rows
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    excess = total
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)
        mask = tiles.inside(row < rows, column, WIDTH)
        part = tiles.load(partials_ptr + (before + row) * WIDTH, column, mask)
        total, excess = tiles.add_compensated(total, excess, part)
    result = tl.sum(total, 0)
    _store_sum(first_ptr, which == 0, sample, column, result, WIDTH)
    _store_sum(second_ptr, which == 1, sample, column, result, WIDTH)
    _store_sum(third_ptr, which == 2, sample, column, result, WIDTH)


@triton.jit
def _terms(
    dy_ptr, saved_ptr, gate_ptr, scale_ptr, weight_ptr, bias_ptr, dy_stride, dy_batch_stride,
    saved_stride, saved_batch_stride, gate_stride, gate_batch_stride, scale_stride,
    rows_at, moments, column, place, mask, weight_offset,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, SAVED: tl.constexpr,
    LEAST: tl.constexpr, RATIO: tl.constexpr, FUNCTION: tl.constexpr, GATE_FIRST: tl.constexpr,
):  # fmt: skip
    """dy; the gradient of n * gain; n; the gain; f(gate or scale); and f' times dy.

    With GATE_FIRST, that last is f' times the input.
    """
    dense, row, sample = rows_at
    rstd, shift, offset = moments
    start = tiles.starts(dense, row, sample, saved_stride, saved_batch_stride, UNIT)
    n = tiles.load(saved_ptr + start, place, mask)
    start = tiles.starts(dense, row, sample, dy_stride, dy_batch_stride, UNIT)
    dy = tiles.load(dy_ptr + start, place, mask)
    grad, gain, factor, slope = dy, 1.0, 1.0, 0.0
    if weight_ptr is not None:
        gain = tiles.load_parameter(weight_ptr, column, WIDTH) + weight_offset
    if gate_ptr is not None:
        start = tiles.starts(dense, row, sample, gate_stride, gate_batch_stride, UNIT)
        factor, slope = curve(tiles.load(gate_ptr + start, place, mask), FUNCTION)
    if scale_ptr is not None:
        at = tiles.modulation_starts(dense, row, sample, scale_stride, UNIT, WIDTH, LAYOUT)
        scale = tiles.load_modulation(scale_ptr + at, column, mask, WIDTH, LAYOUT)
        factor, slope = curve(scale, FUNCTION)
    if GATE_FIRST:
        n, slope = n * factor, n * slope
    elif gate_ptr is not None or scale_ptr is not None:
        grad, slope = dy * factor, dy * slope

    if SAVED == "y":
        # A GPU cannot look at the weight beforehand, so where y says too little of n, n is NaN.
        origin = tl.zeros_like(column)[None, :].to(tl.float32)
        size = tl.abs(origin + gain)
        if bias_ptr is not None:
            origin = tiles.load_parameter(bias_ptr, column, WIDTH)
        recoverable = (size >= LEAST) & (size * RATIO >= tl.abs(origin))
        n = tl.where(mask, (n - origin) * tl.where(recoverable, 1 / gain, float("nan")), 0.0)
    elif SAVED != "n":
        n = (n - shift[:, None] - offset[:, None]) * rstd[:, None]
    return dy, grad, n, gain, factor, slope


@triton.jit
def _means(g, gn, WIDTH: tl.constexpr, CENTER: tl.constexpr):
    if CENTER:
        total, dot = tiles.row_sums(g, gn)
    else:
        dot = tiles.row_sum(gn)
        total = tl.zeros_like(dot)
    return total * (1.0 / WIDTH), dot * (1.0 / WIDTH)


@triton.jit
def _load_means(means, row, rows):
    live = row < rows
    return tl.load(means + row, live, other=0.0), tl.load(means + rows + row, live, other=0.0)


@triton.jit
def _store_sum(gradient, ours, sample, column, total, WIDTH: tl.constexpr):
    if gradient is not None:
        narrowed = tiles.narrow(total, gradient.dtype.element_ty)
        if ours:
            tl.store(gradient + sample * WIDTH + column, narrowed, column < WIDTH)
