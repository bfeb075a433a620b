"""What the server computes, apart from HTTP: scores, and recommendations in one or two stages."""

import inspect
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from embedloom.data.names import canonical
from embedloom.errors import InputError, listed
from embedloom.keys import to_keys
from embedloom.retrieval.retriever import Result, Retriever
from embedloom.serving.predictor import Scorer
from embedloom.serving.server.metrics import Metrics
from embedloom.serving.server.versions import Follower, Served
from embedloom.storage import PathLike

Id = int | float | str
Count = Annotated[int, msgspec.Meta(ge=1)]

_COLUMN_TYPES = {list, np.ndarray, pa.BinaryArray}
_MOST_NESTING = 16
_USUAL_ITEM_COLUMNS = "item_id", "item"
_RETRIEVAL_OPTIONS = set(inspect.signature(Retriever.retrieve).parameters)


@dataclass(frozen=True)
class Settings:
    """The options of `embedloom serve` that decide its answers."""

    name: str = "model"
    token: str | None = field(default=None, repr=False)
    model: str | None = None
    item_column: str | None = None
    max_bytes: int = 8_000_000
    max_rows: int = 10_000
    max_queue: int = 256


class Refusal(InputError):
    """A request that is answered with this status, and not with 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _described(text: str) -> msgspec.Meta:
    return msgspec.Meta(description=text)


class Recommendation(msgspec.Struct, forbid_unknown_fields=True):
    """One user's request for items."""

    history: Annotated[list[Id], _described("The user's items, oldest first.")]
    features: Annotated[
        dict[str, Any] | None, _described("The other columns that either model reads.")
    ] = None
    top: Annotated[Count, _described("How many items to return.")] = 200
    beam: Annotated[Count | None, _described("The nodes to keep on each level.")] = None
    exclude_seen: Annotated[bool, _described("Leave out the history's items.")] = False
    allow: Annotated[list[Id] | None, _described("The only items to return.")] = None
    exclude: Annotated[list[Id] | None, _described("Items to leave out.")] = None
    where: Annotated[dict[str, Any] | None, _described("Conditions on attributes.")] = None
    times: Annotated[
        list[Id | None] | None, _described("When each item of the history was used, or null.")
    ] = None
    now: Annotated[Id | None, _described("The time of the request.")] = None
    candidates: Annotated[
        Count, _described("With a ranker: how many items it gets, and at least `top`.")
    ] = 200
    by: Annotated[
        str | None, _described("With a ranker: the score to order by. By default its first.")
    ] = None


