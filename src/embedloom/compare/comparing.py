"""`compare` and `assert_same`: tell what two paths hold, and compare that."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from embedloom.checkpoint import resolve
from embedloom.compare.ascend import compare_dumps, is_dump
from embedloom.compare.checkpoints import compare_checkpoints
from embedloom.compare.options import Options
from embedloom.compare.recording import RECORDING
from embedloom.compare.recording.storage import is_recording
from embedloom.compare.recordings import compare_recordings
from embedloom.compare.report import as_text
from embedloom.compare.result import Comparison
from embedloom.compare.steps import Numbers
from embedloom.errors import InputError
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

    The result has `equal`, `first_difference` and `to_json()`.
    """
    options = Options(
        rtol=rtol,
        atol=atol,
        exact=exact,
        any_dtype=any_dtype,
        steps=None if steps is None else Numbers.of(steps),
        ranks=None if ranks is None else Numbers.of(ranks),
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
        result.notes.append(f"Values that are NaN or infinite in both runs alike: {shared:,}.")
    result.notes = list(dict.fromkeys(result.notes))
    return result


def assert_same(test: PathLike, golden: PathLike, **options: Any) -> None:
    """Raise an `AssertionError` that holds the report, unless `compare` finds no difference."""
    __tracebackhide__ = True
    result = compare(test, golden, **options)
    if not result.equal:
        raise AssertionError(as_text(result))


def _names(names: Iterable[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _contents(path: Path) -> dict[str, Path]:
    """A run's folder may hold both a recording and a checkpoint. The first says more."""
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
