"""`embedloom tree`: fit a tree, retrieve from it, and edit it."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from embedloom.cli.shared import (
    AsJson,
    ConfigFile,
    NewRun,
    Overrides,
    Ranks,
    Result,
    column_names,
    report,
    run_on_ranks,
)
from embedloom.cli.train import AcceptWorse, ResumeFrom
from embedloom.errors import InputError

log = logging.getLogger(__name__)
app = typer.Typer(help="Retrieve each user's top items from a tree.", no_args_is_help=True)

_WRITERS = {"csvwriter": ".csv", "parquetwriter": ".parquet"}
_COLUMNS = {
    **{f"hit rate@{cutoff}": ("hit_rate", cutoff) for cutoff in ("10", "50", "200")},
    "NDCG@10": ("ndcg", "10"),
    "coverage@10": ("coverage", "10"),
}
_DATA_HELP = "A log of user, item and time, or `user item item ...` lines. May be repeated."

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A tree's run.")]
Data = Annotated[list[str], typer.Option(metavar="PATH", help=_DATA_HELP)]
Items = Annotated[str | None, typer.Option(metavar="PATH", help="Items and their attributes.")]
GivenTree = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Start from TorchEasyRec's tree files.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Finish what was interrupted.")]
NoHoldout = Annotated[
    bool, typer.Option("--no-holdout", help="Train on every event, and evaluate on none.")
]
RunOrExport = Annotated[Path, typer.Argument(metavar="RUN", help="A tree's run, or its export.")]
Users = Annotated[str | None, typer.Option(metavar="PATH", help="Users and their features.")]


@app.command()
def fit(
    context: typer.Context,
    data: Data,
    out: NewRun,
    items: Items = None,
    users: Users = None,
    tree: GivenTree = None,
    no_holdout: NoHoldout = False,
    config: ConfigFile = None,
    overrides: Overrides = None,
    ranks: Ranks = None,
    resume: Resume = False,
    resume_from: ResumeFrom = None,
    accept_worse: AcceptWorse = False,
    as_json: AsJson = False,
) -> None:
    """Make a tree, train, recluster, train on, evaluate and export."""

    def work() -> Result:
        from embedloom.retrieval import training

        return training.fit(
            data,
            out,
            items=items,
            users=users,
            tree=tree,
            config_file=config,
            overrides=_settings(overrides, no_holdout),
            resume=resume,
            resume_from=resume_from,
            accept_worse=accept_worse,
        )

    _print_tree(run_on_ranks(context, ranks, work), as_json)


@app.command()
def retrieve(
    context: typer.Context,
    data: Annotated[
        list[str],
        typer.Option(
            "--data",
            "--predict_input_path",
            metavar="PATH",
            help="A log as for fit, or request rows with a history. May be repeated.",
        ),
    ],
    run: Annotated[Path | None, typer.Argument(metavar="RUN", help="A run, or its export.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="A .parquet, .csv, .tsv or .jsonl file.")
    ] = None,
    top: Annotated[
        int, typer.Option("--top", "--recall_num", min=1, metavar="N", help="Items per user.")
    ] = 200,
    beam: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Search the tree, and keep N nodes per level."),
    ] = None,
    exclude_seen: Annotated[
        bool, typer.Option("--exclude-seen", help="Leave out the items of the user's history.")
    ] = False,
    allow: Annotated[
        str | None, typer.Option(metavar="PATH", help="A file of the only items to return.")
    ] = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="PATH", help="A file of items to leave out.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="Such as genres=Horror or 'price<20'. Repeatable."),
    ] = None,
    now: Annotated[
        str | None, typer.Option(metavar="TIME", help="When the results will be shown.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            "--keep",
            "--reserved_columns",
            metavar="COLUMNS",
            help="Input columns to write too, separated by commas.",
        ),
    ] = None,
    users: Users = None,
    batch_size: Annotated[
        int,
        typer.Option(
            "--batch-size",
            "--batch_size",
            min=1,
            max=2**20,
            metavar="N",
            help="Rows at a time, over all ranks.",
        ),
    ] = 1024,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace of the first batches.")
    ] = None,
    overrides: Overrides = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
    model: Annotated[Path | None, typer.Option("--scripted_model_path", hidden=True)] = None,
    output: Annotated[str | None, typer.Option("--predict_output_path", hidden=True)] = None,
    children: Annotated[int | None, typer.Option("--n_cluster", hidden=True)] = None,
    is_profiling: Annotated[bool, typer.Option("--is_profiling", hidden=True)] = False,
    debug_level: Annotated[int, typer.Option("--debug_level", hidden=True)] = 0,
    dataset_type: Annotated[str, typer.Option("--dataset_type", hidden=True)] = "",
    writer_type: Annotated[str, typer.Option("--writer_type", hidden=True)] = "",
    workers: Annotated[int | None, typer.Option("--num_worker_per_level", hidden=True)] = None,
) -> None:
    """Write each user's top items. TorchEasyRec's flags are accepted too."""
    source, target = run or model, out or output
    if source is None or target is None:
        raise InputError("retrieve needs a RUN, --data and --out")
    _refuse_maxcompute([*data, target], [dataset_type, writer_type])
    if "://" in target:
        raise InputError("results are written to a local file, not to a URL")
    if workers is not None:
        log.info("--num_worker_per_level has no effect: every level uses all threads")

    def work() -> Result:
        from embedloom.retrieval import filters, inference

        path = Path(target) if out else _output_file(Path(target), data, writer_type)
        return inference.retrieve(
            source,
            data,
            path,
            users=users,
            top=top,
            beam=beam,
            exclude_seen=exclude_seen,
            allow=allow,
            exclude=exclude,
            where=filters.parse_where(where or ()),
            now=now,
            keep=column_names(keep),
            batch_size=batch_size,
            overrides=overrides or (),
            profile=profile or (_trace_file(path) if is_profiling else None),
            children=children,
            show_inputs=debug_level > 0,
        )

    result = run_on_ranks(context, ranks, work)
    recall = "" if result["recall"] is None else f"; recall {result['recall']:.4f}"
    text = f"{result['rows']:,} rows, {result['rows_per_second']:,.0f} rows/s{recall}"
    report(result, text, as_json)


@app.command()
def init(
    out: NewRun,
    data: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_DATA_HELP)] = None,
    items: Items = None,
    tree: GivenTree = None,
    no_holdout: NoHoldout = False,
    config: ConfigFile = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Start a run with its first tree."""
    from embedloom.retrieval import training

    settings = _settings(overrides, no_holdout)
    result = training.init(
        out, data=data, items=items, tree=tree, config_file=config, overrides=settings
    )
    _print_tree(result, as_json)


