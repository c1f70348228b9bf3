"""The runs and comparisons behind `verify`."""
