"""A tree that follows Globo's news clicks hour by hour, beside popularity and counting.

    python -m benchmarks.news [--validate] [--hours N] [--every N] [--set KEY=VALUE]

The model is fitted in one epoch, and follows six hours before it is measured. Each click of hours
288 to 383 is then predicted from the earlier hours and the user's own earlier clicks. Choose
settings with --validate, which takes hours 264 to 287. The data is in EMBEDLOOM_TEST_DATA.
"""

import argparse
import functools
import logging
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.data_sets import data_folder
from embedloom import retrieval
from embedloom.retrieval.following import follow

HOUR, TOP, SEEN = 3_600_000, 10, 200


def counted(last_hour, histories):
    """The last hour's most clicked items, and that plus what followed the user's last one there."""
    popular = Counter(item for _, item in last_hour)
    after = defaultdict(Counter)
    for before, item in last_hour:
        after[before][item] += 1
    shares = {item: count / len(last_hour) for item, count in popular.most_common(TOP + SEEN)}

    @functools.cache
    def ranked(before):
        scores, total = Counter(shares), after[before].total() + 10
        scores.update({item: count / total for item, count in after[before].items()})
        return [item for item, _ in scores.most_common()]

    for history in histories:
        lists, seen = (shares, ranked(history[-1]) if history else shares), set(history)
        yield [list(islice((item for item in own if item not in seen), TOP)) for own in lists]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--hours", type=int, help="measure only the first N hours")
    parser.add_argument("--every", type=int, default=1, help="score one click in N")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    first, last = (264, 288) if options.validate else (288, 384)
    last = min(last, first + (options.hours or last))

    clicks = pq.read_table(data_folder() / "globo/clicks.parquet")
    users, items, times = (column.to_numpy() for column in clicks.columns)
    starts = times.searchsorted(times[0] + HOUR * np.arange(last + 1))
    by_user = np.argsort(users, kind="stable")
    places, firsts = np.argsort(by_user), users[by_user].searchsorted(users)
    previous = np.where(places > firsts, items[by_user[places - 1]], -1)

    def earlier(row):
        return by_user[max(firsts[row], places[row] - SEEN) : places[row]]

    hits, scored, seconds = Counter(), 0, 0.0
    with tempfile.TemporaryDirectory() as folder:
        run, stream = Path(folder, "run"), Path(folder, "stream")
        stream.mkdir()
        before = clicks[: starts[first - 6]]
        retrieval.fit(
            before, run, overrides=["data.holdout=0", "train.epochs=1", *options.settings]
        )
        for hour in range(first - 6, last):
            if hour >= first:
                rows = range(starts[hour], starts[hour + 1], options.every)
                pasts = [earlier(row) for row in rows]
                histories = [items[past].tolist() for past in pasts]
                found = retrieval.Retriever(run).retrieve_batch(
                    histories,
                    top=TOP,
                    exclude_seen=True,
                    times=[times[past].tolist() for past in pasts],
                    now=times[rows],
                )
                last_hour = slice(starts[hour - 1], starts[hour])
                pairs = zip(previous[last_hour].tolist(), items[last_hour].tolist(), strict=True)
                baselines = counted(list(pairs), histories)
                for item, own, (popular, followed) in zip(
                    items[rows].tolist(), found, baselines, strict=True
                ):
                    lists = {"tree": own.ids, "popularity": popular, "counting": followed}
                    hits.update(name for name, top in lists.items() if item in top)
                scored += len(rows)
                print(f"hour {hour}: {hits['tree'] / scored:.4f} so far", file=sys.stderr)
            pq.write_table(clicks[starts[hour] : starts[hour + 1]], stream / f"{hour}.parquet")
            started = time.process_time()
            follow(run, stream, history=before, overrides=["follow.idle_seconds=0.2"])
            seconds += time.process_time() - started
    print(f"hit rate at {TOP} over {scored:,} clicks of hours {first} to {last - 1}")
    for name, count in hits.items():
        print(f"  {name:12}{count / scored:8.4f}")
    print(f"an hour's update took {seconds / (last - first + 6):.1f} CPU seconds")


if __name__ == "__main__":
    main()
