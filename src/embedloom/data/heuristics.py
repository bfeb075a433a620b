"""Guessing what a column is, from its name and a sample of its values. Each guess has a reason."""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedloom.data.chunks import Cells, Chunk, Lists, Numbers, Texts
from embedloom.data.columns import Columns, value_type
from embedloom.data.config import Transform
from embedloom.data.parsing import possible_values
from embedloom.data.schema import Kind
from embedloom.keys.text import MISSING_KEY, MISSING_WORDS


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ENTITIES = _words(
    "user item product movie customer member visitor client account device session query shop"
    " seller store author creator video song artist ad campaign advertiser publisher site app"
    " uid userid itemid movieid sku"
)
_ID_ENDINGS = _ENTITIES | _words(
    "id ids key code hash uuid guid zip zipcode postcode category cat cate type class group genre"
    " brand city country region channel segment tag tags ip os model"
)
_QUANTITIES = _words(
    "count counts cnt num n total sum avg mean age price amount cost income revenue spend score"
    " rating rate ratio duration length len size days hours minutes seconds secs ms year years"
    " views clicks visits impressions purchases likes quantity qty distance weight height bytes"
)
_TIMES = _words("time timestamp ts date datetime dt at when epoch created updated")
_INDEXES = re.compile(
    r"column_1|unnamed:.*|_*index(_level_\d+_*)?|idx|row(_?(id|no|num|number))?|id"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}})([ T]\d.*)?"
)
_DIGIT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_WHOLE = re.compile(r"-?[0-9]+([.,]0+)?")
_FEW = 64
"""Up to this many values of a number each get a bucket, which serves counts and ids alike."""
_SAMPLE_TEXTS = 1000
_DIGIT_DATES = 19e6, 21e6  # as in 20240131
_SPREADSHEET_DAYS = 36_526, 55_000  # the years 2000 to 2050


@dataclass
class ColumnSample:
    """The sampled values of one column. Missing values and undecodable rows are left out."""

    spelling: str
    typed: bool
    chunks: list[tuple[Chunk, str, int]] = field(default_factory=list)
    """Each with the column's name in it, and how many of its rows belong to the sample."""

    @functools.cached_property
    def _cells(self) -> list[Cells | None]:
        return [(chunk.cells(name) or (None,))[0] for chunk, name, _ in self.chunks]

    @property
    def usable(self) -> bool:
        """Whether its type can hold ids or numbers."""
        return all(cells is not None for cells in self._cells)

    @property
    def is_list(self) -> bool:
        """Whether it holds native lists. TFRecords store single values as lists too."""
        return any(
            isinstance(cells, Lists) and (name in chunk.arrays or (cells.lengths > 1).any())
            for cells, (chunk, name, _) in zip(self._cells, self.chunks, strict=True)
        )

    @property
    def is_binary(self) -> bool:
        """Whether it holds bytes that are not text, such as packed UUIDs."""
        grids = (chunk.cells(name) or (None, 0) for chunk, name, _ in self.chunks)
        texts = (cells.arrow(index) for cells, index in grids if isinstance(cells, Texts))
        return any(pa.types.is_large_binary(array.type) for array in texts)

    @property
    def lists_fractions(self) -> bool:
        """Whether it holds lists of numbers that are not whole."""
        items = (cells.items for cells in self._cells if isinstance(cells, Lists))
        return any(isinstance(i, Numbers) and (i.values % 1 > 0).any() for i in items)

    @functools.cached_property
    def texts(self) -> list[str]:
        """Some of the values, as text."""
        keys = self._keys
        rows = np.flatnonzero(keys != MISSING_KEY)
        # At random: a stride would see only one phase of data that repeats.
        rows = np.sort(np.random.RandomState(0).permutation(rows)[:_SAMPLE_TEXTS])
        texts, first = [], 0
        for chunk, name, count in self.chunks:
            values = Columns(chunk, {name: name})
            texts += values.texts(name, rows[(first <= rows) & (rows < first + count)] - first)
            first += count
        return [text for text in texts if text and text not in MISSING_WORDS]

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        parts = []
        for chunk, name, count in self.chunks:
            values = Columns(chunk, {name: name})
            keys = values.single_keys(name)
            inexact = [row for row in values.faults if row not in chunk.faults]
            keys[inexact] = np.iinfo(np.int64).max  # Present, though no key can be made of them.
            keys[list(chunk.faults)] = MISSING_KEY
            parts.append(keys[:count])
        return np.concatenate(parts)

    @property
    def keys(self) -> np.ndarray:
        """The values as keys."""
        return self._keys[self._keys != MISSING_KEY]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The values that are numbers."""
        parts = []
        for chunk, name, count in self.chunks:
            numbers = Columns(chunk, {name: name}).numbers([name])[:, 0]
            numbers[list(chunk.faults)] = np.nan
            parts.append(numbers[:count])
        joined = np.concatenate(parts).astype(np.float64)
        return joined[~np.isnan(joined)]

    def holds(self, as_ids: bool) -> str | None:
        """Returns the value for `Column.holds`."""
        chunk, name, _ = self.chunks[0]
        return value_type(chunk, name, self.typed, as_ids)


class Guess(NamedTuple):
    """A column's kind, and the reason that is shown to the user."""

    kind: Kind
    reason: str


