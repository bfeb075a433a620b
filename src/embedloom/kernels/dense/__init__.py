"""Numba kernels for the layers above the tables, in float32.

Unlike the tables' kernels they use fused multiply-add. Results do not vary with the thread count.
"""
