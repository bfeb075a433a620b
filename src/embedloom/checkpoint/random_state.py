"""One rank's global random generators: torch's, its GPU's, NumPy's and Python's."""

import random
from typing import Any

import numpy as np
import torch

from embedloom.kernels import BACKENDS


def capture_random_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words), gauss),
    }
    state |= {kind: gpu.get_rng_state() for kind, gpu in _gpus().items() if gpu.is_initialized()}
    return state


def restore_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    for kind, gpu in _gpus().items():
        if kind in state and gpu.is_available():
            gpu.set_rng_state(state[kind])


def _gpus() -> dict[str, Any]:
    return {kind: torch.get_device_module(kind) for kind in BACKENDS if kind != "cpu"}
