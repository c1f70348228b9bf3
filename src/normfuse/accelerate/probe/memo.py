"""A probe's verdicts, each of which holds while every value that the probe read stays the same."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, NamedTuple

import torch
from torch import nn

from normfuse.accelerate import marks
from normfuse.accelerate.probe import running
from normfuse.accelerate.probe.running import Found
from normfuse.accelerate.probe.sandbox import Read, Sandbox, signature, step

_MOST_KEYS, _MOST_VERDICTS = 4096, 64


class Verdict(NamedTuple):
    found: Any  # or why the function is declined
    paths: dict[str, Hashable]  # the attributes that it read, from the module, with signatures
    reads: dict[Read, Hashable]  # and the same for what it read elsewhere

    def holds_for(self, module: nn.Module) -> bool:
        return _signed(module, self.paths, self.reads) == (self.paths, self.reads)


def _signed(module: nn.Module, paths: Iterable[str], reads: Iterable[Read]) -> tuple[Any, Any]:
    own = {path: signature(functools.reduce(step, path.split("."), module)) for path in paths}
    return own, {read: signature(read.value(), id) for read in reads}


class Memo(Generic[Found]):
    """By class, function and call."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, list[Verdict]] = {}

    def get(
        self,
        module: nn.Module,
        function: object,
        call: object,
        probe: Callable[[Sandbox, Any], Found],
    ) -> Verdict:
        earlier = self._verdicts.get(key := (marks.true_class(module), function, call), [])
        if verdict := next((each for each in earlier if each.holds_for(module)), None):
            return verdict
        if running.is_capturing():
            capturing = Read("call", torch.cuda, "is_current_stream_capturing")
            return Verdict("a CUDA graph is being captured", {}, {capturing: signature(True)})

        sandbox = Sandbox(module, function)
        found = running.isolated(lambda: probe(sandbox, call))
        signed = _signed(module, sandbox.paths, sandbox.reads)
        # It may count or log its calls, and no other count would make it any better.
        fails = found is running.FAILED and sum(each.found is found for each in earlier) > 1
        if fails or isinstance(found, running.Effectful):
            for each in signed:
                for name in [name for name in each if not _is_steady(each[name])]:
                    del each[name]
        if len(self._verdicts) >= _MOST_KEYS:
            self._verdicts.clear()
        verdict = Verdict(found, *signed)
        self._verdicts[key] = [verdict, *earlier][:_MOST_VERDICTS]
        return verdict


def _is_steady(signed: object) -> bool:
    """Whether a signature is that of a flag, a name or a function: no number, and no container."""
    return type(signed) is not tuple or signed[:1] in ((bool,), (str,), (type(None),))
