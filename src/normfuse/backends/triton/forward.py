"""The forward kernel.

    h = alpha * residual + dropout(input + input_bias)
    c = h - shift                    shift is close to mean(h); RMSNorm has shift = offset = 0
    offset = mean(c)
    rstd = 1 / sqrt(mean(c * c) - offset * offset + eps)
    n = (c - offset) * rstd
    y = n * (weight + weight_offset) + bias

A gate multiplies the input before all this, or else y before its bias.

A program takes ROWS rows. They stay in registers if they fit in BLOCK columns; a wider row is read
twice in chunks, the second time from L2. An operand that is None is compiled out.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles

_STRIDES = [f"{name}_{kind}" for name in ("input", "residual", "y") for kind in ("pitch", "leap")]


@triton.jit(do_not_specialize=["rows", "threshold", *_STRIDES])
def forward(
    input, residual, input_bias, weight, bias, seed, y, kept, stats,
    rows: tl.int64, input_pitch: tl.int64, residual_pitch: tl.int64, y_pitch: tl.int64,
    input_leap, residual_leap, y_leap, eps, alpha, weight_offset, threshold, scale,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    CENTER: tl.constexpr, KEEPS_N: tl.constexpr, CHANNELS: tl.constexpr, GATE: tl.constexpr,
    N: tl.constexpr, PHASE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    lane = tl.arange(0, BLOCK)
    input_start = tiles.starts(row, input_pitch, input_leap, UNIT, CHANNELS)
    residual_start = tiles.starts(row, residual_pitch, residual_leap, UNIT, CHANNELS)
    y_start = tiles.starts(row, y_pitch, y_leap, UNIT, CHANNELS)
    if input_leap is not None:
        if stats is not None:
            stats += tiles.sample() * rows * (3 if CENTER else 1)
        if weight is not None and not CHANNELS:
            weight += tiles.sample() * WIDTH
        if bias is not None and not CHANNELS:
            bias += tiles.sample() * WIDTH
    source = (row, rows, input_start, residual_start, alpha, threshold, scale)
    target = (row, rows, y_start, residual_start, weight_offset)
    returned: tl.constexpr = kept is not None and not KEEPS_N
    SUM: tl.constexpr = kept.dtype.element_ty if returned else tl.float32
    shift = tl.zeros((ROWS,), tl.float32)

    if WIDTH <= BLOCK:
        h = _sum(
            input, residual, input_bias, seed, source, lane, live, WIDTH, SUM, CHANNELS, GATE, ""
        )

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
            input, residual, input_bias, seed, source, shift, lane, live,
            WIDTH, ROWS, BLOCK, CENTER, SUM, CHANNELS, GATE,
        )  # fmt: skip
        if CENTER:
            # Subtracting a large offset squared would cancel, so such a row is measured again.
            precise = offset * offset <= variance
            if tl.sum(tl.where(precise, 0, 1)) > 0:
                shift = tl.where(precise, 0.0, offset)
                offset, variance = _chunked_moments(
                    input, residual, input_bias, seed, source, shift, lane, live,
                    WIDTH, ROWS, BLOCK, CENTER, SUM, CHANNELS, GATE,
                )  # fmt: skip
        rstd = _rstd(variance, eps)

    if PHASE == "measure":
        rstd = variance
    elif WIDTH <= BLOCK:
        if PHASE == "apply":
            c = h - shift[:, None]
        _write(
            y, kept, residual, weight, bias, h, (c - offset[:, None]) * rstd[:, None],
            target, lane, live, WIDTH, KEEPS_N, CHANNELS, GATE, N,
        )  # fmt: skip
    else:
        CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        for chunk in range(CHUNKS):
            # Backwards, because the chunks read last are the likeliest to be cached.
            column = tiles.first_column(CHUNKS - 1 - chunk, WIDTH, BLOCK) + lane
            h = _sum(
                input, residual, input_bias, seed, source, column, live,
                WIDTH, SUM, CHANNELS, GATE, "evict_first",
            )  # fmt: skip
            n = (h - shift[:, None] - offset[:, None]) * rstd[:, None]
            _write(
                y, kept, residual, weight, bias, h, n,
                target, column, live, WIDTH, KEEPS_N, CHANNELS, GATE, N,
            )  # fmt: skip

    if stats is not None and PHASE != "apply":
        tl.store(stats + row, rstd, live)
        if CENTER and (PHASE == "measure" or not KEEPS_N):
            tl.store(stats + rows + row, shift, live)
            tl.store(stats + 2 * rows + row, offset, live)


@triton.jit
def _sum(
    input, residual, input_bias, seed, source, column, live,
    WIDTH: tl.constexpr, SUM: tl.constexpr, CHANNELS: tl.constexpr, GATE: tl.constexpr,
    EVICT: tl.constexpr,
):  # fmt: skip
    """A tile of h, with the precision of SUM and zeros past the last column."""
    row, rows, input_start, residual_start, alpha, threshold, scale = source
    mask = tiles.inside(live, column, WIDTH)
    h = tiles.load(input, input_start, tiles.places(column, rows, CHANNELS), mask, EVICT)
    if input_bias is not None:
        h += tiles.load_parameter(input_bias, column, WIDTH)
    if seed is not None:
        h *= tiles.dropout_factors(seed, row, column, threshold, scale)
    if GATE == "silu_first":
        h *= tiles.gated(tiles.load(residual, residual_start, column, mask, EVICT), GATE)[0]
    elif GATE == "none" and residual is not None:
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
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTER: tl.constexpr,
    SUM: tl.constexpr, CHANNELS: tl.constexpr, GATE: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    energy, total_excess, energy_excess = total, total, total
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for chunk in range(CHUNKS):
        column = tiles.first_column(chunk, WIDTH, BLOCK) + lane
        h = _sum(
            input, residual, input_bias, seed, source, column, live,
            WIDTH, SUM, CHANNELS, GATE, "evict_last",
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
def _rstd(variance, eps):
    # An infinite variance would give zeros, and hide the overflow.
    return tl.where(
        variance < float("inf"), tl.rsqrt(tl.maximum(variance, 0.0) + eps), float("nan")
    )


@triton.jit
def _write(
    y, kept, gate, weight, bias, h, n, target, column, live,
    WIDTH: tl.constexpr, KEEPS_N: tl.constexpr, CHANNELS: tl.constexpr, GATE: tl.constexpr,
    N: tl.constexpr,
):  # fmt: skip
    row, rows, y_start, gate_start, weight_offset = target
    mask = tiles.inside(live, column, WIDTH)
    if kept is not None:
        tiles.store(kept, row * WIDTH, column, mask, n if KEEPS_N else h)
    result, gain = tiles.rounded(n, N), 1.0
    if weight is not None:
        gain = tiles.load_parameter(weight, column, WIDTH) + weight_offset
    if GATE != "none" and GATE != "silu_first":
        result = tiles.rounded(result * gain, N)
        gain = tiles.gated(tiles.load(gate, gate_start, column, mask), GATE)[0]
    if bias is None:
        result *= gain
    elif GATE == "none":
        result = tl.fma(result, gain, tiles.load_parameter(bias, column, WIDTH))
    else:
        result = tl.fma(result, gain, tiles.load(bias, row * WIDTH, column, mask))
    tiles.store(y, y_start, tiles.places(column, rows, CHANNELS), mask, result)
