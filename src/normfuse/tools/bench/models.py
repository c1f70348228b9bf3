"""A model beside its accelerated copy."""

import contextlib
import copy
import importlib
import importlib.util
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse import accelerate, backends, report
from normfuse.accelerate.reporting import Report
from normfuse.tools.bench import clocks
from normfuse.tools.bench.memory import SavedBytes, peak_bytes
from normfuse.tools.bench.results import OURS, Race

_MIB = 1 << 20


class Work(NamedTuple):
    model: Any
    run: Callable[[Any], Tensor]  # gives the output, with zeros for any padding
    train: bool = False  # time forward, backward and AdamW
    unpad: bool = False


def compare(
    name: str, work: Work, compile: bool = False, seconds: float = 3
) -> tuple[Report, Race]:
    """What `accelerate` changes; and the time, memory and output beside the stock model's."""
    stock, device = work.model.eval(), next(work.model.parameters()).device
    models = {"stock": stock, OURS: accelerate(twin(stock), unpad=work.unpad)}
    # Forced, so that a norm that the kernels did not serve would raise.
    with torch.no_grad(), backends.use_backend(backends.NATIVE[device.type]):
        expected, got = (work.run(model).double() for model in models.values())
    figures = {
        "largest output difference": float((got - expected).abs().max()),
        "largest output": float(expected.abs().max()),
    }

    steps = {contender: _step(work, model) for contender, model in models.items()}
    for contender, model in models.items():
        steps[contender]()
        figures[f"{contender} peak MiB"] = peak_bytes(steps[contender], device) / _MIB
        if work.train:
            with SavedBytes(model.parameters()) as saved:
                work.run(model)
            figures[f"{contender} MiB saved for backward"] = saved.total / _MIB
    if compile:
        compiled = twin(stock)
        compiled.forward = torch.compile(compiled.forward)  # which `generate` calls too
        steps["compile"], start = _step(work, compiled), time.perf_counter()
        steps["compile"]()
        figures["compile warm-up seconds"] = time.perf_counter() - start
    return report(models[OURS]), Race(name, clocks.steps(steps, device, seconds), figures)


def twin(model: nn.Module) -> nn.Module:
    """A copy with the very same parameters, since their place in memory affects the time."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def with_liger(stock: Any, device: torch.device, **options: bool) -> Any:
    """A twin with Liger's patches, which reach its class's whole module; or None."""
    if device.type != "cuda" or importlib.util.find_spec("liger_kernel") is None:
        return None
    with contextlib.suppress(AttributeError):  # it has no patch for this model
        patches = importlib.import_module("liger_kernel.transformers")
        patch = getattr(patches, f"apply_liger_kernel_to_{stock.config.model_type}")
        model: Any = twin(stock)
        unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft's
        patch(model=unwrapped, **options)
        return model
    return None


def _step(work: Work, model: nn.Module) -> Callable[[], object]:
    if not work.train:
        return torch.no_grad()(lambda: work.run(model))
    # All of an update's work, at a rate that leaves the shared weights as they are.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)

    def step() -> None:
        work.run(model).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
