"""Each kernel's grid and scratch buffers, and stepping down to a tile that fits."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from normfuse.backends.errors import KernelError
from normfuse.backends.triton import (
    activate,
    backward,
    clamped_glu,
    forward,
    glu,
    group_norm,
    loss,
    rotary,
    scaled_add,
    tuning,
    whole_groups,
)
from normfuse.backends.triton.gpu import Gpu
from normfuse.backends.triton.launcher import Launcher, TooLargeError
from normfuse.backends.triton.tiles import at_any_address
from normfuse.backends.triton.tuning import Tile
from normfuse.ops import dropout
from normfuse.ops.declaration import Operation
from normfuse.ops.gated import GatedNorm
from normfuse.ops.group import GroupNorm
from normfuse.ops.loss import CrossEntropy
from normfuse.ops.norm import Norm
from normfuse.ops.rotary import Rotary

Names = Sequence[str | None]
Launch = Callable[..., None]

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# Of a sample, and of a row.
_AXES = {"samples": (0, 1), "groups": (1, 0), "channels": (0, 2), "channels_last": (0, 1)}
# For the options of a kernel that an operation does not have.
_DEFAULTS = {
    "alpha": 1.0,
    "function": "identity",
    "gate_first": False,
    "phase": "whole",
    "input_scale_per": "none",
}


def bind(operation: Operation, direction: str, names: Names, gpu: Gpu, device: Any) -> Launch:
    binder = _BINDERS[operation.KERNEL, direction]
    floats = torch.empty(0, dtype=torch.float32, device=device)  # owns no memory
    tiles = tuning.tiles(operation, direction, gpu)
    launch = binder(operation, names, tiles[0], gpu, floats)

    def fitted(*tensors: Any) -> None:
        nonlocal launch, tiles
        while True:
            try:
                return launch(tensors)
            except TooLargeError:
                if len(tiles) == 1:
                    raise
                tiles = tiles[1:]
                launch = binder(operation, names, tiles[0], gpu, floats)

    return fitted


def _forward(operation: Norm, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    settings = _settings(operation)
    only_reads = operation.width > tile.block or settings["phase"] == "measure"
    jitted = _summing(forward.forward, operation) if only_reads else forward.forward
    kernels = _by_step(jitted, names, settings, tile, gpu)
    extent, height, width = _extent(operation), tile.rows, operation.width
    batched, step_of = operation.layout != "rows", _step(operation)

    def launch(tensors: Sequence[Any]) -> None:
        samples, rows = extent(tensors[0]) if batched else (1, tensors[0].numel() // width)
        if samples and rows:
            step = step_of(rows) if batched else 1
            kernels[step]((-(-rows // height) * samples, 1), tensors, rows // step, samples)

    return launch


def _backward(operation: Norm, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    sums, settings = _Sums(operation, names, gpu), _settings(operation)
    for name in ("dinput_bias", "dinput_scale", "dweight", "dbias", "dscale", "dshift"):
        settings[f"sums_{name}"] = name in sums.names
    names = ["saved" if n == operation.saved else None if n in sums.names else n for n in names]
    chunks, phase = _ceil_div(operation.width, tile.block), settings["phase"]
    of_dh = {"dinput", "dresidual", "dgate", "dinput_bias", "dinput_scale"}
    needs_dh = of_dh.intersection([*names, *sums.names])
    scalar = "dinput_scale" in names and settings["input_scale_per"] == "scalar"
    dots = names.index("dinput_scale") if scalar and chunks > 1 else None
    has_means = bool(phase == "whole" and chunks > 1 and needs_dh)
    names += ["means" if has_means else None, "partials" if sums.names else None]
    measure, measured = _summing(backward.row_means, operation), tuning.means_tile(operation)
    row_means = _by_step(measure, names, settings, measured, gpu)
    kernels = _by_step(backward.backward, names, settings, tile, gpu)
    extent, longest_chain = _extent(operation), tuning.longest_chain(operation)
    batched, width, step_of = operation.layout != "rows", operation.width, _step(operation)

    @functools.lru_cache(64)
    def programs_for(rows: int, samples: int) -> int:
        """How many programs share a sample's rows. Each one costs a row of partials."""
        tiles = _ceil_div(rows, tile.rows)
        one_each = _ceil_div(max(1, gpu.processors // chunks), samples)
        wave = one_each * tile.resident
        if tiles < 8 * wave:  # at least eight tiles a program, once every processor has one
            return max(min(tiles, one_each), tiles // 8)
        # As few whole waves as accuracy allows.
        return wave * _ceil_div(tiles, wave * longest_chain)

    def launch(tensors: Sequence[Any]) -> None:
        samples, rows = extent(tensors[0]) if batched else (1, tensors[0].numel() // width)
        if not (samples and rows):
            return sums.zero(tensors)
        programs, step = programs_for(rows, samples), step_of(rows) if batched else 1
        means = floats.new_empty(samples * 2 * rows) if has_means else None
        partials = sums.partials(floats, samples * programs)
        everything: list[Any] = [*tensors, means, partials]
        if dots is not None:
            everything[dots] = floats.new_empty(samples * rows, chunks)
        if has_means or phase == "measure":
            grid = _ceil_div(rows, measured.rows) * samples, 1
            row_means[step](grid, everything, rows // step, samples)
        if phase != "measure":
            kernels[step]((programs * chunks * samples, 1), everything, rows // step, samples)
        if dots is not None:
            torch.sum(everything[dots], 1, out=tensors[dots].view(-1))
        return sums.finish(partials, tensors, programs, samples)

    return launch


def _group_norm(operation: GroupNorm, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    sums, extent, step_of = _Sums(operation, names, gpu), _extent(operation), _step(operation)
    width, groups, piece = operation.width, operation.groups, tile.rows * tuning.GROUP_RUN
    settings = _settings(operation) | {f"sums_{n}": n in sums.names for n in ("dweight", "dbias")}
    settings |= {"run": tuning.GROUP_RUN, "piece": piece}
    forwards, saves = "dy" not in names, "stats" in names
    applies, chunks = forwards or "dinput" in names, _ceil_div(width, tile.block)
    # Besides the pieces, each group has statistics in forward and two means in backward.
    per_group, planes = (None if saves else "stats", 3) if forwards else ("means", 2)
    names = [*names, "pieces", per_group, "partials" if sums.names else None]

    @functools.cache
    def whole(step: int, tile: Tile) -> Launcher:
        jitted = whole_groups.group_forward if forwards else whole_groups.group_backward
        jitted = at_any_address(jitted) if step * width % 8 else jitted  # as in `_summing`
        taken = [*names[:-2], None, names[-1]]
        return Launcher(jitted, taken, settings | {"step": step}, tile, gpu)

    @functools.cache
    def launchers(step: int) -> tuple[Launcher, ...]:
        own = settings | {"step": step}
        measure = group_norm.take_moments if forwards else group_norm.take_sums
        combine = group_norm.combine_moments if forwards else group_norm.combine_sums
        return (
            Launcher(_summing(measure, operation), names, own, tile, gpu),
            Launcher(combine, names, own, tuning.combine_tile(width // groups), gpu),
            Launcher(group_norm.apply, names, own, tile, gpu),
        )

    def launch(tensors: Sequence[Any]) -> None:
        samples, positions = extent(tensors[0])
        if not (samples and positions):
            return sums.zero(tensors)
        step, partials = step_of(positions), sums.partials(floats, samples)
        rows, is_dense = positions // step, operation.layout == "channels"
        if is_dense and (own := tuning.whole_group_tile(width // groups, positions, gpu)):
            whole(step, own)((samples * groups, 1), (*tensors, None, None, partials), rows, samples)
            return sums.finish(partials, tensors, samples, 1)
        (measure, combine, apply), cuts = launchers(step), _ceil_div(positions, piece)
        everything = (
            *tensors,
            floats.new_empty(samples * planes * cuts * width),
            floats.new_empty(samples * planes * groups) if per_group else None,
            partials,
        )
        measure((samples * cuts * chunks, 1), everything, rows, samples)
        combine((samples * groups, 1), everything, rows, samples)
        sums.finish(partials, tensors, samples, 1)
        if applies:  # last, because y may be a copy of the input that a stand-in would need
            apply(
                (samples * _ceil_div(positions, tile.rows) * chunks, 1), everything, rows, samples
            )
        return None

    return launch


def _activation(operation: Operation, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    sums, width = _Sums(operation, names, gpu), operation.width
    names = [*names, "partials" if sums.names else None]
    kernel = Launcher(activate.activate, names, _settings(operation), tile, gpu)
    chunks = _ceil_div(width, tile.block)
    most = max(1, 4 * gpu.processors // chunks)  # of the programs that write partials

    def launch(tensors: Sequence[Any]) -> None:
        rows = tensors[0].numel() // width
        if not rows:
            return sums.zero(tensors)
        programs = -(-rows // tile.rows)
        if not sums.names:
            return kernel((programs * chunks, 1), (*tensors, None), rows, 1)
        programs = min(programs, most)
        partials = sums.partials(floats, programs)
        kernel((programs * chunks, 1), (*tensors, partials), rows, 1)
        return sums.finish(partials, tensors, programs, 1)

    return launch


def _glu(operation: Operation, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    kernel, width = Launcher(glu.glu, names, _settings(operation), tile, gpu), operation.width
    chunks = _ceil_div(width, tile.block)

    def launch(tensors: Sequence[Any]) -> None:
        if rows := tensors[0].numel() // width:
            kernel((-(-rows // tile.rows) * chunks, 1), tensors, rows, 1)

    return launch


def _clamped(operation: Operation, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    kernel = Launcher(clamped_glu.clamped_glu, names, _settings(operation), tile, gpu)
    input, width = names.index("input"), operation.width
    chunks = _ceil_div(width // 2, tile.block)

    def launch(tensors: Sequence[Any]) -> None:
        if rows := tensors[input].numel() // width:
            kernel((-(-rows // tile.rows) * chunks, 1), tensors, rows, 1)

    return launch


def _scaled_add(operation: Operation, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    sums, extent = _Sums(operation, names, gpu), _extent(operation)
    settings = _settings(operation) | {f"sums_{n}": n in sums.names for n in ("dbias", "dscale")}
    names = [*names, "partials" if sums.names else None]
    kernel = Launcher(scaled_add.scaled_add, names, settings, tile, gpu)
    chunks = _ceil_div(operation.width, tile.block)
    most = max(1, 4 * gpu.processors // chunks)  # of the programs that write partials

    def launch(tensors: Sequence[Any]) -> None:
        samples, rows = extent(tensors[0])
        if not (samples and rows):
            return sums.zero(tensors)
        programs = -(-rows // tile.rows)
        programs = min(programs, max(1, most // samples)) if sums.names else programs
        partials = sums.partials(floats, samples * programs)
        kernel((samples * programs * chunks, 1), (*tensors, partials), rows, samples)
        return sums.finish(partials, tensors, programs, samples)

    return launch


def _rotary(operation: Rotary, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    sums, width = _Sums(operation, names, gpu), operation.width
    settings = {"eps": 0.0, "weight_offset": 0.0, "center": False, "rounding": tl.float32}
    settings |= _settings(operation) | {f"sums_{n}": n in sums.names for n in ("dweight", "dbias")}
    settings["normalizes"], settings["rank"] = isinstance(operation, Norm), operation.rank - 1
    settings["half_block"] = tuning.power_of_two(operation.rotated // 2)
    settings["rest_block"] = tuning.power_of_two(max(1, width - operation.rotated))
    kernel = Launcher(
        rotary.rotary, [*names, "partials" if sums.names else None], settings, tile, gpu
    )
    longest_chain = tuning.longest_chain(operation)

    def launch(tensors: Sequence[Any]) -> None:
        rows = tensors[0].numel() // width
        if not rows:
            return sums.zero(tensors)
        if rows >= 2**31:
            raise KernelError("Triton's rotary kernel takes fewer than 2^31 rows")
        programs = -(-rows // tile.rows)
        if not sums.names:
            return kernel((programs, 1), (*tensors, None), rows, 1)
        programs = max(min(programs, 4 * gpu.processors), _ceil_div(programs, longest_chain))
        partials = sums.partials(floats, programs)
        kernel((programs, 1), (*tensors, partials), rows, 1)
        return sums.finish(partials, tensors, programs, 1)

    return launch


def _loss(operation: CrossEntropy, names: Names, tile: Tile, gpu: Gpu, floats: Tensor) -> Launch:
    scale, softcap, forwards = operation.scale, operation.softcap, "dy" not in names
    settings = _settings(operation) | {"smooths": operation.label_smoothing > 0}
    settings |= {"capped": softcap > 0, "gain": softcap or scale, "rate": scale / (softcap or 1)}
    jitted = _summing(loss.loss_forward, operation) if forwards else loss.loss_backward
    kernel, target = Launcher(jitted, names, settings, tile, gpu), names.index("target")
    chunks = 1 if forwards else _ceil_div(operation.width, tile.block)

    def launch(tensors: Sequence[Any]) -> None:
        rows = tensors[target].numel()
        programs = _ceil_div(rows, tile.rows) * chunks
        if programs * tile.rows >= 2**31:
            raise KernelError("Triton's loss kernels take fewer than 2^31 rows or blocks")
        if rows:
            kernel((programs, 1), tensors, rows, 1)

    return launch


_BINDERS: dict[tuple[str, str], Callable[..., Launch]] = {
    ("norm", "forward"): _forward,
    ("norm", "backward"): _backward,
    ("group_norm", "forward"): _group_norm,
    ("group_norm", "backward"): _group_norm,
    ("activation", "forward"): _activation,
    ("activation", "backward"): _activation,
    ("glu", "forward"): _glu,
    ("glu", "backward"): _glu,
    ("clamped_glu", "forward"): _clamped,
    ("clamped_glu", "backward"): _clamped,
    ("scaled_add", "forward"): _scaled_add,
    ("scaled_add", "backward"): _scaled_add,
    ("rotary", "forward"): _rotary,
    ("rotary", "backward"): _rotary,
    ("cross_entropy", "forward"): _loss,
    ("cross_entropy", "backward"): _loss,
}


class _Sums:
    """The gradients that are sums over rows. Programs write partials, and one launch adds those."""

    def __init__(self, operation: Operation, names: Names, gpu: Gpu) -> None:
        kinds = {"d" + name: operation.describe(name)[0] for name in operation.names()}
        self.names = [n for n, per in kinds.items() if n in names and per in ("column", "sample")]
        self._places, self._width = [names.index(name) for name in self.names], operation.width
        self._row = len(self.names) * operation.width  # of partials
        tile = tuning.finish_tile(operation, gpu)
        settings = {"layout": "rows", "width": operation.width}
        self._chunks = _ceil_div(operation.width, tile.block)

        # A launch takes up to three sums, which the samples all share or all have for themselves.
        # A gated norm's samples are its groups, which have their own columns.
        shared = [kinds[n] == "column" and not isinstance(operation, GatedNorm) for n in self.names]
        self._launches: list[tuple[Launcher, int, int, Callable[[Any], Any], bool]] = []
        first = 0
        while first < len(shared):
            count = len(list(itertools.takewhile(shared[first].__eq__, shared[first : first + 3])))
            taken = ("partials", "first", "second", "third")[: 1 + count]
            finish = Launcher(backward.finish, taken, settings, tile, gpu)
            # Given the partials and then the call's tensors, it picks those of this launch.
            pick = operator.itemgetter(0, *[1 + i for i in self._places[first : first + count]])
            self._launches.append((finish, first, count, pick, shared[first]))
            first += count

    def partials(self, floats: Tensor, programs: int) -> Tensor | None:
        return floats.new_empty(programs * self._row) if self._row else None

    def finish(self, partials: Any, tensors: Sequence[Any], programs: int, samples: int) -> None:
        for finish, first, sums, pick, shared in self._launches:
            own = partials[first * samples * programs * self._width :] if first else partials
            rows, count = (samples * programs, 1) if shared else (programs, samples)
            finish((self._chunks * count, sums), pick((own, *tensors)), rows, count)

    def zero(self, tensors: Sequence[Any]) -> None:
        for index in self._places:
            tensors[index].zero_()


def _step(operation: Operation) -> Callable[[int], int]:
    """Gives the step in which a kernel counts this many positions.

    That tells the compiler how channels are aligned, so that it can use vectors. Every sample must
    be aligned as the first is, or a view of later ones would be summed in another order.
    """
    if operation.layout != "channels":
        return lambda _: 1
    width = operation.width
    return lambda count: 8 if count % 8 == 0 else 4 if count % 4 == 0 == width % 2 else 1


def _by_step(
    kernel: Any, names: Names, settings: dict[str, Any], tile: Tile, gpu: Gpu
) -> dict[int, Launcher]:
    """Each compiles at its first launch."""
    steps = (1, 4, 8) if settings["layout"] == "channels" else (1,)
    return {step: Launcher(kernel, names, settings | {"step": step}, tile, gpu) for step in steps}


def _summing(kernel: Any, operation: Operation) -> Any:
    """The variant to launch of a kernel that adds up a row in a pass that writes no tile.

    The compiler shares such a row among threads by the alignment of its tensor, and that decides
    the order of the sum. Where a view of later rows can be aligned otherwise, it is not told.
    """
    varies = operation.width % 8 and operation.layout != "channels"
    return at_any_address(kernel) if varies else kernel


def _settings(operation: Operation) -> dict[str, Any]:
    settings = _DEFAULTS | {
        f.name: getattr(operation, f.name) for f in dataclasses.fields(operation)
    }
    settings["width"], settings["planes"] = operation.width, operation.planes
    settings["threshold"] = dropout.threshold(operation.dropout_p)
    settings["keep_scale"] = dropout.keep_scale(operation.dropout_p)
    settings["quantization"] = str(operation.out_dtype) if operation.quantizes else "none"
    if isinstance(operation, Norm):
        rounding = operation.dtype("input") if operation.round_before_weight else None
        settings["rounding"] = _TYPES[rounding or torch.float32]
        settings["least"], settings["ratio"] = (
            operation.limits if operation.saved == "y" else (0, 0)
        )
    return settings


def _extent(operation: Operation) -> Callable[[Tensor], tuple[int, int]]:
    """Gives the number of samples or groups in a tensor, and of rows in each."""
    if operation.layout == "rows":
        width = operation.width
        return lambda tensor: (1, tensor.numel() // width)
    sample, row = _AXES[operation.layout]
    return lambda tensor: (tensor.size(sample), tensor.size(row))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
