"""A model beside its accelerated copy."""

import copy
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse import accelerate, backends, report
from normfuse.accelerate.reporting import Report
from normfuse.tools.bench import clocks
from normfuse.tools.bench.memory import SavedBytes, peak_bytes
from normfuse.tools.bench.results import AGAIN, OURS, Race

HELD = "weights and optimizer MiB"
_MIB = 1 << 20


class Work(NamedTuple):
    model: Any
    run: Callable[[Any], Tensor]  # gives the output, with zeros for any padding
    train: bool = False  # time forward, backward and AdamW
    unpad: bool = False
    loss: Callable[[Any], Tensor] | None = None  # by default, the output's mean square
    autocast: torch.dtype | None = None

    def forward(self, model: Any) -> Tensor:
        """The loss in training, and otherwise the output."""
        device = next(model.parameters()).device
        with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
            if not self.train:
                return self.run(model)
            return self.loss(model) if self.loss else mean_square(self.run, model)


def mean_square(run: Callable[[Any], Tensor], model: Any) -> Tensor:
    return run(model).float().square().mean()


def compare(
    name: str, work: Work, compile: bool = False, seconds: float = 3, noise: bool = False
) -> tuple[Report, Race]:
    """What `accelerate` changes; and the time, memory and output beside the stock model's.

    With `noise`, a second stock model is timed too. Peaks leave out what the figure HELD counts.
    """
    stock, device = work.model.eval(), next(work.model.parameters()).device
    models = {"stock": stock, **({AGAIN: twin(stock)} if noise else {})}
    models[OURS] = accelerate(twin(stock), unpad=work.unpad)
    # Forced, so that a norm that the kernels did not serve would raise.
    with torch.no_grad(), backends.use_backend(backends.NATIVE[device.type]):
        expected, got = (work.run(models[each]).double() for each in ("stock", OURS))
    figures = {
        "largest output difference": float((got - expected).abs().max()),
        "largest output": float(expected.abs().max()),
    }
    del expected, got

    # All of an update's work, at a rate that leaves the shared weights as they are.
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0.0, fused=True)
    steps = {contender: _step(work, model, optimizer) for contender, model in models.items()}
    for contender, model in models.items():
        steps[contender]()
        if contender != AGAIN:
            figures[f"{contender} peak MiB"] = peak_bytes(steps[contender], device) / _MIB
        if contender != AGAIN and work.train:
            with SavedBytes(model.parameters()) as saved:
                work.forward(model)
            figures[f"{contender} MiB saved for backward"] = saved.total / _MIB
            del saved  # which holds those tensors
    states = (tensor for state in optimizer.state.values() for tensor in state.values())
    figures[HELD] = sum(tensor.nbytes for tensor in (*stock.parameters(), *states)) / _MIB
    if compile:
        compiled = twin(stock)
        compiled.forward = torch.compile(compiled.forward)  # which `generate` calls too
        steps["compile"], start = _step(work, compiled, optimizer), time.perf_counter()
        steps["compile"]()
        figures["compile warm-up seconds"] = time.perf_counter() - start
        figures["compile peak MiB"] = peak_bytes(steps["compile"], device) / _MIB
    return report(models[OURS]), Race(name, clocks.steps(steps, device, seconds), figures)


def twin(model: nn.Module) -> nn.Module:
    """A copy with the very same parameters, since their place in memory affects the time."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class Liger:
    """A twin with Liger's patches. They reach its class's whole module, so they come and go."""

    def __init__(self, stock: Any, patch: Callable[..., None], **options: bool) -> None:
        self.model: Any = twin(stock)
        unwrapped = getattr(self.model, "get_base_model", lambda: self.model)()  # peft's
        self._names = vars(sys.modules[type(unwrapped).__module__])
        self._stocks = dict(self._names)
        patch(model=unwrapped, **options)
        self._patched = dict(self._names)
        self._names.update(self._stocks)

    @classmethod
    def of(cls, stock: Any, device: torch.device, **options: bool) -> "Liger | None":
        """None unless it is installed, and has a patch for this model."""
        if device.type != "cuda" or importlib.util.find_spec("liger_kernel") is None:
            return None
        kind = getattr(getattr(stock, "config", None), "model_type", "")
        patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
        patch = getattr(patches, f"apply_liger_kernel_to_{kind}", None)
        return patch and cls(stock, patch, **options)

    def run(self, function: Callable[[Any], object]) -> object:
        self._names.update(self._patched)
        try:
            return function(self.model)
        finally:
            self._names.update(self._stocks)


def _step(work: Work, model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    if not work.train:
        return torch.no_grad()(lambda: work.forward(model))
    model.train()

    def step() -> None:
        work.forward(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
