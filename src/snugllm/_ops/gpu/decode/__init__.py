"""Attention for single rows, read straight from the quantized, paged cache.

Decode is bound by memory, so the contexts are cut into enough *spans* to fill the card. `spans` plans them
and merges their results. In between, `warp` attends to each span in CUDA C++, or `portable` in Triton.
"""
