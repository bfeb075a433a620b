"""Loading the version that is served, and following a store to the next one."""

import contextlib
import logging
import time
from dataclasses import dataclass

from embedloom import storage
from embedloom.checkpoint.export import Export, Store, is_export, is_store
from embedloom.checkpoint.history import fetched_run
from embedloom.errors import InputError
from embedloom.ranking.trained import open_trained
from embedloom.retrieval.catalogue import TREE_FILE
from embedloom.retrieval.export import KIND as TREE
from embedloom.retrieval.export import export_folder
from embedloom.retrieval.retriever import Retriever
from embedloom.serving.predictor import Scorer
from embedloom.serving.server.metrics import Metrics, UnknownIds

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_POLLS = {False: 0.05, True: 0.25}  # for a folder, and for S3
_FIRST_ROWS = 1, 1000, 3000  # Each size runs other kernels.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0


@dataclass(frozen=True)
class Served:
    """One version of a model. It never changes, so a request that holds it sees no other.

    Attributes:
        version: Its number in the store. An export is version 1.
        created: When it was published, in seconds since 1970.
    """

    model: Scorer | Retriever
    version: int
    created: float
    unknown_ids: UnknownIds

    @property
    def role(self) -> str:
        """`ranker` or `retriever`."""
        return "ranker" if isinstance(self.model, Scorer) else "retriever"


class Follower:
    """Holds the version to serve. For a store, that is the latest one that is intact.

    Args:
        path: A store, an export, or a run for its good model. It may be an S3 URL.
        model_class: The user's own class, if the ranking model is one.
        metrics: Where versions and failures are reported.

    Attributes:
        served: Replaced in one step, once the next version is verified and has scored a row.
        interval: The seconds to leave between calls of `poll`.

    Raises:
        InputError: No version can be loaded.
    """

    served: Served

    def __init__(self, path: storage.PathLike, model_class: str | None, metrics: Metrics) -> None:
        self._overrides = [f"model.name={model_class}"] if model_class else []
        self._metrics, self._store = metrics, Store(path) if is_store(path) else None
        self.interval = _SECONDS_BETWEEN_POLLS[storage.is_url(path)]
        self._role = self._complaint = ""
        self._current: tuple[str, int] | None = None
        self._failed: dict[tuple[str, int], tuple[float, float]] = {}
        """By store id and version: when to try it again, and how long the last wait was."""
        if self._store is None:
            self._switch_to(self._load(_open_export(path)))
            return
        index, errors = self._store.index(), []
        for number in reversed(index.history or [self._store.current()]):
            try:
                self._switch_to(self._load_version(self._store, number))
            except InputError as error:
                errors.append((number, error))
                continue
            self._current = index.id, number
            for skipped, cause in errors:
                self._skip((index.id, skipped), cause)
            return
        raise errors[0][1]

    def poll(self) -> bool:
        """Look at the store, and return whether another version is now served. It never raises."""
        if self._store is None:
            return False
        try:
            index = self._store.index()
        except Exception as error:  # Else the thread would end, and no later version be served.
            self._metrics.store_errors.labels(self._role).inc()
            if self._complaint != (complaint := str(error)):
                log.warning("Still serving version %d: %s", self.served.version, complaint)
            self._complaint = complaint
            return False
        self._complaint, names = "", [(index.id, number) for number in reversed(index.history)]
        self._failed = {name: wait for name, wait in self._failed.items() if name in names}
        for name in names:
            if name == self._current:
                break
            if name in self._failed and time.monotonic() < self._failed[name][0]:
                continue
            try:
                self._switch_to(self._load_version(self._store, name[1]))
            except Exception as error:  # Whatever a version holds, the last good one must go on.
                self._skip(name, error)
                continue
            self._current = name
            log.info("Serving version %d of %s", name[1], self._store.name)
            return True
        return False

    def _skip(self, name: tuple[str, int], error: Exception) -> None:
        """It is tried again later, since the cause may be a lost connection or a slow copy."""
        wait = _FIRST_RETRY_SECONDS
        if name in self._failed:
            wait = min(2 * self._failed[name][1], _LAST_RETRY_SECONDS)
        else:
            self._metrics.skipped_versions.labels(self._role).inc()
            log.warning(
                "Version %d is skipped, and %d serves: %s", name[1], self.served.version, error
            )
        self._failed[name] = time.monotonic() + wait, wait

    def _switch_to(self, served: Served) -> None:
        if self._role not in ("", served.role):
            raise InputError(f"it is a {served.role}, and a {self._role} is being served")
        before = self.served if self._role else served
        self.served, self._role = served, served.role
        before.unknown_ids.flush()

    def _load_version(self, store: Store, number: int) -> Served:
        try:
            return self._load(Export(store, number))
        except InputError:
            with contextlib.suppress(InputError):  # The first error is the cause.
                store.forget_damaged(number)
            raise

    def _load(self, source: Export | storage.PathLike) -> Served:
        """Score something too, so that no request waits for a kernel or finds a broken model."""
        export = source if isinstance(source, Export) else None
        model: Scorer | Retriever
        if export:
            export.tables.verify()
        if export and export.kind == TREE:
            model = Retriever(export)
            users = [column.name for column in model.export.users.columns]
            model.retrieve([], dict.fromkeys(users) or None, top=1)
        else:
            model = Scorer(open_trained(source, self._overrides))
            for rows in (1,) if self._role else _FIRST_ROWS:
                model.score(model.encode({c.name: [None] * rows for c in model.columns}))
        version, created = (export.version, export.created) if export else (None, time.time())
        return Served(model, version or 1, created, UnknownIds(model, self._metrics))


def _open_export(path: storage.PathLike) -> Export | storage.PathLike:
    """A ranking run is no export, and stays a path."""
    if is_export(path):
        return Export(path)
    run = fetched_run(path)
    return Export(export_folder(run)) if (run / TREE_FILE).exists() else run
