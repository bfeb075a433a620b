"""The HTTP server: what `embedloom serve` does. It needs the `serve` extra."""

from embedloom.serving.server.service import Settings
from embedloom.serving.server.workers import serve

__all__ = ["Settings", "serve"]
