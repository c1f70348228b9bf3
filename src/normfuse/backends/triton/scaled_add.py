"""The kernel of an addition with a factor on its branch, for both directions.

    y = residual + scale * (input + bias)
    dinput = dy * scale        dbias = the sum over rows of that
    dscale = the sum over a sample's rows of dy * (input + bias)

Each program owns BLOCK columns of one sample, and loops over tiles of ROWS rows. For each sum it
writes one float32 partial, and `backward.finish` adds those up. launcher.py says how arguments are
named.
"""

import triton.language as tl

from normfuse.backends.triton import tiles


@tiles.kernel
def scaled_add(
    input_ptr, residual_ptr, bias_ptr, scale_ptr, y_ptr, dy_ptr, dinput_ptr, partials_ptr,
    rows: tl.int64, samples: tl.int64, input_stride, input_batch_stride, residual_stride,
    residual_batch_stride, dy_stride, dy_batch_stride, scale_stride, UNIT: tl.constexpr,
    SUMS_DBIAS: tl.constexpr, SUMS_DSCALE: tl.constexpr, LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    sample, place, places = tiles.sample_and_program(samples, LAYOUT)
    program, programs = (place // CHUNKS).to(tl.int64), (places // CHUNKS).to(tl.int64)
    column = tiles.first_column(place % CHUNKS, WIDTH, BLOCK) + tl.arange(0, BLOCK)
    scale_ptr += tiles.starts(sample * WIDTH, sample, sample, scale_stride, None, UNIT)
    scale = tiles.load_parameter(scale_ptr, column, WIDTH)
    if bias_ptr is not None:
        bias = tiles.load_parameter(bias_ptr, column, WIDTH)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    dscale, dbias_excess, dscale_excess = dbias, dbias, dbias
    for first in range(program * ROWS, rows, programs * ROWS):
        row = first + tl.arange(0, ROWS)
        dense = tiles.dense_starts(row, sample, rows, samples, WIDTH, LAYOUT)
        mask = tiles.inside(row < rows, column, WIDTH)
        if dy_ptr is None or SUMS_DSCALE:
            start = tiles.starts(dense, row, sample, input_stride, input_batch_stride, UNIT)
            z = tiles.load(input_ptr + start, column, mask)
            if bias_ptr is not None:
                z += bias
        if dy_ptr is None:
            start = tiles.starts(dense, row, sample, residual_stride, residual_batch_stride, UNIT)
            residual = tiles.load(residual_ptr + start, column, mask)
            tiles.store(y_ptr + dense, column, mask, tl.fma(z, scale, residual))
        else:
            start = tiles.starts(dense, row, sample, dy_stride, dy_batch_stride, UNIT)
            dy = tiles.load(dy_ptr + start, column, mask)
            if dinput_ptr is not None:
                tiles.store(dinput_ptr + dense, column, mask, dy * scale)
            if SUMS_DBIAS:  # the scale multiplies the sum
                dbias, dbias_excess = tiles.add_compensated(dbias, dbias_excess, dy)
            if SUMS_DSCALE:
                dscale, dscale_excess = tiles.add_compensated(dscale, dscale_excess, dy * z)
    partial = sample * programs + program
    if SUMS_DBIAS:
        tiles.store_partial(partials_ptr, partial, column, dbias * scale, WIDTH)
        partial += samples * programs
    if SUMS_DSCALE:
        tiles.store_partial(partials_ptr, partial, column, dscale, WIDTH)
