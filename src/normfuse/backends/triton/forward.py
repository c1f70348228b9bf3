"""The forward kernel.

    h = alpha * residual + dropout(input + input_bias)
    c = h - shift                    shift is close to mean(h); RMSNorm has shift = offset = 0
    offset = mean(c)
    rstd = 1 / sqrt(mean(c * c) - offset * offset + eps)
    n = (c - offset) * rstd
    y = n * (weight + weight_offset) + bias

A program takes ROWS rows. They stay in registers if they fit in BLOCK columns; a wider row is read
twice in chunks, the second time from L2. An operand that is None is compiled out.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles


@triton.jit(do_not_specialize=["rows", "input_pitch", "residual_pitch", "y_pitch", "threshold"])
def forward(
    input, residual, input_bias, weight, bias, seed, y, kept, stats,
    rows: tl.int64, input_pitch: tl.int64, residual_pitch: tl.int64, y_pitch: tl.int64,
    eps, alpha, weight_offset, threshold, scale,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    CENTER: tl.constexpr, KEEPS_N: tl.constexpr, N: tl.constexpr, PHASE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    lane = tl.arange(0, BLOCK)
    # A pitch counts UNITs, which tells the compiler how rows are aligned.
    source = (row, row * input_pitch * UNIT, row * residual_pitch * UNIT, alpha, threshold, scale)
    returned: tl.constexpr = kept is not None and not KEEPS_N
    SUM: tl.constexpr = kept.dtype.element_ty if returned else tl.float32
    shift = tl.zeros((ROWS,), tl.float32)

    if WIDTH <= BLOCK:
        mask = tiles.inside(live, lane, WIDTH)
        h = _sum(input, residual, input_bias, seed, source, lane, mask, WIDTH, SUM, "")

    if PHASE == "apply":
        rstd, shift, offset = tiles.load_stats(stats, row, rows, CENTER)
    elif WIDTH <= BLOCK:
        if CENTER:
            shift = tl.div_rn(tiles.row_sum(h), WIDTH * 1.0)
        c = tl.where((lane < WIDTH)[None, :], h - shift[:, None], 0.0)
        offset, variance = _moments(c, c * c, WIDTH, CENTER)
        rstd = _rstd(variance, eps)
    else:
        offset, variance = _chunked_moments(
            input, residual, input_bias, seed, source, shift, lane, live, WIDTH, BLOCK, CENTER, SUM
        )
        if CENTER:
            # Subtracting a large offset squared would cancel, so such a row is measured again.
            tl.static_assert(ROWS == 1)
            if tl.sum(tl.where(offset * offset <= variance, 0, 1)) > 0:
                shift = offset
                offset, variance = _chunked_moments(
                    input, residual, input_bias, seed, source, shift, lane, live,
                    WIDTH, BLOCK, CENTER, SUM,
                )  # fmt: skip
        rstd = _rstd(variance, eps)

    if PHASE == "measure":
        rstd = variance
    elif WIDTH <= BLOCK:
        if PHASE == "apply":
            c = h - shift[:, None]
        n = (c - offset[:, None]) * rstd[:, None]
        if kept is not None:
            tiles.store(kept, row * WIDTH, lane, mask, n if KEEPS_N else h)
        result = _affine(n, weight, bias, weight_offset, lane, WIDTH, N)
        tiles.store(y, row * y_pitch * UNIT, lane, mask, result)
    else:
        CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        for chunk in range(CHUNKS):
            # Backwards, because the chunks read last are the likeliest to be cached.
            column = tiles.first_column(CHUNKS - 1 - chunk, WIDTH, BLOCK) + lane
            mask = tiles.inside(live, column, WIDTH)
            h = _sum(
                input, residual, input_bias, seed, source, column, mask, WIDTH, SUM, "evict_first"
            )
            n = (h - shift[:, None] - offset[:, None]) * rstd[:, None]
            if kept is not None:
                tiles.store(kept, row * WIDTH, column, mask, n if KEEPS_N else h)
            result = _affine(n, weight, bias, weight_offset, column, WIDTH, N)
            tiles.store(y, row * y_pitch * UNIT, column, mask, result)

    if stats is not None and PHASE != "apply":
        tl.store(stats + row, rstd, live)
        if CENTER and (PHASE == "measure" or not KEEPS_N):
            tl.store(stats + rows + row, shift, live)
            tl.store(stats + 2 * rows + row, offset, live)


@triton.jit
def _sum(
    input, residual, input_bias, seed, source, column, mask,
    WIDTH: tl.constexpr, SUM: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """A tile of h, with the precision of SUM and zeros past the last column."""
    row, input_start, residual_start, alpha, threshold, scale = source
    h = tiles.load(input, input_start, column, mask, EVICT)
    if input_bias is not None:
        h += tiles.load_parameter(input_bias, column, WIDTH)
    if seed is not None:
        h *= tiles.dropout_factors(seed, row, column, threshold, scale)
    if residual is not None:
        h = tl.fma(alpha, tiles.load(residual, residual_start, column, mask, EVICT), h)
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
    input, residual, input_bias, seed, source, shift, lane, live,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTER: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((1, BLOCK), tl.float32)
    energy, total_excess, energy_excess = total, total, total
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for chunk in range(CHUNKS):
        column = tiles.first_column(chunk, WIDTH, BLOCK) + lane
        mask = tiles.inside(live, column, WIDTH)
        h = _sum(input, residual, input_bias, seed, source, column, mask, WIDTH, SUM, "evict_last")
        c = tl.where((column < WIDTH)[None, :], h - shift[:, None], 0.0)
        if CHUNKS > 32:
            total, total_excess = tiles.add_compensated(total, total_excess, c)
            energy, energy_excess = tiles.add_compensated(energy, energy_excess, c * c)
        else:
            total += c
            energy = tl.fma(c, c, energy)
    return _moments(total, energy, WIDTH, CENTER)


@triton.jit
def _rstd(variance, eps):
    # An infinite variance would give zeros, and hide the overflow.
    return tl.where(
        variance < float("inf"), tl.rsqrt(tl.maximum(variance, 0.0) + eps), float("nan")
    )


@triton.jit
def _affine(n, weight, bias, weight_offset, column, WIDTH: tl.constexpr, N: tl.constexpr):
    y = tiles.rounded(n, N)
    gain = 1.0
    if weight is not None:
        gain = tiles.load_parameter(weight, column, WIDTH) + weight_offset
    return y * gain if bias is None else tl.fma(y, gain, tiles.load_parameter(bias, column, WIDTH))
