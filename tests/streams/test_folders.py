"""A growing folder as a stream, as writers really fill one."""

import gzip
import json
import os
import shutil
import time
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedloom.data import DataConfig
from embedloom.data.columns import Columns
from embedloom.data.feed import open_stream
from embedloom.data.formats import Hints
from embedloom.data.sources.stream import BadEvent
from embedloom.errors import InputError
from tests.streams.events import as_csv, events


class Reader:
    """Reads what has come, with a new stream each time that starts at the last one's position."""

    def __init__(self, folder, since=None):
        self.folder, self.since, self.position, self.bad = folder, since, {"files": {}}, []

    def __call__(self, most=10**6):
        stream, numbers = open_stream(self.folder, Hints(DataConfig()), self.since), []
        stream.load_state_dict(json.loads(json.dumps(self.position)))
        while len(numbers) < most and (found := stream.poll(min(most - len(numbers), 64), 0)):
            if isinstance(found, BadEvent):
                self.bad.append(found.cause)
            else:
                keys = Columns(found.chunk, {"event": "event"}).single_keys("event")
                numbers += keys[found.rows].tolist()
        self.position = stream.state_dict()
        stream.close()
        return numbers


def encoded(rows, kind):
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
        return sink.getvalue().to_pybytes()
    text = "".join(f"{json.dumps(row)}\n" for row in rows) if kind == "jsonl" else as_csv(rows)
    return gzip.compress(text.encode()) if kind == "gz" else text.encode()


def age(path, seconds=3600):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "gz", "parquet"])
def test_a_file_that_is_written_in_place_gives_each_row_once_and_whole(folder, kind):
    read, data, seen = Reader(folder), encoded(events(100_000, 100_300), kind), []
    for end in [*range(3, len(data), len(data) // 11), len(data)]:
        (folder / "part").write_bytes(data[:end])
        seen += read()
    assert (seen, read.bad) == ([*range(100_000, 100_300)], [])


def test_a_position_holds_in_the_middle_of_a_file_and_for_late_names(folder):
    read = Reader(folder)
    assert read() == []
    (folder / "b.csv").write_text(as_csv(events(0, 100)))
    assert read(30) == [*range(30)]
    (folder / "a.csv").write_text(as_csv(events(100, 120)))
    assert sorted(read()) == [*range(30, 120)]


def test_renaming_rotating_and_moving_repeat_nothing(folder, tmp_path):
    read, log = Reader(folder), folder / "events.log"
    (folder / "x.csv.tmp").write_text(as_csv(events(900, 910)))
    log.write_text(as_csv(events(0, 300)))
    assert read() == [*range(300)]
    with log.open("a") as file:
        file.write(as_csv(events(300, 310), header=False))
    log.rename(folder / "events.log.1")
    log.write_text(as_csv(events(310, 700)))
    assert sorted(read()) == [*range(300, 700)]
    read.folder = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copyfile)
    (read.folder / "x.csv.tmp").rename(read.folder / "x.csv")
    assert read() == [*range(900, 910)]


def test_a_replaced_file_is_new_and_one_that_comes_back_is_not(folder, tmp_path):
    read, path = Reader(folder), folder / "latest.csv"
    path.write_text(as_csv(events(100, 110)))
    read()
    path.write_text(path.read_text().replace(",10", ",20"))
    assert read() == [*range(200, 210)]
    path.rename(tmp_path / "away")
    assert read() == []
    (tmp_path / "away").rename(path)
    assert read() == []


def test_what_stays_unfinished_is_taken_or_set_aside_once_it_is_old(folder):
    read = Reader(folder)
    (folder / "a.csv").write_text(as_csv(events(0, 5)).rstrip())
    (folder / "b.parquet").write_bytes(encoded(events(5, 9), "parquet")[:-20])
    assert (read(), read.bad) == ([0, 1, 2, 3], [])
    for path in folder.iterdir():
        age(path)
    assert read() + read() == [4]
    assert ["b.parquet" in cause for cause in read.bad] == [True]


def test_files_from_before_a_time_are_passed_over(folder):
    (folder / "old.csv").write_text(as_csv(events(0, 5)))
    (folder / "new.csv").write_text(as_csv(events(5, 7)))
    age(folder / "old.csv")
    assert Reader(folder, datetime.fromtimestamp(time.time() - 60, UTC))() == [5, 6]


def test_a_folder_that_does_not_exist_is_no_reason_to_wait(folder):
    with pytest.raises(InputError, match="no such file or folder"):
        Reader(folder / "typo")()
