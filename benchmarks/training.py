"""The loop of `embedloom train` on files, against the same steps on batches that are in memory.

The files are the Criteo samples in EMBEDLOOM_TEST_DATA. The loop is timed from before it opens them
to the end of its last step, with its shuffling and logging. The second side only takes the steps.
The third is the model's top MLP alone in plain torch, with its backward pass and a fused optimizer,
on as many threads as suit it best.
"""

import argparse
import contextlib
import gzip
import io
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import results
from benchmarks.dlrm import RECIPE
from benchmarks.quality import data_folder
from benchmarks.workload import ratios, spread
from embedloom.data import Batch, Dataset, infer_schema
from embedloom.kernels.dense import matmul
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import RankingTask, build_model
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


def top_mlp(data: Dataset, config: RankingConfig, steps: int, threads: int) -> float:
    model = build_model(data.schema, config)
    layers = nn.Sequential(*model.top, model.logit.linear)
    optimizer = torch.optim.Adagrad(layers.parameters(), fused=True)
    inputs = torch.randn(config.train.batch_size, layers[0].in_features, requires_grad=True)
    labels, usual = torch.rand(len(inputs), 1).round(), torch.get_num_threads()
    torch.set_num_threads(threads)
    start = time.perf_counter()
    for _ in range(steps):
        nn.functional.binary_cross_entropy_with_logits(layers(inputs), labels).backward()
        optimizer.step()
        layers.zero_grad()
        inputs.grad = None
    took = time.perf_counter() - start
    torch.set_num_threads(usual)
    return took


def compare(title: str, path: Path, config: RankingConfig, options: argparse.Namespace) -> None:
    data = Dataset(path, infer_schema(path, config.data), config.data)
    batches = list(data.batches(config.train.batch_size, seed=config.seed, training=True))
    from_memory(data, config, batches[:2])
    files, memory, plain = [], [], []
    few, threads = len(batches) // 4 + 1, {1, torch.get_num_threads()}
    for _ in range(options.rounds):
        files.append(1e3 * from_files(data, config) / len(batches))
        memory.append(1e3 * from_memory(data, config, batches) / len(batches))
        plain.append(1e3 * min(top_mlp(data, config, few, count) for count in threads) / few)
    print(f"{title}, {len(batches)} steps: {spread(memory)} ms each from memory")
    print(f"  from files {spread(files)} ms, ratio {spread(ratios(files, memory))}")
    print(f"  top MLP {spread(plain)} ms, speed over it {spread(ratios(plain, files))}", flush=True)
    figures = {"files, ms": files, "memory, ms": memory, "top MLP, ms": plain}
    results.record(options.json, f"train, {title}", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["text", "gzip", "recsdk"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--torch-products", action="store_true", help="multiply as on a processor that is not AMD's"
    )
    results.add_option(parser)
    options = parser.parse_args()
    if options.torch_products:
        matmul._OWN_KERNEL = False
    default, zipped = (
        load_config(RankingConfig, [], ["model.name=dlrm"]),
        data_folder() / "criteo/train.tsv.gz",
    )
    if "text" in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "train.tsv")
            text.write_bytes(gzip.decompress(zipped.read_bytes()))
            compare("DLRM, text", text, default, options)
    if "gzip" in options.cases:
        compare("DLRM, gzip", zipped, default, options)
    if "recsdk" in options.cases:
        recipe = load_config(RankingConfig, [RECIPE], ["train.epochs=1"])
        compare("RecSDK's DLRM, TFRecord", data_folder() / "criteo-tfrecord/train", recipe, options)


if __name__ == "__main__":
    main()
