"""GroupNorm's kernels. Means run over one group: some channels of a sample, at every position.

    n = (input - shift - offset) * rstd        z = n * weight + bias        y = f(z)

    dz = dy * f'(z)        g = dz * weight
    dinput = (g - mean(g) - n * mean(g * n)) * rstd
    dweight, dbias = the sums over samples and positions of dz * n and dz

Unless whole_groups.py takes the call, each direction has three launches. The first measures pieces,
which are RUN tiles of ROWS positions by BLOCK channels, and fills `pieces`: [sample, plane, cut,
channel]. The second combines each group's in a fixed order. The third applies the result to each
tile.

`rows` counts positions in steps of STEP, which tells the compiler how channels are aligned.
launcher.py says how arguments are named.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles
from normfuse.backends.triton.curves import curve


@tiles.kernel
def take_moments(
    input_ptr, pieces_ptr, rows: tl.int64, STEP: tl.constexpr, LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    positions = rows * STEP
    sample, cut, cuts, channel = _piece(tl.program_id(0), positions, WIDTH, ROWS * RUN, BLOCK)
    first = cut * (ROWS * RUN)
    count = tl.minimum(positions - first, ROWS * RUN).to(tl.int32)
    shift, offset, squares = measure(
        input_ptr, sample, first, count, channel, positions, 1.0, LAYOUT, WIDTH, ROWS
    )
    pieces_ptr += (3 * sample * cuts + cut) * WIDTH + channel
    tl.store(pieces_ptr, shift, channel < WIDTH)
    tl.store(pieces_ptr + cuts * WIDTH, offset, channel < WIDTH)
    tl.store(pieces_ptr + 2 * cuts * WIDTH, squares, channel < WIDTH)


@tiles.kernel
def combine_moments(
    pieces_ptr, stats_ptr, rows: tl.int64, eps, STEP: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    positions = rows * STEP
    sample, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    SIZE: tl.constexpr = WIDTH // GROUPS
    pieces_ptr += 3 * sample * tl.cdiv(positions, PIECE) * WIDTH + group * SIZE
    # Measured from the first piece's, the mean of a constant group is exact.
    shift = tl.load(pieces_ptr)
    shift += _moments(pieces_ptr, shift, positions, WIDTH, SIZE, PIECE, ROWS, BLOCK)[0]
    offset, variance = _moments(pieces_ptr, shift, positions, WIDTH, SIZE, PIECE, ROWS, BLOCK)
    stats_ptr += 3 * sample * GROUPS + group
    tl.store(stats_ptr, tiles.inverse_deviation(variance, eps))
    tl.store(stats_ptr + GROUPS, shift)
    tl.store(stats_ptr + 2 * GROUPS, offset)


@tiles.kernel
def take_sums(
    dy_ptr, input_ptr, weight_ptr, bias_ptr, stats_ptr, pieces_ptr, rows: tl.int64,
    STEP: tl.constexpr, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    FUNCTION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Each channel's sums of dz * n and dz."""
    positions = rows * STEP
    sample, cut, cuts, channel = _piece(tl.program_id(0), positions, WIDTH, ROWS * RUN, BLOCK)
    terms = _terms(stats_ptr, weight_ptr, bias_ptr, sample, channel, WIDTH, GROUPS)
    dot = tl.zeros((ROWS, BLOCK), tl.float32)
    total = dot
    start = cut * (ROWS * RUN)
    for first in range(start, tl.minimum(positions, start + ROWS * RUN), ROWS):
        at, mask = tile(sample, first, channel, positions, LAYOUT, WIDTH, ROWS)
        n, _, slope = activated(input_ptr, at, mask, terms, FUNCTION, True)
        dz = load(dy_ptr, at, mask) * slope
        dot, total = tl.fma(dz, n, dot), total + dz
    pieces_ptr += (2 * sample * cuts + cut) * WIDTH + channel
    tl.store(pieces_ptr, tl.sum(dot, 0), channel < WIDTH)
    tl.store(pieces_ptr + cuts * WIDTH, tl.sum(total, 0), channel < WIDTH)


