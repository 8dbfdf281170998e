"""Attention for decode rows, read straight from the quantized, paged cache.

Decode is bound by memory, so the contexts are cut into enough *KV splits* to fill the GPU. `kv_splits` plans
them, `cuda_decode` attends to each, and `cuda_merge` merges their results. Where CUDA C++ cannot serve,
`triton_decode` attends and `kv_splits` merges.

The attending kernels are one text, read in this order: splits.cu, tiles.cu, job.cu, products.cu, and then
either wide.cu, or warp.cu after float_queries.cu or integer_queries.cu.
"""