class Service:
    """A ranker, a retriever, or one of each. Threads may share it.

    Raises:
        InputError: A model cannot be loaded, or the two do not fit together.
    """

    def __init__(self, paths: Sequence[PathLike], settings: Settings) -> None:
        self.settings, self.metrics, self.followers = settings, Metrics(), dict[str, Follower]()
        for path in paths:
            follower = Follower(path, settings.model, self.metrics)
            if self.followers.setdefault(role := follower.served.role, follower) is not follower:
                raise InputError(f"{path} is a second {role}: serve one, or one of each kind")
        if len(self.followers) == 2:
            self.item_column(*(self.served(role).model for role in ("ranker", "retriever")))

    def served(self, role: str | None = None) -> Served:
        """Return the present ranker or retriever. By default the ranker, if there is one."""
        if (follower := self.followers.get(role or min(self.followers))) is None:
            other = "/predict" if role == "retriever" else "/recommend"
            raise Refusal(404, f"this server has no {role}: use {other}")
        return follower.served

    def update_metrics(self) -> None:
        """Set the values that no request sets."""
        for role, follower in self.followers.items():
            served = follower.served
            served.unknown_ids.flush()
            self.metrics.version.labels(role).set(served.version)
            self.metrics.age.labels(role).set(time.time() - served.created)

    def score(self, served: Served, rows: dict[str, Any]) -> dict[str, np.ndarray]:
        """Return a ranker's scores for what `Predictor.predict` takes."""
        scorer = served.model
        assert isinstance(scorer, Scorer)
        self._check_columns(rows, scorer.list_names)
        batch = scorer.encode(rows)
        self._check_rows(len(batch), "rows")
        scores = scorer.score(batch)
        served.unknown_ids.note(batch)
        return scores

    def retrieve(self, served: Served, request: Recommendation, top: int) -> Result:
        """Return a retriever's best items."""
        retriever = served.model
        assert isinstance(retriever, Retriever)
        self._check_rows(top, "results")
        self._check_rows((request.beam or 0) // 2, "results for half of the beam")
        given = msgspec.structs.asdict(request).items()
        options = {k: v for k, v in given if k in _RETRIEVAL_OPTIONS and v is not None}
        if len(self.followers) == 2 and not retriever.export.users.columns:
            options.pop("features", None)  # They are the ranker's.
        options["top"] = top
        found = retriever.retrieve(**options)
        places = retriever.known_items.find(to_keys(request.history).numpy())
        served.unknown_ids.count("history", places >= 0)
        return found

    def recommend(self, request: Recommendation) -> dict[str, Any]:
        """Retrieve items, and have the ranker order them if there is one."""
        retriever = self.served("retriever")
        if "ranker" not in self.followers:
            found = self.retrieve(retriever, request, request.top)
            return {"ids": found.ids, "scores": found.scores, "version": retriever.version}
        ranker = self.served("ranker")
        scorer = ranker.model
        assert isinstance(scorer, Scorer)
        if (by := request.by or scorer.score_names[0]) not in scorer.score_names:
            raise InputError(f"by is {by!r}, and the scores are {listed(scorer.score_names)}")
        ids = self.retrieve(retriever, request, max(request.top, request.candidates)).ids
        scores = np.empty(0, np.float32)
        if ids:
            rows = _candidate_rows(scorer, self.item_column(scorer, retriever.model), ids, request)
            scores = self.score(ranker, rows)[by]
        order = np.argsort(-scores, kind="stable")[: request.top]
        return {
            "ids": [ids[place] for place in order],
            "scores": scores[order].tolist(),
            "version": ranker.version,
            "retriever_version": retriever.version,
        }

    def item_column(self, scorer: Any, retriever: Any) -> str:
        """Return the ranker's column for the retrieved items, or raise `InputError`."""
        schema, source = scorer.sides.schema, retriever.export.catalogue.source
        ids = {canonical(column.name): column.name for column in scorer.sides.logged.id_columns}
        guesses = [
            retriever.export.config.data.item,
            source and source.names[0],
            *(join.key.name for join in schema.joins if join.name == "items"),
            *_USUAL_ITEM_COLUMNS,
            *(candidates if len(candidates := set(schema.histories.values())) == 1 else ()),
        ]
        for name in filter(None, [given] if (given := self.settings.item_column) else guesses):
            if canonical(name) in ids:
                return str(ids[canonical(name)])
        raise InputError(f"say with --item-column which of {listed(ids.values())} takes the items")

    def _check_columns(self, rows: dict[str, Any], lists: set[str], prefix: str = "") -> None:
        """Count the rows before encoding, which repeats each single value for all of them."""
        for name, values in rows.items():
            if type(values) is dict and prefix.count(".") < _MOST_NESTING:
                self._check_columns(values, lists, f"{prefix}{name}.")
            elif type(values) in _COLUMN_TYPES and len(values) > self.settings.max_rows:
                is_flat = type(values) is not pa.BinaryArray and not any(map(_is_nested, values))
                if not (is_flat and canonical(prefix + name) in lists):  # one list for all rows
                    self._check_rows(len(values), f"rows of {prefix + name!r}")

    def _check_rows(self, count: int, what: str) -> None:
        if count > (limit := self.settings.max_rows):
            raise Refusal(413, f"{count:,} {what} are over the limit of {limit:,} (--max-rows)")


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict | np.ndarray)


def _candidate_rows(
    scorer: Scorer, item_column: str, ids: list[Any], request: Recommendation
) -> dict[str, Any]:
    """The history fills those of the ranker's histories of items that the features leave out."""
    rows = dict(request.features or {})
    given = set(map(canonical, rows))
    for column in scorer.columns:
        if column.candidate == item_column and canonical(column.name) not in given:
            rows[column.name] = [request.history[:: -1 if column.newest == "first" else 1]]
    for name, value in (request.features or {}).items():
        if isinstance(value, list):
            rows[name] = [value]  # One user has one list, whatever its length.
    return rows | {item_column: ids}
