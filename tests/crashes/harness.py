"""Kills commands, races them and damages their files, and judges what they leave.

An action is a command line or a function, and runs in the current folder. A view is a function
that reads the current folder as a user would. Each trial returns its count and its faults.
"""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import random
import re
import shlex
import shutil
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import embedloom as el
from embedloom.cli import main
from tests.crashes.tracer import Traced

Action = str | Callable[[], None]
REFUSED = 2


@dataclasses.dataclass(frozen=True)
class Writer:
    """Something to kill.

    Attributes:
        start: The folder that it starts in, by its name among the starts.
        view: Must give the same as before the action, after it, or after one of `between`.
        retry: What finishes the work after a kill, if not the action itself.
        between: Actions that lead from the start to each checkpoint on the way, in order.
        once: Whether the retry may be refused when the action has already had its effect.
        again: Whether the retry then has that effect again, as a publication does.
    """

    start: str
    action: Action
    view: Callable[[], object]
    retry: Action | None = None
    between: Sequence[Action] = ()
    once: bool = False
    again: bool = False


class Race(NamedTuple):
    start: str
    first: Action
    second: Action


class Reader(NamedTuple):
    """`action` reads `folder`, and writes scores.csv."""

    start: str
    folder: str
    action: Action


class Trial(NamedTuple):
    count: int
    faults: list[str]


def perform(action):
    """Do it in this process, raising `SystemExit` as the command does if it fails."""
    if callable(action):
        try:
            return action()
        except el.InputError as error:
            print(error)
            raise SystemExit(REFUSED) from None
    for line in action.split(" && "):
        try:
            main(shlex.split(line))
        except SystemExit as exit_:
            if exit_.code:
                raise


def attempt(action):
    """Returns the exit status and all that was printed."""
    output, status = io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            perform(action)
        except SystemExit as exit_:
            status = exit_.code
        except Exception as error:
            status = 1
            print(repr(error))
    return status, output.getvalue().strip()


def succeed(action):
    status, output = attempt(action)
    assert status == 0, f"`{action}` ends with status {status}: {_last_line(output)}"


def contents(folder):
    """Every path, hidden ones too, with a hash of its bits. Random names and times are left out."""
    found = []
    for path in folder.rglob("*"):
        name, data = re.sub(r"data([-/])\w+", r"data\1ID", str(path.relative_to(folder))), b""
        if path.name == "metrics.jsonl":
            records = map(json.loads, path.read_text().splitlines())
            data = repr([(record["kind"], record["step"]) for record in records]).encode()
        elif path.is_file() and not re.search(_UNREPEATABLE, name):
            data = re.sub(rb'"id":"\w+"', b"", path.read_bytes())
        found.append((name, hashlib.sha1(data).hexdigest()))
    return sorted(found)


_UNREPEATABLE = (
    r"\b(manifest|run|export|store|versions/\d+)\.json$"
    r"|\b(random\d+|data/ID/(base|delta).*)\.safetensors$"
)


def _difference(found, expected):
    """How two results of `contents` differ, in words. Empty if they do not."""
    names, wanted = (Counter(name for name, _ in side) for side in (found, expected))
    for paths, fault in [
        (names - wanted, "left over"),
        (wanted - names, "missing"),
        ({name for name, _ in set(found) ^ set(expected)}, "not as in an undisturbed run"),
    ]:
        if paths:
            return f"{fault}: {', '.join(sorted(paths)[:3])}"
    return ""


def _damage_in(folder):
    """`contents` leaves out the manifests, so this checks that each fits its files."""
    manifests = [
        *folder.rglob("manifest.json"),
        *folder.rglob("export.json"),
        *folder.rglob("store.json"),
    ]
    verdicts = (attempt(f"checkpoint verify {path.parent}") for path in manifests)
    return [output for status, output in verdicts if status]


def _last_line(output):
    return output.strip().rpartition("\n")[2]


