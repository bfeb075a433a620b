"""`Ranker`: training and using a ranking model from Python, in the manner of scikit-learn."""

import html
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from embedloom import ranking
from embedloom.checkpoint.export import RowType
from embedloom.checkpoint.history import fetched_run
from embedloom.data import Data, Dataset, Schema
from embedloom.data.names import listing
from embedloom.errors import InputError
from embedloom.ranking.config import given_keys, toml_value
from embedloom.ranking.importance import permutation_importance, read_sample, score
from embedloom.ranking.report import PAGE_FILE
from embedloom.ranking.trained import TrainedModel, open_trained
from embedloom.serving.export import export
from embedloom.serving.predictor import BATCH_ROWS, Predictor, join_scores
from embedloom.signals import Stopped
from embedloom.storage import PathLike
from embedloom.training.progress import shown
from embedloom.training.settings import Toml

_PARAMETERS = "label", "overrides", "config", "verbose"
_NOT_PICKLED = "path_", "_folder", "_predictor"


class Ranker:
    """Trains a ranking model as `embedloom train` does, and scores rows with it.

    Rows are a path or a list of paths, a pandas or Polars DataFrame, an Arrow table, a dict of
    columns, a list of dicts, or a 2-D NumPy array, whose columns go by position. A ranker can be
    cloned, searched over and pickled like an estimator of scikit-learn.

    Args:
        label: The column to predict, or several. By default it is found by its name.
        overrides: Config keys, as a list of `KEY=VALUE` or as a dict.
        config: A TOML config.
        verbose: Show the decisions about columns and the progress. Warnings are always shown.

    Attributes:
        metrics_: What training measured, as `embedloom train --json` prints it.
        schema_: What each column is to the model.
        path_: The run's folder. Unless `fit` was given `out`, it is removed with the ranker.
    """

    def __init__(
        self,
        label: str | Sequence[str] | None = None,
        overrides: Sequence[str] | Mapping[str, Any] | None = None,
        *,
        config: PathLike | None = None,
        verbose: bool = True,
    ) -> None:
        self.label, self.overrides, self.config, self.verbose = label, overrides, config, verbose

    def fit(
        self,
        train: Data,
        eval: Any = None,
        users: Data | None = None,
        items: Data | None = None,
        *,
        out: PathLike | None = None,
    ) -> Self:
        """Train a new model. If that fails, the ranker keeps the one that it had.

        Args:
            train: The labelled rows.
            eval: Rows to measure on. With None, the latest rows of `train` are held out. An array,
                a Series or a DataFrame of labels alone is the `y` of `fit(X, y)`.
            users: A table with a row for each user, which is joined by key.
            items: The same for items.
            out: A new folder to keep the run in, for the commands to use.

        Returns:
            The ranker.

        Raises:
            InputError: On bad input, or if training diverged.
        """
        label, train = self.label, _as_data(train)
        if _is_y(eval, train, label):
            labels = _label_columns(eval, label)
            label, train, eval = label or list(labels), _with_labels(train, labels), None
        folder = tempfile.TemporaryDirectory(prefix="embedloom-") if out is None else None
        path = Path(folder.name, "run") if folder else Path(str(out))
        try:
            with shown(self.verbose):
                metrics = ranking.train(
                    train,
                    _as_data(eval),
                    path,
                    users=users,
                    items=items,
                    config_file=None if self.config is None else Path(self.config),
                    overrides=self._overrides() + _label_override(label),
                )
        except Stopped as stopped:
            # A search goes on after an ordinary exception, and Ctrl-C must end it.
            if stopped.status == 128 + signal.SIGINT:  # A background job would ignore the signal.
                raise KeyboardInterrupt from None
            signal.raise_signal(stopped.status - 128)
            raise
        self._adopt(fetched_run(path), folder)
        given = given_keys(Toml.read(Path(self.config)) if self.config else None, self._overrides())
        self._kept_keys = {key: given[key] for key in ("model.name", "device") if key in given}
        self.metrics_ = metrics
        return self

    @classmethod
    def load(cls, path: PathLike, *, model: str | None = None) -> Self:
        """Open a trained model.

        Args:
            path: An export, a store, a run or one of its checkpoints.
            model: Your own class as `package.module:Class`, if the model is one.

        Raises:
            InputError: If `path` holds no ranking model, or is damaged.
        """
        ranker = cls(overrides=[f"model.name={model}"] if model else None)
        ranker._adopt(fetched_run(path), None)
        ranker._kept_keys = {"model.name": model} if model else {}
        ranker.label = list(ranker.schema_.labels)
        return ranker

    def predict(
        self, rows: Any, *, users: Data | None = None, items: Data | None = None
    ) -> np.ndarray | dict[str, np.ndarray]:
        """Score rows, which need no label. In a dict, a single value stands for every row.

        Args:
            rows: What to score. Of side tables they need only the keys.
            users: A newer table of users, for this call.
            items: The same for items.

        Returns:
            Each row's probability or expected value, as float32. For several labels, a dict of
            such arrays under `score_<label>`.

        Raises:
            InputError: If a column is missing or has a bad value.
        """
        rows = self._as_data(rows)
        if isinstance(rows, str | os.PathLike | Sequence):
            return self._predict_files(rows, self._open(users, items))
        if users is not None or items is not None:
            return self._new_predictor(users, items).predict(rows)
        if getattr(self, "_predictor", None) is None:
            self._predictor: Predictor | None = self._new_predictor(None, None)
        assert self._predictor is not None
        return self._predictor.predict(rows)

    def evaluate(
        self, rows: Data, *, users: Data | None = None, items: Data | None = None
    ) -> dict[str, Any]:
        """Measure the model on labelled rows.

        Args:
            rows: What to measure on.
            users: A newer table of users, for this call.
            items: The same for items.

        Returns:
            The first label's metrics by name, and under `labels` those of each.

        Raises:
            InputError: On bad input.
        """
        rows = self._as_data(rows, labelled=True)
        return ranking.evaluate(self._path(), rows, overrides=self._use(), users=users, items=items)

    def importance(self, rows: Data, *, max_rows: int = 50_000) -> dict[str, Any]:
        """Measure how far the AUC falls, or the RMSE rises, when each column is shuffled.

        Args:
            rows: Labelled rows that the model was not trained on.
            max_rows: Of more rows, a sample of this size is taken. It is scored once per column.

        Returns:
            The loss by column, the largest first. For several labels, such a dict for each.

        Raises:
            InputError: On bad input, or if the rows do not define a metric.
        """
        trained, rows = self._open(), self._as_data(rows, labelled=True)
        data = Dataset(rows, trained.schema, trained.config.data, sides=trained.sides)
        task = trained.new_task()
        with trained.load(task) as replica:
            if (sample := read_sample(data, max_rows, replica)) is None:
                raise InputError("there are no rows to measure importance on")
            found = permutation_importance(task, replica, trained.schema, sample)
        if not any(found.values()):
            raise InputError("importance needs rows whose labels differ")
        return found if len(found) > 1 else found[self.schema_.labels[0]]

    def save(self, path: PathLike, *, dtype: RowType = "fp32") -> None:
        """Write an export, which `Ranker.load`, `Predictor` and the commands open.

        Args:
            path: A new or empty folder.
            dtype: How rows are stored: fp32, fp16 or int8.

        Raises:
            InputError: If `path` is taken.
        """
        export(self._path(), path, dtype=dtype)

    def report(self) -> str:
        """Return the run's page as HTML. A notebook shows it as the value of a fitted ranker.

        Raises:
            InputError: If there is none, as for an export.
        """
        if not (page := self._path() / PAGE_FILE).is_file():
            raise InputError(f"{self.path_} has no {PAGE_FILE}, which only training writes")
        return page.read_text(encoding="utf-8")

    def score(self, rows: Data, y: Any = None) -> float:
        """Return the first label's AUC, or R² for a quantity. Searches maximize this.

        Args:
            rows: What to measure on.
            y: Their label, if it is not among their columns.
        """
        self._path()
        if y is not None:
            labels = self.schema_.labels if _width(y) > 1 else self.schema_.labels[0]
            rows = _with_labels(self._as_data(rows), _label_columns(y, labels))
        value = self.evaluate(rows)["auc" if self._is_binary() else "r2"]
        return float("nan") if value is None else value

    def predict_proba(self, rows: Any) -> np.ndarray:
        """Return [rows, 2]: the probabilities that the first label is 0 and that it is 1.

        Raises:
            InputError: If that label is a quantity, or as `predict` does.
        """
        scores = self.predict(rows)
        if not self._is_binary():
            raise InputError(f"{self.schema_.label} is a quantity, not 0 or 1: use predict")
        first = next(iter(scores.values())) if isinstance(scores, dict) else scores
        return np.stack([1 - first, first], axis=1)

    @property
    def classes_(self) -> np.ndarray:
        """The values that the columns of `predict_proba` stand for."""
        if not self._is_binary():
            raise AttributeError("only a ranker that was fitted to a binary label has classes_")
        label = self.schema_.label_columns[0].label
        if label.positive is not None:
            return np.array([label.negative, label.positive], object)
        return np.array([-1 if label.signed else 0, 1])

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name. `deep` is for scikit-learn."""
        return {name: getattr(self, name) for name in _PARAMETERS}

    def set_params(self, **params: Any) -> Self:
        """Set the constructor's arguments. Any other name is a config key, to add to `overrides`.

        A key is spelled `tables.dim` or `tables__dim`, and `fit` checks it.
        """
        for name in params.keys() & _PARAMETERS:
            setattr(self, name, params.pop(name))
        if params:
            keys = {n if "." in n else n.replace("__", "."): v for n, v in params.items()}
            self.overrides = self._overrides() + [_override(*pair) for pair in keys.items()]
        return self

    def __repr__(self) -> str:
        defaults = Ranker().get_params()
        given = (f"{k}={v!r}" for k, v in self.get_params().items() if v is not defaults[k])
        return f"{type(self).__name__}({', '.join(given)})"

    def _repr_html_(self) -> str | None:
        if not hasattr(self, "path_") or not (self.path_ / PAGE_FILE).is_file():
            return None
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.report())}"></iframe>'

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        # Only the data says whether the label is binary.
        binary, fitted = self._is_binary(), hasattr(self, "schema_")
        return utils.Tags(
            estimator_type=("classifier" if binary else "regressor") if fitted else None,
            target_tags=utils.TargetTags(required=False),
            classifier_tags=utils.ClassifierTags(multi_class=False) if binary else None,
            regressor_tags=utils.RegressorTags() if fitted and not binary else None,
            input_tags=utils.InputTags(allow_nan=True, categorical=True, string=True),
        )

    def __getstate__(self) -> dict[str, Any]:
        """The folder may be gone when the pickle is read, so it holds an export's files."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        if hasattr(self, "path_"):
            with tempfile.TemporaryDirectory(prefix="embedloom-") as folder:
                self.save(saved := Path(folder, "export"))
                files = [*saved.iterdir(), *self.path_.glob(PAGE_FILE)]
                state["files"] = {file.name: file.read_bytes() for file in files}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = state.pop("files", None)
        vars(self).update(state)
        if files:
            folder = tempfile.TemporaryDirectory(prefix="embedloom-")
            for name, data in files.items():
                Path(folder.name, name).write_bytes(data)
            self._adopt(Path(folder.name), folder)

    def _adopt(self, path: Path, folder: tempfile.TemporaryDirectory[str] | None) -> None:
        self.schema_: Schema = open_trained(path).schema
        self.path_, self._folder, self._predictor = path.absolute(), folder, None

    def _path(self) -> Path:
        if not hasattr(self, "path_"):
            raise InputError("this Ranker has no model yet: call fit, or use Ranker.load")
        return self.path_

    def _as_data(self, rows: Any, labelled: bool = False) -> Any:
        """An array's columns are those that the model was trained on, in their order."""
        self._path()
        if not isinstance(rows, np.ndarray):
            return _as_data(rows)
        schema = self.schema_
        joined = {name for join in schema.joins for name in join.columns if name != join.key.name}
        absent = joined.union(() if labelled else schema.labels)
        return _as_data(rows, [own.name for own in schema.columns if own.name not in absent])

    def _is_binary(self) -> bool:
        return hasattr(self, "schema_") and self.schema_.label_columns[0].label.kind == "binary"

    def _overrides(self) -> list[str]:
        if isinstance(self.overrides, Mapping):
            return [_override(*pair) for pair in self.overrides.items()]
        return [self.overrides] if isinstance(self.overrides, str) else list(self.overrides or ())

    def _use(self) -> list[str]:
        """The settings that a trained model takes only from its caller."""
        return [_override(*pair) for pair in self._kept_keys.items()]

    def _open(self, users: Data | None = None, items: Data | None = None) -> TrainedModel:
        return open_trained(self._path(), self._use(), users=users, items=items)

    def _new_predictor(self, users: Data | None, items: Data | None) -> Predictor:
        path, keys = self._path(), self._kept_keys
        device = keys.get("device", "cpu")
        return Predictor(
            path, model=keys.get("model.name"), device=device, users=users, items=items
        )

    def _predict_files(self, paths: Data, trained: TrainedModel) -> Any:
        # Scores are joined to their rows by position, so no row may be skipped.
        config = trained.config.data.model_copy(update={"skip_bad_rows": False})
        data = Dataset(paths, trained.schema, config, labels=False, sides=trained.sides)
        task = trained.new_task()
        with trained.load(task) as replica, data.batches(BATCH_ROWS) as batches:
            scored = (score(task, replica, batch) for batch in batches)
            parts = [dict(zip(task.score_names, part, strict=True)) for part in scored]
        scores = join_scores(task.score_names, parts)
        return scores if len(scores) > 1 else scores["score"]


