"""Here because launch lines for vLLM name this path."""
