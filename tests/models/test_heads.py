"""The trainer takes any number of heads, of kinds that it does not know."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from embedloom.data import Batch, Column, Schema
from embedloom.errors import InputError
from embedloom.models.heads import BinaryHead
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import RankingTask
from embedloom.training.optimizers import Optimizers
from embedloom.training.settings import load_config
from embedloom.training.step import open_step

KINDS = {"spend": "label", "click": "label", "item": "id"}
SCHEMA = Schema(columns=tuple(Column(name=name, kind=kind) for name, kind in KINDS.items()))


class SquaredErrors(list):
    merge = list.extend

    def compute(self):
        return {"rmse": float(np.sqrt(np.mean(self)))}


class RegressionHead:
    label, objective, higher_is_better = "spend", "rmse", False
    new_metrics = SquaredErrors

    def loss(self, output, batch):
        return (output - batch.label(self.label)).square().sum()

    def predict(self, output):
        return output.numpy()

    def update_metrics(self, metrics, output, batch):
        metrics += (output - batch.label(self.label)).square().tolist()


def rows(count):
    item = torch.randint(6, (count, 1))
    labels = torch.cat([item * 0.5, torch.bernoulli(0.1 + 0.8 * (item < 3))], dim=1)
    return Batch(torch.empty(count, 0), item, labels=labels, names=SCHEMA.batch_names)


@pytest.mark.parametrize(
    "settings", [["model.name=dlrm", "deterministic=true"], ["model.name=dcn"]]
)
def test_two_heads_each_learn_measure_and_predict_their_own_label(settings):
    small = ["model.top=[16]", "dense.lr=0.05", "sparse.lr=0.2", "train.slices=2"]
    config = load_config(RankingConfig, [], [*small, *settings])
    task = RankingTask(SCHEMA, config, heads=[RegressionHead(), BinaryHead("click")])
    assert (task.objective, task.higher_is_better) == ("rmse", False)
    test, metrics = rows(500), task.new_metrics()
    with open_step(task, config) as step:
        optimizers = Optimizers(task.model, config)
        for number in range(150):
            step.backward(rows(64), number)
            optimizers.step(number)
        task.model.eval()
        step.replica.infer(lambda model, part: task.eval_step(model, part, metrics), test)
        with torch.no_grad():
            scores = task.predict(task.model, test)

    spend, click = test.labels.numpy().T
    rmse = np.sqrt(np.mean((scores["score_spend"] - spend) ** 2))
    auc = roc_auc_score(click, scores["score_click"].round(5))
    assert rmse < 0.1
    assert auc > 0.85
    merged = task.new_metrics()
    merged.merge(metrics)
    found = merged.compute()
    assert found["rmse"] == found["labels"]["spend"]["rmse"] == pytest.approx(rmse, abs=1e-5)
    assert found["labels"]["click"]["auc"] == pytest.approx(auc, abs=0.01)


def test_a_model_must_give_an_output_for_each_head():
    task = RankingTask(SCHEMA, RankingConfig())
    with pytest.raises(InputError, match=r"one logit per row and label, but gave \[4\] for 4"):
        task.loss(lambda batch: torch.zeros(len(batch)), rows(4))
