"""One message with the file, the place and the cause."""

import gzip
import random
import struct
import tracemalloc

import pytest

from embedloom import InputError
from embedloom.data import DataConfig, Dataset
from embedloom.data.limits import MAX_LINE_BYTES, MAX_LIST_IDS
from tests.data.support import checked, delimited, example, frame, json_lines, read, tfrecords
from tests.data.test_formats import FORMATS, parquet


def refusal(path, schema=None, **settings):
    with pytest.raises(InputError) as caught:
        read(path, schema, **settings)
    message = str(caught.value)
    assert message.startswith(str(path))
    assert "\n" not in message
    return message


def spoil(rows, index, **values):
    return [*rows[:index], rows[index] | values, *rows[index + 1 :]]


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (delimited, "line 102"),
        (json_lines, "line 101"),
        (parquet, "row 101"),
        (tfrecords, "record 101"),
    ],
)
def test_a_bad_label_in_each_format(write, place, shop, save, small_blocks, caplog):
    path = save(write(spoil(shop.rows, 100, clicked=2)))
    assert f"{place}, column 'clicked': the label must be 0 or 1, not '2'" in refusal(path)
    dataset = Dataset(path, shop.schema, DataConfig(skip_bad_rows=True))
    for _ in range(2):
        (batch,) = dataset.batches(1000)
        assert batch.ids.tolist() == shop.batch.ids[:100].tolist() + shop.batch.ids[101:].tolist()
        assert dataset.skipped_rows == 1
    assert caplog.text.count(f"skipped {path}, {place}") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (",1,a,2,3,t", "column 'clicked': the label must be 0 or 1, not empty"),
        ("1,1,a,cheap,3,t", "column 'price': 'cheap' is not a number"),
        ("1,1,a,inf,3,t", "column 'price': 'inf' is not a finite number"),
        ("1,1,a,2", "4 fields where there should be 6, so the row ends before column 'views'"),
        ("1", "1 field where there should be 6"),
        ("1,1,a,2,3,t,u", "7 fields where there should be 6"),
        ('1,1,"a"b,2,3,t', "text follows a closing quote"),
        ('1,1,"a,2,3,t', "a quote is never closed"),
        pytest.param("1,1,a,2,3," + "t|" * (MAX_LIST_IDS + 1), "limit of 100,000", id="list"),
    ],
)
def test_a_bad_line_after_a_quoted_line_break(line, cause, shop, save):
    path = save(f'{shop.text}\n1,1,"a\nb",2,3,t\n{line}\n' + "1,1,a,2,3,t\n" * 20)
    message = refusal(path, shop.schema)
    assert ", line 125" in message
    assert cause in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"clicked": 1,', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"clicked": 1} {"clicked": 1}', "not valid JSON"),
        ('{"clicked": 1, "item": [1, 2]}', "2 values where one belongs"),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_json_line(line, cause, shop, save):
    message = refusal(save(json_lines(shop.rows) + "\n" + line), shop.schema)
    assert ", line 122" in message
    assert cause in message


def test_json_without_a_sound_line_is_not_taken_as_empty(shop, save):
    assert "line 1: not valid JSON" in refusal(save('{"a": 1,\n' * 3), shop.schema)


def test_short_rows_can_be_allowed(shop, save):
    assert len(read(save(shop.text + "1,7\n"), shop.schema, pad_short_rows=True)) == 121


def test_damaged_tfrecords(shop, save):
    start = tfrecords(shop.rows[:2])
    small, large = (frame(example(shop.rows[0] | {"item": "x" * n})) for n in (1, 9000))

    def flipped(record, at):
        return record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :]

    for rest, cause in [
        (flipped(small, 20), "its checksum is wrong"),
        (flipped(large, 5000), "its checksum is wrong"),
        (flipped(small, 0), "the checksum of its length is wrong"),
        (small[:-1], "cut off"),
        (small[:5], "cut off"),
        (checked(struct.pack("<Q", 2**60)), "over the limit of 64 MiB"),
        (frame(b"\x0a\x7f"), "not a valid tf.train.Example"),
        (frame(example(shop.rows[0] | {"item": 3})), "another type"),
    ]:
        message = refusal(save(start + rest), shop.schema)
        assert ", record 3" in message
        assert cause in message


