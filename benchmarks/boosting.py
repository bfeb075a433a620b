"""CatBoost and LightGBM as peers: `pip install catboost lightgbm pandas scikit-learn`.

They get what a careful user would give them: every id as a category, and for each history how often
the candidate is in it and how long it is.
"""

import re
import time

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from benchmarks.data_sets import DataSet

PEERS = "catboost", "lightgbm"

_TREES = 300
_CODES = re.compile(r".*_id|onehot_feat\d+|tab|music_type")
_TIMES = ["timestamp", "time_ms"]
_CANDIDATES = {"history": "item_id", "watch_seq": "video_id", "long_watch_seq": "video_id"}


def measure(peer: str, data: DataSet, label: str) -> tuple[float, float]:
    """Fit one label on one thread. Returns the test metric, and the CPU seconds of the fit."""
    train, test = data.frames()
    features = _features(pd.concat([train, test], ignore_index=True), data)
    categories = list(features.select_dtypes("category"))
    binary, options = data.metric == "auc", {}
    if peer == "catboost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        features[categories] = features[categories].apply(lambda column: column.cat.codes)
        model = (CatBoostClassifier if binary else CatBoostRegressor)(
            _TREES, thread_count=1, verbose=False, allow_writing_files=False
        )
        options = {"cat_features": categories}
    else:
        from lightgbm import LGBMClassifier, LGBMRegressor

        model = (LGBMClassifier if binary else LGBMRegressor)(n_jobs=1, verbose=-1)
    started = time.process_time()
    model.fit(features[: len(train)], train[label], **options)
    seconds, rows = time.process_time() - started, features[len(train) :]
    if binary:
        return roc_auc_score(test[label], model.predict_proba(rows)[:, 1]), seconds
    return root_mean_squared_error(test[label], model.predict(rows)), seconds


def _features(rows: pd.DataFrame, data: DataSet) -> pd.DataFrame:
    features = rows.drop(columns=[*data.labels, *_TIMES, *_CANDIDATES], errors="ignore")
    all_ids = data.train.parent.name == "frappe"
    for name, column in features.items():
        if all_ids or _CODES.fullmatch(name) or not pd.api.types.is_numeric_dtype(column):
            features[name] = pd.Categorical(pd.factorize(column, use_na_sentinel=False)[0])
    for name in _CANDIDATES.keys() & set(rows):
        histories = [own if isinstance(own, np.ndarray) else np.empty(0) for own in rows[name]]
        pairs = zip(histories, rows[_CANDIDATES[name]], strict=True)
        features[f"{name}_matches"] = [int((history == item).sum()) for history, item in pairs]
        features[f"{name}_length"] = list(map(len, histories))
    return features[sorted(features)]
