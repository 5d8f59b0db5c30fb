"""Kernels in CUDA C++, for what Triton cannot say: warps with roles of their own, clusters, and products in flight."""
