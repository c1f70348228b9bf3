"""Why a back end did not run a call."""


class UnavailableError(RuntimeError):
    """A back end cannot serve a device or a call. The message says why."""


class KernelError(UnavailableError):
    """A kernel did not compile or load, or cannot write a tensor that it was given."""


class CaptureError(KernelError):
    """A kernel did not load inside a graph's capture. The next call tries again."""
