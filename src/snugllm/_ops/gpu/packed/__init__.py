"""Products by quantized weights. `linear` chooses between them.

A few rows are bound by memory, so `fused` unpacks the weights in registers, on their way to the tensor cores.
On Hopper, `warpgroup` does the same for hundreds of rows. More are bound by arithmetic, so `unpack` writes
the matrix out in 16 bits for cuBLAS.
"""
