"""Runs the CPU kernels on copies of their tensors: beside an unmapped page, or in an emulator."""

import ctypes
import mmap
import subprocess
import tempfile
from contextlib import contextmanager

import numpy
import torch

_DLPACK_TYPES = {
    torch.int8: 0,
    torch.int32: 0,
    torch.int64: 0,
    torch.float32: 2,
    torch.float16: 2,
    torch.bfloat16: 4,
}


def span(tensor):
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def spanned(tensor):
    return numpy.ctypeslib.as_array((ctypes.c_uint8 * span(tensor)).from_address(tensor.data_ptr()))


def bytes_of(buffer):
    return torch.frombuffer(buffer, dtype=torch.uint8)


@contextmanager
def moved(arguments, allocate):
    """The arguments, with each tensor copied to `allocate(bytes)` and afterwards copied back."""
    copies = list(arguments)
    tensors = [i for i, each in enumerate(arguments) if torch.is_tensor(each) and each.numel()]
    for i in tensors:
        original = arguments[i]
        memory = allocate(span(original)).view(original.dtype)
        copies[i] = memory.as_strided(original.shape, original.stride())
        ctypes.memmove(memory.data_ptr(), original.data_ptr(), span(original))
    yield copies
    # Only what changed goes back, because tensors may share memory or interleave.
    pairs = [(spanned(arguments[i]), spanned(copies[i])) for i in tensors]
    for original, copy, changed in [(a, b, a != b) for a, b in pairs]:
        numpy.copyto(original, copy, where=changed)


def beside_a_fence(size, side):
    """`size` bytes that touch, at their "start" or their "end", a page whose use faults."""
    page = mmap.PAGESIZE
    memory = bytes_of(mmap.mmap(-1, (size // page + 3) * page))
    for fence in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.data_ptr()), page, 0) == 0
    return memory[page : page + size] if side == "start" else memory[-page - size : -page]


class Fenced:
    """Stands in for the compiled library, and gives its kernels fenced tensors."""

    def __init__(self, library, side):
        self.library, self.side, self.calls = library, side, 0

    def __getattr__(self, name):
        function = getattr(self.library, name)
        if not name.startswith("bind_"):
            return function

        def run(kernel, arguments):
            with moved(arguments, lambda size: beside_a_fence(size, self.side)) as copies:
                result = kernel(*copies)
            self.calls += 1
            return result

        return lambda *options: lambda *arguments: run(function(*options), arguments)


class Emulated:
    """Stands in for the compiled library, which emulator_host.cpp runs on another processor."""

    def __init__(self, command):
        self.file = tempfile.NamedTemporaryFile()
        self.file.truncate(1 << 30)
        self.memory = bytes_of(mmap.mmap(self.file.fileno(), 0))
        self.host = subprocess.Popen(
            [*command, self.file.name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __getattr__(self, name):
        if not name.startswith("bind_"):
            return lambda: self.ask(name, ())
        return lambda *options: lambda *arguments: self.run(name, options, arguments)

    def run(self, name, options, arguments):
        used = 0

        def allocate(size):
            nonlocal used
            start, used = used, used + (size + 63) // 64 * 64
            return self.memory[start : start + size]

        with moved(arguments, allocate) as copies:
            return self.ask(name, options, copies) == "true"

    def ask(self, name, *calls):
        words = [" ".join([*map(self.spell, call), "call"]) for call in calls]
        print(name, *words, file=self.host.stdin, flush=True)
        status, _, answer = self.host.stdout.readline().strip().partition(" ")
        assert status == "ok", f"the emulated call failed: {answer}"
        return answer

    def spell(self, value):
        if not torch.is_tensor(value):
            return f"{type(value).__name__} {int(value) if isinstance(value, bool) else value}"
        offset = value.data_ptr() - self.memory.data_ptr() if value.numel() else 0
        numbers = (offset, _DLPACK_TYPES[value.dtype], 8 * value.itemsize, value.ndim)
        return " ".join(map(str, ("Tensor", *numbers, *value.shape, *value.stride())))
