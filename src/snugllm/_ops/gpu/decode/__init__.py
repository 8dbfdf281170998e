"""Attention for decode rows, read straight from the quantized, paged cache.

Decode is bound by memory, so the contexts are cut into enough *KV splits* to fill the GPU. `kv_splits` plans
them and merges their results. In between, `cuda_decode` attends to each split, or else `triton_decode`.

The CUDA kernels are one text, read in this order: tiles.cu, job.cu, products.cu, and warp.cu or wide.cu.
"""
