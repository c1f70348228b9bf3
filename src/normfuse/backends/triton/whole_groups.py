"""GroupNorm in one launch, for contiguous groups that are small enough to stay in L2.

The formulas are group_norm.py's. A program takes one group, which it sees as a sample of SIZE
channels. It goes through the group to measure it, and then back again to write the result, so that
it finds first what it read last. launcher.py says how arguments are named.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import group_norm, tiles


@tiles.kernel
def group_forward(
    input_ptr, weight_ptr, bias_ptr, y_ptr, stats_ptr, rows: tl.int64, eps,
    STEP: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, FUNCTION: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = WIDTH // GROUPS
    positions = rows.to(tl.int32) * STEP
    sample, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    start, count = tl.program_id(0).to(tl.int64) * (SIZE * positions), SIZE * positions
    input_ptr += start

    # As one channel, whose every tile is full.
    zero, only = tl.cast(0, tl.int32), tl.arange(0, 1)
    shift, offset, squares = group_norm.measure(
        input_ptr, zero, zero, count, only, count, 1.0 / count, "channels", 1, ROWS * BLOCK
    )
    rstd = tiles.inverse_deviation(tl.sum(squares), eps)
    shift, offset = tl.sum(shift), tl.sum(offset)
    if stats_ptr is not None:
        stats_ptr += 3 * sample * GROUPS + group
        tl.store(stats_ptr, rstd)
        tl.store(stats_ptr + GROUPS, shift)
        tl.store(stats_ptr + 2 * GROUPS, offset)

    for first_channel in range((SIZE - 1) // BLOCK * BLOCK, -1, -BLOCK):
        channel = first_channel + tl.arange(0, BLOCK)
        gain, origin = _parameters(weight_ptr, bias_ptr, group, channel, SIZE)
        for cut in range(tl.cdiv(positions, ROWS) - 1, -1, -1):
            at, mask = group_norm.tile(0, cut * ROWS, channel, positions, "channels", SIZE, ROWS)
            terms = rstd, shift, offset, gain, origin
            value = group_norm.activated(input_ptr, at, mask, terms, FUNCTION, False)[1]
            tiles.store(y_ptr + start + at[0], at[1], mask, value)


@tiles.kernel
def group_backward(
    dy_ptr, input_ptr, weight_ptr, bias_ptr, stats_ptr, dinput_ptr, partials_ptr,
    rows: tl.int64, samples: tl.int64, STEP: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, FUNCTION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    SUMS_DWEIGHT: tl.constexpr, SUMS_DBIAS: tl.constexpr,
):  # fmt: skip
    """It also writes its sample's partials of dweight and dbias."""
    SIZE: tl.constexpr = WIDTH // GROUPS
    positions = rows.to(tl.int32) * STEP
    sample, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    start, cuts = tl.program_id(0).to(tl.int64) * (SIZE * positions), tl.cdiv(positions, ROWS)
    input_ptr += start
    dy_ptr += start
    stats_ptr += 3 * sample * GROUPS + group
    rstd = tl.load(stats_ptr)
    shift, offset = tl.load(stats_ptr + GROUPS), tl.load(stats_ptr + 2 * GROUPS)

    g = tl.zeros((1, BLOCK), tl.float32)
    gn, g_excess, gn_excess = g, g, g
    for first_channel in range(0, SIZE, BLOCK):
        channel = first_channel + tl.arange(0, BLOCK)
        gain, origin = _parameters(weight_ptr, bias_ptr, group, channel, SIZE)
        dots = tl.zeros((ROWS, BLOCK), tl.float32)
        totals = dots
        for cut in range(cuts):
            at, mask = group_norm.tile(0, cut * ROWS, channel, positions, "channels", SIZE, ROWS)
            terms = rstd, shift, offset, gain, origin
            n, _, slope = group_norm.activated(input_ptr, at, mask, terms, FUNCTION, True)
            dz = group_norm.load(dy_ptr, at, mask) * slope
            dots, totals = tl.fma(dz, n, dots), totals + dz
        dot, total = tiles.column_sums(dots), tiles.column_sums(totals)
        if SUMS_DWEIGHT:
            tl.store(partials_ptr + sample * WIDTH + group * SIZE + channel, dot, channel < SIZE)
        if SUMS_DBIAS:
            row = samples + sample if SUMS_DWEIGHT else sample
            tl.store(partials_ptr + row * WIDTH + group * SIZE + channel, total, channel < SIZE)
        g, g_excess = tiles.add_compensated(g, g_excess, total[None, :] * gain)
        gn, gn_excess = tiles.add_compensated(gn, gn_excess, dot[None, :] * gain)

    if dinput_ptr is not None:
        count = (SIZE * positions).to(tl.float32)
        mean_g, mean_gn = tl.div_rn(tl.sum(g), count), tl.div_rn(tl.sum(gn), count)
        for first_channel in range((SIZE - 1) // BLOCK * BLOCK, -1, -BLOCK):
            channel = first_channel + tl.arange(0, BLOCK)
            gain, origin = _parameters(weight_ptr, bias_ptr, group, channel, SIZE)
            for cut in range(cuts - 1, -1, -1):
                at, mask = group_norm.tile(
                    0, cut * ROWS, channel, positions, "channels", SIZE, ROWS
                )
                terms = rstd, shift, offset, gain, origin
                n, _, slope = group_norm.activated(input_ptr, at, mask, terms, FUNCTION, False)
                own = group_norm.load(dy_ptr, at, mask) * slope * gain
                dinput = tl.fma(n, -mean_gn, own - mean_g) * rstd
                tiles.store(dinput_ptr + start + at[0], at[1], mask, dinput)


@triton.jit
def _parameters(weight, bias, group, channel, SIZE: tl.constexpr):
    gain, origin = 1.0, 0.0
    if weight is not None:
        gain = tiles.load_parameter(weight + group * SIZE, channel, SIZE)
    if bias is not None:
        origin = tiles.load_parameter(bias + group * SIZE, channel, SIZE)
    return gain, origin
