"""Embedloom."""
