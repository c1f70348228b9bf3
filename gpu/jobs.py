"""Whole jobs at their real size beside Liger, decoding, and what a kernel costs the host.

Each model has a process. They compile side by side, and then take turns to be timed.
"""

import gc
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import wait

import torch

from gpu.stage import Stage
from normfuse.accelerate.marks import Mark
from normfuse.tools.bench import host, jobs
from normfuse.tools.bench.results import OURS, Race
from normfuse.tools.bench.run import workers

# The most telling first. Those with one model and one LoRA setting share a process.
_JOBS = """
    bfloat16 lora-bfloat16-checkpointing bert-autocast bfloat16-short bfloat16-no-logits
    qwen3-bfloat16 bert-autocast-short lora-bfloat16 lora-bfloat16-short vit-autocast
    gpt2-autocast dit-autocast qwen3-bfloat16-short vit-autocast-short gpt2-autocast-short
    dit-autocast-short bfloat16-checkpointing gemma2-bfloat16 8b-lora-bfloat16-checkpointing
"""
_COMPILED, _SECONDS_TO_COMPILE = 3, 150  # the first jobs get torch.compile, in a stage this long
_DECODED = ("1b", "qwen3", "gpt2")
_LARGEST_DIFFERENCE = 2e-3  # of the loss, as a share: dropout's masks differ
_compiled: dict[str, jobs.Contest] = {}


def main(stage: Stage) -> bool:
    names = [f"job-{name}" for name in (["gpt2"] if stage.dry_run else _JOBS.split())]
    is_long = stage.deadline - time.time() > _SECONDS_TO_COMPILE and not stage.dry_run
    compiled = names[:_COMPILED] if is_long else []
    owners = {name: jobs.JOBS[name][:2] for name in names}
    firsts = {owner: name for name, owner in reversed(owners.items())}
    results, right = stage.results(), True
    with workers(len(firsts), stage.device, False) as started:
        pools = dict(zip(firsts, started, strict=True))
        wait(pools[o].submit(_prepare, n, stage.device, n in compiled) for o, n in firsts.items())
        tasks: list[tuple[str, Callable[[str, torch.device], list[Race]]]]
        tasks = [(name, _race) for name in names]
        decoded = [firsts[model, False] for model in _DECODED if (model, False) in firsts]
        tasks[6:6] = [(names[0], _host), *((name, _decoding) for name in decoded)]
        for name, task in tasks:
            if not stage.has_time:
                break
            try:
                races = pools[owners[name]].submit(task, name, stage.device).result()
            except Exception as error:  # the other jobs are still worth seeing
                traceback.print_exc()
                results.skipped[name], races = repr(error).partition("\n")[0], []
                right &= isinstance(error, (ImportError, torch.OutOfMemoryError))
            results.races += races
            results.save(stage.folder / "jobs.json")
            for race in races:
                right &= _show(race)
            pools[owners[name]].submit(_release).result()
    return right and bool(results.races)


def _prepare(name: str, device: torch.device, compile: bool) -> None:
    """One layer on a few tokens compiles the kernels that the whole job needs."""
    Mark.any_size = device.type != "cpu"
    try:
        for step in jobs.Contest(name, device, least=True).steps.values():
            step()
    finally:
        Mark.any_size = False
    if compile:
        _compiled[name] = jobs.Contest(name, device)
        _compiled[name].add_compiled()
    _release()


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _race(name: str, device: torch.device) -> list[Race]:
    is_dry = device.type == "cpu"
    return [(_compiled.pop(name, None) or jobs.Contest(name, device, is_dry)).race(not is_dry)]


def _decoding(name: str, device: torch.device) -> list[Race]:
    return [jobs.decoding(jobs.JOBS[name], device, least=device.type == "cpu")]


def _host(_: str, device: torch.device) -> list[Race]:
    return [] if device.type == "cpu" else host.unit_costs(False, "on the GPU", device)


def _show(race: Race) -> bool:
    """Gives whether normfuse's loss is stock's."""
    speeds = {f"{n} speed-up": statistics.median(race.speedups(n)) for n in list(race.rounds)[1:]}
    print(f"{race.name}:", ", ".join(f"{n} {v:.3g}" for n, v in (speeds | race.figures).items()))
    expected = race.figures.get("stock loss", 0)
    return abs(race.figures.get(f"{OURS} loss", 0) - expected) <= _LARGEST_DIFFERENCE * expected


if __name__ == "__main__":
    sys.exit(not main(Stage.start()))
