"""Inferring a schema: what the config says, and a guess wherever it says nothing."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedloom.data import heuristics, labels, list_heuristics, names
from embedloom.data.config import DataConfig
from embedloom.data.heuristics import Guess
from embedloom.data.histories import link_histories
from embedloom.data.leaks import leave_out_leaks
from embedloom.data.lists import ListSyntax
from embedloom.data.sampling import ColumnSample, take_samples
from embedloom.data.schema import INPUTS, STATED, Column, Kind, Schema
from embedloom.data.sources import Data, open_source
from embedloom.errors import InputError

Samples = Mapping[str, ColumnSample]
Settings = dict[str, Any]

_USERS = ("user_id", "user", "uid", "customer_id", "member_id", "visitor_id")
_CRITEO: dict[str, Kind] = {
    **dict.fromkeys(map(names.canonical, names.CRITEO_COUNTS), "number"),
    **dict.fromkeys(map(names.canonical, names.CRITEO_IDS), "id"),
}
_APPLIES_TO: dict[str, tuple[Kind, ...]] = {
    "both": ("id", "number"),
    "transform": ("number",),
    "offset": ("number",),
    "buckets": ("number",),
    "table": ("id", "list", "number"),
    "separator": ("list", "vector"),
    "weight_separator": ("list",),
    "max_length": ("list",),
    "newest": ("list",),
    "candidate": ("list",),
    "dim": ("vector",),
    "parts": ("time",),
}
_NO_CLOCK = "none"
_DAY = 86_400


def infer_schema(
    paths: Data, config: DataConfig | None = None, *, require_label: bool = True, roles: bool = True
) -> Schema:
    """Infers what each column is, from about 65,000 rows of up to eight files.

    Args:
        paths: A file, folder, glob or URL, or a list of them; or a DataFrame, an Arrow table or a
            dict of columns.
        config: How to read the rows. What it says about a column overrules the guess.
        require_label: Whether data without a recognizable label is an error.
        roles: Whether to look for labels, a weight and a clock. A table of users or items has none.

    Raises:
        InputError: The data cannot be read, the label is unclear, a column may give the label away,
            or the config does not fit the data.
    """
    return link_histories(*infer_columns(paths, config, require_label=require_label, roles=roles))


def infer_columns(
    paths: Data,
    config: DataConfig | None = None,
    *,
    require_label: bool = True,
    roles: bool = True,
    plain: bool = False,
) -> tuple[Schema, dict[str, ColumnSample]]:
    """Like `infer_schema`, but stops before `link_histories`, and returns that one's arguments.

    With `plain`, each column is just an id, a list of ids or a number, as a retriever needs.
    """
    config = config or DataConfig()
    data = open_source(paths, config)
    source, samples = data.name, take_samples(data)
    if roles and labels.shows_one_class(source, samples, config):
        samples = take_samples(data, everywhere=True)
    cast = _roles(source, samples, config, require_label) if roles else {}
    settings = _settings(source, samples, config, cast)
    criteo = _CRITEO if _CRITEO.keys() <= samples.keys() else {}
    guesses = {
        name: _guess(name, samples, settings[name], criteo.get(name), config.time_format)
        for name in samples
        if name not in cast
    }
    clock = _clock(source, samples, guesses, config) if roles and not plain else None
    columns = dict(cast)
    for name, guess in guesses.items():
        if guess.kind == "time" and guess.reason != STATED and name != clock:
            guess = Guess("ignore", "a point in time, and later data will have others")
        if plain:
            guess = _plain_guess(name, guess, samples[name], settings[name])
        own = settings[name] | ({"weight_separator": ""} if plain and guess.kind == "list" else {})
        if name in criteo and guess.kind == "number":
            own = {"transform": "log"} | own
        columns[name] = _column(name, samples[name], guess, own, config.time_format)
    if clock:
        time_format = _time_format(clock, samples[clock], config.time_format)
        columns[clock] = columns[clock].model_copy(update={"time_format": time_format})
    if not plain:
        columns |= leave_out_leaks(source, columns, samples, [n for n in samples if settings[n]])
    schema = Schema(columns=tuple(columns[name] for name in samples), time=clock)
    if not schema.of_kind(*INPUTS):
        left_out = "; ".join(schema.describe())
        raise InputError(f"{source}: no column is left to learn from ({left_out})")
    if config.group is not None:
        group: str | None = _find(source, samples, "data.group", config.group)
    else:
        users = names.match(_USERS, [column.name for column in schema.of_kind("id")])
        group = next((users[name] for name in _USERS if name in users), None)
    return schema.model_copy(update={"group": group}), samples


def _find(source: str, samples: Samples, key: str, name: str) -> str:
    if found := names.match([name], list(samples)):
        return found[name]
    hint = names.suggestion(name, list(samples))
    raise InputError(f"{key}: {source} has no column {names.quoted(name)}; {hint}")


def _roles(
    source: str, samples: Samples, config: DataConfig, require_label: bool
) -> dict[str, Column]:
    """Finds the labels and the weight."""
    roles = labels.infer_labels(source, samples, config, require_label)
    if config.weight is not None:
        weight = _find(source, samples, "data.weight", config.weight)
        if weight in roles:
            raise InputError(f"data.weight: {names.quoted(weight)} is the label")
        roles[weight] = Column(name=weight, kind="weight", reason=STATED)
    elif "sample_weight" in samples and not names.match(config.columns, ["sample_weight"]):
        by_name = Column(name="sample_weight", kind="weight", reason="by its name")
        roles.setdefault(by_name.name, by_name)
    return roles


def _settings(
    source: str, samples: Samples, config: DataConfig, roles: Mapping[str, Column]
) -> dict[str, Settings]:
    """The settings that the config gives each column: patterns in order, then exact names."""
    found: dict[str, Settings] = {name: {} for name in samples}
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
            # A change of kind has no use for what an earlier pattern said.
            before = _kind(found[name])
            changed = settings.get("kind") not in (None, before)
            dropped = changed and (settings["kind"] == "ignore" or ("*" not in key and before))
            found[name] = ({} if dropped else found[name]) | settings
    return found


def _kind(settings: Settings) -> Kind | None:
    """The kind that settings state or imply."""
    implied = (
        kinds[0] for key, kinds in _APPLIES_TO.items() if key in settings and len(kinds) == 1
    )
    return settings.get("kind") or next(implied, None)


def _guess(
    name: str, samples: Samples, settings: Settings, criteo: Kind | None, time_format: str | None
) -> Guess:
    sample = samples[name]
    if kind := _kind(settings):
        return Guess(kind, STATED)
    if criteo:
        guess = Guess(criteo, "Criteo's layout")
    elif name == names.positional(0) and not any(map(_is_positional, list(samples)[1:])):
        guess = heuristics.guess_kind("unnamed:_0", sample, time_format)  # as pandas calls it
    elif labels.is_outcome(name, sample) and not settings:
        guess = Guess("ignore", labels.ANOTHER_OUTCOME)
    else:
        guess = heuristics.guess_kind(name, sample, time_format)
    for kinds in (_APPLIES_TO[key] for key in settings):
        if guess.kind not in kinds:
            guess = Guess(kinds[0], STATED)
    return guess


def _is_positional(name: str) -> bool:
    return name.startswith("column_")


def _plain_guess(name: str, guess: Guess, sample: ColumnSample, settings: Settings) -> Guess:
    beyond = [key for key in ("both", "weight_separator", "candidate") if settings.get(key)]
    if guess.kind in ("vector", "time") and guess.reason != STATED:
        return Guess("ignore", "a retriever takes no vectors")
    if beyond or guess.kind in ("vector", "time"):
        what = f"`{beyond[0]}`" if beyond else f"the kind {guess.kind!r}"
        raise InputError(f"{names.quoted(name)}: {what} is not for a retriever's features")
    numeric = guess.both and len(sample.numbers) == len(sample.keys)
    # With a bucket for each value, a number serves as an id too.
    few = numeric and heuristics.has_few_values(sample.numbers)
    return Guess("number" if few else guess.kind, guess.reason)


def _clock(
    source: str, samples: Samples, guesses: dict[str, Guess], config: DataConfig
) -> str | None:
    """Finds the column that says when each row happened, and says so in its guess."""
    if config.time == _NO_CLOCK and not names.match([_NO_CLOCK], list(samples)):
        return None
    if config.time is not None:
        name = _find(source, samples, "data.time", config.time)
        if not samples[name].usable or samples[name].is_list:
            raise InputError(f"data.time: {names.quoted(name)} of {source} holds no times")
        if not config.time_format and heuristics.holds_day_numbers(samples[name]):
            raise InputError(
                f"data.time: {names.quoted(name)} of {source} holds a spreadsheet's day numbers; "
                "save them as dates, such as 2024-01-31 08:00"
            )
        return name
    owners = names.match([*names.USERS, *names.ITEMS], list(samples)).values()
    merits = {}
    for name, guess in guesses.items():
        sample = samples[name]
        if guess.reason == STATED and guess.kind == "ignore":  # No input, but maybe the clock.
            guess = heuristics.guess_kind(name, sample, config.time_format)
        if guess.kind != "time" or len(sample.keys) < 0.9 * len(sample.row_keys):
            continue
        seconds = sample.seconds(_time_format(name, sample, config.time_format))
        seconds = seconds[np.isfinite(seconds)]
        rising = np.mean(np.diff(seconds) >= 0) if len(seconds) > 1 else 1
        in_order = abs(rising - 0.5) > 0.48
        # The day on which a user signed up or an item came out is not the time of the row.
        if not any(sample.follows(samples[owner]) for owner in owners if samples[owner].usable):
            merits[name] = len(np.unique(seconds)) * (10 if in_order else 1)
    clock = max(merits, key=merits.__getitem__, default=None)
    if clock and guesses[clock].reason != STATED:
        guesses[clock] = Guess("time", "the time of each row")
    if config.time_format and not clock and all(g.kind != "time" for g in guesses.values()):
        raise InputError(f"data.time_format: no column of {source} has times in this format")
    return clock


def _time_format(name: str, sample: ColumnSample, stated: str | None) -> str | None:
    formats = heuristics.guess_time_format(sample, stated)
    if len(formats) > 1 and not stated:
        raise InputError(
            f"column {names.quoted(name)}: its dates may start with the day or with the month; "
            f"set data.time_format to {' or '.join(map(repr, formats))}"
        )
    return formats[0] if len(formats) == 1 else stated


def _column(
    name: str, sample: ColumnSample, guess: Guess, settings: Settings, time_format: str | None
) -> Column:
    where, kind = f"data.columns, {names.quoted(name)}", guess.kind
    both = settings.get("both", guess.both and "table" not in settings)
    for key in sorted(settings.keys() - {"kind"}):
        if kind not in _APPLIES_TO[key] and not (both and "number" in _APPLIES_TO[key]):
            raise InputError(f"{where}: `{key}` does not apply to the kind {kind!r}")
    if kind == "ignore":
        return Column(name=name, kind="ignore", reason=guess.reason)
    if not sample.usable or (sample.is_map and kind != "list"):
        raise InputError(f"{where}: its type holds neither ids nor numbers")
    if sample.is_list and kind == "number" and (sample.row_keys == np.iinfo(np.int64).max).any():
        raise InputError(f"{where}: it holds lists, so its kind is 'vector' or 'list'")
    fields = settings | {"name": name, "kind": kind, "reason": guess.reason, "both": both}
    if kind == "number" or both:
        fields |= _number_fields(where, sample, settings, both)
    elif kind == "id":
        fields["notation"] = heuristics.guess_id_notation(sample, sample.texts)
    elif kind == "time":
        fields["time_format"] = _time_format(name, sample, time_format)
        seconds = sample.seconds(fields["time_format"])
        whole_days = not (seconds[np.isfinite(seconds)] % _DAY).any()
        fields.setdefault("parts", ["weekday"] if whole_days else ["hour", "weekday"])
    else:
        fields |= list_heuristics.guess_syntax(sample, kind, settings)
        syntax = Column.model_validate(fields).list_syntax
        if kind == "vector":
            fields |= _vector_fields(where, sample, syntax, settings.get("dim"))
        else:
            items = [item for row in list_heuristics.item_texts(sample, syntax) for item in row]
            if separator := syntax.weight_separator:
                items = [item.rpartition(separator)[0] for item in items]
            fields["notation"] = heuristics.guess_id_notation(sample, items)
    if kind in ("id", "list", "number"):
        fields["holds"] = sample.holds(as_ids=kind != "number" and not both)
    return Column.model_validate(fields)


def _number_fields(where: str, sample: ColumnSample, settings: Settings, both: bool) -> Settings:
    numbers = sample.numbers
    transform = settings.get("transform") or ("log" if "offset" in settings else "robust")
    # A flag tells its values apart without buckets, and so does the id of a number with few values.
    flag = heuristics.is_flag(numbers) and len(numbers) == len(sample.row_keys)
    apart = flag or (both and heuristics.has_few_values(numbers) and len(set(numbers)) > 2)
    needed = "table" in settings and not both
    usual = transform != "none" and not (transform == "robust" and apart)
    buckets = settings.get("buckets", usual or needed)
    if "offset" in settings and transform != "log":
        raise InputError(f"{where}: `offset` applies only to the transform 'log'")
    if not buckets and (transform == "bucket" or needed):
        what = "`table`" if needed else "the transform 'bucket'"
        raise InputError(f"{where}: {what} needs buckets")
    notation = heuristics.guess_number_notation(sample)
    fields: Settings = {"transform": transform, "buckets": buckets, "notation": notation}
    if buckets is True and transform != "log":
        fields |= heuristics.guess_buckets(numbers)
    if transform == "robust":
        fields["mean"], fields["deviation"] = heuristics.robust_scale(numbers)
    elif transform == "standardize" and len(numbers):
        fields["mean"] = float(numbers.mean())
        fields["deviation"] = float(np.float32(numbers.std())) or 1.0
    return fields


def _vector_fields(
    where: str, sample: ColumnSample, syntax: ListSyntax, dim: int | None
) -> Settings:
    lengths = np.concatenate([part.lengths for part in sample.split(syntax)])
    if not dim and not lengths.any():
        raise InputError(f"{where}: it is empty in the sampled rows, so `dim` must be set")
    length = dim or int(np.bincount(lengths[lengths > 0]).argmax())
    rows = sample.read(lambda columns, name: columns.vectors(name, syntax, length))
    rows = np.ma.masked_invalid(rows[:: rows.size // (1 << 21) + 1].astype(np.float64))
    means, deviations = rows.mean(axis=0).filled(0), rows.std(axis=0).filled(0)
    return {
        "dim": length,
        "means": [heuristics.short(mean) for mean in means],
        "deviations": [heuristics.short(deviation) or 1.0 for deviation in deviations],
    }
