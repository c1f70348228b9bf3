"""When to fuse: if that costs the host less than stock does, or the tensor hides the difference."""

import math
from typing import NamedTuple

# The host's microseconds for one of torch's operators, and for one of our kernels with its site.
# By whether a GPU's rules apply, and whether there is a backward. `normfuse bench host` times them.
# The stand-in driver launches nothing, so a GPU's figures have 4 more for each launch.
_HOST = {
    (False, False): (5, 9),
    (False, True): (13, 85),
    (True, False): (5 + 4, 16 + 4),
    (True, True): (14 + 2 * 4, 117 + 3 * 4),
}
_GPU_BYTES = 3e6  # a microsecond: an H100's copy
# In elements, on the CPU and on a GPU. From here, a tensor that need not be saved is worth a pass.
# A recipe costs the host 95 us, and so do an H100's products for this many, with 2,048 outputs.
_WORTH_SAVING = {False: 1 << 17, True: 1 << 22}
# In elements of the query. Below this, `nn.MultiheadAttention`'s native path wins in eval mode.
NATIVE_ATTENTION = 1 << 19
# The same for a transformers layer, by whether it trains: it is compared with the probed one.
LAYER_PROBE = {True: 1 << 14, False: 1 << 19}


class Work(NamedTuple):
    """What one kernel replaces."""

    operators: float  # of stock's, counting its Python too
    nanoseconds: float  # that the CPU gains on an element, in each direction
    saves: bool = False  # whether backward keeps less

    def plus(self, other: "Work") -> "Work":
        saves = self.saves or other.saves
        return Work(self.operators + other.operators, self.nanoseconds + other.nanoseconds, saves)


def fewest(work: Work, on_gpu: bool, training: bool, itemsize: int) -> float:
    """The elements from which the kernel pays."""
    operator, kernel = _HOST[on_gpu, training]
    if (extra := kernel - work.operators * operator) <= 0:
        return 0
    if on_gpu:
        # The host's extra time hides behind the device's, in which each operator reads and writes
        # a tensor, and in backward reads two and writes one.
        moved = work.operators * (5 if training else 2) * itemsize
        hiding = extra * _GPU_BYTES / moved if work.operators > 1 else math.inf  # one is as fast
    else:
        gain = work.nanoseconds * (2 if training else 1) / 1000
        hiding = extra / gain if gain else math.inf
    return min(hiding, worth_saving(on_gpu)) if work.saves and training else hiding


def worth_saving(on_gpu: bool) -> int:
    return _WORTH_SAVING[on_gpu]
