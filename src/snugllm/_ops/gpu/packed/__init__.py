"""Products by quantized weights.

A few rows are bound by memory, so `fused` unpacks the weights in registers, on their way to the tensor cores.
Many rows are bound by arithmetic, so `unpack` writes the matrix out in 16 bits for cuBLAS. `linear` chooses.
"""
