"""A training step's glue: its time outside matrix products, convolutions and attention."""

import functools
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from normfuse import accelerate
from normfuse.accelerate.probe.running import distance
from normfuse.tools.bench import bytes_alone, clocks
from normfuse.tools.bench.memory import kept_bytes, profiled
from normfuse.tools.bench.models import Liger, Work, twin
from normfuse.tools.bench.results import AGAIN, BYTES, OURS, Race

_HEAVY = re.compile(r"^(aten|mkldnn)::.*(mm$|mm_$|convolution|conv2d|conv_depthwise|attention)")
_STEPS, _ROUNDS, _MIB = 8, 3, 1 << 20
_TURNS = 10  # of whole steps, for each round: on a shared machine, one can be a fifth off


def compare(name: str, work: Work, compile: bool, rounds: int = _ROUNDS) -> Race:
    """Each contender's glue, as its time; and its kept memory and whole step, as figures."""
    stock, device = work.model.train(), next(work.model.parameters()).device
    models = {"stock": stock, AGAIN: twin(stock), OURS: accelerate(twin(stock))}
    expected = work.run(stock).detach()
    figures = {"relative output difference": distance(work.run(models[OURS]), expected)}
    step = functools.partial(_step, work, torch.randn_like(expected))
    if compile:
        models["compile"], start = twin(stock), time.perf_counter()
        models["compile"].compile()
        try:
            step(models["compile"])
            figures["compile warm-up seconds"] = time.perf_counter() - start
        except RuntimeError:  # a peer's limits must not end the run
            figures["compile failed after seconds"] = time.perf_counter() - start
            del models["compile"]

    glue: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for contender, model in models.items():
            glue[contender].append(_glue_seconds(functools.partial(step, model), device))
        with bytes_alone.in_place_of_kernels(device):
            glue[BYTES].append(_glue_seconds(functools.partial(step, models[OURS]), device))
    steps = {contender: functools.partial(step, model) for contender, model in models.items()}
    whole = clocks.steps(steps, device, seconds=0, least=_TURNS * rounds)
    kept = {n: kept_bytes(functools.partial(work.run, m), device) for n, m in models.items()}

    if liger := Liger.of(stock, device, fused_linear_cross_entropy=False):
        run = functools.partial(liger.run, step)
        glue["liger"] = [_glue_seconds(run, device) for _ in range(rounds)]
        kept["liger"] = kept_bytes(functools.partial(liger.run, work.run), device)

    least = min(whole["stock"] + whole[AGAIN])
    figures["glue's share of stock's step, %"] = 100 * min(glue["stock"]) / least
    for contender in [each for each in whole if not each.startswith("stock")]:
        saved = min(glue["stock"]) - min(glue[contender])
        figures[f"{contender} step's speed-up from its glue"] = least / (least - saved)
    figures["stock kept MiB"] = kept["stock"] / _MIB
    for contender in [each for each in kept if not each.startswith("stock")]:
        figures[f"{contender} kept, % of stock's"] = 100 * kept[contender] / kept["stock"]
    for contender in list(whole)[1:]:
        ratios = Race(name, whole, {}).speedups(contender)
        figures[f"{contender} whole step's speed-up"] = statistics.median(ratios)
    return Race(f"{name}, glue", dict(glue), figures)


def _step(work: Work, gradient: torch.Tensor, model: Any) -> None:
    work.run(model).backward(gradient)
    model.zero_grad()


def _glue_seconds(step: Callable[[], object], device: torch.device) -> float:
    """The profiler's self time, with each event at its least over several steps."""
    step()
    least: dict[tuple[str, int], float] = {}
    for _ in range(_STEPS):
        with profiled(device) as profiler:
            step()
        counts: dict[str, int] = defaultdict(int)
        for event in profiler.events():
            if event.device_type.name == "CPU" and not _HEAVY.search(event.name):
                counts[event.name] += 1
                key = event.name, counts[event.name]
                own = event.self_cpu_time_total
                own = own if device.type == "cpu" else event.self_device_time_total
                least[key] = min(own, least.get(key, own))
    return sum(least.values()) / 1e6
