"""What a child or a function computes: norms, rotary helpers, and other callees."""
