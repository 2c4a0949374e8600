"""Decides how kernels are compiled, for which CPU, and where their machine code is kept.

This is the only file that uses numba's private names, which may change in any of its releases.
tests/test_private_names.py checks that they still work as they are used here.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.core import cgutils, serialize
from numba.core.caching import CompileResultCacheImpl, FunctionCache, InTreeCacheLocator
from numba.core.registry import cpu_target
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

from kobento import load_progress
from kobento.runners.base import CACHE_HOME

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# This machine's CPU, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe.
TRIPLE, CPU_NAME, _features = cpu_target.target_context.codegen().magic_tuple()
CPU_FEATURES = frozenset(_features.split(","))
# Linux lets a process use AMX only once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_ASK_FOR_AMX = 158, 0x1023, 18
if "+amx-tile" in CPU_FEATURES:
    _is_refused = ctypes.CDLL(None).syscall(*_ASK_FOR_AMX) != 0
    if _is_refused and not numba.config.CPU_FEATURES:
        CPU_FEATURES -= {"+amx-tile"}

# A tile's step is a loop of constant length. By default LLVM leaves the longest rolled up, and a third slower.
binding.set_option("", "-unroll-threshold=2000")


def _fingerprint() -> str:
    """Returns a hash of numba's version, the CPU and every source file that a kernel may call.

    It is the key of the compiled code, because numba itself checks only an entry point's own file for edits.
    """
    digest = hashlib.sha256(f"{numba.__version__} {TRIPLE} {CPU_NAME} {sorted(CPU_FEATURES)}".encode())
    runners = Path(__file__).parents[1]
    patterns = "native/*.py", "cpu/**/*.py", "ba*.py", "weights/groups.py"
    for source in sorted(file for pattern in patterns for file in runners.glob(pattern)):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


FINGERPRINT = _fingerprint()


def kernel(function: Function) -> Function:
    """Compiles a function that only compiled code calls. It allocates nothing, raises nothing and checks no bounds.

    There is no fast-math: sums are added in the order written, which keeps results the same in any batch.
    """
    options = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def macro(function: Function) -> Function:
    """Makes a kernel that is pasted into its caller, so that the caller's constants are constants in it too."""
    return cast(Function, numba.njit(inline="always")(function))


def entry_point(*, release_gil: bool) -> Callable[[Function], Function]:
    """Compiles a function that Python calls, and caches it on disk together with the kernels that it uses."""

    def compile_lazily(function: Function) -> Function:
        dispatcher = numba.njit(nogil=release_gil, error_model="numpy")(function)
        dispatcher._cache = _DiskCache(function)
        return cast(Function, dispatcher)

    return compile_lazily


class _Locator(InTreeCacheLocator):
    """Finds compiled code by the fingerprint alone, so it doesn't matter where or when Kobento was installed."""

    def get_cache_path(self) -> str:
        return str(CACHE_HOME / "kernels" / FINGERPRINT)

    def get_source_stamp(self) -> str:
        return FINGERPRINT

    @classmethod
    def from_function(cls, function: Any, file: str) -> "_Locator":
        return cls(function, file)


class _DiskCache(FunctionCache):
    """This is numba's cache, changed so that a damaged, read-only or full folder costs only a compilation."""

    class _impl_class(CompileResultCacheImpl):
        _locator_classes = (_Locator,)

        def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
            """Adds a checksum, because damaged machine code would load without an error and crash when it ran."""
            content = serialize.dumps(super().reduce(compiled))
            return content, hashlib.sha256(content).digest()

        def rebuild(self, context: Any, saved: tuple[bytes, bytes]) -> Any:
            content, checksum = saved
            if hashlib.sha256(content).digest() != checksum:
                raise ValueError("The compiled kernel is damaged.")
            return super().rebuild(context, pickle.loads(content))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(signature, context)
        except Exception:
            compiled = None
            with contextlib.suppress(OSError):
                self.flush()
        if compiled is None:
            _announce_compiling()
            load_progress.begin("compiling the kernels, which happens once")
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            logger.warning("The compiled kernels can't be kept for the next start: %s", error)


@functools.cache
def _announce_compiling() -> None:
    logger.info("Compiling the kernels for this CPU. It takes about a minute, and happens once.")


def primitive(result: Any, *parameters: Any, spelled: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `emit(builder, *values)`, which writes LLVM IR, into a function for kernels or the operator `spelled`."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def handle(*_: Any) -> Any:
            raise TypeError(f"{emit.__name__} exists only in compiled code")

        def lower(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is numba.void else value

        key = spelled or handle
        template = type(emit.__name__, (ConcreteTemplate,), {"key": key, "cases": [result(*parameters)]})
        infer_global(key, numba.types.Function(template))
        lower_builtin(key, *parameters)(lower)
        return handle

    return define


def llvm_type(numba_type: Any) -> ir.Type:
    """Returns the LLVM type in which compiled code holds a value of a numba type."""
    return cpu_target.target_context.get_value_type(numba_type)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emits a call to an LLVM intrinsic or a C library function."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)
