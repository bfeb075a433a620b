"""Using a trained click model: exporting it, and scoring rows with it."""

from embedloom.ranking.serving.exporting import export, export_table
from embedloom.ranking.serving.files import evaluate_export, predict
from embedloom.ranking.serving.predictor import Predictor

__all__ = ["Predictor", "evaluate_export", "export", "export_table", "predict"]
