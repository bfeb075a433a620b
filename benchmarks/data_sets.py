"""The public data sets that quality is measured on, each cut into training and test rows.

They are found through EMBEDLOOM_TEST_DATA. docs/quality.md says where they come from.
"""

import gzip
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

NAMES = "frappe", "shop", "criteo", "movietweetings", "kuairand", "movielens"

_CRITEO = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]


@dataclass(frozen=True)
class DataSet:
    """Files to train and to test on.

    Attributes:
        sides: Each side table's file and key, by the option that takes it.
    """

    train: Path
    test: Path
    labels: tuple[str, ...] = ("label",)
    sides: dict[str, tuple[Path, str]] = field(default_factory=dict)
    metric: str = "auc"

    def arguments(self) -> list[str]:
        """What `embedloom train` is told: the files and the labels, and nothing else."""
        sides = [word for name, (path, _) in self.sides.items() for word in (name, str(path))]
        return ["--train", str(self.train), *sides, "--set", f"data.label={','.join(self.labels)}"]

    def frames(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The training and the test rows, with the side tables joined."""
        train, test = _read(self.train), _read(self.test)
        for path, key in self.sides.values():
            side = _read(path)
            train, test = (rows.merge(side, how="left", on=key) for rows in (train, test))
        return train, test


def data_folder() -> Path:
    folder = os.environ.get("EMBEDLOOM_TEST_DATA") or sys.exit("Set EMBEDLOOM_TEST_DATA")
    return Path(folder).resolve()


def open_data_set(name: str, scratch: Path) -> DataSet:
    """Return a data set. One that comes as a single log is cut by time, into files in `scratch`."""
    folder = data_folder() / name
    train, test = folder / "train.parquet", folder / "test.parquet"
    if name == "frappe":
        return DataSet(train, test)
    if name == "shop":
        return DataSet(train, test, ("purchase",))
    if name == "criteo":
        return DataSet(folder / "train.tsv.gz", folder / "test.tsv.gz")
    if name == "kuairand":
        sides = {
            "--users": (folder / "users.parquet", "user_id"),
            "--items": (folder / "videos.parquet", "video_id"),
        }
        return DataSet(train, test, ("is_click", "long_view", "is_like"), sides)
    if name == "movietweetings":
        header, *lines = gzip.decompress((folder / "liked.csv.gz").read_bytes()).splitlines(True)
        train, test, cut = scratch / "train.csv", scratch / "test.csv", len(lines) * 8 // 10
        train.write_bytes(b"".join([header, *lines[:cut]]))
        test.write_bytes(b"".join([header, *lines[cut:]]))
        return DataSet(train, test, ("liked",))
    ratings = pq.read_table(data_folder() / "ml-1m/ratings.parquet").sort_by("timestamp")
    train, test, cut = scratch / train.name, scratch / test.name, len(ratings) * 9 // 10
    pq.write_table(ratings[:cut], train)
    pq.write_table(ratings[cut:], test)
    return DataSet(train, test, ("rating",), metric="rmse")


def _read(path: Path) -> pd.DataFrame:
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return (
        pd.read_csv(path) if path.suffix == ".csv" else pd.read_csv(path, sep="\t", names=_CRITEO)
    )
