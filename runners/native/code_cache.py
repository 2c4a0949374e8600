"""Keeps the entry points' object files in the cache folder. An image brings some of its own."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import logging
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from kobento.bundle import PREPARED
from kobento.runners.base import CACHE_HOME
from kobento.runners.native.target import INSTRUCTION_SET, TRIPLE

logger = logging.getLogger(__name__)

_COMPILER = "kobento.runners.native.compiler"
_KERNEL_PACKAGES = ("kobento.runners.native", "kobento.runners.cpu")
_CHECKSUM_BYTES = 32


def read(name: str, module: str) -> bytes | None:
    """Returns the object file of an entry point in this module, unless it is missing or damaged.

    Damaged machine code would load without an error, and crash when it ran.
    """
    for folder in (CACHE_HOME, PREPARED):
        with contextlib.suppress(OSError):
            content = file_in(folder, name, module).read_bytes()
            code = content[:-_CHECKSUM_BYTES]
            if content[-_CHECKSUM_BYTES:] == hashlib.sha256(code).digest():
                return code
    return None


def write(name: str, module: str, code: bytes, folder: Path = CACHE_HOME) -> None:
    """Keeps an object file. A read-only or full folder costs only another compilation."""
    file = file_in(folder, name, module)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(code + hashlib.sha256(code).digest())
    except OSError as error:
        _warn_once(error.strerror)


@functools.cache
def _warn_once(cause: str) -> None:
    logger.warning("The compiled kernels can't be kept for the next start: %s.", cause)


def file_in(folder: Path, name: str, module: str) -> Path:
    """Returns the place of an object file, whose name starts with its function's."""
    function = name.removeprefix(f"{module}.").partition("(")[0]
    return folder / "kernels" / INSTRUCTION_SET / f"{function}-{key_of(name, module)}.o"


def key_of(name: str, module: str) -> str:
    """Returns a hash of all that an entry point's machine code is made from."""
    sources = sorted(_read_source(each).digest for each in _with_imports(module) | _with_imports(_COMPILER))
    return hashlib.sha256(repr((name, TRIPLE, _library_versions(), sources)).encode()).hexdigest()[:32]


@functools.cache
def _library_versions() -> tuple[str, ...]:
    return metadata.version("numba"), metadata.version("llvmlite")


@functools.cache
def _with_imports(module: str) -> frozenset[str]:
    """Returns the module and all whose code or constants its kernels can use.

    Outside the kernels' own packages a module has no kernels, so what it imports in turn is left out.
    """
    found = {module}
    for imported in _read_source(module).imports:
        found |= _with_imports(imported) if imported.startswith(_KERNEL_PACKAGES) else {imported}
    return frozenset(found)


class _Source(NamedTuple):
    digest: str  # of a module's code, without its comments and docstrings
    imports: list[str]  # the modules of the runners that it imports


@functools.cache
def _read_source(module: str) -> _Source:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    tree = ast.parse(Path(spec.origin).read_bytes())
    imports = []
    for statement in tree.body:
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("kobento.runners"):
            if statement.module in _KERNEL_PACKAGES:  # it imports whole modules
                imports += [f"{statement.module}.{alias.name}" for alias in statement.names]
            else:
                imports.append(str(statement.module))
    _drop_docstrings(tree)
    return _Source(hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), imports)


def _drop_docstrings(scope: ast.Module | ast.ClassDef | ast.FunctionDef) -> None:
    if ast.get_docstring(scope, clean=False) is not None:
        del scope.body[0]
    for statement in scope.body:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            _drop_docstrings(statement)
