"""`to_keys`: from ids in any container to int64 keys."""

import itertools
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes
from embedloom.keys.text import MISSING_KEY, POINT, text_keys


def to_keys(ids: Any) -> torch.Tensor:
    """Map ids to int64 keys of the same shape, as the file readers do.

    An integer is its own key, and so is its canonical decimal text. Any other text is hashed.
    `None`, NaN, the empty text and words such as `NA` all give one key, that of a missing id.

    Args:
        ids: One value, nested lists, a tensor, a NumPy or Arrow array, or a pandas column.

    Raises:
        InputError: An id is neither a number nor text, or is a float too large to be exact.

    >>> to_keys([260, "260", 260.0, "260.0", "0260"]).tolist()
    [260, 260, 260, 260, 588587114208105190]
    """
    if isinstance(ids, torch.Tensor):
        if ids.dtype == torch.bfloat16:
            raise InputError("ids cannot be bfloat16, which has lost their digits")
        if ids.is_floating_point() or ids.is_complex():
            return to_keys(ids.numpy(force=True)).to(ids.device)
        return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()
    values = _as_array(ids)
    if values.dtype.kind in "biu":
        return torch.from_numpy(values.astype(np.int64))
    flat = values.ravel()
    if values.dtype.kind == "f":
        if (inexact := is_inexact(flat)).any():
            raise InputError(inexact_message(flat[inexact][0]))
        keys = float_keys(flat)
    else:
        keys = _keys_of_texts([id_text(value) for value in flat])
    return torch.from_numpy(keys.reshape(values.shape))


def is_inexact(values: np.ndarray) -> np.ndarray:
    """Which floats are so large that neighbouring integers round to the same one."""
    return np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)


def inexact_message(value: Any) -> str:
    """The error message for a value for which `is_inexact` holds."""
    return f"the id {value} is a float too large to be exact; store ids as integers or text"


def float_keys(values: np.ndarray) -> np.ndarray:
    """Keys for a vector of floats. Those for which `is_inexact` holds come out as missing."""
    usable = ~(np.isnan(values) | is_inexact(values))
    keys = np.where(usable, values, 0).astype(np.int64)
    if (fractional := usable & (keys != values)).any():
        distinct, inverse = np.unique(values[fractional], return_inverse=True)
        keys[fractional] = _keys_of_texts([str(value).encode() for value in distinct])[inverse]
    keys[~usable] = MISSING_KEY
    return keys


def _as_array(ids: Any) -> np.ndarray:
    """NumPy on its own would send integers through floats if one of them is missing."""
    if isinstance(ids, np.ndarray | np.generic):
        return np.asarray(ids)
    if isinstance(getattr(ids, "dtype", None), np.dtype):
        return np.asarray(ids)
    if hasattr(ids, "to_pylist"):
        if not getattr(ids, "null_count", 1):
            return np.asarray(ids)
        ids = ids.to_pylist()
    elif hasattr(ids, "astype"):
        ids = ids.astype(object)
    return np.array(ids, dtype=object)


def id_text(value: Any) -> bytes:
    """The text that gives the same key as the value."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return value
    if isinstance(value, int | np.integer | np.bool_):
        return b"%d" % int(value)
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return b""
        if is_inexact(np.asarray(value)):
            raise InputError(inexact_message(value))
        return b"%d" % value if value == int(value) else str(value).encode()
    if isinstance(value, Decimal):
        return format(value, "f").encode()
    if value is None or type(value).__name__ == "NAType":
        return b""
    raise InputError(f"an id must be an integer or text, not {type(value).__name__}")


def _keys_of_texts(texts: Sequence[bytes]) -> np.ndarray:
    bounds = np.array([0, *itertools.accumulate(map(len, texts))], np.int64)[:, None]
    keys = np.empty((len(texts), 1), np.int64)
    first = np.zeros(1, np.int64)
    text_keys(as_bytes(b"".join(texts)), bounds[:-1], bounds[1:], first, POINT, keys, first)
    return keys[:, 0]
