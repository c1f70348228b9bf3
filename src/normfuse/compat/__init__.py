"""Other libraries' norm interfaces on the fused kernels, one module each: see docs/migration.md."""
