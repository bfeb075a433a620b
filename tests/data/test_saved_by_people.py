"""A file as people really save it gives the same result as a clean one."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedloom import InputError, to_keys
from embedloom.data import Column, Schema, infer_schema
from embedloom.data.formats.csv_kernels import split_fields
from tests.data.support import assert_same, delimited, read


def changed(name, change, **options):
    """The rows with each value of one column spelled anew."""
    return lambda rows: delimited(
        [row | {name: None if row[name] is None else change(row[name])} for row in rows], **options
    )


def renamed(change):
    return lambda rows: delimited([{change(k): v for k, v in row.items()} for row in rows])


def european(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


WAYS = {
    "semicolons": lambda rows: delimited(rows, delimiter=";"),
    "bars": lambda rows: delimited(rows, delimiter="|"),
    "spaces": lambda rows: delimited(rows, delimiter=" "),
    "hive": lambda rows: delimited(rows, delimiter="\x01"),
    "crlf": lambda rows: delimited(rows, lineterminator="\r\n"),
    "cr": lambda rows: delimited(rows, lineterminator="\r"),
    "bom": lambda rows: delimited(rows).encode("utf-8-sig"),
    "utf-16": lambda rows: delimited(rows, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda rows: ("\ufeff" + delimited(rows)).encode("utf-16-be"),
    "utf-32": lambda rows: delimited(rows).encode("utf-32"),
    "all quoted": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "no last newline": lambda rows: delimited(rows).rstrip("\n"),
    "blank rows": lambda rows: "\n" + delimited(rows, lineterminator="\n\n,,,,,\n \n"),
    "title": lambda rows: "Clicks, March 2024\n\n" + delimited(rows),
    "padded title": lambda rows: "Clicks;;;;;\n;;;;;\n" + delimited(rows, delimiter=";"),
    "sep line": lambda rows: "sep=;\n" + delimited(rows, delimiter=";"),
    "trailing separator": lambda rows: delimited(rows, lineterminator=",\n"),
    "spaces around": lambda rows: delimited(rows, delimiter=";").replace(";", " ; "),
    "upper case": renamed(str.upper),
    "spaced names": renamed(lambda name: f" {name.replace('_', ' ').title()} "),
    "another order": lambda rows: delimited([dict(reversed(row.items())) for row in rows]),
    "pandas index": lambda rows: delimited([{"": i} | row for i, row in enumerate(rows)]),
    "decimal comma": changed("price", european, delimiter=";"),
    "quoted decimal comma": changed("price", lambda n: str(n).replace(".", ",")),
    "thousands": changed("price", "{:,.2f}".format, delimiter="\t"),
    "currency": changed("price", "${:,.2f}".format),
    "euros": changed("price", lambda n: european(n) + "\xa0€", delimiter=";"),
    "full-width digits": changed("price", lambda n: "".join(chr(ord(c) + 0xFEE0) for c in str(n))),
    "exponents": changed("price", "{:.8E}".format),
    "whole floats": changed("user_id", "{}.0".format),
    "float labels": changed("clicked", float),
    "true and false": changed("clicked", bool),
    "TRUE and FALSE": changed("clicked", lambda n: str(bool(n)).upper()),
    "yes and no": changed("clicked", lambda n: "yes" if n else "no"),
    "NA": lambda rows: delimited(
        [{k: "NA" if v in (None, []) else v for k, v in row.items()} for row in rows]
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_same_as_the_clean_file(way, shop, save):
    path = save(WAYS[way](shop.rows))
    assert_same(read(path), shop.batch)
    assert_same(read(path, shop.schema), shop.batch)


def test_lists_as_pandas_saves_them(shop, save):
    assert_same(read(save(changed("tags", repr)(shop.rows))), shop.batch)


def test_criteo_is_known_without_a_header_whatever_its_commas(save):
    rows = [[i % 2, *range(1000 + i, 1013 + i), *["68fd1e64"] * 26] for i in range(30)]
    clean = "".join("\t".join(map(str, row)) + "\n" for row in rows)
    assert infer_schema(save(clean)).label == "label"
    assert_same(read(save(clean.replace("\t10", "\t1,0"), "b"), decimal="."), read(save(clean)))


def test_a_header_that_is_mostly_numbers(save):
    schema = infer_schema(save("label,0,1,2\n1,0.5,0.25,7.5\n0,1.5,0.5,3.5\n"))
    assert [column.name for column in schema.columns] == ["label", "0", "1", "2"]


def test_an_ambiguous_number_is_never_guessed_in_silence(save, caplog):
    plain = {"columns": {"pay": {"transform": "none"}}}
    path = save("label;pay\n1;1,234\n0;7\n")
    with pytest.raises(InputError, match=r"line 2, column 'pay': '1,234' may be 1.234 or 1234"):
        read(path, **plain)
    assert read(path, decimal=".", **plain).numbers[0] == 1234
    assert read(save("label;pay\n1;1.250\n0;7\n"), **plain).numbers[0] == 1.25
    assert "1.250 is read as a fraction" in caplog.text


def test_another_encoding_must_be_named(shop, save):
    path = save(shop.text.encode("cp1252"))
    with pytest.raises(InputError, match=r"line 5: the text is not UTF-8; set data.encoding"):
        read(path)
    assert_same(read(path, encoding="cp1252"), shop.batch)
    assert_same(read(save(shop.text.encode("utf-8-sig")), encoding="cp1252"), shop.batch)
    path = save(shop.text.encode("utf-16-le"))
    with pytest.raises(InputError, match=r"set data\.encoding=utf-16-le"):
        read(path)
    assert_same(read(path, encoding="utf-16-le"), shop.batch)


def test_a_header_in_another_encoding_is_refused_before_it_names_a_column(save):
    with pytest.raises(InputError, match="line 1: the text is not UTF-8"):
        infer_schema(save("label,größe,größe2,grüße\n1,a,b,c\n".encode("cp1252")))


@pytest.mark.parametrize("spoiled", ["2.42E+05", "1.2345678901234568e+18"])
def test_rounded_ids_get_a_warning(spoiled, shop, save, caplog):
    read(save(shop.text.replace("12e45678", spoiled)), shop.schema)
    assert f"'item' look as if a spreadsheet rounded them, such as {spoiled}" in caplog.text


def test_changed_and_unknown_columns_get_a_warning(shop, save, caplog):
    read(save(shop.text), shop.schema)
    assert not caplog.text
    read(save(delimited([r | {"user_id": "abc", "extra": 1} for r in shop.rows])), shop.schema)
    assert "'user_id' is text here, but was numbers in training" in caplog.text
    assert "left out 'extra'" in caplog.text


def test_kept_columns_stay_as_written(shop, save):
    kept = read(save(shop.text), shop.schema, keep=["ITEM", "user_id"]).kept
    assert kept["ITEM"].to_pylist() == [row["item"] for row in shop.rows]
    assert kept["user_id"][0].as_py() == str(2**53 + 1)


def test_numbers_are_read_as_python_reads_them(save):
    random = np.random.default_rng(0)
    texts = [str(random.integers(10**n)) for n in range(1, 19) for _ in range(20)]
    texts += [f"{x:.{i % 18}{'fe'[i % 2]}}" for i, x in enumerate(random.normal(0, 1e3, 500))]
    texts += ["007", "+3", "-0", ".5", "5.", "1e-50", "0." + "0" * 30 + "1", "1" + "0" * 30]
    spelled = {"12.5%": 0.125, "(3)": -3, "3-": -3, "-$3": -3, "\u22123": -3, "1 234.5": 1234.5}
    path = save("y\tx\n" + "".join(f"1\t{text}\n" for text in [*texts, *spelled]))
    numbers = read(path, columns={"x": {"transform": "none"}}).numbers[:, 0]
    assert numbers.tolist() == np.float32([*map(float, texts), *spelled.values()]).tolist()


@pytest.mark.parametrize("text", ["1:", "/1", "1é", "1e", "--1", ".", "1.2.3", "0x10", "1e39"])
def test_what_is_no_number(text, save):
    schema = Schema(columns=[Column(name="x", kind="number"), Column(name="a", kind="id")])
    with pytest.raises(InputError, match="line 2, column 'x'"):
        read(save(f"x,a\n{text},some padding\n"), schema, labels=False)


_CELL = st.text("ab1é", max_size=30) | st.text('ab ,"\n\r\t', max_size=6).map("a{}b".format)


@given(
    st.integers(1, 12).flatmap(lambda n: st.lists(st.lists(_CELL, min_size=n, max_size=n))),
    st.sampled_from(["\n", "\r\n"]),
)
def test_fields_are_split_as_the_csv_module_wrote_them(rows, newline):
    text = io.StringIO()
    csv.writer(text, lineterminator=newline).writerows(rows)
    data = bytearray(text.getvalue().encode() + b"\n" * 64)
    spans = np.empty((2, len(rows), len(rows[0]) if rows else 1), np.int64)
    notes = np.empty((2, len(rows)), np.int64)
    count, _, _ = split_fields(np.frombuffer(data, np.uint8), 0, 1, *b',\n"', True, *spans, *notes)
    found = [[data[a:b].decode() for a, b in row] for row in np.stack(spans, -1)[:count]]
    assert found == [row for row in rows if any(row)]


def test_a_carriage_return_at_any_position_is_no_part_of_an_id(save):
    ids = ["x" * size for size in range(1, 200)]
    path = save("label,uid\r\n" + "".join(f"1,{text}\r\n" for text in ids))
    assert read(path).ids[:, 0].equal(to_keys(ids))
