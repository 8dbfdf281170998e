"""Measures what each cache format costs a model, for `snugllm check`."""