def guess_kind(name: str, sample: ColumnSample) -> Guess:
    """Guesses whether a column is a number, an id, a list or of no use."""
    if not sample.usable:
        return Guess("ignore", "its type holds neither ids nor numbers")
    if sample.is_list:
        if sample.lists_fractions:
            return Guess("ignore", "lists of fractions are not ids")
        return Guess("list", "it holds lists")
    texts, words = sample.texts, _split_name(sample.spelling)
    if not texts:
        return Guess("ignore", "it is empty in the first rows")
    if {text.lower() for text in texts} <= {"true", "false"}:
        return Guess("number", "it is true or false")
    named_id = words[-1] in _ID_ENDINGS and not (words[0] in ("n", "num") and len(words) > 1)
    named_quantity = not named_id and not _QUANTITIES.isdisjoint(words)
    share = sum(bool(possible_values(text)) for text in texts) / len(texts)
    numeric = share >= (0.5 if named_quantity else 0.9)
    if _is_time(words, sample, numeric):
        return Guess("ignore", "a point in time, and later data will have others")
    if (not numeric or named_id) and guess_separator(texts) and not sample.is_binary:
        return Guess("list", "its values are several ids with a separator")
    if reason := _why_unique_per_row(name, words, sample, numeric, named_id, named_quantity):
        return Guess("ignore", reason)
    if named_id:
        return Guess("id", "its name is that of an id")
    if not numeric:
        return Guess("id", "it holds text")
    if named_quantity:
        return Guess("number", "its name is that of a quantity")
    if (sample.numbers % 1).any() or not any(map(_WHOLE.fullmatch, texts)):
        return Guess(
            "number", "it holds fractions" if (sample.numbers % 1).any() else "it is numeric"
        )
    return _count_or_id(sample)


def guess_separator(texts: list[str]) -> str | None:
    """Returns the character between the items of these texts, or None if they are not lists."""
    if texts and all(text.startswith("[") and text.endswith("]") for text in texts):
        spaced = any(" " in text for text in texts) and not any("," in text for text in texts)
        return " " if spaced else ","
    for separator in "|;, ":
        lists = [text.split(separator) for text in texts if separator in text]
        if not lists or len(lists) < len(texts) / 50:
            continue
        items = [item.strip() for row in lists for item in row]
        varies = len({text.count(separator) for text in texts}) > 1
        coded = all(" " not in item and any(map(str.isdigit, item)) for item in items)
        worded = separator != " " and varies and sum(" " in i for i in items) < len(items) / 4
        # "Washington, DC" is one id: the items of real lists come in several combinations.
        distinct = [i.strip() for text in set(map(str.strip, texts)) for i in text.split(separator)]
        if separator == "|" or coded or (worded and len(set(distinct)) < len(distinct)):
            return separator
    return None