def test_a_packed_record_names_the_row(save):
    pack = {"label": [0, 1, 0], "uid": [1, 2, 3]}
    path = save(tfrecords([pack, pack | {"label": [0, 5, 0]}]))
    assert "record 2, row 2, column 'label'" in refusal(path, packed=True)
    path = save(tfrecords([pack, pack | {"uid": [1, 2]}, pack]))
    assert "record 2, row 1: the feature 'uid' has 2 values, not 3" in refusal(path, packed=True)
    assert read(path, skip_bad_rows=True, packed=True).ids[:, 0].tolist() == [1, 2, 3] * 2
    path = save(tfrecords([pack | {"ad": []}, pack | {"ad": [7, 8, 9]}]))
    assert "record 2, row 1: the feature 'ad' has values, but none in record 1" in refusal(
        path, packed=True
    )


@pytest.mark.parametrize("name", ["csv gzip", "csv zstd", "parquet", "orc", "tfrecord zlib"])
def test_a_cut_off_file_is_refused_even_when_skipping(name, shop, save):
    content = FORMATS[name](shop.rows)
    for size in (len(content) // 2, len(content) - 3):
        assert "cut off" in refusal(save(content[:size]), shop.schema, skip_bad_rows=True)


def test_a_cut_off_gzip_file_says_how_far_it_was_read(shop, save, small_blocks):
    content = gzip.compress((shop.text + "1,1,a,2,3,t\n" * 3000).encode())
    assert " or later: damaged, cut off" in refusal(save(content[:-9]), shop.schema)


@pytest.mark.parametrize("name", ["tsv", "csv gzip", "jsonl", "parquet", "tfrecord"])
def test_random_damage_gives_rows_or_an_input_error(name, shop, save):
    content, generator, refused = FORMATS[name](shop.rows[:12]), random.Random(name), 0
    for _ in range(40):
        damaged = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(generator.randint(1, 4)):
            at = generator.randrange(len(damaged))
            damaged[at : at + generator.choice([0, 1, 1, 9])] = generator.choice(
                b'\0\n",\t{\xff7'
            ).to_bytes()
        try:
            read(save(bytes(damaged)), generator.choice([None, shop.schema]))
        except InputError:
            refused += 1
    assert refused > 10


def test_an_endless_line_is_refused_before_it_fills_memory(shop, save):
    path = save(gzip.compress(shop.text.encode()) + gzip.compress(b"x" * (8 << 20), 1) * 128)
    tracemalloc.start()
    try:
        assert "line 122: longer than the limit of 16 MiB" in refusal(path, shop.schema)
        assert tracemalloc.get_traced_memory()[1] < 6 * MAX_LINE_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"label,a\n", "there are no rows"),
        (b"PK\x03\x04\0\0", "Excel workbook"),
        (b"\x80\x04\x95\0", "a pickle"),
        (b'[{"label": 1}]', "one JSON document"),
        (b"label,A, a\n1,2,3\n", "two columns are named 'a'"),
        (b"a,b\n1,x\n0,y\n", "set data.label ('a'?)"),
        (bytes(range(200)), "not CSV, TSV"),
    ],
)
def test_what_is_no_log(content, cause, save):
    assert cause in refusal(save(content))


def test_a_lack_of_columns(shop, save):
    assert "lacks 'price'" in refusal(save(shop.text.replace("price", "cost")), shop.schema)
    unlabelled = save(delimited([dict(list(row.items())[1:]) for row in shop.rows]))
    assert "the label 'clicked' is not among" in refusal(unlabelled, shop.schema)
    assert read(unlabelled, shop.schema, labels=False).ids.equal(shop.batch.ids)


def test_a_float_that_may_have_lost_digits_is_no_id(shop, save):
    path = save(parquet([row | {"user_id": 2.0**53} for row in shop.rows]))
    assert "row 1, column 'user_id': the id 9007199254740992.0 is a float" in refusal(path)
