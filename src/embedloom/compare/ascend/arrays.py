"""Reads `.npy` files without ever unpickling one."""

import tokenize
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.keys import to_keys


def read_array(path: Path) -> Tensor:
    """Text becomes keys, so that it can be compared as integers are."""
    try:
        # Mapped, so that a damaged header cannot claim memory that the file does not have.
        stored = np.lib.format.open_memmap(path, mode="r")
        values = np.array(stored, stored.dtype.newbyteorder("="), order="C")
        if values.dtype.kind in "SU":
            return to_keys(values.ravel().tolist()).view(values.shape)
        return torch.from_numpy(values)
    except (OverflowError, SyntaxError, TypeError, ValueError, tokenize.TokenError) as error:
        raise InputError(f"{path} is damaged, or is no array of numbers or text: {error}") from None
