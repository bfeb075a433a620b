"""A comparison for people: as text, and as one self-contained page."""

from embedloom.compare.report.page import as_html
from embedloom.compare.report.text import as_text

__all__ = ["as_html", "as_text"]
