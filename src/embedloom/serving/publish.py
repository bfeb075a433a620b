"""Publishing a run's good model, or an export, to a store: what `embedloom publish` does."""

from pathlib import Path
from typing import Any

from embedloom.checkpoint.export import Export, RowType, Store, is_export
from embedloom.checkpoint.export.publishing import Contents, publish_weights
from embedloom.checkpoint.history import fetched_run
from embedloom.data import Data
from embedloom.errors import InputError
from embedloom.ranking.trained import KIND, open_trained
from embedloom.retrieval.catalogue import TREE_FILE
from embedloom.retrieval.export import TreeExport
from embedloom.storage import PathLike
from embedloom.training.run_folder import RunFolder


def publish(
    run: PathLike,
    store: PathLike,
    *,
    dtype: RowType | None = None,
    keep: int | None = None,
    full: bool = False,
    users: Data | None = None,
    items: Data | None = None,
) -> dict[str, Any]:
    """Add a version to a store: a delta on the current one, where that can be.

    Args:
        run: A ranking or retrieval run, for its good model. Or an export, or another store.
        store: A store, or a new or empty folder. Like `run`, it may be an S3 URL.
        dtype: How rows are stored. By default as in the current version, or else as fp32.
        keep: How many versions the store keeps from now on. A new store keeps 10.
        full: Write every row, whatever the store has.
        users: A newer table of users, in place of the stored one.
        items: The same for items.

    Returns:
        The `version`; whether it is a `delta`; how many rows have `changed`, were `removed` and
        are there in all (`keys`); and the `bytes` that it added to the store.

    Raises:
        InputError: The run has no good model, a file is damaged, or the store cannot be written.
            The store then serves what it served before.
    """
    source = Export(run) if is_export(run) else fetched_run(run)
    is_tree_run = isinstance(source, Path) and (source / TREE_FILE).exists()
    if is_tree_run or (isinstance(source, Export) and source.kind != KIND):
        tree = TreeExport.open(source)  # A run's export is replaced only by a good model.
        if users is not None or items is not None:
            raise InputError(f"{run} holds a tree, which has no side tables")
        return tree.publish(store, dtype=dtype, keep=keep, full=full)
    trained = open_trained(
        source if isinstance(source, Export) else _good_checkpoint(source), users=users, items=items
    )
    contents = Contents(KIND, trained.texts())
    return publish_weights(
        Store(store), trained.weights, contents, dtype=dtype, keep=keep, full=full
    )


def _good_checkpoint(path: Path) -> Path:
    folder = RunFolder.containing(path)
    index = folder.index()
    if index.good is None:
        raise InputError(
            f"{folder.path} has no good model to publish: its training was rejected, or has not "
            "been evaluated yet"
        )
    good = index.path(index.good)
    if path.resolve() not in (own.resolve() for own in (folder.path, folder.checkpoints, good)):
        raise InputError(
            f"{path} is not the run's good model, which is {index.good}. To serve it anyway, "
            "export it and publish the export"
        )
    return good
