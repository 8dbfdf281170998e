"""The GPU's kernels, in Triton and CUDA C++."""
