"""Fresh processes that need not import torch again: they are forked from one that only did that."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])


def start(function, *arguments, environment=None):
    """The process, which has this one's environment as it is now, and `environment` on top."""
    given = (os.environ | (environment or {}), function, arguments)
    process = CONTEXT.Process(target=_within, args=given)
    process.start()
    return process


def output_of(script, *arguments, environment=None, first_on_path=()):
    """What `python script arguments` prints. It must succeed."""
    with tempfile.TemporaryDirectory() as folder:
        output, command = Path(folder, "output"), [str(script), *arguments]
        process = start(_run, command, output, first_on_path, environment=environment)
        try:
            process.join()
        finally:
            process.kill()
        assert process.exitcode == 0, f"{command} ended with status {process.exitcode}"
        return output.read_text()


def _within(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def _run(command, output, first_on_path):
    assert not {"normfuse", "triton"} & set(sys.modules)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), sys.stdout.fileno())
    sys.argv, sys.path[:0] = command, map(str, first_on_path)
    runpy.run_path(command[0], run_name="__main__")
