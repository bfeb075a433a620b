"""Guessing what a column is, from a sample of its values and its name. Each guess has a reason.

A guess may be wrong, so none may cost much: whole numbers that could be ids or a quantity are both.
"""

import itertools
import re
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import list_heuristics
from embedloom.data.chunks import Numbers, Texts
from embedloom.data.notation import BOOLEANS, Notation
from embedloom.data.parsing import possible_values
from embedloom.data.sampling import ColumnSample
from embedloom.data.schema import EMPTY, Kind
from embedloom.keys import MISSING_KEY, to_keys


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
_TIMES = _words("time timestamp ts date datetime dt at when epoch created updated day hour")
_INDEXES = re.compile(r"column_1|_*index_*|idx|row(_?(id|no|num|number))?|id")
_UNNAMED = re.compile(r"unnamed:.*|__index_level_\d+__")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}})([ T]\d.*)?"
)
_DATE_FORMATS = (
    *("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y"),
)
_CLOCK_FORMATS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
_MONTH_DAY, _HOUR = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])"
_DIGIT_FORMATS = {
    "%Y%m%d": re.compile(rf"(19|20)\d\d{_MONTH_DAY}"),
    "%Y%m%d%H": re.compile(rf"20\d\d{_MONTH_DAY}{_HOUR}"),
    "%Y%m%d%H%M": re.compile(rf"20\d\d{_MONTH_DAY}{_HOUR}[0-5]\d"),
    "%Y%m%d%H%M%S": re.compile(rf"20\d\d{_MONTH_DAY}{_HOUR}[0-5]\d[0-5]\d"),
    "%y%m%d%H": re.compile(rf"[12]\d{_MONTH_DAY}{_HOUR}"),
}
_EPOCH_SECONDS = 3e8, 4e9  # the years 1979 to 2096
_SPREADSHEET_DAYS = 36_526, 55_000  # the years 2000 to 2050
_WHOLE = re.compile(r"-?[0-9]+([.,]0+)?")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_FEW = 64
"""Up to this many values of a number each get a bucket."""


class Guess(NamedTuple):
    """A column's kind, and the reason that is shown to the user."""

    kind: Kind
    reason: str
    both: bool = False
    """Whether it serves as an id and as a number."""


def guess_kind(name: str, sample: ColumnSample, time_format: str | None = None) -> Guess:
    """Guesses whether a column is a number, an id, a list, a vector, a time or of no use."""
    if not sample.usable:
        return Guess("ignore", "its type holds neither ids nor numbers")
    if sample.is_list:
        return Guess(*list_heuristics.guess_kind(sample, "it holds lists"))
    texts, words = sample.texts, _split_name(sample.spelling)
    if not texts:
        return Guess("ignore", EMPTY)
    if sample.stated_kind in ("id", "list", "vector"):
        return Guess(cast(Kind, sample.stated_kind), "the file says so")
    if set(texts) <= BOOLEANS.keys():
        return Guess("number", "it is true or false")
    named_id = words[-1] in _ID_ENDINGS and not (words[0] in ("n", "num") and len(words) > 1)
    named_quantity = not named_id and not _QUANTITIES.isdisjoint(words)
    stored = all(isinstance(cells, Numbers) for cells, _ in sample.grids)
    numeric = stored or _numeric_share(texts) >= (0.5 if named_quantity else 0.9)
    if all(map(str.isalpha, texts)) and len({text.lower() for text in texts}) > 2:
        numeric = False  # Y and N are numbers, but Y, N and F are codes.
    if guess := _guess_time(sample, words, numeric, time_format):
        return guess
    may_list = not numeric or named_id or list_heuristics.groups_of_three(texts)
    if may_list and list_heuristics.guess_separator(texts) and not sample.is_binary:
        return Guess(*list_heuristics.guess_kind(sample, "its values have a separator"))
    if reason := _why_unique_per_row(name, sample, numeric, named_id, named_quantity):
        return Guess("ignore", reason)
    if sample.stated_kind == "number":
        return Guess("number", "the file says so")
    if named_id:
        return Guess("id", "its name is that of an id")
    if not numeric:
        return Guess("id", "it holds text")
    if (sample.numbers % 1).any() or not len(sample.numbers):
        return Guess("number", "it holds fractions")
    if named_quantity:
        return Guess("number", "its name is that of a quantity", both=_is_ragged(sample.numbers))
    return _guess_whole_numbers(sample)


