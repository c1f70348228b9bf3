"""Whole models beside stock, with checkpointing, autocast and LoRA: accelerate's GPU tests."""

import sys

from gpu.stage import Stage


def main(stage: Stage) -> bool:
    if stage.dry_run:  # `make test` runs the same tests under the interpreter
        return stage.tests("models", "tests/accelerate/test_gated_mlps.py", "--collect-only")
    return stage.tests("models", "tests/accelerate", "-m", "gpu and not slow and not hub")


if __name__ == "__main__":
    sys.exit(not main(Stage.start()))
