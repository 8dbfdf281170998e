"""`snugllm bench`, and what it measures."""