def is_numeric(sample: ColumnSample) -> bool:
    """Whether a column holds single values, nearly all of which are numbers."""
    return sample.usable and not sample.is_list and _numeric_share(sample.texts) >= 0.9


def names_an_entity(sample: ColumnSample) -> bool:
    """Whether a column is named after users, items or the like."""
    return not _ENTITIES.isdisjoint(_split_name(sample.spelling))


def guess_time_format(sample: ColumnSample, stated: str | None) -> list[str | None]:
    """Returns the formats that fit a column of times. None stands for numbers and ISO 8601."""
    if sample.is_timestamp or not sample.texts:
        return [stated]

    def fits(time_format: str | None) -> bool:
        return bool(np.isinf(sample.seconds(time_format)).sum() <= len(sample.keys) / 10)

    if stated and _parses(sample.texts, stated):
        return [stated]
    for time_format, pattern in _DIGIT_FORMATS.items():
        if all(pattern.fullmatch(text.removesuffix(".0")) for text in sample.texts):
            return [time_format]
    if fits(None):
        return [None]
    formats = map("".join, itertools.product(_DATE_FORMATS, _CLOCK_FORMATS))
    likely = [own for own in formats if _parses(sample.texts[:20], own)]
    failures = [np.isinf(sample.seconds(own)).sum() for own in likely]
    return [own for own, count in zip(likely, failures, strict=True) if count == min(failures)]


def holds_day_numbers(sample: ColumnSample) -> bool:
    """Whether a column holds dates as a spreadsheet counts them."""
    if not is_numeric(sample) or not len(sample.numbers):
        return False
    first, last = _SPREADSHEET_DAYS
    return bool(first < sample.numbers.min() <= sample.numbers.max() < last)


def robust_scale(numbers: np.ndarray) -> tuple[float, float]:
    """Returns a centre and a scale that a few far values do not move."""
    if len(numbers) == 0 or is_flag(numbers):
        return 0.0, 1.0
    low, lower, centre, upper = np.quantile(numbers, (0.01, 0.25, 0.5, 0.75), method="lower")
    scale = (upper - lower) / 1.35
    if is_long_tailed(numbers):  # Measured from the low end, the logarithm spreads them evenly.
        centre, scale = low, np.median(numbers[numbers > low] - low) / 2
    elif not scale and len(others := numbers[numbers != centre]):
        scale = np.median(np.abs(others - centre))
    return short(centre), short(min(scale, 1e38)) or 1.0


def is_flag(numbers: np.ndarray) -> bool:
    """Whether the numbers are 0 and 1, and both occur."""
    return np.unique(numbers).tolist() == [0, 1]


def is_long_tailed(numbers: np.ndarray) -> bool:
    """Whether the numbers reach much further up than down, as counts and prices do."""
    low, middle, high = np.quantile(numbers, (0.01, 0.5, 0.99))
    return bool(high - middle > 4 * (middle - low) and high > 8 and low >= -high / 8)


def has_few_values(numbers: np.ndarray) -> bool:
    """Whether there are few enough distinct numbers for a bucket each."""
    return len(np.unique(numbers)) <= _FEW


def guess_buckets(numbers: np.ndarray) -> dict[str, Any]:
    """Returns `buckets` and `span`: a bucket per value, half octave or 32nd of the rows."""
    values = np.unique(numbers)
    if len(values) < 2 or (len(values) > _FEW and is_long_tailed(numbers) and values[0] < 64):
        return {"buckets": True}
    low, high = values[0], values[-1]
    if len(values) > _FEW:
        # A value that is only a little beyond the sample belongs with its neighbours.
        low, high = max(2 * low - high, -3e38), min(2 * high - low, 3e38)
        quantiles = np.quantile(numbers, np.arange(32) / 32, method="lower")
        values = np.unique([*quantiles, values[1]])
    return {"buckets": [short(bound) for bound in values[1:]], "span": (short(low), short(high))}


def short(number: float) -> float:
    """Returns the shortest decimal that gives the same float32."""
    return float(str(np.float32(number)))


