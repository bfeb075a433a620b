"""mxRec's precision dumps, as a run on Ascend hardware leaves them."""

from embedloom.compare.ascend.comparing import compare_dumps
from embedloom.interop.ascend import is_dump

__all__ = ["compare_dumps", "is_dump"]
