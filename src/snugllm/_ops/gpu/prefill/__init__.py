"""Attention for chunks of many rows.

Prefill is bound by arithmetic, and every query tile would unpack the same codes again. So `scratch` unpacks
a chunk's context once, to 16 bits, and a flash kernel reads that: `cuda_prefill`, or else `triton_prefill`.
`passes` divides the work so that the scratch memory has one size, however long the context.
On Hopper, plain rows of 16 bits and 64 to 256 dims are read where they lie, and `cuda_unpack` takes over
integer rows of 256 dims.
"""
