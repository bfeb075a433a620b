"""File formats. Each reader turns a file into chunks of cells, and knows nothing of schemas."""

from embedloom.data.formats.detect import open_reader
from embedloom.data.formats.reader import Decode, Hints, Reader

__all__ = ["Decode", "Hints", "Reader", "open_reader"]
