"""The activation kernel, for both directions.

    z = input + bias
    forward:   y = dropout(f(z))
    backward:  dinput = dropout(dy) * f'(z)        dbias = the sum over rows of that

Each program owns BLOCK columns and loops over tiles of ROWS rows. For dbias it writes one float32
partial, and `backward.finish` adds those up. launcher.py says how arguments are named.
"""

import triton.language as tl

from normfuse.backends.triton import tiles
from normfuse.backends.triton.curves import curve


@tiles.kernel
def activate(
    input_ptr, bias_ptr, seed_ptr, y_ptr, dy_ptr, dinput_ptr, partials_ptr, rows: tl.int64,
    input_stride, dy_stride, threshold, keep_scale, UNIT: tl.constexpr,
    FUNCTION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = (tl.program_id(0) // CHUNKS).to(tl.int64)
    column = tiles.first_column(tl.program_id(0) % CHUNKS, WIDTH, BLOCK) + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    excess = total
    for first in range(program * ROWS, rows, tl.num_programs(0) // CHUNKS * ROWS):
        row = first + tl.arange(0, ROWS)
        dense, mask = row * WIDTH, tiles.inside(row < rows, column, WIDTH)
        z = tl.zeros((ROWS, BLOCK), tl.float32)
        if input_ptr is not None:  # the identity's backward has none
            start = tiles.starts(dense, row, 0, input_stride, None, UNIT)
            z = tiles.load(input_ptr + start, column, mask)
        if bias_ptr is not None:
            z += tiles.load_parameter(bias_ptr, column, WIDTH)
        result, slope = curve(z, FUNCTION)
        if dy_ptr is not None:
            start = tiles.starts(dense, row, 0, dy_stride, None, UNIT)
            result = tiles.load(dy_ptr + start, column, mask) * slope
        if seed_ptr is not None:
            result *= tiles.dropout_factors(seed_ptr, row, column, threshold, keep_scale)
        if y_ptr is not None:
            tiles.store(y_ptr + dense, column, mask, result)
        if dinput_ptr is not None:
            tiles.store(dinput_ptr + dense, column, mask, result)
        if partials_ptr is not None:
            total, excess = tiles.add_compensated(total, excess, result)
    if partials_ptr is not None:
        tiles.store_partial(partials_ptr, program, column, total, WIDTH)