@tiles.kernel
def combine_sums(
    pieces_ptr, weight_ptr, means_ptr, partials_ptr, rows: tl.int64, samples: tl.int64,
    STEP: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, PIECE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, SUMS_DWEIGHT: tl.constexpr, SUMS_DBIAS: tl.constexpr,
):  # fmt: skip
    """A group's mean(g) and mean(g * n), and its sample's partials of dweight and dbias."""
    cuts = tl.cdiv(rows * STEP, PIECE)
    sample, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    SIZE: tl.constexpr = WIDTH // GROUPS
    pieces_ptr += 2 * sample * cuts * WIDTH
    g = tl.zeros((BLOCK,), tl.float32)
    gn, g_excess, gn_excess = g, g, g
    for first in range(0, SIZE, BLOCK):
        ours = first + tl.arange(0, BLOCK) < SIZE
        channel = group * SIZE + first + tl.arange(0, BLOCK)
        dot = _sum_of_cuts(pieces_ptr, cuts, channel, ours, WIDTH, ROWS)
        total = _sum_of_cuts(pieces_ptr + cuts * WIDTH, cuts, channel, ours, WIDTH, ROWS)
        if SUMS_DWEIGHT:
            tl.store(partials_ptr + sample * WIDTH + channel, dot, ours)
        if SUMS_DBIAS:
            row = samples + sample if SUMS_DWEIGHT else sample
            tl.store(partials_ptr + row * WIDTH + channel, total, ours)
        if weight_ptr is not None:
            gain = tl.load(weight_ptr + channel, ours, other=0.0).to(tl.float32)
            dot, total = dot * gain, total * gain
        g, g_excess = tiles.add_compensated(g, g_excess, total)
        gn, gn_excess = tiles.add_compensated(gn, gn_excess, dot)
    count = (rows * STEP * SIZE).to(tl.float32)
    means_ptr += 2 * sample * GROUPS + group
    tl.store(means_ptr, tl.div_rn(tl.sum(g), count))
    tl.store(means_ptr + GROUPS, tl.div_rn(tl.sum(gn), count))


