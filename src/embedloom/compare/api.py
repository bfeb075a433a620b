"""`compare` and `assert_same`: find out what two paths hold, and compare it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from embedloom.checkpoint import resolve
from embedloom.checkpoint.history import CHECKPOINTS
from embedloom.compare.ascend import compare_dumps
from embedloom.compare.checkpoints import compare_checkpoints
from embedloom.compare.options import CompareOptions
from embedloom.compare.recording import RECORDING
from embedloom.compare.recording.format import is_recording
from embedloom.compare.recordings import compare_recordings
from embedloom.compare.report import as_text
from embedloom.compare.result import Comparison
from embedloom.compare.steps import IntRanges
from embedloom.data.id_texts import IdTexts
from embedloom.errors import InputError
from embedloom.interop.ascend import is_dump
from embedloom.storage import PathLike, explained


def compare(
    test: PathLike,
    golden: PathLike,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    any_dtype: bool = False,
    steps: Iterable[int] | str | None = None,
    ranks: Iterable[int] | str | None = None,
    tables: Iterable[str] | None = None,
    stages: Iterable[str] | None = None,
    converter: PathLike | None = None,
) -> Comparison:
    """Compare two recordings, checkpoints, runs or Ascend dumps, as `embedloom compare` does.

    Args:
        test: The run in doubt.
        golden: The run to compare it with.
        rtol: The relative tolerance. By default it follows the dtype.
        atol: The absolute tolerance. By default it follows the dtype and the values' size.
        exact: Allow no difference at all.
        any_dtype: Let dtypes differ, and use the tolerances of the coarser.
        steps: Compare only these steps, given as numbers or as text such as `"1-10,50"`.
        ranks: Compare only what these ranks saw.
        tables: Compare only these tables, and nothing dense.
        stages: Compare only these of `start`, `input`, `lookup`, `loss`, `gradient` and `update`.
        converter: The Ascend toolkit's `msaccucmp.py`, for raw dumps.

    Returns:
        The result, which has `equal`, `first_difference` and `to_json()`.

    Raises:
        InputError: A file is damaged, an option is invalid, or there is nothing to compare.
    """
    options = CompareOptions(
        rtol=rtol,
        atol=atol,
        exact=exact,
        any_dtype=any_dtype,
        steps=None if steps is None else IntRanges.of(steps),
        ranks=None if ranks is None else IntRanges.of(ranks),
        tables=_names(tables),
        stages=_names(stages),
    )
    ours, theirs = _contents(Path(test)), _contents(Path(golden))
    match next((kind for kind in theirs if kind in ours), None):
        case "a recording" as kind:
            result = compare_recordings(ours[kind], theirs[kind], options)
        case "a checkpoint" as kind:
            result = compare_checkpoints(ours[kind], theirs[kind], options)
            if "a recording" in ours | theirs:
                result.notes.append("Only one run has a recording, so checkpoints were compared.")
        case "an Ascend dump" as kind:
            tool = None if converter is None else Path(converter)
            result = compare_dumps(ours[kind], theirs[kind], options, tool)
        case _:
            raise InputError(
                f"{test} holds {' and '.join(ours)}, and {golden} {' and '.join(theirs)}: "
                "only two of a kind can be compared"
            )
    if result.equal and not any(finding.errors.values for finding in result.findings):
        raise InputError(f"{test} and {golden} have no values to compare ({options})")
    if shared := sum(finding.errors.shared_not_finite for finding in result.findings):
        result.notes.append(f"Values that are NaN or infinite in both runs: {shared:,}.")
    result.notes = list(dict.fromkeys(result.notes))
    result.texts = _texts_of(sorted(result.named_keys()), [*ours.values(), *theirs.values()])
    return result


def assert_same(test: PathLike, golden: PathLike, **options: Any) -> None:
    """Raise an `AssertionError` that holds the report, unless `compare` finds no difference."""
    __tracebackhide__ = True
    result = compare(test, golden, **options)
    if not result.equal:
        raise AssertionError(as_text(result))


def _texts_of(keys: list[int], folders: Iterable[Path]) -> dict[int, str]:
    """Look the keys up in the runs that these recordings and checkpoints belong to."""
    parents = (folder.resolve().parent for folder in folders) if keys else ()
    texts: dict[int, str] = {}
    for run in {parent.parent if parent.name == CHECKPOINTS else parent for parent in parents}:
        found = zip(keys, IdTexts(run).find(keys).to_pylist(), strict=True)
        texts |= {key: text for key, text in found if text is not None}
    return texts


def _names(names: Iterable[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _contents(path: Path) -> dict[str, Path]:
    """What a folder holds, the most detailed kind first: a run may have two."""
    found = {}
    with explained(f"read {path}"):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if is_dump(path):
            return {"an Ascend dump": path}
        for folder in path / RECORDING, path:
            if is_recording(folder):
                found["a recording"] = folder
    try:
        return found | {"a checkpoint": resolve(path)}
    except InputError:
        if found:
            return found
    raise InputError(
        f"{path} is not the folder of a recording (with rank-0.jsonl), of a checkpoint "
        "(manifest.json), of a run that has either, or of an Ascend dump (dump_info.json)"
    )
