"""snugllm: serve language models from a small, fast, quantized KV cache."""
