"""The command line, the benchmark and the accuracy check."""
