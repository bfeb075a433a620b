"""Finding columns that give the label away, from their values in the sample.

A column that is set only where the label is, or that counts rows, is left out. One that nearly
decides the label may be an outcome or a very good feature, and only the user knows which. An id
that decides the label is fair: that is what its table is for.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from embedloom.data import heuristics, labels, names
from embedloom.data.names import quoted
from embedloom.data.sampling import ColumnSample
from embedloom.data.schema import INPUTS, STATED, Column
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY

_CHANCE = 1e-7
"""What chance gives more often than this is no evidence."""
_LEAST_ROWS = 30
"""Of each class, for an AUC to count."""
_DECIDING_AUC = 0.95
_FEW_ROWS, _DECIDING_AUC_OF_FEW = 10, 0.995
"""With a rare label, chance moves the AUC further, so it must be higher."""
_DECIDING_CORRELATION = 0.97
_RARE, _VERY_RARE = 0.05, 0.005


class _Outcome(NamedTuple):
    """A label, or another column that is known to be an outcome."""

    what: str
    values: np.ndarray
    """NaN where it is unknown."""

    def classes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Where it happened and where it did not. None for a quantity, such as a rating."""
        yes, no = self.values > 0, self.values == 0
        binary = (self.values[yes] == 1).all()
        return (yes, no) if yes.any() and no.sum() >= (1 if binary else len(no) / 20) else None


class _Finding(NamedTuple):
    certain: bool
    why: str


