"""The forward kernel.

    h = alpha * residual + input_scale * dropout(input + input_bias)
    c = h - shift                    shift is close to mean(h); RMSNorm has shift = offset = 0
    offset = mean(c)
    rstd = 1 / sqrt(mean(c * c) - offset * offset + eps)
    n = (c - offset) * rstd
    y = n * (weight + weight_offset) + bias

With GATE_FIRST, h = input * f(gate). Any other gate gives y = n * weight * f(gate), and a scale
gives y = n * f(scale) + shift.

A program takes ROWS rows. They stay in registers if they fit in BLOCK columns; a wider row is read
twice in chunks, the second time from L2, and once more if it is quantised.
launcher.py says how arguments are named.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import quantize, tiles
from normfuse.backends.triton.curves import curve


@tiles.kernel
def forward(
    input_ptr, residual_ptr, gate_ptr, scale_ptr, shift_ptr, input_bias_ptr, weight_ptr, bias_ptr,
    input_scale_ptr, seed_ptr, y_ptr, scales_ptr, h_ptr, n_ptr, stats_ptr,
    rows: tl.int64, samples: tl.int64, input_stride, input_batch_stride,
    residual_stride, residual_batch_stride, gate_stride, gate_batch_stride, input_scale_stride,
    scale_stride, shift_stride, y_stride, eps, alpha, weight_offset, threshold, keep_scale,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr, CENTER: tl.constexpr, PLANES: tl.constexpr, FUNCTION: tl.constexpr,
    GATE_FIRST: tl.constexpr, ROUNDING: tl.constexpr, PHASE: tl.constexpr,
    INPUT_SCALE_PER: tl.constexpr, QUANTIZATION: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rows *= STEP
    sample, program, _ = tiles.sample_and_program(samples, LAYOUT)
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    lane = tl.arange(0, BLOCK)

    # From here on, a tensor of the input's shape is a pointer to each of its rows.
    dense = tiles.dense_starts(row, sample, rows, samples, WIDTH, LAYOUT)
    input_ptr += tiles.starts(dense, row, sample, input_stride, input_batch_stride, UNIT)
    if residual_ptr is not None:
        residual_ptr += tiles.starts(
            dense, row, sample, residual_stride, residual_batch_stride, UNIT
        )
    number = tiles.numbers(row, sample, rows, samples, LAYOUT)
    if input_scale_ptr is not None:
        input_scale_ptr += tiles.input_scale_starts(
            number, sample, input_scale_stride, UNIT, WIDTH, INPUT_SCALE_PER
        )
    if gate_ptr is not None:
        gate_ptr += tiles.starts(dense, row, sample, gate_stride, gate_batch_stride, UNIT)
    if scale_ptr is not None:
        scale_ptr += tiles.modulation_starts(dense, row, sample, scale_stride, UNIT, WIDTH, LAYOUT)
    if shift_ptr is not None:
        shift_ptr += tiles.modulation_starts(dense, row, sample, shift_stride, UNIT, WIDTH, LAYOUT)
    if y_ptr is not None:
        y_ptr += tiles.starts(dense, row, sample, y_stride, None, UNIT)
    if h_ptr is not None:
        h_ptr += dense
    if n_ptr is not None:
        n_ptr += dense
    if stats_ptr is not None:
        stats_ptr += sample * rows * PLANES
    if (weight_ptr is not None and gate_ptr is not None) and LAYOUT == "groups":
        weight_ptr += sample * WIDTH

    source = (number, rows, alpha, threshold, keep_scale)
    SUM: tl.constexpr = h_ptr.dtype.scalar.element_ty if h_ptr is not None else tl.float32
    shift = tl.zeros((ROWS,), tl.float32)

    if WIDTH <= BLOCK:
        h = _sum(
            input_ptr, residual_ptr, gate_ptr, input_bias_ptr, input_scale_ptr, seed_ptr, source,
            lane, live, WIDTH, SUM, LAYOUT, FUNCTION, GATE_FIRST, INPUT_SCALE_PER, "",
        )  # fmt: skip

    if PHASE == "apply":
        rstd, shift, offset = tiles.load_stats(stats_ptr, row, rows, CENTER)
    elif WIDTH <= BLOCK:
        if CENTER:
            shift = tl.div_rn(tiles.row_sum(h), WIDTH * 1.0)
        c = tl.where((lane < WIDTH)[None, :], h - shift[:, None], 0.0)
        offset, variance = _moments(c, c * c, WIDTH, CENTER)
        rstd = tiles.inverse_deviation(variance, eps)
    else:
        offset, variance = _chunked_moments(
            input_ptr, residual_ptr, gate_ptr, input_bias_ptr, input_scale_ptr, seed_ptr, source,
            shift, lane, live, WIDTH, ROWS, BLOCK, CENTER, SUM, LAYOUT, FUNCTION, GATE_FIRST,
            INPUT_SCALE_PER,
        )  # fmt: skip
        if CENTER:
            # Subtracting a large offset squared would cancel, so such a row is measured again.
            precise = offset * offset <= variance
            if tl.sum(tl.where(precise, 0, 1)) > 0:
                shift = tl.where(precise, 0.0, offset)
                offset, variance = _chunked_moments(
                    input_ptr, residual_ptr, gate_ptr, input_bias_ptr, input_scale_ptr, seed_ptr,
                    source, shift, lane, live, WIDTH, ROWS, BLOCK, CENTER, SUM, LAYOUT, FUNCTION,
                    GATE_FIRST, INPUT_SCALE_PER,
                )  # fmt: skip
        rstd = tiles.inverse_deviation(variance, eps)

    if PHASE == "measure":
        rstd = variance
    elif WIDTH <= BLOCK:
        if PHASE == "apply":
            c = h - shift[:, None]
        n, mask = (c - offset[:, None]) * rstd[:, None], tiles.inside(live, lane, WIDTH)
        _keep(h_ptr, n_ptr, lane, mask, h, n)
        y = _affine(
            gate_ptr, scale_ptr, shift_ptr, weight_ptr, bias_ptr, n, weight_offset, lane, mask,
            WIDTH, LAYOUT, FUNCTION, GATE_FIRST, ROUNDING,
        )  # fmt: skip
        if scales_ptr is None:
            tiles.store(y_ptr, tiles.places(lane, rows, LAYOUT), mask, y)
        else:
            peak = quantize.peak_bits(y, mask)
            quantize.store(y_ptr, lane, mask, y, peak, QUANTIZATION)
    else:
        CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        peak = tl.zeros((ROWS,), tl.int32)
        # A sweep that only finds each row's peak comes before the one that quantises.
        for writes in tl.static_range(1 if scales_ptr is None else 0, 2):
            for chunk in range(CHUNKS):
                # Backwards, because the chunks read last are the likeliest to be cached.
                column = tiles.first_column(CHUNKS - 1 - chunk, WIDTH, BLOCK) + lane
                mask = tiles.inside(live, column, WIDTH)
                h = _sum(
                    input_ptr, residual_ptr, gate_ptr, input_bias_ptr, input_scale_ptr, seed_ptr,
                    source, column, live, WIDTH, SUM, LAYOUT, FUNCTION, GATE_FIRST,
                    INPUT_SCALE_PER, "evict_first" if writes else "evict_last",
                )  # fmt: skip
                n = (h - shift[:, None] - offset[:, None]) * rstd[:, None]
                if writes:
                    _keep(h_ptr, n_ptr, column, mask, h, n)
                y = _affine(
                    gate_ptr, scale_ptr, shift_ptr, weight_ptr, bias_ptr, n, weight_offset, column,
                    mask, WIDTH, LAYOUT, FUNCTION, GATE_FIRST, ROUNDING,
                )  # fmt: skip
                if scales_ptr is None:
                    tiles.store(y_ptr, tiles.places(column, rows, LAYOUT), mask, y)
                elif writes:
                    quantize.store(y_ptr, column, mask, y, peak, QUANTIZATION)
                else:
                    peak = tl.maximum(peak, quantize.peak_bits(y, mask))

    if scales_ptr is not None:
        tl.store(scales_ptr + number, quantize.scales_of(peak, QUANTIZATION), live)
    if stats_ptr is not None and PHASE != "apply":
        tl.store(stats_ptr + row, rstd, live)
        if CENTER and PLANES > 1:
            tl.store(stats_ptr + rows + row, shift, live)
            tl.store(stats_ptr + 2 * rows + row, offset, live)


@triton.jit
def _sum(
    input, residual, gate, input_bias, input_scale, seed, source, column, live,
    WIDTH: tl.constexpr, SUM: tl.constexpr, LAYOUT: tl.constexpr, FUNCTION: tl.constexpr,
    GATE_FIRST: tl.constexpr, INPUT_SCALE_PER: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """A tile of h, with the precision of SUM and zeros past the last column."""
    number, rows, alpha, threshold, keep_scale = source
    mask = tiles.inside(live, column, WIDTH)
    h = tiles.load(input, tiles.places(column, rows, LAYOUT), mask, EVICT)
    if input_bias is not None:
        h += tiles.load_parameter(input_bias, column, WIDTH)
    if seed is not None:
        h *= tiles.dropout_factors(seed, number, column, threshold, keep_scale)
    if input_scale is not None:
        h *= tiles.load_input_scale(input_scale, column, live, WIDTH, INPUT_SCALE_PER)
    if GATE_FIRST:
        h *= curve(tiles.load(gate, column, mask, EVICT), FUNCTION)[0]
    if residual is not None:
        h = tl.fma(alpha, tiles.load(residual, column, mask, EVICT), h)
    return tiles.rounded(h, SUM)


@triton.jit
def _moments(c, squares, WIDTH: tl.constexpr, CENTER: tl.constexpr):
    """The offset and the variance. True division keeps both exact for a constant row."""
    if CENTER:
        total, energy = tiles.row_sums(c, squares)
        offset = tl.div_rn(total, WIDTH * 1.0)
        variance = tl.div_rn(energy, WIDTH * 1.0) - offset * offset
    else:
        variance = tiles.row_sum(squares) * (1.0 / WIDTH)
        offset = tl.zeros_like(variance)
    return offset, variance


@triton.jit
def _chunked_moments(
    input, residual, gate, input_bias, input_scale, seed, source, shift, lane, live,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTER: tl.constexpr,
    SUM: tl.constexpr, LAYOUT: tl.constexpr, FUNCTION: tl.constexpr, GATE_FIRST: tl.constexpr,
    INPUT_SCALE_PER: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    energy, total_excess, energy_excess = total, total, total
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for chunk in range(CHUNKS):
        column = tiles.first_column(chunk, WIDTH, BLOCK) + lane
        h = _sum(
            input, residual, gate, input_bias, input_scale, seed, source, column, live,
            WIDTH, SUM, LAYOUT, FUNCTION, GATE_FIRST, INPUT_SCALE_PER, "evict_last",
        )  # fmt: skip
        c = tl.where((column < WIDTH)[None, :], h - shift[:, None], 0.0)
        if CHUNKS > 32:
            total, total_excess = tiles.add_compensated(total, total_excess, c)
            energy, energy_excess = tiles.add_compensated(energy, energy_excess, c * c)
        else:
            total += c
            energy = tl.fma(c, c, energy)
    return _moments(total, energy, WIDTH, CENTER)


@triton.jit
def _keep(h_ptr, n_ptr, column, mask, h, n):
    if h_ptr is not None:
        tiles.store(h_ptr, column, mask, h)
    if n_ptr is not None:
        tiles.store(n_ptr, column, mask, n)


@triton.jit
def _affine(
    gate, scale, shift, weight, bias, n, weight_offset, column, mask, WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr, FUNCTION: tl.constexpr, GATE_FIRST: tl.constexpr, ROUNDING: tl.constexpr,
):  # fmt: skip
    """A tile of y."""
    result, factor = tiles.rounded(n, ROUNDING), 1.0
    if weight is not None:
        factor = tiles.load_parameter(weight, column, WIDTH) + weight_offset
    if gate is not None and not GATE_FIRST:
        result = tiles.rounded(result * factor, ROUNDING)
        factor = curve(tiles.load(gate, column, mask), FUNCTION)[0]
    if scale is not None:
        factor = curve(tiles.load_modulation(scale, column, mask, WIDTH, LAYOUT), FUNCTION)[0]
    if bias is not None:
        result = tl.fma(result, factor, tiles.load_parameter(bias, column, WIDTH))
    elif shift is not None:
        result = tl.fma(result, factor, tiles.load_modulation(shift, column, mask, WIDTH, LAYOUT))
    else:
        result *= factor
    return result
