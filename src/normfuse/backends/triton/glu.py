"""The gated linear unit's kernel, for both directions.

    y = f(gate) * up
    dgate = dy * up * f'(gate)        dup = dy * f(gate)

A program takes ROWS rows of BLOCK columns. launcher.py says how arguments are named.
"""

import triton.language as tl

from normfuse.backends.triton import tiles
from normfuse.backends.triton.curves import curve


@tiles.kernel
def glu(
    gate_ptr, up_ptr, y_ptr, dy_ptr, dgate_ptr, dup_ptr, rows: tl.int64,
    gate_stride, up_stride, y_stride, dy_stride, dgate_stride, dup_stride, UNIT: tl.constexpr,
    FUNCTION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // CHUNKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tiles.first_column(tl.program_id(0) % CHUNKS, WIDTH, BLOCK) + tl.arange(0, BLOCK)
    dense, mask = row * WIDTH, tiles.inside(row < rows, column, WIDTH)
    gate = tiles.load(gate_ptr + tiles.starts(dense, row, 0, gate_stride, None, UNIT), column, mask)
    up = tiles.load(up_ptr + tiles.starts(dense, row, 0, up_stride, None, UNIT), column, mask)
    value, slope = curve(gate, FUNCTION)
    if dy_ptr is None:
        y_ptr += tiles.starts(dense, row, 0, y_stride, None, UNIT)
        tiles.store(y_ptr, column, mask, value * up)
    else:
        dy = tiles.load(dy_ptr + tiles.starts(dense, row, 0, dy_stride, None, UNIT), column, mask)
        if dgate_ptr is not None:
            dgate_ptr += tiles.starts(dense, row, 0, dgate_stride, None, UNIT)
            tiles.store(dgate_ptr, column, mask, dy * up * slope)
        if dup_ptr is not None:
            dup_ptr += tiles.starts(dense, row, 0, dup_stride, None, UNIT)
            tiles.store(dup_ptr, column, mask, dy * value)
