"""Using a trained click model: exporting it, and scoring rows with it."""

from embedloom.ranking.serving.exporting import export, export_table
from embedloom.ranking.serving.files import evaluate, predict
from embedloom.ranking.serving.predictor import Predictor

evaluate_export = evaluate
"""Its name from when it took only exports."""

__all__ = ["Predictor", "evaluate", "evaluate_export", "export", "export_table", "predict"]
