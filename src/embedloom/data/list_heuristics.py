"""Guessing how a column's lists are written, and whether they hold ids, weights or a vector."""

import re
from typing import Any

import numpy as np

from embedloom.data.chunks import Lists, Texts
from embedloom.data.lists import SEPARATORS, ListSyntax
from embedloom.data.sampling import ColumnSample
from embedloom.data.schema import Kind
from embedloom.keys.text import MISSING_WORDS

_NEVER_IN_IDS = "|\x1d\x03\x02"
_WRAPPED = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*|)\)|[A-Za-z]+\(\[(.*)\].*\)", re.DOTALL)
_INTERVAL = re.compile(r"\([^,]*,[^,]*\]|\[[^,]*,[^,]*\)")
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_FLOAT = re.compile(rf"{_NUMBER}|-?[0-9]+,[0-9]+")
_WEIGHTED = re.compile(rf"(.+): ?({_NUMBER})")
_ROWS = 1000
_ITEMS = 20_000


def guess_separator(texts: list[str]) -> str | None:
    """Returns the characters between the items of these texts, or None if they are not lists."""
    if not texts or any(map(_INTERVAL.fullmatch, texts)):
        return None
    matches = [_WRAPPED.fullmatch(text) for text in texts]
    if sum(map(bool, matches)) > 0.9 * len(texts):
        insides = [match[match.lastindex or 0].strip() for match in matches if match]
        for separator in "," + SEPARATORS:
            if any(separator in inside for inside in insides):
                return separator
        return None if texts[0].startswith("{") else ","  # "{...}" may well be a GUID.
    # A control character can be nothing else. TorchEasyRec has one within the steps of a sequence.
    controls = [mark for mark in "\x1d\x03\x02" if any(mark in text for text in texts)]
    for separator in "|;^\t, ":
        if _separates(separator, texts):
            return separator + "".join(controls)
    return "".join(controls) or None


def groups_of_three(texts: list[str]) -> bool:
    """Whether texts such as `110,111,112` are lists: a number's first group may be shorter."""
    same = all(re.fullmatch(r"[0-9]{3}([, ][0-9]{3})*", text) for text in texts)
    return same and len(set(map(len, texts))) > 2


def guess_kind(sample: ColumnSample, why_list: str) -> tuple[Kind, str]:
    """Tells a list of ids from a vector. Returns the kind and the reason."""
    if sample.is_map:
        return "list", "it maps ids to weights"
    rows = item_texts(sample, ListSyntax(_guess_separator(sample) or ""))
    items = [item for row in rows for item in row if item not in ("", *MISSING_WORDS)]
    if not items or not all(map(_FLOAT.fullmatch, items)):
        return "list", why_list
    numbers = np.array([float(item.replace(",", ".")) for item in items])
    lengths = np.array([len(row) for row in rows])
    fixed = np.bincount(lengths).max() >= 0.9 * len(lengths)
    if (numbers % 1).any():
        if fixed:
            return "vector", "lists of fractions, all of one length"
        return "ignore", "lists of fractions that differ in length are neither ids nor a vector"
    quantized = np.mean(numbers < -1) > 0.2 and np.abs(numbers).max() < 2**16
    if fixed and np.median(lengths) > 2 and (quantized or set(numbers) == {0, 1}):
        return "vector", "lists of small numbers, all of one length"
    return "list", why_list


def guess_syntax(sample: ColumnSample, kind: Kind, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a `Column`'s `separator`, `other_separators` and `weight_separator`."""
    separator = settings.get("separator") or _guess_separator(sample)
    separator = separator or (None if sample.is_list else "|")
    rows = item_texts(sample, ListSyntax(separator or "", settings.get("weight_separator") or ":"))
    items = [item for row in rows for item in row]
    # Words may well come with a comma or a space one day, unlike codes.
    coded = all(any(map(str.isdigit, item)) for item in items if item)
    usual = SEPARATORS if coded and items else _NEVER_IN_IDS + ",;" * (separator is None)
    in_use = "".join([*items, separator or ""])
    others = "".join(mark for mark in usual if mark not in in_use)
    weight_separator = settings.get("weight_separator")
    if weight_separator is None and kind == "list" and (sample.is_map or _are_weighted(rows)):
        weight_separator = ":"
    return {
        "separator": separator,
        "other_separators": others.replace(weight_separator or "\0", ""),
        "weight_separator": weight_separator or None,
    }


def item_texts(sample: ColumnSample, syntax: ListSyntax) -> list[list[str]]:
    """Returns the items of some lists that are not empty."""
    parts = sample.split(syntax)
    rows = sum(int((part.lengths > 0).sum()) for part in parts)
    items = sum(len(part.items) for part in parts)
    share = min(_ROWS / max(rows, 1), _ITEMS / max(items, 1))
    return [row for part in parts for row in _some_rows(part, share)]


def _some_rows(lists: Lists, share: float) -> list[list[str]]:
    rows, offsets = np.flatnonzero(lists.lengths), lists.offsets
    chosen = np.random.RandomState(0).permutation(rows)[: int(np.ceil(share * len(rows)))]
    spans = (range(offsets[row], offsets[row] + lists.lengths[row]) for row in chosen)
    return [[lists.items.text(item, 0) for item in span] for span in spans]


def _guess_separator(sample: ColumnSample) -> str | None:
    # Beside files with native lists, others may hold the same column as text.
    if sample.is_list and not any(isinstance(cells, Texts) for cells, _ in sample.grids):
        return None
    return " " if sample.stated_kind == "list" else guess_separator(sample.texts)  # as in RecBole


def _separates(separator: str, texts: list[str]) -> bool:
    lists = [text.split(separator) for text in texts if separator in text]
    if not lists or len(lists) < len(texts) / 50:
        return False
    items = [item.strip() for row in lists for item in row if item.strip()]
    if separator == "|" or all(" " not in i and any(map(str.isdigit, i)) for i in items):
        return True
    varies = len({text.count(separator) for text in texts}) > 1
    worded = separator != " " and varies and sum(" " in item for item in items) < len(items) / 4
    # "Washington, DC" is one id: the items of real lists come in several combinations.
    distinct = [i.strip() for text in set(map(str.strip, texts)) for i in text.split(separator)]
    return worded and len(set(distinct)) < len(distinct)


def _are_weighted(rows: list[list[str]]) -> bool:
    """`t7:0.8` is an id with a weight, but `city:5` and `tag:7` are ids."""
    pairs = [[match for item in row if (match := _WEIGHTED.fullmatch(item))] for row in rows]
    found = [match for row in pairs for match in row]
    if not found or len(found) < sum(map(len, rows)) / 2:
        return False
    weights = {float(match[2]) for match in found}
    if any(weight % 1 for weight in weights):
        return True
    once_each = all(len({match[1] for match in row}) == len(row) for row in pairs)
    return once_each and len({match[1] for match in found}) > len(weights)
