"""What a swapped module runs, for each family of modules."""
