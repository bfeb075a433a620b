"""Inferring a schema: what the config says, and a guess wherever it says nothing."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedloom.data import heuristics, labels, names
from embedloom.data.config import DataConfig
from embedloom.data.heuristics import ColumnSample
from embedloom.data.schema import Column, Schema
from embedloom.data.sources import Data, DataSource, Split, open_source
from embedloom.errors import InputError

_USERS = ("user_id", "user", "uid", "customer_id", "member_id", "visitor_id")
_SAMPLE_FILES = 8
_SAMPLE_ROWS = 65_536
_SAMPLE_CELLS = 4 << 20
_SAMPLE_BYTES = 128 << 20
_CRITEO = {
    **dict.fromkeys(map(names.canonical, names.CRITEO_COUNTS), "number"),
    **dict.fromkeys(map(names.canonical, names.CRITEO_IDS), "id"),
}
_APPLIES_TO = {
    "transform": ("number",),
    "offset": ("number",),
    "buckets": ("number",),
    "separator": ("list",),
    "table": ("id", "list", "number"),
}


def infer_schema(
    paths: Data, config: DataConfig | None = None, *, require_label: bool = True, roles: bool = True
) -> Schema:
    """Infers what each column is, from about 65,000 rows at the starts of up to eight files.

    Args:
        paths: A file, folder, glob or URL, or a list of them; or a DataFrame, an Arrow table or a
            dict of columns.
        config: How to read the rows. What it says about a column overrules the guess.
        require_label: Whether data without a recognizable label is an error.
        roles: Whether to look for labels, a weight and a clock. A table of users or items has none.

    Raises:
        InputError: The data cannot be read, the label is unclear, or the config does not fit it.
    """
    config = config or DataConfig()
    data = open_source(paths, config)
    source, samples = data.name, _take_samples(data)
    cast = _roles(source, samples, config, require_label) if roles else {}
    overrides = _overrides(source, samples, config, cast)
    is_criteo = _CRITEO.keys() <= samples.keys()
    columns = [
        cast.get(name) or _column(name, sample, overrides[name], is_criteo and name in _CRITEO)
        for name, sample in samples.items()
    ]
    if not any(column.kind in ("number", "id", "list") for column in columns):
        left_out = "; ".join(Schema(columns=tuple(columns)).describe())
        raise InputError(f"{source}: no column is left to learn from ({left_out})")
    if config.group is not None:
        group: str | None = _find(source, samples, "data.group", config.group)
    else:
        ids = [column.name for column in columns if column.kind == "id"]
        users = names.match(_USERS, ids)
        group = next((users[name] for name in _USERS if name in users), None)
    time = None if config.time is None else _find(source, samples, "data.time", config.time)
    if time and not config.time_format and (why := heuristics.why_not_seconds(samples[time])):
        raise InputError(f"data.time: {names.quoted(time)} of {source} {why}")
    return Schema(columns=tuple(columns), group=group, time=time)


def _take_samples(source: DataSource) -> dict[str, ColumnSample]:
    """Samples each column, by canonical name and in the order of the first file with rows."""
    spread = np.unique(np.linspace(0, len(source.splits) - 1, _SAMPLE_FILES).round().astype(int))
    samples: dict[str, ColumnSample] = {}
    for index in spread:
        _add_samples(samples, source, source.splits[index], len(spread))
    for split in source.splits:  # Spark leaves many files without rows.
        if not samples:
            _add_samples(samples, source, split, 1)
    if not samples:
        raise InputError(f"{source.name}: there are no rows")
    return samples


def _add_samples(
    samples: dict[str, ColumnSample], source: DataSource, split: Split, files: int
) -> None:
    reader = source.with_hints(source.hints._replace(names=tuple(samples))).open(split)
    left = max(1, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(reader.names), 1)) // files)
    bytes_left = _SAMPLE_BYTES // files
    may_add = reader.sparse or not samples
    with contextlib.closing(reader.decoders()) as decoders:
        for decode in decoders:
            chunk = decode()
            if not chunk.rows:
                continue
            if len(chunk.faults) == chunk.rows and not source.hints.config.skip_bad_rows:
                raise InputError(f"{reader.name}, {chunk.place(0)}: {chunk.faults[0]}")
            known = {own: name for name, own in names.match(samples, chunk.names).items()}
            for spelling in chunk.names:
                name = known.get(spelling, names.canonical(spelling))
                if name in samples or may_add:
                    sample = samples.setdefault(name, ColumnSample(spelling, reader.typed))
                    sample.chunks.append((chunk, spelling, min(left, chunk.rows)))
            left, bytes_left = left - chunk.rows, bytes_left - chunk.nbytes
            if left <= 0 or bytes_left <= 0:
                break


def _find(source: str, samples: Mapping[str, ColumnSample], key: str, name: str) -> str:
    if found := names.match([name], list(samples)):
        return found[name]
    hint = names.suggestion(name, list(samples))
    raise InputError(f"{key}: {source} has no column {names.quoted(name)}; {hint}")


def _roles(
    source: str, samples: Mapping[str, ColumnSample], config: DataConfig, require_label: bool
) -> dict[str, Column]:
    """Finds the labels and the weight."""
    roles = labels.infer_labels(source, samples, config, require_label)
    if config.weight is not None:
        weight = _find(source, samples, "data.weight", config.weight)
        if weight in roles:
            raise InputError(f"data.weight: {names.quoted(weight)} is the label")
        roles[weight] = Column(name=weight, kind="weight", reason="set in the config")
    elif "sample_weight" in samples and not names.match(config.columns, ["sample_weight"]):
        by_name = Column(name="sample_weight", kind="weight", reason="by its name")
        roles.setdefault(by_name.name, by_name)
    return roles


def _overrides(
    source: str,
    samples: Mapping[str, ColumnSample],
    config: DataConfig,
    roles: Mapping[str, Column],
) -> dict[str, dict[str, Any]]:
    """The settings that the config gives each column: patterns in order, then exact names."""
    overrides: dict[str, dict[str, Any]] = {name: {} for name in samples}
    for key in sorted(config.columns, key=lambda key: "*" not in key):
        settings = config.columns[key].model_dump(exclude_none=True)
        if "*" in key and names.canonical(key) not in samples:
            pattern = ".*".join(map(re.escape, names.canonical(key).split("*")))
            chosen = [name for name in samples if re.fullmatch(pattern, name)]
            if not chosen:
                raise InputError(f"data.columns: {names.quoted(key)} matches no column of {source}")
        else:
            chosen = [_find(source, samples, "data.columns", key)]
            if chosen[0] in roles and settings:
                raise InputError(
                    f"data.columns: {names.quoted(key)} is the {roles[chosen[0]].kind}"
                )
        for name in chosen:
            # An exact name that changes the kind has no use for what a pattern said.
            changed = "*" not in key and settings.get("kind") not in (None, _kind(overrides[name]))
            inherited = {} if changed and _kind(overrides[name]) else overrides[name]
            overrides[name] = inherited | settings
    return overrides


def _kind(settings: Mapping[str, Any]) -> str | None:
    """The kind that settings state or imply."""
    implied = (
        kinds[0] for key, kinds in _APPLIES_TO.items() if key in settings and len(kinds) == 1
    )
    return settings.get("kind") or next(implied, None)


def _column(name: str, sample: ColumnSample, settings: dict[str, Any], criteo: bool) -> Column:
    if kind := _kind(settings):
        reason = "set in the config"
    elif criteo:
        kind, reason = _CRITEO[name], "Criteo's layout"
    elif labels.is_outcome(name, sample):
        kind, reason = "ignore", "it looks like another outcome, unknown when predicting"
    else:
        kind, reason = heuristics.guess_kind(name, sample)
    if kind == "ignore":
        return Column(name=name, kind="ignore", reason=reason)
    where = f"data.columns, {names.quoted(name)}"
    if not sample.usable:
        raise InputError(f"{where}: its type holds neither ids nor numbers")
    for key in settings.keys() - {"kind"}:
        if kind not in _APPLIES_TO[key]:
            raise InputError(f"{where}: `{key}` does not apply to the kind {kind!r}")
    fields = settings | {"name": name, "kind": kind, "reason": reason}
    if kind == "number":
        fields |= _number_fields(where, sample, settings, criteo)
    elif kind == "list" and "separator" not in fields and not sample.is_list:
        fields["separator"] = heuristics.guess_separator(sample.texts) or "|"
    return Column.model_validate(fields | {"holds": sample.holds(as_ids=kind != "number")})


def _number_fields(
    where: str, sample: ColumnSample, settings: Mapping[str, Any], criteo: bool
) -> dict[str, Any]:
    transform = settings.get("transform") or (
        "log" if criteo or "offset" in settings else heuristics.guess_transform(sample.numbers)
    )
    buckets = settings.get("buckets", transform != "none")
    if "offset" in settings and transform != "log":
        raise InputError(f"{where}: `offset` applies only to the transform 'log'")
    if transform == "bucket" and not buckets:
        raise InputError(f"{where}: the transform 'bucket' needs buckets")
    if buckets is True and transform != "log":
        buckets = heuristics.quantile_bounds(sample.numbers) or True
    fields: dict[str, Any] = {"transform": transform, "buckets": buckets}
    if transform == "standardize" and len(sample.numbers):
        fields["mean"] = float(sample.numbers.mean())
        fields["deviation"] = float(np.float32(sample.numbers.std())) or 1.0
    return fields
