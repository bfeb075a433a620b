"""How every Numba function in the project is compiled and cached."""

import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger(__name__)

# Without Numba's runtime a kernel cannot allocate, and pays for no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_PACKAGE = Path(__file__).parents[2]
_COMPILES = re.compile(rb"\n(from|import) (numba|embedloom\.kernels\.cpu\.(jit|threads))")


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    try:
        compiled._cache = _PackageCache(function)
    except RuntimeError:  # No folder is writable.
        compiled._cache = _NoCache()
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call. It is inlined into them."""
    compiler = numba.njit(
        **_OPTIONS, forceinline=True, no_cpython_wrapper=True, pipeline_class=_HelperCompiler
    )
    return cast(Function, compiler(function))


class _PackageCache(FunctionCache):
    """Numba watches only a kernel's own file, and would miss a change to a helper it inlines."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), _digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all that it needs to compile, which takes over half a second.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            if (loaded := self._load_overload(signature, context)) is not None:
                return loaded
        _say_once("Compiling kernels for this processor. Later runs will find them ready")
        return None


class _NoCache(NullCache):
    def load_overload(self, signature: Any, context: Any) -> None:
        _say_once("Compiling kernels. To keep them, set NUMBA_CACHE_DIR to a writable folder")


@functools.cache
def _say_once(message: str) -> None:
    log.warning(message)


@functools.cache
def _digest() -> str:
    """Of every file that has compiled code, and of the records that such code reads."""
    sources = (path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    records = (_PACKAGE / "kernels/layout.py").read_bytes()
    return xxhash.xxh3_64_hexdigest(b"".join([records, *filter(_COMPILES.search, sources)]))


class _HelperCompiler(Compiler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), "helper")


class _HelperLibrary(JITCodeLibrary):
    """Optimized and made into machine code only as part of a kernel, not at each level of calls."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # Numba keeps this copy for the callers.
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
