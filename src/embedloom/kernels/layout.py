"""The records that Python fills in and kernels read. Addresses are int64, and 0 is null.

With them, one call works on many tables of different dims and dtypes. A `STORE` is in host memory,
and all that it points to is on the table's device.
"""

import numpy as np


def _record(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


FLOAT32, BFLOAT16, FLOAT16 = range(3)
"""The encodings of a row."""

UNIFORM, NORMAL = range(2)
"""The shapes of a new row's distribution."""

NO_ROW = -1

TIME_BITS = 40
"""Steps and seconds fit in these, below the count in an eviction score."""
MOST_COUNTED = 1 << 22
"""An eviction score tells no higher counts apart."""

BUCKET_BITS = 10

QUANTILE = (75.629906, -230.984, 298.4845, -210.66223, 91.8991, -26.617914, 9.818765)
"""The normal quantile as a polynomial in t = 1 - (two-sided tail)**(1/8), highest power first.

Square roots are exactly rounded on every device, where a logarithm is not. Part of the format.
"""

PAGES = _record(
    directory="i8",  # address of an array of page addresses
    shift="i8",  # a page holds 2**shift rows
    row_bytes="i8",
    fill="f4",  # what a new key's values start at
)

ENTRY = _record(key="i8", count="i8", last_seen="i8")
"""Kept together, so that one cache miss confirms a key and counts it."""

STORE = _record(
    index="i8",
    index_slots="i8",
    size="i8",  # the number of rows
    room="i8",  # how many rows fit before anything must grow
    entries="i8",  # address of a PAGES, as is `weights`
    weights="i8",
    extras="i8",  # address of an array of PAGES addresses: optimizer slots and the like
    num_extras="i8",
    clean_from="i8",  # no key has had this row or a later one, so their extras are zero
    default_row="i8",
    tiered="i8",  # `weights` holds frames, not rows
    dim="i8",
    encoding="i8",
    steps="i8",  # those that its table has taken
    now="i8",
    seed="u8",
    distribution="i8",
    coverage="f4",  # the share of a normal distribution that is kept
    scale="f4",
    center="f4",
)

FEATURE = _record(
    first_id="i8",  # where the feature's ids start among all ids of the lookup
    num_ids="i8",
    num_bags="i8",
    offsets="i8",  # none: each id is a bag of its own
    closed="i8",  # the offsets have one more entry, for the end of the last bag
    weights="i8",
    vectors="i8",  # the output, or its gradient
    stride="i8",  # bytes from one bag's vector to the next
    dim="i8",
    encoding="i8",
    mean="i8",
    padded="i8",
    padding_key="i8",
)

STATS = _record(
    train_ids="i8",
    train_unknown="i8",
    eval_ids="i8",
    eval_unknown="i8",
    admitted="i8",
    evicted="i8",
)

GRADIENT = _record(keys="i8", rows="i8", values="i8", size="i8")
"""One table's gradient: the addresses of its keys, their rows and their vectors, and how many."""

UPDATE = _record(
    store="i8",
    keys="i8",
    rows="i8",
    gradients="i8",
    first_slot="i8",  # address of a PAGES, as is `second_slot`
    second_slot="i8",
    step="i8",
    a="f4",  # a to e are the rule's own settings, in the order that it documents
    b="f4",
    c="f4",
    d="f4",
    e="f4",
)

LIMIT = _record(
    store="i8",
    most="i8",  # with more rows than this, the store evicts
    kept="i8",  # until it has this many
    by_count="i8",
    padded="i8",
    padding_key="i8",
)

QUEUE = _record(
    store="i8",
    keys="i8",
    scores="i8",
    start="i8",
    stop="i8",
    by_count="i8",
    wanted="i8",
)
