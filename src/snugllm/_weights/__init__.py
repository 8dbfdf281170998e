"""Where a model's tensors come from: a checkpoint, or a random generator."""
