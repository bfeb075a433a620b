"""Capturing chosen steps of a training loop, and the files that hold them."""

from embedloom.compare.recording.recorder import record

RECORDING = "record"
"""Where a run's folder keeps its recording."""

__all__ = ["RECORDING", "record"]
