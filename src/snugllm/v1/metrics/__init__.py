"""Here because scripts for vLLM import from this path."""
