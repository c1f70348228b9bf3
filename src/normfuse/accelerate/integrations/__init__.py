"""transformers' layers and attention modules."""
