"""The one mapping from ids (integers, text, missing values) to 64-bit keys."""

from embedloom.keys.convert import to_keys
from embedloom.keys.text import MISSING_KEY

__all__ = ["MISSING_KEY", "to_keys"]