def guess_id_notation(sample: ColumnSample, texts: list[str]) -> Notation:
    """Returns what a column of ids needs remembered, given some of those ids as text."""
    fields: dict[str, Any] = {"booleans": not BOOLEANS.keys().isdisjoint(texts)}
    fields["booleans"] |= any(kind == "bool" for kind in sample.arrow_types)
    if not sample.is_text or not texts:
        return Notation(**fields)
    digits = [text for text in texts if text.isascii() and text.isdigit()]
    widths = {len(text) for text in digits if text[0] == "0" and text != "0"}
    if 2 * len(digits) > len(texts) and widths == {min(map(len, digits))} and max(widths) <= 18:
        fields["digits"] = min(widths)
    elif all(map(_is_plain_number, texts)) and not sample.is_timestamp:
        numbers = [int(text) if text.lstrip("-").isdigit() else float(text) for text in texts]
        changed = (t for t, n in zip(texts, numbers, strict=True) if not _keeps_its_key(t, n))
        fields["text_only"] = next(changed, None)
    if sample.typed and not sample.is_list:
        fields["words"] = _words_that_are_ids(sample)
    fields["spaced"] = not sample.typed and any(_had_spaces(*grid) for grid in sample.grids[:1])
    return Notation(**fields)


def guess_number_notation(sample: ColumnSample) -> Notation:
    """Returns what a column of numbers needs remembered."""
    marks = {cells.mark for cells, _ in sample.grids if isinstance(cells, Texts)}
    if marks == {","}:
        # pandas takes 9.500 for 9.5, unless a comma in the column makes it keep the text.
        mistaken = all(map(_is_plain_number, sample.texts))
        grouped = next(filter(_GROUPED.fullmatch, sample.texts), None)
        return Notation(decimal=",", text_only=grouped if mistaken else None)
    grouped_by_commas = marks == {"."} and any("," in text for text in sample.texts)
    return Notation(decimal="." if grouped_by_commas else None)


def _split_name(spelling: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spelling).lower()
    return re.findall(r"[^\W\d_]+", spaced) or [""]


def _numeric_share(texts: list[str]) -> float:
    numeric = {text: bool(_WHOLE.fullmatch(text) or possible_values(text)) for text in set(texts)}
    return sum(numeric[text] for text in texts) / max(len(texts), 1)


def _parses(texts: list[str], time_format: str) -> bool:
    parsed = pc.strptime(pa.array(texts), time_format, "s", error_is_null=True)
    return bool(parsed.null_count <= len(texts) / 10)


def _guess_time(
    sample: ColumnSample, words: list[str], numeric: bool, time_format: str | None
) -> Guess | None:
    texts, named = sample.texts, not _TIMES.isdisjoint(words)
    if numeric:
        if words[-1] in _ID_ENDINGS:
            return None
        if named and holds_day_numbers(sample):
            return Guess("ignore", "a spreadsheet's day numbers; saved as dates, they are a time")
        if not _are_times(sample, named):
            return None
    elif not sample.is_timestamp:
        dates = sum(bool(_DATE.fullmatch(text)) for text in texts) > 0.9 * len(texts)
        if not dates and not (time_format and _parses(texts, time_format)):
            return None
    formats = guess_time_format(sample, time_format)
    if len(formats) == 1:
        return Guess("time", "it holds times")
    choices = " or ".join(map(repr, formats)) or "their format"
    return Guess("ignore", f"dates that cannot be read until data.time_format is set to {choices}")


def _are_times(sample: ColumnSample, named: bool) -> bool:
    """Whether numbers are times. Without a name, they must be valid dates or come in order."""
    if not len(numbers := sample.numbers[sample.numbers > 0]):
        return False
    low, high = np.quantile(numbers, (0.01, 0.99))
    if low < 1e7:
        return False
    texts = {text.removesuffix(".0") for text in sample.texts}
    if any(all(map(pattern.fullmatch, texts)) for pattern in _DIGIT_FORMATS.values()):
        return named or (len(texts) >= 3 and low > 2e7)
    first, last = _EPOCH_SECONDS
    if not any(first * unit < low <= high < last * unit for unit in (1, 1e3, 1e6, 1e9)):
        return False
    if named:
        return True
    steps = np.diff(sample.seconds(None)[~np.isnan(sample.row_numbers)])
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    counts_rows = np.array_equal(np.diff(sample.row_keys), np.diff(sample.positions))
    return rises + falls >= 20 and min(rises, falls) <= (rises + falls) / 50 and not counts_rows


