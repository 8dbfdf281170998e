"""Every operation a model needs: `reference` in plain PyTorch, `gpu` as Triton kernels."""
