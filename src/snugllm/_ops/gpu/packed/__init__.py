"""Products by quantized weights. `linear` chooses between them.

rows          bound by     module       method
a few         memory       fused        unpacks the weights in registers, on their way to mma.sync
                           scaled_sums  or, on Hopper, scales the sums of 4-bit codes and not each weight
one           either       narrow       likewise for GGUF's types of 2 and 3 bits
                           byte_matvec  or holds a small int8 matrix in registers
hundreds      both         warpgroup    unpacks them for Hopper's wgmma
thousands     arithmetic   unpack       writes the matrix out in 16 bits, for cuBLAS
                           eight_bit    or rounds the inputs to 8 bits, if the checkpoint expects that
"""
