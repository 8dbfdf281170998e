"""What a model is, read from its config.json."""
