"""Reading and writing the files of a checkpoint side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from embedloom.kernels.cpu.threads import work_alone

Result = TypeVar("Result")


def in_threads(
    work: Callable[[Any], Result], items: Iterable[Any], threads: int = 0
) -> list[Result]:
    """Map in order. By default with more threads than cores, as each often waits for the disk."""
    pool = ThreadPoolExecutor(
        threads or min(16, 2 * torch.get_num_threads()), initializer=work_alone
    )
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
