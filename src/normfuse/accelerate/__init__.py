"""Speeding up an existing model in place."""

from normfuse.accelerate.reporting import report
from normfuse.accelerate.verification import verify
from normfuse.accelerate.walk import accelerate, restore

__all__ = ["accelerate", "report", "restore", "verify"]
