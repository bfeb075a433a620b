"""Record two training runs, and find where they first disagree."""

import importlib
from typing import TYPE_CHECKING, Any

# Loaded on first use, so that a config can be checked without importing torch.
_HOMES = {
    "RECORDING": "recording",
    "assert_same": "api",
    "compare": "api",
    "parse_steps": "steps",
    "record": "recording",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from embedloom.compare.api import assert_same as assert_same
    from embedloom.compare.api import compare as compare
    from embedloom.compare.recording import RECORDING as RECORDING
    from embedloom.compare.recording import record as record
    from embedloom.compare.steps import parse_steps as parse_steps
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
