"""How every Numba function in the project is compiled and cached."""

import functools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger(__name__)

# Without Numba's runtime a kernel cannot allocate, and pays for no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_PACKAGE = Path(__file__).parents[2]
_LAYOUT = _PACKAGE / "kernels/layout.py"
_COMPILES = re.compile(r"^(from|import) (numba|embedloom\.kernels\.cpu\.(jit|threads))", re.M)
_IMPORTS = re.compile(r"^(?:from|import) embedloom([\w.]*)(?: import (\([^)]*|.*))?", re.M)

# A fork waits for a thread that is compiling or loading a kernel. The child could never take
# a lock that such a thread held.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def kernel(function: Function, source: Callable[..., Any] | None = None) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk.

    Args:
        function: The function to compile, when it is first called.
        source: If `function` is a generated wrapper, the function that it wraps. A change to that
            one's file, or to compiled code that the file imports, invalidates the cache.
    """
    compiled = numba.njit(**_OPTIONS)(function)
    try:
        compiled._cache = _PackageCache(function, Path((source or function).__code__.co_filename))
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

    def __init__(self, function: Callable[..., Any], source: Path) -> None:
        super().__init__(function)
        self._digest = _digest(source)  # Now: by the first call, the files may have changed.

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), self._digest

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
def _digest(source: Path) -> str:
    """Hash the compiled code and record layouts that a file can reach through its imports."""
    reached, hashes = [source], []
    for path in reached:  # The list grows as it is walked.
        own_hash, imports = _scan(path)
        hashes.append(own_hash)
        reached += [other for other in imports if other not in reached]
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(hashes)))


@functools.cache
def _scan(path: Path) -> tuple[bytes, set[Path]]:
    """Return a file's hash (empty if it has no compiled code), and our files that it imports."""
    text, imports = path.read_text(encoding="utf-8"), set()
    for module, names in _IMPORTS.findall(text):
        base = _PACKAGE.joinpath(*module.split("."))
        for stem in base, *(base / name for name in re.findall(r"\w+", names)):
            imports |= {stem.with_suffix(".py"), stem / "__init__.py"}
    is_compiled = path == _LAYOUT or _COMPILES.search(text)
    own_hash = xxhash.xxh3_64_digest(text.encode()) if is_compiled else b""
    return own_hash, set(filter(os.path.isfile, imports))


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
