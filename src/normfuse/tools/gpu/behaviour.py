"""Streams, graphs and autocast: the checkout's tests/backends/test_gpu.py."""

import importlib.util
import sys

import pytest

from normfuse.tools.gpu.stage import Stage


def main(stage: Stage) -> bool:
    shared = not stage.dry_run and importlib.util.find_spec("xdist") is not None
    report = f"--junit-xml={stage.folder / 'behaviour.xml'}"
    options = ["-v", "--tb=short", "-p", "no:cacheprovider", report, *["-n", "8"] * shared]
    return pytest.main(["tests/backends/test_gpu.py", *options]) == pytest.ExitCode.OK


if __name__ == "__main__":
    sys.exit(not main(Stage.start()))
