"""Holds the TFRecord decoder against protobuf, on odd and damaged records.

For a long run, which also checks the kernels' writes:

    NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m tests.data.fuzz 40000
"""

import collections
import ctypes
import mmap
import random
import struct
import sys

import numpy as np
from google.protobuf.message import DecodeError

from embedloom.data.formats.tfrecord import Examples
from embedloom.data.formats.tfrecord_kernels import BYTES, FLOATS, INTEGERS, MALFORMED
from embedloom.keys.loads import as_bytes
from tests.data.support import Example

_ROOM = 1 << 20
_memory = mmap.mmap(-1, _ROOM + mmap.PAGESIZE)
_end = ctypes.addressof(ctypes.c_char.from_buffer(_memory)) + _ROOM
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(_end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0


def ours(record):
    """The features that have values, or None. A read beyond the record crashes."""
    _memory[_ROOM - len(record) : _ROOM] = record
    data = as_bytes(memoryview(_memory)[_ROOM - len(record) : _ROOM])
    examples = Examples(data, np.array([[0, len(record)]]), 1)
    found = {}
    for name in examples.kinds():
        for kind in (BYTES, FLOATS, INTEGERS):
            items = examples.read({name: kind})[0][name].items
            if examples.faults[0] == MALFORMED:
                return None
            if len(items) and kind == BYTES:
                spans = zip(items.starts[:, 0], items.ends[:, 0], strict=True)
                found[name] = [data[start:end].tobytes() for start, end in spans]
            elif len(items):
                found[name] = _comparable(items.values[:, 0].tolist())
    return None if examples.faults[0] == MALFORMED else found


def protobufs(record):
    try:
        message = Example.FromString(record)
    except DecodeError:
        return None
    features = {entry.name: entry.feature for entry in message.features.entry}
    lists = {n: getattr(f, f.WhichOneof("kind") or "bytes").value for n, f in features.items()}
    return {name: _comparable(values) for name, values in lists.items() if values}


def _comparable(values):
    return [repr(value) if isinstance(value, float) else value for value in values]


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def sized(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def make_record(generator, odd):
    """A valid record. An odd one has unknown fields, and repeats names, kinds and messages."""

    def several(make, usual=1):
        parts = [make() for _ in range(generator.choice([0, 1, 1, 2, 3]) if odd else usual)]
        if odd and generator.random() < 0.2:
            unknown = [b"\x48\x85\x01", b"\x49" + bytes(8), sized(9, b"\x0a"), b"\x4d" + bytes(4)]
            parts.insert(generator.randint(0, len(parts)), generator.choice(unknown))
        return b"".join(parts)

    def values(kind):
        count = generator.choice([0, 1, 2, 5, 60])
        if kind == BYTES:
            return b"".join(sized(1, generator.randbytes(i % 7)) for i in range(count))
        if kind == FLOATS:
            tag, items = b"\x0d", [struct.pack("<f", generator.gauss()) for _ in range(count)]
        else:
            sizes = generator.choices(range(1, 65), k=count)
            tag, items = b"\x08", [varint(generator.getrandbits(bits)) for bits in sizes]
        packed = generator.random() < 0.7
        return sized(1, b"".join(items)) if packed else b"".join(tag + item for item in items)

    def one_list():
        kind = generator.randint(1, 3)
        return sized(kind, several(lambda: values(kind)))

    def entry():
        name = generator.choice([b"", b"a", b"b"]) if odd else generator.randbytes(4)
        parts = [sized(1, name), several(lambda: sized(2, several(one_list)))]
        return sized(1, b"".join(generator.sample(parts, 2)))

    return several(lambda: sized(1, several(entry, 3)))


def damage(generator, record):
    at = generator.randrange(len(record))
    insert = generator.choice([generator.randbytes(1), b"", b"\xff" * 10, varint(-1)])
    cut = generator.choice([1, len(insert), len(insert), len(record)])
    return record[:at] + insert + record[at + cut :]


def outcome(record):
    """How the two decoders compare. They must never give different values."""
    mine, theirs = ours(record), protobufs(record)
    if mine is None or theirs is None:
        return "refused by " + ("both" if mine == theirs else "us" if mine is None else "protobuf")
    assert mine == theirs, record
    return "same"


def run(seed, count):
    generator, outcomes = random.Random(seed), collections.Counter()
    for _ in range(count):
        odd = make_record(generator, odd=True)
        assert outcome(odd) == "same", odd
        outcomes[outcome(damage(generator, make_record(generator, odd=False)))] += 1
    return outcomes


if __name__ == "__main__":
    print(run(seed=1, count=int(sys.argv[1])))
