"""Labels: finding them, telling a binary one from a quantity, and reading their values."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from embedloom.data import names
from embedloom.data.columns import Columns
from embedloom.data.config import DataConfig, LabelConfig
from embedloom.data.names import listing, quoted
from embedloom.data.parsing import possible_values
from embedloom.data.sampling import ColumnSample
from embedloom.data.schema import STATED, Column, Label
from embedloom.errors import InputError

ANOTHER_OUTCOME = "it looks like another outcome, unknown when predicting"
"""The reason for leaving out a column of 0 and 1 that is named like a label."""

_LABELS = ("label", "labels", "target", "y")
_OUTCOMES = ("click", "clicked", "isclick", "isclicked", "clk", "conversion", "converted")
_NUMBERED = re.compile(r"labels?_?[0-9]+")
_CLASSES = [("negative", "positive"), ("neg", "pos"), ("-", "+"), ("bad", "good"), ("off", "on")]
_NEGATIONS = ("no", "not", "non", "un", "dis")
_ONES_PER_STRAY = 50
"""Among this many times as many ones, other numbers are taken for mistakes in a binary label."""
_SKEWNESS = 2.0
_LEAST_EVIDENCE = 20
"""One label implies another only if chance would have given this many exceptions."""


def infer_labels(
    source: str, samples: Mapping[str, ColumnSample], config: DataConfig, required: bool
) -> dict[str, Column]:
    """Returns the label columns by name, the leading one first.

    Args:
        source: The data's name, for messages.
        samples: Each column's sample, by canonical name.
        config: Its `label` and `labels` overrule the guesses.
        required: Whether data without a recognizable label is an error.

    Raises:
        InputError: It is unclear which column is the label or what its values mean, or the config
            does not fit the data.
    """
    if config.label is not None:
        chosen, reason = _named(source, list(samples), config.label), STATED
    else:
        chosen, reason = _by_name(source, samples, required), "by its name"
    settings = {_among(chosen, "data.labels", name): own for name, own in config.labels.items()}
    labels, values = {}, {}
    for position, name in enumerate(chosen):
        own = settings.get(name, LabelConfig())
        if config.label is None and not required and not is_binary(samples[name]):
            return {}
        labels[name], values[name] = _infer(source, name, samples[name], own, len(chosen) > 1)
        labels[name] = labels[name].model_copy(update={"position": position})
    for name, label in labels.items():
        stated = settings.get(name, LabelConfig()).implies
        labels[name] = label.model_copy(update={"implies": _implied(name, stated, labels, values)})
    _refuse_circles(labels)
    return {
        name: Column(name=name, kind="label", reason=reason, label=label)
        for name, label in labels.items()
    }


def shows_one_class(source: str, samples: Mapping[str, ColumnSample], config: DataConfig) -> bool:
    """Whether the first label has one value in the whole sample, as when a log is sorted by it."""
    if config.label is None:
        chosen = _by_name(source, samples, required=False)
    else:
        chosen = _named(source, list(samples), config.label)
    firsts = (samples[name] for name in chosen[:1])
    return any(s.usable and not s.is_list and len(np.unique(s.keys)) == 1 for s in firsts)


def read_labels(columns: Columns, labels: Sequence[Column]) -> np.ndarray:
    """Returns float32 [rows, labels], with NaN where a label is unknown. Notes the bad rows."""
    out = np.empty((columns.chunk.rows, len(labels)), np.float32)
    for values, column in zip(out.T, labels, strict=True):
        name, label = column.name, column.label
        values[:], empty = _read(columns, name, label)
        rule = f"the label must be {_allowed(label)}"
        if label.empty is None:
            columns.refuse(empty, name, rule, f"; {_ask_about_empty(name)}")
        if label.kind == "binary":
            stray = (values != 0) & (values != 1) & ~np.isnan(values)
            advice = "" if label.positive else f"; {_ask_about_strays(name)}"
            columns.refuse(stray, name, rule, advice)
    return out


def is_binary(sample: ColumnSample) -> bool:
    """Whether a column holds 0 and 1, or -1 and 1, in any spelling that reads as a number."""
    if not sample.usable or sample.is_list or not 0 < len(np.unique(sample.keys)) <= 8:
        return False
    found = set(np.unique(sample.numbers).tolist())
    return len(sample.numbers) > 0.9 * len(sample.keys) and (found <= {0, 1} or found == {-1, 1})


def is_outcome(name: str, sample: ColumnSample) -> bool:
    """Whether a column is binary and has a name that labels usually have."""
    return names.loose(name) in _LABELS + _OUTCOMES and is_binary(sample)


def _named(source: str, known: list[str], setting: str | list[str]) -> list[str]:
    """The columns that `data.label` names. Commas divide it, unless a column has that name."""
    if isinstance(setting, str):
        whole = names.match([setting], known)
        setting = [setting] if whole else [part.strip() for part in setting.strip("[]").split(",")]
    chosen = []
    for name in setting:
        if not (found := names.match([name], known)):
            hint = names.suggestion(name, known)
            raise InputError(f"data.label: {source} has no column {quoted(name)}; {hint}")
        if found[name] in chosen:
            raise InputError(f"data.label names {quoted(name)} twice")
        chosen.append(found[name])
    return chosen


def _by_name(source: str, samples: Mapping[str, ColumnSample], required: bool) -> list[str]:
    found = [name for name in samples if name == "label"]
    found = found or [name for name in samples if is_outcome(name, samples[name])]
    found = found or [name for name in samples if names.loose(name) in _LABELS + _OUTCOMES]
    if len(found) == 1:
        return found
    if not required:
        return []
    if not found and (numbered := list(filter(_NUMBERED.fullmatch, samples))):
        return numbered
    if likely := found or [name for name, sample in samples.items() if is_binary(sample)]:
        several = ", or to several, as in A,B" if len(likely) > 1 else ""
        raise InputError(
            f"{source}: cannot tell which column is the label; set data.label "
            f"({listing(likely)}?){several}"
        )
    raise InputError(
        f"{source}: no column is named as a label or holds only 0 and 1; set data.label to one of "
        f"{listing(list(samples))}"
    )


def _among(labels: Sequence[str], key: str, name: str) -> str:
    if found := names.match([name], labels):
        return found[name]
    raise InputError(f"{key}: {quoted(name)} is not a label; data.label gives {listing(labels)}")


def _infer(
    source: str, name: str, sample: ColumnSample, config: LabelConfig, several: bool
) -> tuple[Label, np.ndarray]:
    """Returns what one label is, and its value in each sampled row."""
    where, key = f"{source}: the label {quoted(name)}", f"data.labels.{name}"
    if not sample.usable or sample.is_list:
        raise InputError(f"{where} must hold one number or class in each row")
    fields: dict[str, Any] = config.model_dump(include={"positive", "unknown", "empty"})
    fields["empty"] = config.empty or ("unknown" if several else None)
    if config.positive is None and len(sample.numbers) < len(sample.keys) / 2:
        fields["negative"], fields["positive"] = _classes(where, key, sample)
    if fields["positive"] and config.kind not in (None, "binary"):
        raise InputError(f"{where} holds classes, so {key}.kind cannot be {config.kind!r}")
    values = sampled(sample, Label(**fields))
    known = values[np.isfinite(values)].astype(np.float64)
    if config.positive is not None and not known.any():
        seen = listing(sorted(set(sample.texts)))
        raise InputError(f"{where} is never {quoted(config.positive)}; it holds {seen}")
    if several and not config.empty and 0 < len(known) < len(values) / 2 and (known == 1).all():
        raise InputError(f"{where} holds only 1 or nothing; {_ask_about_empty(name)}")

    if several and len(values) and not len(known) and not config.kind:
        raise InputError(
            f"{where} has no value in the sampled rows; take it out of data.label, or set "
            f"{key}.kind if other rows have one"
        )

    kind = config.kind or _guess_kind(where, name, known)
    if kind == "binary":
        fields["signed"] = fields["positive"] is None and not (known == 0).any()
        values = sampled(sample, Label(**fields))
        known = values[(values == 0) | (values == 1)].astype(np.float64)
    elif kind == "tweedie" and known.sum() < 0:
        raise InputError(f"{where} is negative on average, so {key}.kind cannot be 'tweedie'")
    if len(known):
        fields["mean"] = float(np.float32(known.mean()))
    if kind != "binary" and len(known):
        fields["deviation"] = float(np.float32(known.std())) or 1.0
    return Label(kind=kind, **fields), values


def _classes(where: str, key: str, sample: ColumnSample) -> tuple[str, str]:
    """Returns the words for 0 and for 1 of a label that holds text."""
    seen = sorted({text.strip().casefold() for text in sample.texts})
    for pair in (seen, seen[::-1]) if len(seen) == 2 else ():
        negative, positive = pair
        negated = (names.loose(word + positive) for word in _NEGATIONS)
        if (negative, positive) in _CLASSES or names.loose(negative) in negated:
            return negative, positive
    raise InputError(
        f"{where} holds text ({listing(seen, 6)}); set {key}.positive to the value that counts as 1"
    )


def _guess_kind(
    where: str, name: str, known: np.ndarray
) -> Literal["binary", "regression", "tweedie"]:
    ones, zeros, minus_ones = (int((known == value).sum()) for value in (1, 0, -1))
    strays = len(known) - ones - max(zeros, minus_ones)
    if strays == 0 or (ones and strays <= max(1, ones / _ONES_PER_STRAY)):
        return "binary"
    if ones + zeros + minus_ones == len(known):
        raise InputError(f"{where} holds -1, 0 and 1; {_ask_about_strays(name, '-1')}")
    if strays <= ones / 4 and not (known == 2).any():  # A count would not skip the 2.
        return "binary"
    # A few refunds do not make an amount any less skewed.
    amount = -known[known < 0].sum() <= known[known > 0].sum() / 10
    skewed = np.mean((known - known.mean()) ** 3) > _SKEWNESS * known.std() ** 3
    return "tweedie" if amount and (skewed or zeros > len(known) / 2) else "regression"


def _implied(
    name: str, stated: str | None, labels: Mapping[str, Label], values: Mapping[str, np.ndarray]
) -> str | None:
    """The rarest binary label that is 1 wherever this one is above 0, as a click for a purchase."""
    others = [other for other in labels if other != name and labels[other].kind == "binary"]
    if stated is not None:
        key = f"data.labels.{name}.implies"
        if (found := _among(list(labels), key, stated)) not in others:
            raise InputError(f"{key}: {quoted(stated)} must be another label, and a binary one")
        if labels[name].kind == "regression":
            raise InputError(f"{key} needs data.labels.{name}.kind to be 'binary' or 'tweedie'")
        if _is_conditional(values[name], values[found]):
            raise InputError(
                f"{key} needs {quoted(name)} to be 0 where {quoted(found)} is 0, but it is mostly "
                f"unknown there; set data.labels.{name}.empty=zero"
            )
        return found
    if labels[name].kind == "regression":
        return None
    occurs = values[name] > 0
    # Two binary labels that are the same would imply each other.
    least = occurs.sum() + (labels[name].kind == "binary")
    for other in sorted(others, key=lambda other: labels[other].mean):
        if len(values[other]) == len(occurs) and (values[other] == 1).sum() >= least:
            expected = occurs.sum() * (1 - labels[other].mean)
            if expected >= _LEAST_EVIDENCE and (values[other][occurs] == 1).all():
                return None if _is_conditional(values[name], values[other]) else other
    return None


def _is_conditional(values: np.ndarray, other: np.ndarray) -> bool:
    """Whether a label is mostly unknown where another is 0, so that it predicts given that one."""
    if len(values) != len(other):
        return False
    without, given = (~np.isnan(values[other == value]) for value in (0, 1))
    return 2 * int(without.sum()) * len(given) < int(given.sum()) * len(without)


def _refuse_circles(labels: Mapping[str, Label]) -> None:
    for name in labels:
        chain = [name]
        while (implied := labels[chain[-1]].implies) is not None:
            if implied in chain:
                raise InputError(f"data.labels: {listing(chain)} imply each other in a circle")
            chain.append(implied)


def sampled(sample: ColumnSample, label: Label) -> np.ndarray:
    """Returns a label's value in each sampled row, or NaN."""

    def values_of(columns: Columns, name: str) -> np.ndarray:
        values, _ = _read(columns, name, label)
        values[list(columns.faults)] = np.nan
        return values

    return sample.read(values_of)


