"""Launching one kernel, with its arguments bound by name.

A kernel's signature says what it takes:

    NAME_ptr                         the tensor NAME. An absent one is None, and is compiled out
    NAME_stride, NAME_batch_stride   its distance between rows and between samples, in UNITs.
                                     Both are None where it is contiguous
    NAME_0_stride, ..., size_1, ...  in the strided layout, of each of three leading dimensions
    rows, samples                    the call's counts; rows in STEPs, if it takes that setting
    anything else                    a setting of that name, in lower case

A tensor that these cannot describe is copied if it is only read, and refused otherwise.

Triton's own route works out on each call which compiled kernel fits the arguments, and that takes
longer than most norms. So each compiled kernel is kept under all that Triton tells apart: absent
tensors and dtypes, which binding fixes; each pointer's alignment; each stride's integer type; and
on ROCm, whether a buffer is under 2 GB. test_triton_launch.py compares the two routes.
"""

import math
import operator
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.errors import OutOfResources

from normfuse.backends.errors import CaptureError, KernelError
from normfuse.backends.triton import addressing
from normfuse.backends.triton.gpu import Gpu, release
from normfuse.backends.triton.tuning import Tile

_ALIGNMENT = 16  # bytes
_LARGEST_INT32 = 2**31 - 1
_MOST_EXAMINED = 256
# The releases whose internals the direct launch has been compared with.
_OLDEST_KNOWN, _NEWEST_KNOWN = (3, 6), (3, 9)
_runtime = triton.knobs.runtime
_loading = threading.Lock()  # two threads that load one kernel would each replace its handles


class TooLargeError(KernelError):
    """The tile needs more of a processor than there is."""


class _Compiled(NamedTuple):
    run: Any  # None for the public route
    function: Any = None
    metadata: Any = None
    # From Triton 3.8 its `__del__` unloads `function`, and Triton's own cache may let go of it.
    owner: Any = None


_PUBLIC = _Compiled(None)


