"""Time candidate tiles for backends/triton/tuning.py on 256 MiB inputs.

    python tools/tune_gpu.py results.jsonl [SECONDS_FOR_COMPILING]

Workers compile side by side and then take turns to time. Each line of the results gives one
candidate's share of a device copy's bandwidth; the best of each cell are printed.
"""

import itertools
import json
import multiprocessing
import os
import random
import sys
import time
from collections import defaultdict
from unittest import mock

import torch

from normfuse.backends.triton import tuning
from normfuse.backends.triton.launch import TritonPlan
from normfuse.backends.triton.tuning import Gpu, Tile
from normfuse.bench.grids import DTYPES, LARGE_BYTES, OPERATIONS, large_shape
from normfuse.spec import Request, resolve

WIDTHS = (16, 64, 128, 384, 833, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
FORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
NAMES = ("input", "residual", "input_bias", "weight", "bias")


def candidates(direction, width, dtype):
    block = 1 << (width - 1).bit_length()
    if direction == "forward":
        for warps, each in itertools.product((1, 2, 4, 8, 16, 32), (8, 16, 32, 64)):
            rows = warps * 32 * each // block
            if rows and warps * each <= 1024 and (rows == 1 or (warps in (2, 4) and each < 64)):
                yield Tile(rows, block, warps)
                if rows > 1 and block <= 512 and warps == 4:
                    yield Tile(rows, block, warps, mode=1)
        if block >= 16384:
            for chunk, warps in ((2048, 8), (4096, 16), (8192, 16), (8192, 32), (16384, 32)):
                if chunk < block:
                    yield Tile(1, chunk, warps)
        return
    for warps, each in itertools.product((4, 8, 16, 32), (8, 16, 32)):
        rows = warps * 32 * each // block
        if rows and warps * each <= 512 and (rows == 1 or (warps <= 8 and each <= 16)):
            for stages in (1, 3):
                yield Tile(rows, block, warps, stages)
    if block >= 16384:
        yield from (Tile(2, 1024, 4), Tile(1, 2048, 8, 3), Tile(4, 1024, 8, 3))
        yield from (Tile(1, 8192, 16, mode=8192), Tile(1, 16384, 16, mode=8192))


def make_plan(direction, operation, dtype, width, tile):
    case = OPERATIONS[operation].case((4, width), DTYPES[dtype])
    arguments, _ = case.build(torch.device("cuda:0"))
    operands = [arguments.get(name) for name in NAMES]
    request = Request(case.function, (width,), 1e-5, 0.0, False, None, **case.options)
    device = operands[0].device
    with mock.patch.object(tuning, f"{direction}_tile", lambda *_: tile):
        return TritonPlan(resolve(request, *operands, None)[0], device, Gpu.of(device)), operands


def runner(direction, plan, operands, buffers, rows):
    spec = plan.spec
    x, other, dy = (b[: rows * spec.width].view(rows, -1) for b in buffers[spec.input_dtype])
    seed = torch.ones(2, dtype=torch.int32, device="cuda") if plan.drops else None
    if direction == "forward":
        residual = None if operands[1] is None else other
        return lambda: plan.forward(x, residual, *operands[2:], seed, None, False)
    stats = torch.rand(3, rows, device="cuda")
    needs = [operand is not None for operand in operands]
    dh = other if spec.return_sum else None
    return lambda: plan.backward(dy, dh, x, stats, operands[3], seed, needs)


def milliseconds(run):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    run()
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return sorted(a.elapsed_time(b) for a, b in itertools.pairwise(events))[1]


def work(jobs, deadline, barrier, turn, path):
    def buffers(size):
        return {
            dtype: torch.randn(3, size // dtype.itemsize, dtype=dtype, device="cuda")
            for dtype in DTYPES.values()
        }

    ready, small = [], buffers(4 << 20)
    for job in jobs:
        if time.time() > deadline:
            break
        try:
            plan, operands = make_plan(*job)
            runner(job[0], plan, operands, small, 4)()
            ready.append((job, plan, operands))
        except Exception as error:  # too much shared memory, as a rule
            print(job, repr(error)[:120])
    barrier.wait()
    with turn, open(path, "a") as results:
        large = buffers(LARGE_BYTES)
        source, target, _ = large[torch.float32]
        copy = milliseconds(lambda: target.copy_(source)) / 2
        for (direction, operation, dtype, width, tile), plan, operands in ready:
            run = runner(direction, plan, operands, large, large_shape(width, dtype)[0])
            traffic = getattr(OPERATIONS[operation], f"{direction}_traffic")
            (kernel,) = getattr(plan, f"_{direction}")._variants.values()
            fit = max(1, 65536 // (-(-kernel.n_regs // 8) * 8 * 32 * tile.warps))
            for resident in {1} if direction == "forward" else {fit, -(-fit // 2), 2 * fit}:
                plan._wave = max(1, Gpu.of(plan.device).processors * resident // plan._chunks)
                record = {
                    "cell": [direction, operation, dtype, width],
                    "tile": tile._replace(resident=resident),
                    "share": round(copy * traffic / milliseconds(run), 3),
                    "registers": kernel.n_regs,
                    "spills": kernel.n_spills,
                }
                print(json.dumps(record), file=results)
        del large, source, target, run
        torch.cuda.empty_cache()


def main(path, seconds="150"):
    cells = itertools.product(("forward", "backward"), FORMS, ("bfloat16", "float32"), WIDTHS)
    jobs = [(*cell, tile) for cell in cells for tile in candidates(cell[0], cell[3], cell[2])]
    random.Random(0).shuffle(jobs)
    print(len(jobs), "candidates")
    context, count = multiprocessing.get_context("spawn"), os.cpu_count()
    shared = (time.time() + float(seconds), context.Barrier(count, timeout=400), context.Lock(), path)
    workers = [context.Process(target=work, args=(jobs[i::count], *shared)) for i in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()

    by_cell = defaultdict(list)
    with open(path) as results:
        for record in map(json.loads, results):
            by_cell[tuple(record["cell"])].append((record["share"], record["tile"]))
    for cell, timed in sorted(by_cell.items()):
        print(*cell, *max(timed))


if __name__ == "__main__":
    main(*sys.argv[1:])
