"""Runs each stage as a process of its own, until its share of the budget is spent.

This file, and the first two stages, import nothing but torch, Triton and pytest.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from normfuse.tools import machine

# The most telling first, each with its share of the time. What one leaves goes to the later ones.
STAGES = {"accuracy": 18, "behaviour": 10, "models": 17, "grid": 20, "jobs": 27, "sweep": 8}
_GRACE = 0.9  # a stage is told to stop at this share of its time, and is ended at the whole
_LAST_WORDS = 3  # seconds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--budget", type=float, default=300, help="seconds for all of them")
    parser.add_argument("--output", type=Path, default=Path("results/gpu"), help="a folder")
    parser.add_argument("--dry-run", action="store_true", help="a little of each, interpreted")
    given = parser.parse_args()
    if unknown := [name for name in given.stages if name not in STAGES]:
        parser.error(f"a stage is {unknown[0]!r}, expected one of {', '.join(STAGES)}")
    if not given.budget > 0:
        parser.error(f"--budget is {given.budget}, expected a positive number of seconds")
    if not given.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --dry-run needs none")

    names = [name for name in STAGES if name in (given.stages or STAGES)]
    environment = dict(os.environ, OMP_NUM_THREADS="1")
    if given.dry_run:
        environment |= {"TRITON_INTERPRET": "1", machine.DRY_RUN: "1"}
    given.output.mkdir(parents=True, exist_ok=True)
    end, summary = time.time() + given.budget, {}
    for index, name in enumerate(names):
        seconds = (end - time.time()) * STAGES[name] / sum(STAGES[each] for each in names[index:])
        started = time.time()
        outcome = _run(name, given.output, seconds, environment)
        summary[name] = {"outcome": outcome, "seconds": round(time.time() - started, 1)}
        (given.output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        log = (given.output / f"{name}.log").read_text(errors="replace").splitlines()
        print(f"== {name}: {outcome} after {summary[name]['seconds']} s", *log[-15:], sep="\n")
        sys.stdout.flush()
    return int(any(each["outcome"] != "passed" for each in summary.values()))


def _run(name: str, folder: Path, seconds: float, environment: dict[str, str]) -> str:
    deadline = time.time() + seconds * _GRACE
    command = [sys.executable, "-u", "-m", f"{__package__}.{name}", str(folder), str(deadline)]
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            return "failed" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # pytest then reports the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_WORDS)
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()


if __name__ == "__main__":
    sys.exit(main())
