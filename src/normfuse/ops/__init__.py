"""One file for each operation: its operands, options, validation and reference."""
