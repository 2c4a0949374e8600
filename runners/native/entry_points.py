"""An entry point is a kernel that is compiled and cached by itself, and is called through its address.

Python calls one through `python_function`. A kernel gets the address in a struct, and calls it with a primitive from
`caller`. Either way, an array is passed as a pointer, and a NamedTuple as its address.
"""

import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, get_type_hints

from llvmlite import binding, ir

from kobento import load_progress
from kobento.errors import ModelError
from kobento.runners.native import code_cache, target
from kobento.runners.native.language import primitive
from kobento.runners.processes import Child, child_process, most_at_once

logger = logging.getLogger(__name__)

SYMBOL = "entry_point"  # the one name that an object file exports


@dataclass(frozen=True)
class EntryPoint:
    """A function at the top of a module that is a kernel, or that makes one for a `variant`, such as a format."""

    function: Callable[..., Any]
    variant: Hashable = None

    @property
    def name(self) -> str:
        name = f"{self.function.__module__}.{self.function.__name__}"
        return name if self.variant is None else f"{name}({self.variant!r})"

    def kernel(self) -> Callable[..., Any]:
        return self.function if self.variant is None else self.function(self.variant)

    def __int__(self) -> int:
        """Returns the address of its machine code, after waiting for that to be compiled if need be."""
        return _linked(self)[SYMBOL]


@functools.cache
def python_function(entry_point: EntryPoint, *, release_gil: bool) -> Callable[..., Any]:
    """Returns a function that calls the entry point. It takes addresses for arrays and structs, and checks nothing."""
    result, parameters = signature_of(entry_point.kernel())
    scalars: dict[Any, Any] = {None: None, int: ctypes.c_int64, float: ctypes.c_double}
    prototype = ctypes.CFUNCTYPE if release_gil else ctypes.PYFUNCTYPE
    c_parameters = [scalars.get(kind, ctypes.c_void_p) for kind in parameters]
    return prototype(scalars[result], *c_parameters)(int(entry_point))


def signature_of(kernel: Callable[..., Any]) -> tuple[Any, list[Any]]:
    """Returns the annotations of a kernel's result and of its parameters."""
    *parameters, result = get_type_hints(kernel).values()
    return None if result is type(None) else result, parameters


def caller(result: type[int] | None, *parameters: Any) -> Callable[..., Any]:
    """Returns a primitive that takes the address of an entry point of this signature, and calls it with the rest."""

    def call_address(builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> ir.Value:
        signature = ir.FunctionType(ir.IntType(64) if result else ir.VoidType(), [value.type for value in values])
        return builder.call(builder.inttoptr(address, signature.as_pointer()), values)

    return primitive(result, int, *parameters)(call_address)


def _compiled_by(child: Child, entry_point: EntryPoint) -> bytes:
    """Returns the object file. The child reads the source anew, which an upgrade may have changed meanwhile."""
    identity = entry_point.name, entry_point.function.__module__
    if child.call("kobento.runners.native.code_cache:key_of", *identity) != code_cache.key_of(*identity):
        raise ModelError("Kobento has been changed or upgraded since this process started. Start it again.")
    return child.call("kobento.runners.native.compiler:object_file", entry_point)


class _Compilations:
    """The object files that this process has asked for. Threads take the missing ones to children, one at a time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[EntryPoint, Future[bytes]] = {}
        self._waiting: list[EntryPoint] = []
        self._threads = 0

    def start(self, entry_points: Iterable[EntryPoint], threads: int) -> list[Future[bytes]]:
        """Returns the future object files. If the cache lacks any, up to so many threads are set to work."""
        with self._lock:
            files = [self._file_of(entry_point) for entry_point in entry_points]
            while self._threads < min(threads, len(self._waiting)):
                threading.Thread(target=self._compile_waiting, name="kobento-compiler", daemon=True).start()
                self._threads += 1
            return files

    def _file_of(self, entry_point: EntryPoint) -> Future[bytes]:
        if entry_point not in self._files:
            file: Future[bytes] = Future()
            if code := code_cache.read(entry_point.name, entry_point.function.__module__):
                file.set_result(code)
            else:
                _announce_compiling()
                self._waiting.append(entry_point)
            self._files[entry_point] = file  # last, so that a Ctrl-C above leaves no future that nobody will finish
        return self._files[entry_point]

    def _compile_waiting(self) -> None:
        # Left to choose, a child might take other instructions: Linux can refuse AMX to one process and not another.
        with child_process({target.OVERRIDE: target.INSTRUCTION_SET}) as child:
            while entry_point := self._next():
                try:
                    code = _compiled_by(child, entry_point)
                except Exception as error:
                    with self._lock:  # whoever asks next tries again
                        self._files.pop(entry_point).set_exception(error)
                else:
                    code_cache.write(entry_point.name, entry_point.function.__module__, code)
                    self._files[entry_point].set_result(code)

    def _next(self) -> EntryPoint | None:
        """Takes the next entry point off the queue, or else counts the calling thread as ended."""
        with self._lock:
            if self._waiting:
                return self._waiting.pop(0)
            self._threads -= 1
            return None


_compilations = _Compilations()
os.register_at_fork(after_in_child=_compilations.forget)  # its threads stay behind


def start_compiling(entry_points: Iterable[EntryPoint]) -> None:
    """Starts to compile those that aren't cached, and leaves a core for what the caller does meanwhile."""
    _compilations.start(entry_points, threads=max(1, most_at_once() - 1))


def compile_now(entry_points: Iterable[EntryPoint]) -> list[bytes]:
    """Returns their object files, after compiling on every core those that aren't cached."""
    files = _compilations.start(entry_points, threads=most_at_once())
    if not all(file.done() for file in files):
        load_progress.begin("compiling the kernels, which happens once")
    return [file.result() for file in files]


@functools.cache
def _announce_compiling() -> None:
    logger.info("Compiling the kernels for this CPU. It takes some seconds, and happens once.")


_libraries: dict[EntryPoint, binding.ResourceTracker] = {}  # they are never dropped, so an address stays valid
_linking = threading.Lock()


def _linked(entry_point: EntryPoint) -> binding.ResourceTracker:
    """Returns the entry point's code as a library in this process's memory."""
    if entry_point not in _libraries:
        (code,) = compile_now([entry_point])
        library = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(SYMBOL)
        with _linking:
            if entry_point not in _libraries:
                _libraries[entry_point] = library.link(_linker(), entry_point.name)
    return _libraries[entry_point]


@functools.cache
def _linker() -> binding.LLJIT:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=True)
