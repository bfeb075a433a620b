"""A training step of RecSDK's DLRM, against TorchRec's DLRM and against its two MLPs alone.

TorchRec gets row numbers, fused tables with row-wise Adagrad and no bounds checks, and its dense
part runs both eagerly and compiled. Embedloom gets raw ids, and is timed twice: like TorchRec, with
every key in its table and row-wise Adagrad, and as the recipe has it, growing from empty with
AdamW. The MLPs run as plain torch and as Embedloom's own layers. All end in a step of SGD.
"""

import argparse
import functools
import itertools
import logging
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks import results, workload
from benchmarks.table_peers import tune_allocator
from benchmarks.workload import COLUMN_SIZES, COLUMNS, Step, ratios, spread
from embedloom.data import Batch, Column, Schema
from embedloom.kernels.dense import matmul
from embedloom.nn.dense import FusedMLP
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import RankingTask
from embedloom.training.devices import Replica
from embedloom.training.optimizers import Optimizers
from embedloom.training.settings import load_config
from embedloom.training.step import TrainStep

RECIPE = Path(__file__).parents[1] / "recipes/recsdk-dlrm.toml"
NUMBERS = 13
LIKE_TORCHREC = load_config(RankingConfig, [], ["sparse.optimizer=rowwise_adagrad"]).sparse


def make_batches(rows: int, count: int) -> list[Batch]:
    """Their ids are row numbers."""
    torch.manual_seed(0)
    return [
        Batch(3 * torch.rand(rows, NUMBERS), ids, labels=(torch.rand(rows) < 0.25).float())
        for ids in itertools.islice(workload.zipf_rows(COLUMN_SIZES, rows), count)
    ]


def embedloom_step(batches: list[Batch], config: RankingConfig, *, filled: bool) -> Step:
    if filled:
        config = config.model_copy(update={"sparse": LIKE_TORCHREC})
    numbers = [Column(name=f"i{n}", kind="number") for n in range(NUMBERS)]
    ids = [Column(name=name, kind="id", table="sparse_feature") for name in COLUMNS]
    schema = Schema(columns=(*numbers, *ids, Column(name="click", kind="label")))
    task, names = RankingTask(schema, config), schema.batch_names
    train_step = TrainStep(task, Replica(task.model, config), config.seed)
    optimizers = Optimizers(task.model, config)
    for rows in torch.arange(sum(COLUMN_SIZES)).split(1 << 16) if filled else ():
        task.model.features.tables({COLUMNS[0]: workload.scatter(rows)})
    starts = torch.tensor([0, *itertools.accumulate(COLUMN_SIZES)][:-1])
    raw = [
        Batch(b.numbers, workload.scatter(b.ids + starts), labels=b.labels, names=names)
        for b in batches
    ]

    def step(number: int) -> None:
        train_step.backward(raw[number], number)
        optimizers.step(number)

    return step


def torchrec_step(batches: list[Batch], config: RankingConfig, *, compiled: bool) -> Step:
    import torchrec
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    dim = config.tables.dim
    tables = FusedEmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(size, dim, name, feature_names=[name])
            for name, size in zip(COLUMNS, COLUMN_SIZES, strict=True)
        ],
        torchrec.optim.RowWiseAdagrad,
        {"lr": 0.01},
        device=torch.device("cpu"),
    )
    for module in tables.modules():
        if hasattr(module, "bounds_check_mode_int"):
            module.bounds_check_mode_int = BoundsCheckMode.NONE.value
    model = DLRM(tables, NUMBERS, [*config.model.bottom, dim], [*config.model.top, 1])
    for part in (model.dense_arch, model.inter_arch, model.over_arch) if compiled else ():
        part.compile()
    offsets = torch.arange(batches[0].ids.numel() + 1, dtype=torch.int32)
    features = [
        torchrec.KeyedJaggedTensor(COLUMNS, batch.ids.T.flatten().int(), offsets=offsets)
        for batch in batches
    ]
    dense = nn.ModuleList([model.dense_arch, model.over_arch])
    return _training(dense, lambda n: model(batches[n].numbers, features[n]), batches, config)


