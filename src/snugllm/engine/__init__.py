"""Here because scripts for vLLM import from this path. The engine itself is in `_engine`."""