def _why_unique_per_row(
    name: str, sample: ColumnSample, numeric: bool, named_id: bool, quantity: bool
) -> str | None:
    keys = sample.keys
    whole = numeric and all(map(_WHOLE.fullmatch, sample.texts))
    if whole and _UNNAMED.fullmatch(name):
        return "a row number"
    if quantity or len(keys) < 3 or names_an_entity(sample):
        return None  # A user may well be seen only once in the sample.
    index, distinct = bool(_INDEXES.fullmatch(name)), len(np.unique(keys))
    steps = np.diff(sample.positions[sample.row_keys != MISSING_KEY])
    # A position in a list of results counts rows too, but soon starts again.
    counts_far = distinct > min(len(keys) / 2, 1000) and (index or len(keys) >= 20)
    if numeric and counts_far and np.mean(np.diff(keys) == steps) > 0.9:
        return "a row number"
    if distinct < 0.999 * len(keys) or len(keys) < (20 if index else 100):
        return None
    if whole and np.mean(np.diff(keys) > 0) > 0.99:
        return "a row number"
    if index or named_id or not numeric or (whole and np.abs(sample.numbers).max() >= 2**53):
        return "every row has another value, so there is nothing to learn from it"
    return None


def _guess_whole_numbers(sample: ColumnSample) -> Guess:
    """The kind only decides whether text that comes later is an id or a bad row."""
    numbers = sample.numbers
    if any(re.match("0[0-9]", text) for text in sample.texts):
        return Guess("id", "whole numbers with leading zeros")
    if np.abs(numbers).max() >= 2**53:
        return Guess("id", "whole numbers too large to be a quantity")
    if is_flag(numbers) and len(numbers) == len(sample.keys):
        return Guess("number", "it is 0 or 1")
    values = np.unique(numbers)
    deciles = np.quantile(numbers, np.linspace(0, 1, 11))
    even = np.abs(deciles - np.linspace(values[0], values[-1], 11)).max() < 0.12 * np.ptp(values)
    like_ids = (
        len(values) <= _FEW
        or len(numbers) < len(sample.keys)
        or np.median(np.abs(numbers)) >= 2**24
        or (even and values[0] >= -1)
        or _is_ragged(numbers)
    )
    return Guess(
        "id" if like_ids else "number", "whole numbers, which may be codes or a quantity", both=True
    )


def _is_ragged(numbers: np.ndarray) -> bool:
    """Adjacent values of a quantity are about equally common, and those of an id need not be."""
    counts = np.unique(numbers, return_counts=True)[1]
    if len(counts) <= _FEW or len(numbers) < 1.5 * len(counts):
        return False
    before, after = counts[2:-2], counts[3:-1]  # The ends are often a default or a cap.
    return bool(np.mean((before - after) ** 2 / (before + after)) > 4)


def _is_plain_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?[0-9]{1,18}(\.[0-9]*)?", text) is not None


def _keeps_its_key(text: str, number: float) -> bool:
    if text == str(number):
        return True
    return abs(number) < 2**53 and bool(to_keys(text) == to_keys(number))


def _words_that_are_ids(sample: ColumnSample) -> tuple[str, ...]:
    """A format with nulls needs no word for them. Among country codes, `NA` is Namibia."""
    texts = set(sample.texts_of(np.flatnonzero(sample.row_keys == MISSING_KEY)[:10_000]))
    words = texts - {""} if "" in texts else set()
    if len(set(sample.texts)) > 1 and all(re.fullmatch("[A-Z]{2}", text) for text in sample.texts):
        words.add("NA")
    return tuple(sorted(words))


def _had_spaces(cells: Any, column: int) -> bool:
    """Whether the tokenizer dropped spaces between a column's fields and their separators."""
    if not isinstance(cells, Texts) or not len(cells.data):
        return False
    before, after = cells.starts[:, column] - 1, cells.ends[:, column]
    for edges, step, stops in (before, -1, b",;|\t"), (after, 1, b" ,;|\t\r\n"):
        near, far = (cells.data.take(edges + i, mode="clip") for i in (0, step))
        if ((near == ord(" ")) & np.isin(far, list(stops))).any():
            return True
    return False