def mlps_step(batches: list[Batch], config: RankingConfig, *, kind: type[nn.Sequential]) -> Step:
    def mlp(*widths: int) -> nn.Sequential:
        pairs = itertools.pairwise(widths)
        return kind(*(m for pair in pairs for m in (nn.Linear(*pair), nn.ReLU(True))))

    dim, top_widths = config.tables.dim, config.model.top
    width = dim + len(COLUMNS) * (len(COLUMNS) + 1) // 2
    bottom = mlp(NUMBERS, *config.model.bottom, dim)
    top = mlp(width, *top_widths).append(nn.Linear(top_widths[-1], 1))
    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    joined = torch.randn(len(batches[0]), width, dtype=dtype, requires_grad=True)

    def forward(number: int) -> Tensor:
        joined.grad = None
        return top(joined) + bottom(batches[number].numbers).sum(1, keepdim=True) / dim

    return _training(nn.ModuleList([bottom, top]), forward, batches, config)


def _training(
    dense: nn.Module, forward: Callable[[int], Tensor], batches: list[Batch], config: RankingConfig
) -> Step:
    optimizer = torch.optim.SGD(dense.parameters(), lr=1e-4, fused=True)

    def step(number: int) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=config.train.precision == "bf16"):
            logits = forward(number).flatten()
        binary_cross_entropy_with_logits(logits.float(), batches[number].labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


CONTENDERS = {
    "filled": functools.partial(embedloom_step, filled=True),
    "growing": functools.partial(embedloom_step, filled=False),
    "TorchRec, eager": functools.partial(torchrec_step, compiled=False),
    "TorchRec, compiled": functools.partial(torchrec_step, compiled=True),
    "torch's MLPs": functools.partial(mlps_step, kind=nn.Sequential),
    "own MLPs": functools.partial(mlps_step, kind=FusedMLP),
}


def compare_precisions(options: argparse.Namespace) -> None:
    """Without bf16 instructions TorchRec is too slow in bf16 to be a peer, so fp32 is the guide."""
    configs = {
        name: load_config(RankingConfig, [RECIPE], [*options.set, f"train.precision={name}"])
        for name in ("fp32", "bf16")
    }
    batches = make_batches(configs["fp32"].train.batch_size, (options.rounds + 1) * options.steps)
    steps = {name: embedloom_step(batches, own, filled=False) for name, own in configs.items()}
    times = workload.time_in_turns(steps, options.rounds, options.steps)
    print(f"growing: fp32 {spread(times['fp32'])} ms, bf16 {spread(times['bf16'])} ms")
    print(f"  bf16 over fp32: {spread(ratios(times['bf16'], times['fp32']))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], help="such as train.precision=bf16")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=1, help="in each round")
    parser.add_argument(
        "--tuned-allocator", action="store_true", help="huge pages, and malloc keeps its memory"
    )
    parser.add_argument(
        "--torch-products", action="store_true", help="multiply as on a processor that is not AMD's"
    )
    parser.add_argument("--precisions", action="store_true", help="only ours, in fp32 and bf16")
    results.add_option(parser)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.tuned_allocator:
        tune_allocator()
    if options.torch_products:
        matmul._OWN_KERNEL = False
    if options.precisions:
        compare_precisions(options)
        return
    config = load_config(RankingConfig, [RECIPE], options.set)
    batches = make_batches(config.train.batch_size, (options.rounds + 1) * options.steps)
    steps = {name: make(batches, config) for name, make in CONTENDERS.items()}
    times = workload.time_in_turns(steps, options.rounds, options.steps)
    peer = min(times["TorchRec, eager"], times["TorchRec, compiled"], key=statistics.median)
    figures = {f"{name}, ms": values for name, values in times.items()}
    for ours in "filled", "growing":
        figures[ours] = ratios(peer, times[ours])
        for mlps in "torch's MLPs", "own MLPs":
            figures[f"{ours} over {mlps}"] = ratios(times[ours], times[mlps])
    title = f"DLRM step, {len(batches[0])} rows, {config.train.precision}"
    title += ", torch's products" if options.torch_products else ""
    title += ", tuned" if options.tuned_allocator else ", as installed"
    results.record(options.json, title, figures)
    print(f"{title}, {torch.get_num_threads()} threads")
    for name, values in figures.items():
        label = f"TorchRec over {name}" if name in ("filled", "growing") else name
        print(f"  {label}: {spread(values)}")


if __name__ == "__main__":
    main()
