"""KuaiRand's last four days replayed as a stream: AUC when frozen, and updated daily or hourly.

    python -m benchmarks.replay [--seeds 3] [--validation] [--set KEY=VALUE]

A model is trained on the days before, and published. Each period's events are then scored from the
store, and only after that written to the folder that `train --follow` reads. `--validation` replays
the end of the training days instead, and is the one to choose settings on.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import embedloom as el
from benchmarks.data_sets import data_folder

LABELS = ["is_click", "long_view", "is_like"]
HOUR = 3_600_000
PERIODS = {"frozen": None, "daily": 24 * HOUR, "hourly": HOUR}
COMMAND = [sys.executable, "-m", "embedloom", "train"]


def published_events(run: Path) -> int:
    """The events that the store's current version has learned."""
    lines = (run / "metrics.jsonl").read_text().rpartition("\n")[0].splitlines()
    return max((r["events"] for r in map(json.loads, lines) if r["kind"] == "publish"), default=0)


def replay(home: Path, events: pd.DataFrame, period: int | None) -> list[float]:
    """Return each label's AUC over all the events, with an update after each period."""
    run, store, folder = home / "run", home / "store", home / "events"

    def score(rows: pd.DataFrame) -> np.ndarray:
        scores = el.Predictor(store).predict(rows.drop(columns=LABELS))
        return np.stack(list(scores.values()), axis=1)

    if period is None:
        return list(map(roc_auc_score, events[LABELS].to_numpy(int).T, score(events).T))
    folder.mkdir()
    line = ["--follow", "--resume", "--train", folder, "--out", run, "--publish", store]
    line += ["--set", "follow.publish_seconds=0.1"]
    scores, sent = [], 0
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([*COMMAND, *line], stderr=log) as trainer,
    ):
        try:
            for number, rows in events.groupby((events.time_ms - events.time_ms.min()) // period):
                while published_events(run) < sent:
                    if trainer.poll() is not None:
                        sys.exit((home / "log").read_text())
                    time.sleep(0.05)
                scores.append(score(rows))
                rows.to_parquet(folder / ".next", index=False)
                (folder / ".next").rename(folder / f"{number}.parquet")
                sent += len(rows)
        finally:
            trainer.kill()
    return list(map(roc_auc_score, events[LABELS].to_numpy(int).T, np.concatenate(scores).T))


def measure(seed: int, validation: bool, settings: Sequence[str]) -> dict[str, list[float]]:
    data = data_folder() / "kuairand"
    history, events = (pd.read_parquet(data / f"{name}.parquet") for name in ("train", "test"))
    if validation:
        is_late = history.time_ms > history.time_ms.max() - 4 * 24 * HOUR
        history, events = history[~is_late], history[is_late]
    events = events.sort_values("time_ms", kind="stable")
    with tempfile.TemporaryDirectory() as name:
        (first := Path(name, "first")).mkdir()
        history.to_parquet(Path(name, "history.parquet"), index=False)
        line = ["--train", Path(name, "history.parquet"), "--out", first / "run"]
        line += ["--users", data / "users.parquet", "--items", data / "videos.parquet"]
        for setting in (
            f"data.label={','.join(LABELS)}",
            f"seed={seed}",
            "report.page=false",
            *settings,
        ):
            line += ["--set", setting]
        done = subprocess.run([*COMMAND, *line, "--publish", first / "store"], capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        return {
            how: replay(shutil.copytree(first, Path(name, how)), events, period)
            for how, period in PERIODS.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    results = [measure(seed, options.validation, options.settings) for seed in range(options.seeds)]
    print(f"| AUC, median of {options.seeds} | {' | '.join(LABELS)} |\n|---|---|---|---|")
    for how in PERIODS:
        medians = map(statistics.median, zip(*(own[how] for own in results), strict=True))
        print(f"| {how} | {' | '.join(f'{value:.4f}' for value in medians)} |")


if __name__ == "__main__":
    main()