def _override(key: str, value: Any) -> str:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return f"{key}={toml_value(os.fspath(value) if isinstance(value, os.PathLike) else value)}"


def _label_override(label: str | Sequence[str] | None) -> list[str]:
    if label is None:
        return []
    return [_override("data.label", label if isinstance(label, str) else list(label))]


def _as_data(rows: Any, names: Sequence[str] | None = None) -> Any:
    """A list of dicts or an array as a dict of columns. Other rows stay as they are."""
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        return {key: [row.get(key) for row in rows] for key in keys}
    if not isinstance(rows, np.ndarray):
        return rows
    if rows.dtype.names:
        return {name: rows[name] for name in rows.dtype.names}
    if rows.ndim != 2:
        raise InputError(f"an array of rows has two dimensions, not {rows.ndim}")
    names = names or [f"x{place}" for place in range(rows.shape[1])]
    if len(names) != rows.shape[1]:
        raise InputError(f"the array has {rows.shape[1]} column(s), but must hold {listing(names)}")
    return dict(zip(names, np.asarray(rows).T, strict=True))


def _columns(rows: Any) -> dict[str, Any] | None:
    """The columns by name, if it is a table in memory."""
    if hasattr(rows, "items"):
        return {str(name): values for name, values in rows.items()}
    if not hasattr(rows, "__arrow_c_stream__"):
        return None
    table = pa.table(rows)
    return dict(zip(table.column_names, table.columns, strict=True))


