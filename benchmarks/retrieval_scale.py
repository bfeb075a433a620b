"""Retrieval over many items, and fitting on many events.

    python -m benchmarks.retrieval_scale filters   # how much of the exact top 20 the search finds
    python -m benchmarks.retrieval_scale faiss     # beside FAISS's HNSW; needs faiss-cpu
    python -m benchmarks.retrieval_scale memory    # the peak of `tree fit` on ten times the events

The items are synthetic clumps, the scorer's weights are random, and an inner node is the mean of
its leaves. Our time includes reading each history. FAISS is given the users' vectors.
With --keep FOLDER, the tree and FAISS's index are built once and used again.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.retrieval_speed import export, synthetic_vectors
from embedloom.retrieval import Retriever
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.tdm.clustering import cluster

TOP, USERS = 20, 256


def catalogue(folder, count):
    """A retriever, some histories, the items' vectors by id, and the users' vectors."""
    vectors = synthetic_vectors(count, 64)
    if not (path := folder / f"tree-{count}").exists():
        export(path, RetrievalConfig(), *cluster(vectors, 2, seed=0), vectors)
    retriever = Retriever(path)
    histories = np.random.default_rng(0).integers(count, size=(USERS, 10)).tolist()
    return retriever, histories, vectors, retriever.user_vectors(histories)


def exact_top(vectors, users, histories, allowed):
    items, tops = torch.from_numpy(vectors[allowed]), []
    for part in torch.from_numpy(users).split(32):
        tops += allowed[(part @ items.T).topk(2 * TOP).indices].tolist()
    return [
        [i for i in top if i not in own][:TOP] for top, own in zip(tops, histories, strict=True)
    ]


def timed(search):
    search()
    started = time.perf_counter()
    return search(), USERS / (time.perf_counter() - started)


def show(name, found, rate, exact, histories):
    rows = zip(found, exact, histories, strict=True)
    recall = np.mean([len({*top} & {*own} - {*seen}) for own, top, seen in rows]) / TOP
    print(f"{name:28} recall {recall:.4f} {rate:9,.0f} queries/s", flush=True)


def ours(retriever, histories, **options):
    options |= {"top": TOP, "exclude_seen": True}
    return timed(lambda: [row.ids for row in retriever.retrieve_batch(histories, **options)])


def filters(folder, count):
    retriever, histories, vectors, users = catalogue(folder, count)
    for share in 1, 0.5, 0.05, 0.001:
        allowed = np.flatnonzero(np.random.default_rng(1).random(count) < share)
        found = ours(retriever, histories, allow=allowed if share < 1 else None)
        show(f"{share:.1%} pass", *found, exact_top(vectors, users, histories, allowed), histories)


def faiss(folder, count):
    import faiss

    retriever, histories, vectors, users = catalogue(folder, count)
    exact = exact_top(vectors, users, histories, np.arange(count))
    for beam in 50, 100, 200, 400, 800, 1600:
        show(f"Embedloom, beam {beam}", *ours(retriever, histories, beam=beam), exact, histories)
    if not (path := folder / f"hnsw-{count}").exists():
        index, started = (
            faiss.IndexHNSWFlat(64, 32, faiss.METRIC_INNER_PRODUCT),
            time.process_time(),
        )
        index.add(vectors)
        print(f"HNSW with 32 links took {time.process_time() - started:.0f} CPU seconds to build")
        faiss.write_index(index, str(path))
    index = faiss.read_index(str(path))
    for index.hnsw.efSearch in 32, 64, 128, 256, 512, 1024, 2048:
        found = timed(lambda: index.search(users, TOP + 2)[1].tolist())
        show(f"HNSW, efSearch {index.hnsw.efSearch}", *found, exact, histories)


def memory(folder, _):
    folder = Path(tempfile.mkdtemp(dir=folder))
    random = np.random.default_rng(0)
    for millions in 1, 10:
        log = folder / f"log-{millions}"
        log.mkdir()
        for part in range(millions):
            users, items = random.integers(20_000, size=10**6), random.zipf(1.2, 10**6) % 20_000
            times = np.arange(10**6) + 10**6 * part
            table = pa.table({"user": users, "item": items, "time": times})
            pq.write_table(table, log / f"{part}.parquet")
        command = ["-m", "embedloom", "tree", "fit", "--data", log, "--out", folder / str(millions)]
        command += ["--set", "train.steps=20", "--set", "eval.batches=1"]
        process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(f"{millions} million events: {usage.ru_maxrss / 1e6:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parts = {part.__name__: part for part in (filters, faiss, memory)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](options.keep or Path(folder), options.items)


if __name__ == "__main__":
    main()
