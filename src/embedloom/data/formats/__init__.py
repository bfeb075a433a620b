"""File formats, each told from a file's content. A reader yields chunks, and knows no schema."""

import contextlib
import re
import zlib

from embedloom.data.formats.base import ChunkReader, Decode, Hints, InputFile
from embedloom.data.formats.columnar import OrcReader, ParquetReader
from embedloom.data.formats.csv import CsvReader
from embedloom.data.formats.jsonl import JsonLinesReader
from embedloom.data.formats.libsvm import LibsvmReader, is_libsvm
from embedloom.data.formats.lines import LinesReader
from embedloom.data.formats.streams import TextReader, decompressed, text_encoding
from embedloom.data.formats.tfrecord import TFRecordReader
from embedloom.data.formats.tfrecord_kernels import is_record_header
from embedloom.errors import InputError

__all__ = ["ChunkReader", "Decode", "Hints", "InputFile", "LinesReader", "open_reader"]

_START_BYTES = 4096
_BINARY = re.compile(rb"[\x00\x02-\x08\x15]")

# A label, and then either a namespace with features, or features with values.
_VOWPAL_WABBIT = re.compile(r"[-+]?[0-9.]+ [^|,;\t]*\|(\w[\w:.]* +[^\s|]| [^|]*\w:[-0-9.][^|]*$)")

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


def open_reader(file: InputFile, hints: Hints) -> ChunkReader:
    """Returns the reader for a file's format.

    Raises:
        InputError: The format is not supported, or the file's start is damaged.
    """
    with file.explained():
        with file.open() as source:
            start = source.read(_START_BYTES)
            compression = None if is_record_header(start) else _compression(start)
            if compression:
                source.seek(0)
                start = decompressed(source, compression).read(_START_BYTES)
        if is_record_header(start):
            return TFRecordReader(file, hints, compression)
        binary = _BINARY.search(start)
        if not compression and start.startswith(b"PAR1") and binary:
            return ParquetReader(file, hints)
        if not compression and start.startswith(b"ORC") and (binary or not start[3:].isascii()):
            return OrcReader(file, hints)
        for magic, what in _REFUSED.items():
            if start.startswith(magic) and (binary or magic != b"PAR1"):
                raise InputError(f"{file.name}: this is {what}")
        encoding = text_encoding(start, hints.config)
        if b"\0" in start[:512] and encoding.startswith("utf-8"):
            raise InputError(f"{file.name}: {_why_unknown(file, start)}")
        text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
        if re.match(rb"\[\s*\{|\{\s*\n", text):
            raise InputError(f"{file.name}: this is one JSON document; write an object per line")
        if re.match(rb'\{\s*["}]', text):
            return JsonLinesReader(file, hints, compression, encoding)
        return _text_reader(file, hints, start.decode(encoding, "ignore"))(
            file, hints, compression, encoding
        )


def _text_reader(file: InputFile, hints: Hints, start: str) -> type[TextReader]:
    if hints.lines:
        return LinesReader
    if not hints.config.separator and not hints.config.header:
        lines = [line for line in start.splitlines() if line.strip()]
        lines = lines[:-1] or [line.rpartition(" ")[0] for line in lines]  # The last may be cut.
        if lines and all(map(_VOWPAL_WABBIT.match, lines)):
            raise InputError(
                f"{file.name}: this is Vowpal Wabbit's format, which is not read. Save it as CSV, "
                "Parquet or LIBSVM (if its fields are only separated by |, set data.separator='|')"
            )
        if is_libsvm(lines):
            return LibsvmReader
    return CsvReader


def _compression(start: bytes) -> str | None:
    if start.startswith(b"\x1f\x8b"):
        return "gzip"
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":
        return "zstd"
    if start.startswith(b"\x04\x22\x4d\x18"):
        return "lz4"
    if start[:3] == b"BZh" and start[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bz2"
    # ZLIB has no fixed magic number, and text such as "HK" is a valid header of it.
    with contextlib.suppress(zlib.error):
        inflater = zlib.decompressobj()
        inflater.decompress(start)
        if inflater.eof or _BINARY.search(start):
            return "zlib"
    return None


def _why_unknown(file: InputFile, start: bytes) -> str:
    if start[257:262] == b"ustar":
        return "this is a tar archive; unpack it"
    if start[4:8] == bytes(4) or "tfrecord" in file.path.rpartition("/")[2]:
        return "record 1 is damaged or cut off, or this is not a TFRecord file"
    return (
        "not CSV, TSV, JSON Lines, Parquet, ORC or TFRecord; if it is UTF-16 without a byte order"
        " mark, set data.encoding=utf-16-le"
    )
