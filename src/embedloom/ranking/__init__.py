"""Click models, and runs that train and evaluate them."""

from embedloom.ranking.config import RankingConfig
from embedloom.ranking.dcn import DCNv2
from embedloom.ranking.dlrm import DLRM
from embedloom.ranking.features import Features
from embedloom.ranking.runs import train
from embedloom.ranking.serving import evaluate

__all__ = ["DLRM", "DCNv2", "Features", "RankingConfig", "evaluate", "train"]
