"""Speeding up an existing model in place."""

from normfuse.accelerate.walk import accelerate, report, restore

__all__ = ["accelerate", "report", "restore"]