def _sample(population, size, seed):
    population = list(population)
    if size is None or size >= len(population):
        return population
    # One from each stretch, so that a small sample still covers the start, middle and end.
    generator, total = random.Random(seed), len(population)
    cuts = [total * number // size for number in range(size + 1)]
    return [population[generator.randrange(*span)] for span in itertools.pairwise(cuts)]


class Harness:
    """Runs trials in `root/work`, which starts as a copy of one of the `starts`.

    `starts` maps a name to the start that it builds on, if any, and the action that makes it.
    A trial's `size` limits it to a seeded sample.
    """

    def __init__(self, root, starts):
        self._root, self._starts, self._work = root, starts, root / "work"

    def kill(self, writer, size=None, seed=0):
        """Kill it before each call that changes a file."""
        states = []
        for action in [None, *writer.between, writer.action]:
            with self._fresh(writer.start):
                if action:
                    succeed(action)
                states.append(writer.view())
                finished = repeated = contents(self._work)
                if action is writer.action and writer.again:
                    succeed(action)
                    repeated = contents(self._work)
        assert states[-1] not in (None, states[0]) or writer.once, "the view cannot see its effect"
        count, faults, reached = 0, [], 0
        for number in _sample(range(self._count_calls(writer.start, writer.action)), size, seed):
            with self._fresh(writer.start), self._traced(writer.action) as process:
                process.advance(until=number)
                process.kill()
                if process.status != -signal.SIGKILL:  # Threads can vary the number of calls.
                    assert process.status == 0, process.output
                    continue
                count += 1
                try:
                    state = writer.view()
                    assert state in states, f"neither the old state nor a new one: {state!r:.200}"
                    assert state in states[reached:], "an earlier kill left a later state"
                    reached = states.index(state, reached)
                    status, output = attempt(writer.retry or writer.action)
                    is_done = writer.once and status == REFUSED and state == states[-1]
                    assert status == 0 or is_done, f"the retry fails: {_last_line(output)}"
                    expected = repeated if state == states[-1] else finished
                    difference = _difference(contents(self._work), expected)
                    assert not difference, f"after the retry, {difference}"
                    assert writer.view() == states[-1], "the retry gives another result"
                except AssertionError as fault:
                    faults.append(f"killed at call {number}, {process.calls[-1]}: {fault}")
        return Trial(count, faults)

    def race(self, race, size=None, seed=0):
        """Hold the first at each of its calls, and let the second run some or all of its way."""
        actions, serial = (race.first, race.second), []
        for order in [0], [1], [0, 1], [1, 0]:
            with self._fresh(race.start):
                if all(attempt(actions[which])[0] == 0 for which in order):
                    statuses = [0 if which in order else REFUSED for which in (0, 1)]
                    serial.append((statuses, contents(self._work)))
        first_calls, second_calls = (self._count_calls(race.start, action) for action in actions)
        numbers, generator, faults = (
            _sample(range(first_calls), size, seed),
            random.Random(seed),
            [],
        )
        for number in numbers:
            lead = generator.choice([None, generator.randrange(second_calls)])
            with self._fresh(race.start), self._traced(race.first) as first:
                first.advance(until=number)
                with self._traced(race.second) as second:
                    second.advance(until=lead)
                    for process in first, second, first:
                        process.advance()
                    statuses, found = [first.status, second.status], contents(self._work)
                    differences = [_difference(found, c) for s, c in serial if s == statuses]
                    if all(differences) or (differences := _damage_in(Path())):
                        said = [_last_line(p.output) for p in (first, second) if p.status]
                        faults.append(
                            f"first held at call {number}, {first.calls[number : number + 1]}, "
                            f"second at {lead}: no serial order ends so. "
                            f"Statuses {statuses} {said}; files {differences}"
                        )
        return Trial(len(numbers), faults)

    def damage(self, reader, size=None, seed=0, flips=8):
        """Delete each file, and flip a bit in so many of its bytes, one at a time."""
        with self._fresh(reader.start):
            files = sorted(path for path in Path(reader.folder).rglob("*") if path.is_file())
            cases = [
                (path, place)
                for path in files
                for place in [None, *_sample(range(path.stat().st_size), flips, seed)]
            ]
            succeed(reader.action)
            expected = Path("scores.csv").read_bytes()
        cases, faults = _sample(cases, size, seed), []
        for path, place in cases:
            with self._fresh(reader.start):
                if place is None:
                    path.unlink()
                else:
                    data = bytearray(path.read_bytes())
                    data[place] ^= 1  # The lowest bit keeps a digit a digit, and JSON valid.
                    path.write_bytes(data)
                status, output = attempt(reader.action)
                what = f"{path} deleted" if place is None else f"byte {place} of {path} flipped"
                if status == 0 and Path("scores.csv").read_bytes() != expected:
                    faults.append(f"{what}: the scores change")
                elif status and (status != REFUSED or path.name not in output):
                    faults.append(f"{what}: not refused by name: {_last_line(output)}")
        return Trial(len(cases), faults)

    def _count_calls(self, start, action):
        with self._fresh(start), self._traced(action) as process:
            process.advance()
            assert process.status == 0, process.output
            assert process.calls
            return len(process.calls)

    def _traced(self, action):
        return Traced(lambda: perform(action), self._work)

    @contextlib.contextmanager
    def _fresh(self, start):
        """Always at the same path, since some files hold the paths of others."""
        template = self._template(start) if start else None
        shutil.rmtree(self._work, ignore_errors=True)
        shutil.copytree(template, self._work) if template else self._work.mkdir()
        with contextlib.chdir(self._work):
            yield

    def _template(self, start):
        folder = self._root / "starts" / start
        if not folder.exists():
            base, action = self._starts[start]
            with self._fresh(base):
                succeed(action)
            shutil.copytree(self._work, folder)
        return folder
