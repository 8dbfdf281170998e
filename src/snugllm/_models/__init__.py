"""The model families, written in terms of `Ops`."""