@app.command()
def train(
    context: typer.Context,
    run: Run,
    data: Data,
    items: Items = None,
    users: Users = None,
    no_holdout: NoHoldout = False,
    overrides: Overrides = None,
    ranks: Ranks = None,
    resume: Resume = False,
    resume_from: ResumeFrom = None,
    accept_worse: AcceptWorse = False,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", help="Keep learning from a growing folder, or kafka://HOST:PORT/TOPIC."
        ),
    ] = False,
    history: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="With --follow: an earlier log, for the users' histories."
        ),
    ] = None,
    publish: Annotated[
        str | None, typer.Option(metavar="STORE", help="Publish the model after each round.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Let new items join the run's tree, train one round, evaluate and export."""

    if history and not follow:
        raise InputError("--history goes with --follow. Otherwise give that log as --data too")
    if follow and resume_from is not None:
        raise InputError("--follow goes on from the newest step, so it takes no --resume-from")

    def work() -> Result:
        from embedloom.retrieval import following, training

        settings = _settings(overrides, no_holdout)
        options: dict[str, Any] = {
            "items": items,
            "users": users,
            "overrides": settings,
            "publish": publish,
            "accept_worse": accept_worse,
        }
        if follow:
            return following.follow(run, data, history=history, **options)
        return training.train(run, data, resume=resume, resume_from=resume_from, **options)

    _print_tree(run_on_ranks(context, ranks, work), as_json)


@app.command()
def cluster(run: Run, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Give the run a new tree, from the learned item vectors."""
    from embedloom.retrieval import training

    _print_tree(training.recluster(run, overrides=overrides or ()), as_json)


@app.command()
def add(
    run: RunOrExport,
    items: Annotated[
        str, typer.Option(metavar="PATH", help="New items, with a column `similar` or attributes.")
    ],
    as_json: AsJson = False,
) -> None:
    """Put new items into a fitted tree, without training."""
    from embedloom.retrieval.tdm import editing

    _print_tree(editing.add(run, items), as_json)


@app.command()
def remove(
    run: RunOrExport,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ITEM]...", help="The items' ids.")
    ] = None,
    items: Annotated[str | None, typer.Option(metavar="PATH", help="A file of items.")] = None,
    as_json: AsJson = False,
) -> None:
    """Take items out of a fitted tree, without training."""
    from embedloom.retrieval.tdm import editing

    _print_tree(editing.remove(run, ids or (), items), as_json)


@app.command()
def export(
    run: RunOrExport,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the files.")],
    attr_delimiter: Annotated[
        str, typer.Option(metavar="SIGN", help="Between the attributes in node_table.txt.")
    ] = ",",
    as_json: AsJson = False,
) -> None:
    """Write the tree as TorchEasyRec's files."""
    from embedloom.retrieval.run import read_catalogue
    from embedloom.retrieval.tdm import torcheasyrec

    tree = read_catalogue(run)
    torcheasyrec.write_tree(tree, out, attr_delimiter)
    _print_tree(tree.describe(), as_json)


def _settings(overrides: list[str] | None, no_holdout: bool) -> list[str]:
    return [*(overrides or ()), *["data.holdout=0"] * no_holdout]


def _print_tree(result: Result, as_json: bool) -> None:
    text = f"{result['items']:,} items on {result['levels']} levels"
    if rates := result.get("hit_rate"):
        at = ", ".join(f"{rate:.4f} at {cutoff}" for cutoff, rate in rates.items())
        lines = [f"hit rate {at} over {result['rows']:,} users; {text}"]
        lines.append(f"{'':10}" + "".join(f"{title:>14}" for title in _COLUMNS))
        for name, own in ({"model": result} | result.get("baselines", {})).items():
            values = (own[metric][cutoff] for metric, cutoff in _COLUMNS.values())
            lines.append(f"{name:10}" + "".join(f"{value or 0:14.4f}" for value in values))
            if own["hit_rate"]["50"] > rates["50"]:
                log.warning("The baseline %s has a higher hit rate at 50 than the model", name)
        text = "\n".join(lines)
    report(result, text, as_json)


def _refuse_maxcompute(paths: list[str], types: list[str]) -> None:
    urls = [path for path in paths if "://" in path]
    if any(text.lower().startswith("odps") for text in (*urls, *types)):
        raise InputError("MaxCompute (odps://) is not supported: export the table to Parquet")


def _output_file(path: Path, data: list[str], writer: str) -> Path:
    """TorchEasyRec names a folder, and writes parts in the input's format unless told another."""
    from embedloom.data import find_files

    if path.suffix in (".parquet", ".csv", ".tsv", ".jsonl"):
        return path
    if writer and writer.lower() not in _WRITERS:
        raise InputError(f"--writer_type is CsvWriter or ParquetWriter, not {writer!r}")
    is_text = {".csv", ".tsv"} & set(Path(find_files(data)[0].path).suffixes)
    return path / f"part-0{_WRITERS.get(writer.lower(), '.csv' if is_text else '.parquet')}"


def _trace_file(output: Path) -> Path:
    """Readers of the output's folder skip a name that begins with `_`."""
    return output.with_name(f"_{output.name}.trace.json")
