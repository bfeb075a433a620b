"""Keeps torch usable in a forked child.

GNU OpenMP, which runs torch's operators and our kernels, does not notice a fork: the child waits
for ever for the parent's worker threads. So they are ended before each fork. Parent and child then
start new ones when they next need them, and both keep their thread count.
"""

import os
import sys

_OMP_PAUSE_SOFT = 1


def _end_openmp_threads() -> None:
    """Only the forking thread lives on in the child, so only its team matters."""
    if (extension := sys.modules.get("torch._C")) is None:
        return
    import ctypes  # Torch has loaded it by now; `import embedloom` need not.

    # A build of torch without OpenMP has no such function, and no threads to end.
    if pause := getattr(ctypes.CDLL(extension.__file__), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_end_openmp_threads)
