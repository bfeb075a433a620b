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
    compiler = numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)
    return cast(Function, compiler(function))


class _FolderCache(FunctionCache):
    """Numba watches only a kernel's own file, and would miss a change to a helper it inlines."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        folders = Path(__file__).parent, Path(inspect.getfile(self._py_func)).parent
        return signature, codegen.magic_tuple(), *map(_digest, folders)


@functools.cache
def _digest(folder: Path) -> str:
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    compiled = (source for source in sources if b"numba" in source or b".jit " in source)
    return xxhash.xxh3_64_hexdigest(b"".join(compiled))
