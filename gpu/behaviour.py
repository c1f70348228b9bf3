"""Streams, graphs and autocast: tests/backends/test_gpu.py."""

import sys

from gpu.stage import Stage

if __name__ == "__main__":
    sys.exit(not Stage.start().tests("behaviour", "tests/backends/test_gpu.py"))
