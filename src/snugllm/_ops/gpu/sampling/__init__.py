"""Tokens and logprobs, with no sort and no copy of the logits. Each takes two kernels.

The first spreads one pass over the whole GPU, and sums up every block of 64 logits. In the second, one
program takes one row, and reads only those blocks again that the sums cannot settle.
"""