def guess_transform(numbers: np.ndarray) -> Transform:
    """Picks `none` for flags, `log` for long-tailed numbers, and otherwise `standardize`."""
    if len(numbers) == 0:
        return "log"
    if np.isin(numbers, (0, 1)).all():
        return "none"
    low, middle, high = np.quantile(numbers, (0.01, 0.5, 0.99))
    return (
        "log"
        if high - middle > 4 * (middle - low) and high > 8 and low >= -high / 8
        else "standardize"
    )


def quantile_bounds(numbers: np.ndarray) -> list[float]:
    """Returns the bounds of one bucket per value if there are few, or else of 32 quantiles."""
    bounds = np.unique(numbers)
    if len(bounds) > _FEW:
        bounds = np.unique(np.quantile(numbers, np.arange(32) / 32, method="lower"))
    return [float(str(np.float32(bound))) for bound in bounds[1:]]


def why_not_seconds(sample: ColumnSample) -> str | None:
    """Returns advice if a column of times has numbers that stand for days, not for seconds."""
    if not sample.usable or not len(numbers := sample.numbers):
        return None
    low, high = numbers.min(), numbers.max()
    if _SPREADSHEET_DAYS[0] < low <= high < _SPREADSHEET_DAYS[1]:
        return "holds a spreadsheet's day numbers; save them as dates, such as 2024-01-31 08:00"
    if all(map(_DIGIT_DATE.fullmatch, sample.texts)):
        return "holds dates such as 20240131; set data.time_format='%Y%m%d'"
    return None


def _split_name(spelling: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spelling).lower()
    return re.findall(r"[^\W\d_]+", spaced) or [""]


def _is_time(words: list[str], sample: ColumnSample, numeric: bool) -> bool:
    if not numeric:
        return sum(bool(_DATE.fullmatch(text)) for text in sample.texts) > 0.9 * len(sample.texts)
    if _TIMES.isdisjoint(words) or words[-1] in _ID_ENDINGS or not len(sample.numbers):
        return False
    low, high = np.quantile(sample.numbers, (0.01, 0.99))
    epochs = [(3e8 * unit, 4e9 * unit) for unit in (1, 1e3, 1e6, 1e9)]
    days = [_DIGIT_DATES, _SPREADSHEET_DAYS]
    return any(first < low <= high < last for first, last in epochs + days)


def _why_unique_per_row(
    name: str, words: list[str], sample: ColumnSample, numeric: bool, named_id: bool, quantity: bool
) -> str | None:
    keys = sample.keys
    if quantity or len(keys) < 3 or not _ENTITIES.isdisjoint(words):
        return None  # A user may well be seen only once in the first rows.
    index = bool(_INDEXES.fullmatch(name))
    if numeric and (index or len(keys) >= 20) and np.mean(np.diff(keys) == 1) > 0.9:
        return "a row number"
    if len(np.unique(keys)) < 0.999 * len(keys) or len(keys) < (20 if index else 100):
        return None
    whole = numeric and all(map(_WHOLE.fullmatch, sample.texts))
    if whole and np.mean(np.diff(keys) > 0) > 0.99:
        return "a row number"
    if index or named_id or not numeric or (whole and np.abs(sample.numbers).max() >= 2**31):
        return "every row has another value, so there is nothing to learn from it"
    return None


def _count_or_id(sample: ColumnSample) -> Guess:
    """Adjacent values of a quantity are about equally common, and those of an id need not be."""
    numbers = sample.numbers
    if any(re.match("0[0-9]", text) for text in sample.texts):
        return Guess("id", "whole numbers with leading zeros")
    if np.median(np.abs(numbers)) >= 2**24:
        return Guess("id", "whole numbers too large to be counts")
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) <= _FEW:
        return Guess("number", "a few whole numbers")
    if len(numbers) >= 1.5 * len(values) and values[0] >= -1:
        before, after = counts[2:-2], counts[3:-1]  # The ends are often a default or a cap.
        if np.mean((before - after) ** 2 / (before + after)) > 4:
            return Guess("id", "whole numbers whose frequency does not follow their size")
        deciles = np.quantile(numbers, np.linspace(0, 1, 11))
        if np.abs(deciles - np.linspace(values[0], values[-1], 11)).max() < 0.12 * np.ptp(values):
            return Guess("id", "whole numbers that repeat, evenly over their range")
    return Guess("number", "whole numbers that are spread like a quantity")
