"""TorchEasyRec's tree files. docs/retrieval.md says what they hold."""

from embedloom.retrieval.torcheasyrec.reading import read_tree
from embedloom.retrieval.torcheasyrec.writing import FEATURES, write_tree

__all__ = ["FEATURES", "read_tree", "write_tree"]