class _Evidence:
    """One column's sampled values, in the forms that the tests need."""

    def __init__(self, column: Column, sample: ColumnSample) -> None:
        self.column, self.sample = column, sample

    @functools.cached_property
    def values(self) -> np.ndarray:
        """Numbers with -inf for missing ones, keys, or whether there is a list."""
        if self.column.is_number:
            return np.nan_to_num(self.sample.row_numbers, nan=-np.inf, neginf=-np.inf)
        if self.column.kind in ("list", "vector"):
            parts = self.sample.split(self.column.list_syntax)
            return np.where(np.concatenate([part.lengths for part in parts]), 1, MISSING_KEY)
        return self.sample.row_keys

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        return _ranks(self.values)

    def is_set(self, usual_in: np.ndarray) -> np.ndarray | None:
        """Which rows differ from the value that most of some rows have, if it is a default."""
        own = self.values[usual_in]
        usual = np.partition(own, len(own) // 2)[len(own) // 2]  # A majority includes the median.
        if np.mean(own == usual) <= 0.5:
            return None
        differs = self.values != usual
        if self.column.is_number or usual == MISSING_KEY:
            return differs
        # An order's id may be 0 where there was no order.
        return differs if usual in (0, -1) and len(np.unique(self.values)) > 20 else None


def leave_out_leaks(
    source: str,
    columns: Mapping[str, Column],
    samples: Mapping[str, ColumnSample],
    stated: Collection[str],
) -> dict[str, Column]:
    """Returns the columns that give a label away, each as one that is left out.

    Args:
        source: The data's name, for messages.
        columns: What each column has been taken for, the labels included.
        samples: Their samples.
        stated: The columns that the config has settings for. It has the last word on them.

    Raises:
        InputError: A column may be an outcome or a fair feature.
    """
    outcomes = [
        _Outcome(f"the label {quoted(name)}", labels.sampled(samples[name], column.label))
        for name, column in columns.items()
        if column.kind == "label"
    ]
    if not outcomes:
        return {}
    by_name = [name for name, column in columns.items() if column.reason == labels.ANOTHER_OUTCOME]
    outcomes += [_Outcome(f"the outcome {quoted(n)}", samples[n].row_numbers) for n in by_name]
    owners = [samples[n] for n in names.match([*names.USERS, *names.ITEMS], list(samples)).values()]
    inputs = {
        name: _Evidence(column, samples[name])
        for name, column in columns.items()
        if column.kind in INPUTS and name not in stated
    }

    def is_known_before(name: str) -> bool:
        sample = samples[name]
        others = (o for o in owners if o is not sample and o.usable and not sample.is_list)
        return any(map(sample.follows, others))

    found = {name: own for name in inputs if (own := _judge(inputs[name], outcomes))}
    found = {name: own for name, own in found.items() if not is_known_before(name)}
    known = len(found) + len(by_name) + _count_ignored_outcomes(columns, samples, outcomes)
    for name, evidence in inputs.items():
        if name in found or not evidence.column.is_number:
            continue
        if _counts_rows(evidence, outcomes[0]):
            found[name] = _Finding(True, "a row number")
        elif known and (why := _why_rare_outcome(evidence, outcomes, known)):
            found |= {} if is_known_before(name) else {name: _Finding(True, why)}
    if unclear := [name for name, finding in found.items() if not finding.certain]:
        raise InputError(_question(source, unclear, found, columns))
    return {
        name: Column(
            name=name,
            kind="ignore",
            reason=f"{why}; to use it, set data.columns.{name}.kind={_fair_kind(columns[name])}",
        )
        for name, (_, why) in found.items()
    }


def _judge(evidence: _Evidence, outcomes: list[_Outcome]) -> _Finding | None:
    findings = [finding for outcome in outcomes if (finding := _against(evidence, outcome))]
    return max(findings, key=lambda finding: finding.certain, default=None)


def _against(evidence: _Evidence, outcome: _Outcome) -> _Finding | None:
    what, is_number = outcome.what, evidence.column.is_number
    if not (classes := outcome.classes()):
        return _correlates(evidence, outcome) if is_number else None
    yes, no = classes
    if _is_copy(evidence, yes, no):
        return _Finding(True, f"it is {what} or its opposite, in other words")
    doubt = None
    if (is_set := evidence.is_set(usual_in=no)) is not None and _is_no_chance(is_set, yes, no):
        precision = is_set[yes].sum() / is_set[yes | no].sum()
        among_yes, among_no = is_set[yes].mean(), is_set[no].mean()
        if precision >= 0.99 and among_yes >= 50 * among_no:
            return _Finding(True, f"it is set only where {what} is, so it is an outcome")
        if precision >= 0.9 and among_yes >= max(0.2, 20 * among_no):
            doubt = f"is set almost only where {what} is"
    if (is_set := evidence.is_set(usual_in=yes)) is not None and _is_no_chance(is_set, no, yes):
        among_no, among_yes = is_set[no].mean(), is_set[yes].mean()
        if among_no >= 0.99 and among_yes <= 0.01:
            return _Finding(True, f"it is set only where {what} is not, so it is an outcome")
        if is_number and among_no >= max(0.2, 50 * among_yes):
            doubt = f"has one value wherever {what} is set"
    if is_number and (rows := min(yes.sum(), no.sum())) >= _FEW_ROWS:
        auc = 0.5 + abs(_auc(evidence, yes, no) - 0.5)
        if auc >= (_DECIDING_AUC if rows >= _LEAST_ROWS else _DECIDING_AUC_OF_FEW):
            doubt = f"nearly decides {what} (AUC {auc:.3f} on its own)"
    return _Finding(False, doubt) if doubt else None


def _is_copy(evidence: _Evidence, yes: np.ndarray, no: np.ndarray) -> bool:
    """Whether a column has one value for each class. Two users or two items may do so fairly."""
    column, values = evidence.column, evidence.values
    if min(yes.sum(), no.sum()) < _LEAST_ROWS or values[yes][0] == values[no][0]:
        return False
    like_ids = heuristics.names_an_entity(evidence.sample) or column.name.endswith("id")
    if not column.is_number and (like_ids or column.notation.digits):
        return False
    return all((values[rows] == values[rows][0]).all() for rows in (yes, no))


def _is_no_chance(is_set: np.ndarray, these: np.ndarray, others: np.ndarray) -> bool:
    """Whether the set rows are among `these` more often than chance allows (Chernoff's bound)."""
    hits, misses = int(is_set[these].sum()), int(is_set[others].sum())
    total, share = hits + misses, these.sum() / (these.sum() + others.sum())
    if hits <= share * total:
        return False
    pairs = (hits, share), (misses, 1 - share)
    return sum(n * math.log(n / (total * p)) for n, p in pairs if n) > -math.log(_CHANCE)


def _ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse]