class Launcher:
    """One kernel with one tile, on one device and in that device's current stream."""

    def __init__(
        self,
        kernel: Any,
        names: Sequence[str | None],
        settings: Mapping[str, Any],
        tile: Tile,
        gpu: Gpu,
    ) -> None:
        """`names` are those of the tensors in each call. The kernel need not take them all."""
        self.kernel, self.tile, self._gpu = kernel, tile, gpu
        parameters: list[str] = kernel.arg_names
        self._layout = settings["layout"]
        self._unit = 1 if self._layout == "channels" else math.gcd(settings["width"], 8)
        self._taken = [(i, name) for i, name in enumerate(names) if f"{name}_ptr" in parameters]
        self._places = [index for index, _ in self._taken]
        self._strides = [name for name in parameters if name.endswith("_stride") or "size_" in name]
        self._where = gpu.driver, gpu.ordinal, gpu.amd or self._layout == "strided"
        self._examined: dict[Hashable, tuple[tuple[Any, ...], Hashable]] = {}

        # A call lists its tensors, counts, strides and unit, and then these.
        given = [*(f"{name}_ptr" for name in names), "rows", "samples", *self._strides, "UNIT"]
        fixed = [name for name in parameters if name not in given]
        values = {**settings, "rows": tile.rows, "block": tile.block, "stages": tile.stages}
        self._fixed = tuple(None if n.endswith("_ptr") else values[n.lower()] for n in fixed)
        self._contiguous = (*[None] * len(self._strides), self._unit, *self._fixed)
        self._in_order = operator.itemgetter(*map([*given, *fixed].index, parameters))

        # Left to the compiler, fused multiply-adds would fall differently in each variant, and a
        # row's bits would depend on which gradients are wanted. The kernels spell them out.
        self.options = {"num_warps": tile.threads // gpu.warp_size, "enable_fp_fusion": False}
        if tile.registers:
            self.options["maxnreg"] = tile.registers
        self._compiled: dict[Hashable, _Compiled] = {}
        self._failures: dict[Hashable, tuple[type[KernelError], str]] = {}

    def __call__(
        self, grid: tuple[int, int], tensors: Sequence[Any], rows: int, samples: int
    ) -> None:
        key: Hashable = None
        rest, (driver, device, wary) = self._contiguous, self._where
        if driver is not None and driver.get_current_device() != device:
            with self._gpu.as_current():
                return self._launch(grid, tensors, rows, samples)
        for index in self._places:
            tensor = tensors[index]
            address = tensor.data_ptr()
            if wary or address % _ALIGNMENT or not address or not tensor.is_contiguous():
                tensors, rest, key = self._recall(tensors)
                break
        arguments = self._in_order((*tensors, rows, samples, *rest))

        if driver is None:  # the interpreter
            run = None
        else:
            run, function, metadata, _ = self._compiled.get(key) or self._compile(key, arguments)
        if run is None or _hooked():
            self.kernel[grid](*arguments, **self.options)
        else:
            stream = driver.get_current_stream(device)
            run(*grid, 1, stream, function, metadata, None, None, None, *arguments)
        return None

    _launch = __call__  # for its own use, so that whoever wraps `__call__` sees each launch once

    def _recall(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], tuple[Any, ...], Hashable]:
        """`_examine`, which takes longer than a launch, once for each layout of the tensors."""
        amd = self._gpu.amd
        seen: tuple[Any, ...] = (tensors[0].shape,)
        for index in self._places:
            tensor = tensors[index]
            address = tensor.data_ptr()
            small = amd and tensor.untyped_storage().size() <= _LARGEST_INT32
            seen += (tensor.shape, tensor.stride(), address % _ALIGNMENT if address else -1, small)
        if (found := self._examined.get(seen)) is not None:
            return tensors, *found
        addressed, rest, key = self._examine(tensors)
        if all(map(operator.is_, addressed, tensors)):  # a copy has to be made each time
            if len(self._examined) >= _MOST_EXAMINED:
                self._examined.clear()
            self._examined[seen] = rest, key
        return addressed, rest, key

    def _examine(self, given: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...], Hashable]:
        """Tensors that the kernel can address, the arguments after the counts, and their key."""
        tensors, traits, kernel, layout = list(given), [], self.kernel.__name__, self._layout
        steps: dict[str, int] = {}
        sizes: dict[str, int] = {}
        if layout == "strided":
            leading = (1, 1, 1, *tensors[0].shape[:-1])[-3:]
            sizes = {"size_1": leading[1], "size_2": leading[2]}
        for index, name in self._taken:
            tensor = tensors[index]
            if not tensor.data_ptr():
                raise ValueError(f"normfuse: expected {name} to have storage")
            tensor, own = addressing.addressed(kernel, str(name), tensor, layout, self._strides)
            tensors[index] = tensor
            steps |= own
            small = self._gpu.amd and tensor.untyped_storage().size() <= _LARGEST_INT32
            traits.append((tensor.data_ptr() % _ALIGNMENT == 0, small))
        unit = math.gcd(self._unit, *steps.values())
        strides = [
            steps[name] // unit if name in steps else sizes.get(name) for name in self._strides
        ]
        types = [None if stride is None else stride > _LARGEST_INT32 for stride in strides]
        return tensors, (*strides, unit, *self._fixed), (*traits, *types, unit)

    def _compile(self, key: Hashable, arguments: Sequence[Any]) -> _Compiled:
        if key not in self._failures:
            try:
                self._compiled[key] = compiled = self._load(arguments)
                return compiled
            except Exception as error:  # a compiler, an assembler and a driver have their own types
                if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or (
                    "out of memory" in str(error)
                ):
                    raise
                kind = TooLargeError if isinstance(error, OutOfResources) else KernelError
                cause = f"{type(error).__name__}: {str(error).strip()}"
                message = f"Triton's {self.kernel.__name__} kernel failed ({cause})"
                if kind is KernelError and self._gpu.is_capturing():
                    raise CaptureError(f"while a graph was being captured, {message}") from error
                self._failures[key] = kind, message
        kind, message = self._failures[key]
        raise kind(message)

    def _load(self, arguments: Sequence[Any]) -> _Compiled:
        kernel = self.kernel.warmup(*arguments, grid=(1,), **self.options)
        needed, room = kernel.metadata.shared, self.tile.room(self._gpu)
        if needed > room:
            raise OutOfResources(needed, room, "shared memory")
        with _loading:
            kernel[1, 1, 1]  # loads it, and launches nothing
        internals = [getattr(kernel, name, None) for name in ("run", "function", "packed_metadata")]
        known = _OLDEST_KNOWN <= release() <= _NEWEST_KNOWN and None not in internals
        return _Compiled._make([*internals, kernel]) if known else _PUBLIC


def _hooked() -> bool:
    """Whether a profiler wants to hear of launches, which only the public route tells it."""
    entering, leaving = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    try:
        return True if entering.calls or leaving.calls else False
    except AttributeError:  # a chain of hooks has been replaced by one function, or by None
        return bool(getattr(entering, "calls", entering) or getattr(leaving, "calls", leaving))
