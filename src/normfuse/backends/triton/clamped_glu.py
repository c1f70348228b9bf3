"""The kernel of a gated linear unit that clamps its factors, for both directions.

    g = min(gate, limit)        u = clamp(up, -limit, limit) + offset
    y = f(g) * u                f(g) = g * sigmoid(rate * g)
    dgate = dy * u * f'(g)      dup = dy * f(g)        and each is 0 where its factor was clamped

WIDTH is the input's, and a program takes ROWS rows of BLOCK of y's columns. launcher.py says how
arguments are named.
"""

import triton.language as tl

from normfuse.backends.triton import tiles
from normfuse.backends.triton.curves import swish


@tiles.kernel
def clamped_glu(
    input_ptr, y_ptr, dy_ptr, dinput_ptr, rows: tl.int64, input_stride, UNIT: tl.constexpr,
    RATE: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr, CLOSED: tl.constexpr,
    INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = WIDTH // 2
    CHUNKS: tl.constexpr = (HALF + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // CHUNKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tiles.first_column(tl.program_id(0) % CHUNKS, WIDTH, BLOCK)
    column, paired = first + tl.arange(0, BLOCK), 2 * first + tl.arange(0, 2 * BLOCK)
    mask, pairs = tiles.inside(row < rows, column, HALF), tiles.inside(row < rows, paired, WIDTH)
    input_ptr += tiles.starts(row * WIDTH, row, 0, input_stride, None, UNIT)
    if INTERLEAVED:
        gate, up = tl.split(tl.reshape(tiles.load(input_ptr, paired, pairs), (ROWS, BLOCK, 2)))
    else:
        gate, up = tiles.load(input_ptr, column, mask), tiles.load(input_ptr + HALF, column, mask)
    # A NaN stays one, as it would not through `minimum`.
    value, slope = swish(tl.where(gate > LIMIT, LIMIT, gate), RATE)
    u = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + OFFSET
    if dy_ptr is None:
        tiles.store(y_ptr + row * HALF, column, mask, value * u)
    else:
        dy, size = tiles.load(dy_ptr + row * HALF, column, mask), tl.abs(up)
        dgate = tl.where(gate <= LIMIT if CLOSED else gate < LIMIT, dy * u * slope, 0.0)
        dup = tl.where(size <= LIMIT if CLOSED else size < LIMIT, dy * value, 0.0)
        dinput_ptr += row * WIDTH
        if INTERLEAVED:
            both = tl.reshape(tl.join(dgate, dup), (ROWS, 2 * BLOCK))
            tiles.store(dinput_ptr, paired, pairs, both)
        else:
            tiles.store(dinput_ptr, column, mask, dgate)
            tiles.store(dinput_ptr + HALF, column, mask, dup)
