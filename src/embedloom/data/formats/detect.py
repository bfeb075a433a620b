"""Tell a file's format from its content."""

import re

from embedloom.data.files import File
from embedloom.data.formats.columnar import OrcReader, ParquetReader
from embedloom.data.formats.delimited import DelimitedReader
from embedloom.data.formats.framing import is_record_header
from embedloom.data.formats.jsonl import JsonLinesReader
from embedloom.data.formats.reader import Hints, Reader
from embedloom.data.formats.streams import compression_of, decompressed
from embedloom.data.formats.tfrecord import TFRecordReader
from embedloom.errors import InputError

_START_BYTES = 4096

_REFUSED = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip or zstd",
    b"ARROW1": "an Arrow (Feather) file; save it as Parquet",
    b"Obj\x01": "an Avro file; save it as Parquet",
    b"PAR1": "a Parquet file that was compressed as a whole; unpack it",
    b"\x80\x04\x95": "a pickle, which is never read; save it as Parquet",
    b"\x80\x05\x95": "a pickle, which is never read; save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}


def open_reader(file: File, hints: Hints) -> Reader:
    with file.blamed():
        with file.open() as source:
            start = source.read(_START_BYTES)
            compression = None if is_record_header(start) else compression_of(start)
            if compression:
                source.seek(0)
                start = decompressed(source, compression).read(_START_BYTES)
        if is_record_header(start):
            return TFRecordReader(file, hints, compression, start)
        binary = re.search(rb"[\x00\x02-\x08\x15]", start)
        if not compression and start.startswith(b"PAR1") and binary:
            return ParquetReader(file, hints)
        if not compression and start.startswith(b"ORC") and (binary or not start[3:].isascii()):
            return OrcReader(file, hints)
        for magic, what in _REFUSED.items():
            if start.startswith(magic) and (binary or magic != b"PAR1"):
                raise InputError(f"{file.name}: this is {what}")
        wide = start.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
        if b"\0" in start[:512] and not wide and not hints.config.encoding:
            raise InputError(f"{file.name}: {_why_unknown(file, start)}")
        text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
        if re.match(rb"\[\s*\{|\{\s*\n", text):
            raise InputError(f"{file.name}: this is one JSON document; write an object per line")
        if re.match(rb'\{\s*["}]', text):
            return JsonLinesReader(file, hints, compression, start)
        return DelimitedReader(file, hints, compression, start)


def _why_unknown(file: File, start: bytes) -> str:
    if start[257:262] == b"ustar":
        return "this is a tar archive; unpack it"
    if start[4:8] == bytes(4) or "tfrecord" in file.path.rpartition("/")[2]:
        return "record 1 is damaged or cut off, or this is not a TFRecord file"
    for encoding, half in (("utf-16-le", start[1:32:2]), ("utf-16-be", start[0:32:2])):
        if not any(half):
            return f"this looks like UTF-16 with no byte order mark; set data.encoding={encoding}"
    return "not CSV, TSV, JSON Lines, Parquet, ORC or TFRecord"
