"""The loop of `embedloom train` on files, against the same steps on batches that are in memory.

The files are the Criteo samples in EMBEDLOOM_TEST_DATA. The loop is timed from before it opens them
to the end of its last step, with its shuffling and logging. The other side only takes the steps.
"""

import argparse
import contextlib
import gzip
import io
import tempfile
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import results
from benchmarks.dlrm import RECIPE
from benchmarks.quality import data_folder
from benchmarks.workload import ratios, spread
from embedloom.data import Batch, Dataset, infer_schema
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import RankingTask
from embedloom.training.devices import Replica
from embedloom.training.optimizers import Optimizers
from embedloom.training.run_folder import RunFolder
from embedloom.training.settings import load_config
from embedloom.training.step import TrainStep
from embedloom.training.trainer import fit


def from_files(data: Dataset, config: RankingConfig) -> float:
    moments: list[float] = []

    def note(*_: object) -> None:
        moments.append(time.perf_counter())

    with (
        tempfile.TemporaryDirectory() as run,
        (folder := RunFolder(Path(run))).claimed(),
        register_optimizer_step_post_hook(note),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        task = RankingTask(data.schema, config)
        fit(task, config, data, None, folder, files={}, prepare=note)
    return moments[-1] - moments[0]


def from_memory(data: Dataset, config: RankingConfig, batches: list[Batch]) -> float:
    task = RankingTask(data.schema, config)
    train_step = TrainStep(task, Replica(task.model, config), config.seed)
    optimizers = Optimizers(task.model, config)
    start = time.perf_counter()
    for step, batch in enumerate(batches):
        train_step.backward(batch, step)
        optimizers.step(step)
    return time.perf_counter() - start


def compare(title: str, path: Path, config: RankingConfig, options: argparse.Namespace) -> None:
    data = Dataset(path, infer_schema(path, config.data), config.data)
    batches = list(data.batches(config.train.batch_size, seed=config.seed, training=True))
    from_memory(data, config, batches[:2])
    files, memory = [], []
    for _ in range(options.rounds):
        files.append(1e3 * from_files(data, config) / len(batches))
        memory.append(1e3 * from_memory(data, config, batches) / len(batches))
    print(f"{title}, {len(batches)} steps: {spread(memory)} ms each from memory")
    print(f"  from files {spread(files)} ms, ratio {spread(ratios(files, memory))}", flush=True)
    results.record(options.json, f"train, {title}", {"files, ms": files, "memory, ms": memory})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["text", "gzip", "recsdk"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=11)
    results.add_option(parser)
    options = parser.parse_args()
    default, zipped = (
        load_config(RankingConfig, [], ["model.name=dlrm"]),
        data_folder() / "criteo/train.tsv.gz",
    )
    if "text" in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "train.tsv")
            text.write_bytes(gzip.decompress(zipped.read_bytes()))
            compare("default model, text", text, default, options)
    if "gzip" in options.cases:
        compare("default model, gzip", zipped, default, options)
    if "recsdk" in options.cases:
        recipe = load_config(RankingConfig, [RECIPE], ["train.epochs=1"])
        compare("RecSDK's DLRM, TFRecord", data_folder() / "criteo-tfrecord/train", recipe, options)


if __name__ == "__main__":
    main()