def _auc(evidence: _Evidence, yes: np.ndarray, no: np.ndarray) -> float:
    known = yes | no
    ranks = evidence.ranks if known.all() else _ranks(evidence.values[known])
    return float(0.5 + (ranks[yes[known]].mean() - ranks[no[known]].mean()) / len(ranks))


def _correlates(evidence: _Evidence, outcome: _Outcome) -> _Finding | None:
    known = ~np.isnan(outcome.values)
    own, other = _ranks(evidence.values[known]), _ranks(outcome.values[known])
    if len(own) < 2 * _LEAST_ROWS or not np.ptp(own) or not np.ptp(other):
        return None
    if (strength := abs(np.corrcoef(own, other)[0, 1])) < _DECIDING_CORRELATION:
        return None
    return _Finding(False, f"nearly decides {outcome.what} (rank correlation {strength:.3f})")


def _counts_rows(evidence: _Evidence, label: _Outcome) -> bool:
    """Whether whole numbers hardly repeat within a class, though chance would repeat many.

    So it is with the index of a shuffled table, also one that was joined from its two classes.
    """
    values, classes = evidence.values, label.classes()
    if not np.isfinite(values).all() or (values % 1).any() or np.abs(values).max() >= 2**24:
        return False
    parts = [values[rows] for rows in classes] if classes else [values]
    expected = sum(len(part) * (len(part) - 1) / (2 * np.ptp(part) + 2) for part in parts)
    repeats = sum(len(part) - len(np.unique(part)) for part in parts)
    if expected < 20 or repeats > min(expected, len(values)) / 20:
        return False
    # A quantity, such as a rank, does no harm unless it tells the classes apart.
    return evidence.column.both or bool(classes and abs(_auc(evidence, *classes) - 0.5) > 0.1)


def _count_ignored_outcomes(
    columns: Mapping[str, Column], samples: Mapping[str, ColumnSample], outcomes: list[_Outcome]
) -> int:
    """Outcomes that the config leaves out still show what kind of log this is."""
    ignored = (n for n, c in columns.items() if c.kind == "ignore" and c.reason == STATED)
    numbers = (n for n in ignored if heuristics.is_numeric(samples[n]))
    found = (
        _judge(_Evidence(Column(name=n, kind="number"), samples[n]), outcomes) for n in numbers
    )
    return sum(finding is not None for finding in found)


def _why_rare_outcome(evidence: _Evidence, outcomes: list[_Outcome], known: int) -> str | None:
    """Where a log records some outcomes, it records likes and shares too. They leak less."""
    is_set = evidence.is_set(usual_in=np.ones(len(evidence.values), bool))
    if is_set is None or not 0 < is_set.mean() <= _RARE:
        return None
    for outcome in outcomes:
        if (classes := outcome.classes()) and _is_no_chance(is_set, *classes):
            among_yes, among_no = (is_set[rows].mean() for rows in classes)
            if among_yes >= 3 * among_no:
                return f"like the log's other outcomes, it is set mostly where {outcome.what} is"
    if known >= 2 and is_set.mean() <= _VERY_RARE:
        return "like the log's other outcomes, it is rarely set"
    return None


def _fair_kind(column: Column) -> str:
    return "number" if column.is_number else column.kind


def _question(
    source: str, unclear: list[str], found: Mapping[str, _Finding], columns: Mapping[str, Column]
) -> str:
    causes = "; ".join(f"{quoted(name)} {found[name].why}" for name in unclear)
    name = unclear[0] if len(unclear) == 1 else "NAME"
    kinds = " or ".join(sorted({_fair_kind(columns[name]) for name in unclear}))
    certain = [name for name in found if name not in unclear]
    return (
        f"{source}: {causes}. If {'it' if len(unclear) == 1 else 'such a column'} is an outcome, "
        f"unknown when you predict, set data.columns.{name}.kind=ignore. If it is a fair feature, "
        f"set data.columns.{name}.kind={kinds}"
        + (f". Also left out: {names.listing(certain, 30)}" if certain else "")
    )
