"""Compiles an entry point to an object file. Only a child process imports this file.

numba types the kernels and lowers them to LLVM IR. Left to itself, it would then optimise every kernel together with
all that it calls, and so the innermost ones many times over. Here the whole entry point is optimised once.

This is the only file that uses numba's private names, which may change in any of its releases.
tests/test_private_names.py checks that they still work as they are used here.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import codegen
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

from kobento.runners.native import language
from kobento.runners.native.entry_points import SYMBOL, EntryPoint, signature_of
from kobento.runners.native.memory import I64, Floats, Ints, field_types, is_struct
from kobento.runners.native.simd import FLOATS, VECTOR, VECTOR_POINTER
from kobento.runners.native.target import FEATURES, LEVEL, TRIPLE

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.initialize_native_asmparser()
# A tile's step is a loop of constant length. By default LLVM leaves the longest rolled up, and a third slower.
binding.set_option("", "-unroll-threshold=2000")


class _LoweredOnly(codegen.JITCodeLibrary):
    """This is numba's holder of a function's IR, without the steps that optimise it and make machine code of it."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


codegen.JITCPUCodegen._library_class = _LoweredOnly
codegen.JITCPUCodegen.set_env = lambda *_: None  # it would write to a variable in that machine code


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


_TYPES: dict[Any, Any] = {
    None: types.void,
    int: types.int64,
    bool: types.int64,  # a struct's fields are all 64 bits wide
    float: types.float64,
    slice: types.slice2_type,
    np.bool_: types.boolean,
    np.int32: types.int32,
    np.uint32: types.uint32,
    np.float32: types.float32,
    Floats: types.CPointer(types.float32),
    Ints: types.CPointer(types.int64),
    np.typing.NDArray[np.uint8]: types.CPointer(types.uint8),
    VECTOR: _VectorType("Vector"),
    VECTOR_POINTER: types.CPointer(_VectorType("Vector")),
    EntryPoint: types.int64,  # its address
}


def _numba_type(annotation: Any) -> Any:
    if is_struct(annotation):
        return types.BaseTuple.from_types([_numba_type(field) for field in field_types(annotation)], annotation)
    return _TYPES[annotation]


def object_file(entry_point: EntryPoint) -> bytes:
    """Returns the entry point's machine code, for this process's instruction set."""
    return _target_machine().emit_object(optimised(entry_point))


def assembly(entry_point: EntryPoint) -> str:
    """Returns the same code as text, whose comments mark loops and spills."""
    _target_machine().set_asm_verbosity(True)
    return _target_machine().emit_assembly(optimised(entry_point))


def optimised(entry_point: EntryPoint) -> binding.ModuleRef:
    """Returns the entry point's IR, ready to be turned into machine code. It exports nothing but SYMBOL."""
    module = _lowered(entry_point.kernel())
    module.triple = TRIPLE
    module.data_layout = str(_target_machine().target_data)
    for value in [*module.functions, *module.global_variables]:
        if not value.is_declaration and value.name != SYMBOL:
            value.linkage = "internal"
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    passes = binding.create_pass_builder(_target_machine(), tuning)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def _target_machine() -> binding.TargetMachine:
    return binding.Target.from_triple(TRIPLE).create_target_machine(
        cpu=LEVEL,
        features=",".join(f"+{feature}" for feature in sorted(FEATURES)),
        opt=3,
        reloc="pic",
        codemodel="small",
    )


def _lowered(kernel: Callable[..., Any]) -> binding.ModuleRef:
    """Returns the IR of a kernel and all that it calls, behind a function that follows C's calling convention."""
    _declare_what_is_new()
    result, parameters = signature_of(kernel)
    signature = _numba_type(result)(*map(_numba_type, parameters))
    (compiled,) = numba.njit(signature, forceinline=True, **_OPTIONS)(kernel).overloads.values()
    context = compiled.target_context

    def c_type(annotation: Any) -> ir.Type:
        if annotation is None:
            return ir.VoidType()
        return I64 if is_struct(annotation) else context.get_value_type(_numba_type(annotation))

    outer = context.create_module("entry point")
    function = ir.Function(outer, ir.FunctionType(c_type(result), map(c_type, parameters)), SYMBOL)
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = [_loaded(context, builder, *each) for each in zip(parameters, function.args, strict=True)]
    inner = context.declare_function(outer, compiled.fndesc)
    _, returned = context.call_conv.call_function(builder, inner, signature.return_type, signature.args, arguments)
    if result is None:
        builder.ret_void()
    else:
        builder.ret(returned)

    module = binding.parse_assembly(str(outer))
    module.link_in(compiled.library._final_module, preserve=True)
    return module


def _declare_what_is_new() -> None:
    """Tells numba of the kernels, macros and primitives that have been marked since the last call."""
    while language.NEW_KERNELS:
        register_jitable(**_OPTIONS)(language.NEW_KERNELS.pop())
    while language.NEW_MACROS:
        register_jitable(forceinline=True, **_OPTIONS)(language.NEW_MACROS.pop())
    while language.NEW_PRIMITIVES:
        _declare(language.NEW_PRIMITIVES.pop())


def _declare(primitive: language.Primitive) -> None:
    def lower(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
        arguments = [_spilled(builder, *each) for each in zip(primitive.parameters, values, strict=True)]
        value = primitive.emit(builder, *arguments)
        if primitive.result is None:
            return context.get_dummy_value()
        return _loaded(context, builder, primitive.result, value)

    signature = _numba_type(primitive.result)(*map(_numba_type, primitive.parameters))
    template = type(primitive.emit.__name__, (ConcreteTemplate,), {"key": primitive.spelling, "cases": [signature]})
    infer_global(primitive.spelling, types.Function(template))
    lower_builtin(primitive.spelling, *signature.args)(lower)


def _loaded(context: Any, builder: ir.IRBuilder, annotation: Any, value: ir.Value) -> ir.Value:
    """Returns the struct at an address, and any other kind of value as it is."""
    if not is_struct(annotation):
        return value
    layout = context.get_value_type(_numba_type(annotation))
    return builder.load(builder.inttoptr(value, layout.as_pointer()))


def _spilled(builder: ir.IRBuilder, annotation: Any, value: ir.Value) -> ir.Value:
    """Returns the address of a copy of a struct, and any other kind of value as it is."""
    if not is_struct(annotation):
        return value
    return builder.ptrtoint(language.on_stack(builder, value), I64)
