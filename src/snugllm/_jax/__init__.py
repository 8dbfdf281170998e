"""The runner for JAX: Gemma 4's text models on a TPU, a GPU or a CPU. Only this package imports JAX."""
