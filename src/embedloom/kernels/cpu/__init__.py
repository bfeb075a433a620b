"""Numba kernels. Their callers check every size and index first: a kernel checks nothing."""