@tiles.kernel
def apply(
    input_ptr, weight_ptr, bias_ptr, stats_ptr, y_ptr, dy_ptr, means_ptr, dinput_ptr,
    rows: tl.int64, STEP: tl.constexpr, LAYOUT: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, FUNCTION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile of y, or of dinput."""
    positions = rows * STEP
    # Backwards, because the tiles that were measured last are the likeliest to be cached.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    sample, cut, _, channel = _piece(program, positions, WIDTH, ROWS, BLOCK)
    terms = _terms(stats_ptr, weight_ptr, bias_ptr, sample, channel, WIDTH, GROUPS)
    at, mask = tile(sample, cut * ROWS, channel, positions, LAYOUT, WIDTH, ROWS)
    n, value, slope = activated(input_ptr, at, mask, terms, FUNCTION, False)
    if dy_ptr is None:
        tiles.store(y_ptr + at[0], at[1], mask, value)
    else:
        means_ptr += 2 * sample * GROUPS
        mean_g = _of_groups(means_ptr, channel, WIDTH, GROUPS)
        mean_gn = _of_groups(means_ptr + GROUPS, channel, WIDTH, GROUPS)
        g = load(dy_ptr, at, mask) * slope * terms[3]
        dinput = tl.fma(n, -mean_gn, g - mean_g) * terms[0]
        tiles.store(dinput_ptr + at[0], at[1], mask, dinput)


@triton.jit
def measure(
    input, sample, first, count, channel, positions, share,
    LAYOUT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each channel's mean as two floats, and `share` times its sum of squared deviations."""
    at, mask = tile(sample, first, channel, positions, LAYOUT, WIDTH, ROWS)
    shift = tl.sum(load(input, at, mask), 0) / tl.minimum(count, ROWS)

    # Welford's method in each lane, which stays accurate however the later tiles differ.
    mean = tl.zeros((ROWS, channel.shape[0]), tl.float32)
    squares = mean
    for turn in range(0, tl.cdiv(count, ROWS)):
        at, mask = tile(sample, first + turn * ROWS, channel, positions, LAYOUT, WIDTH, ROWS)
        away = tl.where(mask, load(input, at, mask) - shift[None, :] - mean, 0.0)
        step = away * (1.0 / (turn + 1))
        mean, squares = mean + step, tl.fma(away, away - step, squares)
    terms = tl.cdiv(count - tl.arange(0, ROWS), ROWS).to(tl.float32)[:, None]
    offset = tl.div_rn(tl.sum(terms * mean, 0), count.to(tl.float32))
    away = mean - offset[None, :]
    return shift, offset, tl.sum(tl.fma(terms * away, away, squares) * share, 0)


@triton.jit
def _piece(program, positions, WIDTH: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr):
    """A program's sample, its cut of LENGTH positions and their number, and its channels."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    cuts = tl.cdiv(positions, LENGTH)
    index = program // CHUNKS
    sample, cut = index // cuts.to(tl.int32), index % cuts.to(tl.int32)
    channel = program % CHUNKS * BLOCK + tl.arange(0, BLOCK)
    return sample.to(tl.int64), cut.to(tl.int64), cuts, channel


@triton.jit
def tile(
    sample, first, channel, positions, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    """Where a tile's rows begin and how far its columns lie from there; and its mask."""
    position = tl.multiple_of(first, ROWS) + tl.arange(0, ROWS)
    if LAYOUT == "channels":
        at = position, (sample * WIDTH + channel) * positions
    else:
        at = (sample * positions + position) * WIDTH, channel
    return at, tiles.inside(position < positions, channel, WIDTH)


@triton.jit
def load(tensor, at, mask):
    return tiles.load(tensor + at[0], at[1], mask)


@triton.jit
def _of_groups(values, channel, WIDTH: tl.constexpr, GROUPS: tl.constexpr):
    return tl.load(values + channel // (WIDTH // GROUPS), channel < WIDTH, other=0.0)[None, :]


@triton.jit
def _terms(stats, weight, bias, sample, channel, WIDTH: tl.constexpr, GROUPS: tl.constexpr):
    """Each channel's rstd, shift, offset, weight and bias."""
    stats += 3 * sample * GROUPS
    rstd = _of_groups(stats, channel, WIDTH, GROUPS)
    shift = _of_groups(stats + GROUPS, channel, WIDTH, GROUPS)
    offset = _of_groups(stats + 2 * GROUPS, channel, WIDTH, GROUPS)
    gain, origin = 1.0, 0.0
    if weight is not None:
        gain = tiles.load_parameter(weight, channel, WIDTH)
    if bias is not None:
        origin = tiles.load_parameter(bias, channel, WIDTH)
    return rstd, shift, offset, gain, origin


@triton.jit
def activated(input, at, mask, terms, FUNCTION: tl.constexpr, SUMMED: tl.constexpr):
    """n, f(z) and f'(z). If they are to be SUMMED, they are finite outside the mask too."""
    rstd, shift, offset, gain, origin = terms
    n = (load(input, at, mask) - shift - offset) * rstd
    if SUMMED:
        n = tl.where(mask, n, 0.0)
    value, slope = curve(tl.fma(n, gain, origin), FUNCTION)
    return n, value, slope


@triton.jit
def _moments(
    pieces, shift, positions, WIDTH: tl.constexpr, SIZE: tl.constexpr, PIECE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The mean of input - shift over one group, and its variance."""
    cuts, elements = tl.cdiv(positions, PIECE), (positions * SIZE).to(tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    energy, total_excess, energy_excess = total, total, total
    for first in range(0, cuts, ROWS):
        cut = first + tl.arange(0, ROWS)
        count = tl.minimum(positions - cut * PIECE, PIECE).to(tl.float32)[:, None]
        for column in range(0, SIZE, BLOCK):
            channel = column + tl.arange(0, BLOCK)
            at, mask = (cut * WIDTH, channel), tiles.inside(cut < cuts, channel, SIZE)
            away = load(pieces, at, mask) - shift + load(pieces + cuts * WIDTH, at, mask)
            away = tl.where(mask, away, 0.0)
            squares = tl.fma(count * away, away, load(pieces + 2 * cuts * WIDTH, at, mask))
            total, total_excess = tiles.add_compensated(total, total_excess, count * away)
            # Divided first, so that the size of a group does not narrow the range.
            squares = tl.div_rn(squares, elements)
            energy, energy_excess = tiles.add_compensated(energy, energy_excess, squares)
    offset = tl.div_rn(tl.sum(total), elements)
    return offset, tl.sum(energy) - offset * offset


@triton.jit
def _sum_of_cuts(plane, cuts, channel, ours, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    total = tl.zeros((ROWS, channel.shape[0]), tl.float32)
    excess = total
    for first in range(0, cuts, ROWS):
        cut = first + tl.arange(0, ROWS)
        part = tiles.load(plane + cut * WIDTH, channel, (cut < cuts)[:, None] & ours[None, :])
        total, excess = tiles.add_compensated(total, excess, part)
    return tl.sum(total, 0)