def _width(y: Any) -> int:
    shape: Sequence[int] = getattr(y, "shape", ())
    return shape[1] if len(shape) > 1 else 1


def _is_y(value: Any, rows: Any, label: str | Sequence[str] | None) -> bool:
    """Whether it is scikit-learn's `y`, and not rows to evaluate on, which have inputs too."""
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], str | os.PathLike | Mapping)
    if isinstance(value, np.ndarray):
        return not value.dtype.names
    dimensions = len(getattr(value, "shape", ()))
    if dimensions != 2:
        return dimensions == 1 or isinstance(value, pa.Array | pa.ChunkedArray)
    names = set(_columns(value) or ())
    if len(names) == 1 or (not isinstance(label, str) and names == set(label or ())):
        return True
    in_memory = isinstance(rows, Mapping) or hasattr(rows, "shape")
    return in_memory and names.isdisjoint(_columns(rows) or ())


def _label_columns(y: Any, label: str | Sequence[str] | None) -> dict[str, np.ndarray]:
    """The columns of `y`, under the names of the labels if those are known."""
    if len(getattr(y, "shape", ())) != 2:
        own = {str(getattr(y, "name", None) or "label"): y}
    elif (named := _columns(y)) is not None:
        own = named
    else:
        own = {f"label{place or ''}": column for place, column in enumerate(np.asarray(y).T)}
    names = [label] if isinstance(label, str) else list(label or own)
    if len(names) != len(own):
        raise InputError(f"y has {len(own)} column(s), but must hold {listing(names)}")
    columns = [own[name] for name in names] if own.keys() == set(names) else own.values()
    return {name: np.asarray(column) for name, column in zip(names, columns, strict=True)}


def _with_labels(rows: Any, labels: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The rows' columns, with the labels put among them by position."""
    if (columns := _columns(rows)) is None:
        raise InputError(f"y goes with a DataFrame, a table or an array, not {type(rows).__name__}")
    return {**columns, **labels}
