"""What `snugllm bench` measures."""
