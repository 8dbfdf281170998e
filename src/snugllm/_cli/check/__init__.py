"""`snugllm check`: what each cache format costs a model."""
