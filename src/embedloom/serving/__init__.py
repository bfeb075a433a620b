"""Using a trained ranking model: exporting it, and scoring files or rows in memory.

Nothing here imports the trainer. This file imports nothing, so that `Predictor` loads only what it
needs.
"""