def _read(columns: Columns, name: str, label: Label) -> tuple[np.ndarray, np.ndarray]:
    """Returns a label's values, and which rows are empty. A word that is no class gives inf."""
    if label.positive is None:
        values = columns.numbers([name])[:, 0]
    else:
        keys = columns.single_keys(name)
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        classes = [_class_of(text, label) for text in columns.texts(name, firsts)]
        values = np.array(classes, np.float32)[inverse]
    empty = np.isnan(values)
    if label.unknown is not None:
        stored = values if label.positive is None else _as_numbers(columns, name)
        values[stored == np.float32(label.unknown)] = np.nan
    if label.signed:
        values[values == -1] = 0
    if label.empty == "zero":
        values[empty] = 0
    return values, empty


def _as_numbers(columns: Columns, name: str) -> np.ndarray:
    """A column's numbers, without taking its words for faults."""
    return Columns(columns.chunk, columns.spellings).numbers([name])[:, 0]


def _class_of(text: str, label: Label) -> float:
    assert label.positive is not None
    text, numbers = text.strip().casefold(), possible_values(text)
    if text == label.positive.strip().casefold() or numbers & possible_values(label.positive):
        return 1.0
    if text == label.negative:
        return 0.0
    if any(map(np.isnan, numbers)):
        return np.nan
    return 0.0 if label.negative is None else np.inf


def _allowed(label: Label) -> str:
    if label.kind != "binary":
        return "a number"
    if label.positive is None:
        return "-1 or 1" if label.signed else "0 or 1"
    return f"{quoted(label.negative) if label.negative else 'a class'} or {quoted(label.positive)}"


def _ask_about_empty(name: str) -> str:
    return f"set data.labels.{name}.empty to 'zero' or to 'unknown', as the case is"


def _ask_about_strays(name: str, value: str = "NUMBER") -> str:
    key = f"data.labels.{name}"
    return (
        f"set {key}.kind=regression if it is a quantity, or {key}.unknown={value} if that stands "
        "for no label"
    )
