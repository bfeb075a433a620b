"""Ranking models, one per file, and their parts: features, layers, heads and metrics.

Nothing is imported here, so that a config can be checked without loading torch.
"""
