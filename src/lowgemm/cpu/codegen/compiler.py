"""Turns a routine into callable machine code."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any

from lowgemm.cpu.codegen import cache
from lowgemm.cpu.codegen.llvm import llvm, process_triple, uses_llvm
from lowgemm.cpu.codegen.routine import ENTRY_SYMBOL, Routine, build_module
from lowgemm.cpu.codegen.target import Target
from lowgemm.model.float_mode import standard_floats

_addresses: dict[Routine, int] = {}
_library_numbers = itertools.count()


@functools.cache
@uses_llvm
def host_features() -> frozenset[str]:
    return frozenset(name for name, has in llvm().get_host_cpu_features().items() if has)


@functools.cache
@uses_llvm
def host_cpu() -> str:
    return str(llvm().get_host_cpu_name())


def _has_jit_link(triple: str) -> bool:
    """JITLink keeps an object's sections together, so that code can use 32-bit offsets.

    llvmlite lacks it on Windows. The older linker may put sections anywhere, so code there holds
    whole addresses.
    """
    return "windows" not in triple


@functools.cache
def _machine(target: Target, triple: str) -> Any:
    # A named CPU would bring all its own features along, and defeat LOWGEMM_ISA.
    # For a generic x86, LLVM would split `vpdpwssd` in two to shorten a chain that is not critical.
    tuning = ("fast-dpwssd",) if target.architecture == "x86_64" else ()
    features = ",".join(f"+{feature}" for feature in (*target.features, *tuning))
    reloc, model = ("pic", "small") if _has_jit_link(triple) else ("static", "large")
    backend = llvm().Target.from_triple(triple)
    return backend.create_target_machine(features=features, opt=2, reloc=reloc, codemodel=model)


@standard_floats()  # constants are rounded here, and the result is cached on disk
def _optimised(routine: Routine, triple: str | None) -> tuple[Any, Any]:
    triple = triple or process_triple()
    if "windows" in triple:  # ELF objects need nothing from Microsoft's linker or C runtime
        triple += "-elf"
    machine = _machine(routine.target, triple)
    module = llvm().parse_assembly(str(build_module(routine)), llvm().create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # The generator has already unrolled and vectorised, and no pass here invents library calls.
    passes = llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options()))
    return machine, module


@uses_llvm
def assembly(routine: Routine, triple: str | None = None) -> str:
    """The routine's assembly, for this machine or another."""
    machine, module = _optimised(routine, triple)
    return str(machine.emit_assembly(module))


@uses_llvm
def compile_object(routine: Routine, triple: str | None = None) -> bytes:
    machine, module = _optimised(routine, triple)
    return bytes(machine.emit_object(module))


def _object_code(routine: Routine) -> bytes:
    code = cache.read(repr(routine))
    if code is None:
        code = compile_object(routine)
        cache.write(repr(routine), code)
    return code


@functools.cache
def _jit() -> Any:
    return llvm().create_lljit_compiler(use_jit_link=_has_jit_link(process_triple()))


@uses_llvm
def address(routine: Routine) -> int:
    """Where the routine's code is, after compiling or loading it if need be."""
    if routine not in _addresses:
        library = llvm().JITLibraryBuilder().add_object_img(_object_code(routine))
        callees = {name: address(callee) for name, callee in routine.callees().items()}
        for name, location in (routine.imports() | callees).items():
            library.import_symbol(name, location)
        name = f"lowgemm{next(_library_numbers)}"
        linked = library.export_symbol(ENTRY_SYMBOL).link(_jit(), name)
        linked.detach()  # code is never unloaded: a worker may be in it as Python exits
        _addresses[routine] = linked[ENTRY_SYMBOL]
    return _addresses[routine]


@functools.cache
def function(routine: Routine) -> Callable[..., Any]:
    """The routine, to be called from Python with integers and addresses. It gives up the GIL."""
    call = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(routine.formats()))
    native = call(address(routine))
    return lambda **arguments: native(*routine.in_order(arguments))
