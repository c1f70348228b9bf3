"""The two losses: what lies between their public functions and `ops/loss.py`."""
