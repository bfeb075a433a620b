"""The default AUC of each built-in model, on a log with histories and on one with three labels.

    python -m benchmarks.models [--seeds 3] [--models din mmoe] [--data shop]

The data is found through EMBEDLOOM_TEST_DATA. The result is a table of medians, in Markdown.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

from benchmarks.quality import data_folder
from embedloom import ranking

MODELS = ["loom", "din", "shared_bottom", "mmoe", "ple", "dcn", "dlrm"]
LABELS = {"shop": ["purchase"], "kuairand": ["is_click", "long_view", "is_like"]}
SIDES = {"kuairand": {"users": "users.parquet", "items": "videos.parquet"}}


def aucs(data: str, model: str, seed: int) -> list[float]:
    """The test rows choose nothing: the last step is measured, and not the best."""
    folder = data_folder() / data
    sides = {name: folder / file for name, file in SIDES.get(data, {}).items()}
    settings = [f"model.name={model}", f"seed={seed}", f"data.label={','.join(LABELS[data])}"]
    settings += ["report.page=false", "train.keep_best=false"]
    files = folder / "train.parquet", folder / "test.parquet"
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stderr(io.StringIO()):
        result = ranking.train(*files, Path(run), overrides=settings, **sides)
    return [metrics["auc"] for metrics in result["labels"].values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--data", nargs="+", choices=LABELS, default=list(LABELS))
    options = parser.parse_args()

    titles = [f"{data} `{label}`" for data in options.data for label in LABELS[data]]
    print("| Model |", " | ".join(titles), "|\n" + "|---" * (len(titles) + 1) + "|")
    for model in options.models:
        cells = []
        for data in options.data:
            by_seed = [aucs(data, model, seed) for seed in range(options.seeds)]
            cells += [f"{statistics.median(own):.3f}" for own in zip(*by_seed, strict=True)]
        print(f"| `{model}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
