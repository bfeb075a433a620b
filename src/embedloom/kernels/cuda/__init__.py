"""Triton kernels. Their callers check every size and index first: a kernel checks nothing.

A kernel that serves several tables has the table as its grid's second axis. Loops whose length is
not a constant are `while` loops, which Triton's interpreter runs with every version of NumPy.
"""
