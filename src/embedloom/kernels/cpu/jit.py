"""How every Numba function in the project is compiled and cached."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime a kernel cannot allocate, and pays for no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        compiled._cache = _FolderCache(function)
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call. It is inlined into them."""
    return cast(Function, numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)(function))


class _FolderCache(FunctionCache):
    """Numba watches only a kernel's own file, and would miss a change to a helper it inlines."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        folders = Path(__file__).parent, Path(inspect.getfile(self._py_func)).parent
        return super()._index_key(signature, codegen), *map(_digest, folders)


@functools.cache
def _digest(folder: Path) -> str:
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    return xxhash.xxh3_64_hexdigest(b"".join(s for s in sources if b"numba" in s or b".jit" in s))
