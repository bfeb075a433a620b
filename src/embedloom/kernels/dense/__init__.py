"""Numba kernels for the layers above the tables, in float32.

Unlike the tables' kernels they use fused multiply-add. Their results depend on no thread count.
"""
