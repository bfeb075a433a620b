"""Writing files in every format without Embedloom, and reading them with it."""

import csv
import io
import json
import struct
from pathlib import Path

import google_crc32c
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from embedloom.data import DataConfig, Dataset, infer_schema
from embedloom.data.batch import concatenate

# A map is written out as the list of entries that it is on the wire.
_PROTO = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 type: TYPE_BYTES label: 3 } }
message_type { name: "Floats" field { name: "value" number: 1 type: TYPE_FLOAT label: 3 } }
message_type { name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: 3 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "integers" number: 3 type_name: "Integers" oneof_index: 0 } }
message_type { name: "Entry"
  field { name: "name" number: 1 type: TYPE_BYTES }
  field { name: "feature" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entry" number: 1 type_name: "Entry" label: 3 } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Steps" field { name: "step" number: 1 type_name: "Feature" label: 3 } }
message_type { name: "ListEntry"
  field { name: "name" number: 1 type: TYPE_BYTES }
  field { name: "steps" number: 2 type_name: "Steps" } }
message_type { name: "Lists" field { name: "entry" number: 1 type_name: "ListEntry" label: 3 } }
message_type { name: "SequenceExample"
  field { name: "context" number: 1 type_name: "Features" }
  field { name: "lists" number: 2 type_name: "Lists" } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_PROTO, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))
SequenceExample = message_factory.GetMessageClass(_pool.FindMessageTypeByName("SequenceExample"))


def example(features):
    message = Example()
    for name, values in features.items():
        values = values if isinstance(values, list) else [] if values is None else [values]
        feature = message.features.entry.add(name=name.encode()).feature
        if values and isinstance(values[0], str):
            feature.bytes.value.extend(value.encode() for value in values)
        elif values:
            kind = feature.floats if isinstance(values[0], float) else feature.integers
            kind.value.extend(values)
    return message.SerializeToString()


def sequence_example(context, sequences):
    message = SequenceExample.FromString(example(context))
    for name, values in sequences.items():
        steps = message.lists.entry.add(name=name.encode()).steps
        for value in values:
            steps.step.append(Example.FromString(example({"": value})).features.entry[0].feature)
    return message.SerializeToString()


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def frame(record):
    return checked(struct.pack("<Q", len(record))) + checked(record)


def tfrecords(rows):
    return b"".join(frame(example(row)) for row in rows)


def delimited(rows, header=True, **options):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | options)
    writer.writerows([rows[0]] * header)
    for row in rows:
        writer.writerow("|".join(map(str, v)) if isinstance(v, list) else v for v in row.values())
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def shop_rows(count=120):
    """A log with a column of each kind, gaps, and ids that a float would spoil."""
    return [
        {
            "clicked": int(i % 3 == 0),
            "user_id": None if i % 11 == 5 else 2**53 + 1 + i % 17,
            "item": ["007", "12e45678", "260", "Zürich", 'a "b", c'][i % 5],
            "price": None if i % 7 == 3 else (i * 37 % 101) ** 2 / 4,
            "views": i * i % 23,
            "tags": [f"t{j}" for j in range(i % 4, 2 * (i % 4))],
        }
        for i in range(count)
    ]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def read(path, schema=None, *, labels=True, keep=(), **settings):
    """All rows in one batch, under the given schema or an inferred one."""
    config = DataConfig(**settings)
    schema = schema or infer_schema(path, config)
    return concatenate(list(Dataset(path, schema, config, labels=labels, keep=keep).batches(4096)))


def assert_same(batch, expected, fields=("numbers", "ids", "lists", "labels")):
    for field in fields:
        torch.testing.assert_close(getattr(batch, field), getattr(expected, field), rtol=0, atol=0)
