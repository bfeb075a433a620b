"""A run's page: one HTML file that shows how its model does, and why."""

import functools
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jinja2
import numpy as np

from embedloom import __version__, storage
from embedloom.data import Schema
from embedloom.data.id_texts import IdTexts
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY
from embedloom.pages import line_chart, load_template
from embedloom.ranking.config import RankingConfig
from embedloom.ranking.report.findings import Findings, Measured, examine
from embedloom.ranking.task import RankingTask
from embedloom.signals import Stopped
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import config_values, flatten

log = logging.getLogger(__name__)

PAGE_FILE = "report.html"

_MOST_POINTS = 200
_SECONDS_BETWEEN_PAGES = 600
_TITLES = {
    "auc": "AUC",
    "logloss": "Log loss",
    "normalized_entropy": "Normalized entropy",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "gini": "Gini",
    "calibration": "Predicted / actual",
}


def write_page(
    folder: RunFolder,
    task: RankingTask,
    config: RankingConfig,
    schema: Schema,
    measured: Measured | None = None,
) -> None:
    """Write the run's page. All ranks call this. A failure is only logged, to let training end.

    Args:
        folder: The run.
        task: Its model.
        config: Its settings.
        schema: Its columns.
        measured: The model with its rows. Without it, the page has only the curves.
    """
    path = folder.path / PAGE_FILE
    try:
        findings = measured and examine(task, measured)
        if world().rank:
            return
        page = _template().render(
            name=folder.path.resolve().name,
            schema=schema,
            heads=task.heads,
            settings=flatten(config_values(config)),
            evaluation=measured and measured.evaluation,
            findings=findings,
            ids=_shown_ids(folder.path, findings),
            **_curves(folder.metrics, task),
        )
        storage.write_bytes(path, page.encode())
    except InputError as error:
        log.warning("%s was not written: %s", path, error)
    else:
        log.info("Wrote the run's page, %s", PAGE_FILE if folder.is_remote else path)


class StreamPage:
    """The page of a run that follows a stream. It is written now and then, and at the block's end.

    It takes the arguments of `write_page`. The ranks need not agree on the time, since such a page
    calls no collective.
    """

    def __init__(
        self, folder: RunFolder, task: RankingTask, config: RankingConfig, schema: Schema
    ) -> None:
        self._write = functools.partial(write_page, folder, task, config, schema)
        self._wanted, self._due = config.report.page, time.monotonic() + _SECONDS_BETWEEN_PAGES

    def write_if_due(self) -> None:
        """Write the page if it is ten minutes old."""
        if self._wanted and time.monotonic() >= self._due:
            self._write()
            self._due = time.monotonic() + _SECONDS_BETWEEN_PAGES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._wanted and kind in (None, Stopped):
            self._write()


def _shown_ids(run: Path, findings: Findings | None) -> dict[int, str]:
    labels = findings.labels if findings else []
    keys = [value.key for own in labels for values in own.values.values() for value in values]
    texts = IdTexts(run).find(keys).to_pylist() if keys else []
    shown = {key: text or str(key) for key, text in zip(keys, texts, strict=True)}
    return shown | {MISSING_KEY: "(missing)"}


def _curves(metrics: Path, task: RankingTask) -> dict[str, Any]:
    losses: dict[int, float] = {}
    objectives: dict[str, dict[int, float]] = {head.label: {} for head in task.heads}
    for record in _records(metrics):
        if record.get("kind") == "train":
            losses[record["step"]] = record["loss"]
        for head in task.heads if record.get("kind") == "eval" else ():
            value = record.get("labels", {}).get(head.label, record).get(head.objective)
            if value is not None:
                objectives[head.label][record["step"]] = value
    return {
        "losses": _thinned(losses),
        "objectives": {label: _thinned(own) for label, own in objectives.items()},
    }


def _records(metrics: Path) -> Iterator[dict[str, Any]]:
    with storage.explained(f"read {metrics}"), metrics.open("rb") as file:
        for line in file:
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError):
                continue  # Users may add lines of their own.


def _thinned(curve: dict[int, float]) -> dict[int, float]:
    """Average neighbouring points, until a chart has room for them."""
    if len(curve) <= _MOST_POINTS:
        return curve
    runs = np.array_split(np.array(list(curve.items())), _MOST_POINTS)
    return {int(run[-1, 0]): float(run[:, 1].mean()) for run in runs}


def _figure(value: float | None) -> str:
    if value is None:
        return "–"  # noqa: RUF001
    return (
        f"{value:,.0f}"
        if abs(value) >= 1e4
        else f"{value:.4f}"
        if abs(value) < 10
        else f"{value:,.2f}"
    )


@functools.cache
def _template() -> jinja2.Template:
    names = {"chart": line_chart, "titles": _TITLES, "version": __version__}
    return load_template("ranking/report/page.html", {"figure": _figure}, names)
