"""`Predictor`'s time for one row, and for one user against 500 items, beside an earlier release's.

    git archive REV | tar --extract --directory build/earlier
    python -m benchmarks.predictor build/earlier [--folder DIR]     # needs EMBEDLOOM_TEST_DATA

The earlier release trains and exports, and both score that export, in turns, on one thread. Each
gets a request in several forms, made from the same Python values, and its quickest one counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

ITEMS = 500
CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def criteo_rows(count: int) -> list[dict]:
    rows = pa.csv.open_csv(
        Path(os.environ["EMBEDLOOM_TEST_DATA"], "criteo/test.tsv.gz"),
        pa.csv.ReadOptions(column_names=CRITEO),
        pa.csv.ParseOptions(delimiter="\t"),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(CRITEO[14:], pa.string())),
    )
    return pa.table(rows.read_next_batch()).drop_columns("label")[:count].to_pylist()


def shop_requests(count: int) -> list[tuple[dict, dict]]:
    """Each is a user with a full history, and the columns of the items."""
    rows = pq.read_table(Path(os.environ["EMBEDLOOM_TEST_DATA"], "shop/test.parquet"))
    rows = rows.drop_columns("purchase")
    items = rows.select([name for name in rows.column_names if name in SHOP_ITEM_COLUMNS])
    users = rows.drop_columns(items.column_names).to_pylist()
    users = sorted(users[::20], key=lambda user: -len(user["history"] or ()))[:count]
    return [(user, items[n * ITEMS :][:ITEMS].to_pydict()) for n, user in enumerate(users)]


SHOP_ITEM_COLUMNS = "item_id", "price"


def as_lists(user: dict, items: dict) -> dict:
    return {name: [value] * ITEMS for name, value in user.items()} | items


def as_arrow(user: dict, items: dict) -> pa.Table:
    return pa.table({name: pa.repeat(value, ITEMS) for name, value in user.items()} | items)


def measure(folder: Path) -> None:
    """Answer each line of input with the microseconds of CPU time that each case takes."""
    import torch

    import embedloom as el

    torch.set_num_threads(1)
    criteo, shop = (el.Predictor(folder / name).predict for name in ("criteo", "shop"))
    rows, requests = criteo_rows(200), shop_requests(10)
    forms = [as_lists, as_arrow]
    if el.__file__.startswith(str(Path(__file__).parents[1] / "src")):
        forms = [lambda user, items: user | items]
    singles = [user | {name: own[0] for name, own in items.items()} for user, items in requests]
    cases = {
        "Criteo, one row": [lambda: [criteo(row) for row in rows]],
        "Shop, one row": [lambda: [shop(row) for row in singles * 10]],
        f"Shop, one user and {ITEMS} items": [
            lambda form=form: [shop(form(*request)) for request in requests] for form in forms
        ],
    }
    for _ in sys.stdin:
        results = {}
        for name, ways in cases.items():
            for way in ways:
                start, scores = time.process_time(), way()
                micros = 1e6 * (time.process_time() - start) / len(scores)
                found = micros, np.concatenate(scores).tolist()
                results[name] = min(found, results.get(name, found))
        print(json.dumps(results), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--folder", type=Path, help="keeps the exports for the next time")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.folder)
    data, trees = (
        Path(os.environ["EMBEDLOOM_TEST_DATA"]),
        [arguments.earlier, Path(__file__).parents[1]],
    )
    old, new = (os.environ | {"PYTHONPATH": str(tree.resolve() / "src")} for tree in trees)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        for name, file, label in (
            ("criteo", "train.tsv.gz", []),
            ("shop", "train.parquet", ["--set=data.label=purchase"]),
        ):
            run, limits = (
                Path(scratch, f"{name}-run"),
                ["--set=train.steps=100", "--set=eval.batches=1"],
            )
            for line in [
                ["train", "--train", data / name / file, "--out", run, *label, *limits],
                ["export", run, "--out", folder / name],
            ]:
                if not (folder / name).exists():
                    subprocess.run([sys.executable, "-m", "embedloom", *line], env=old, check=True)
        line = [sys.executable, "-P", __file__, ".", "--measure", "--folder", folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with (
            subprocess.Popen(line, env=old, **pipes) as a,
            subprocess.Popen(line, env=new, **pipes) as b,
        ):

            def turn(process: subprocess.Popen) -> dict:
                process.stdin.write("\n")
                return json.loads(process.stdout.readline())

            rounds = [(turn(a), turn(b)) for _ in range(arguments.rounds + 1)][1:]
    for name in rounds[0][0]:
        before, now = (statistics.median(own[side][name][0] for own in rounds) for side in (0, 1))
        error = np.abs(np.subtract(*(side[name][1] for side in rounds[0]))).max()
        print(
            f"{name:30}{before:7.0f} µs before, {now:6.0f} now: {before / now:.1f} times as fast. "
            f"Scores differ by {error:.0e}"
        )


if __name__ == "__main__":
    main()
