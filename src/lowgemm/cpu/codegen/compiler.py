"""Turns a routine into callable machine code. This is the only file that loads LLVM."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from lowgemm.cpu.codegen import cache
from lowgemm.cpu.codegen.function import ENTRY_SYMBOL, build_module
from lowgemm.cpu.codegen.routine import Routine, Target
from lowgemm.model.forking import hold_across_fork, lock

_addresses: dict[Routine, int] = {}
_library_numbers = itertools.count()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    # Another user of llvmlite, such as numba, may be inside LLVM when the process forks.
    hold_across_fork(llvm.ffi.lib._lock._lock)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def host_features() -> frozenset[str]:
    with lock:
        return frozenset(name for name, has in _llvm().get_host_cpu_features().items() if has)


@functools.cache
def host_cpu() -> str:
    with lock:
        return str(_llvm().get_host_cpu_name())


@functools.cache
def _machine(target: Target, triple: str) -> Any:
    # A named CPU would bring all its own features along, and defeat LOWGEMM_ISA.
    # For a generic x86, LLVM would split `vpdpwssd` in two to shorten a chain that is not critical.
    tuning = ("fast-dpwssd",) if target.architecture == "x86_64" else ()
    features = ",".join(f"+{feature}" for feature in (*target.features, *tuning))
    backend = _llvm().Target.from_triple(triple)
    return backend.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small")


def _optimised(routine: Routine, triple: str | None) -> tuple[Any, Any]:
    llvm = _llvm()
    triple = triple or llvm.get_process_triple()
    if "windows" in triple:  # ELF objects need nothing from Microsoft's linker or C runtime
        triple += "-elf"
    machine = _machine(routine.target, triple)
    module = llvm.parse_assembly(str(build_module(routine)), llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # The generator has already unrolled and vectorised, and no pass here invents library calls.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, module


def assembly(routine: Routine, triple: str | None = None) -> str:
    """The routine's assembly, for this machine or another."""
    with lock:
        machine, module = _optimised(routine, triple)
        return str(machine.emit_assembly(module))


def compile_object(routine: Routine, triple: str | None = None) -> bytes:
    with lock:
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
    """JITLink keeps an object's sections together, as its 32-bit relocations need."""
    return _llvm().create_lljit_compiler(use_jit_link=True)


def address(routine: Routine) -> int:
    """Where the routine's code is, after compiling or loading it if need be."""
    with lock:
        if routine not in _addresses:
            library = _llvm().JITLibraryBuilder().add_object_img(_object_code(routine))
            callees = {name: address(callee) for name, callee in routine.callees().items()}
            for name, location in (routine.imports() | callees).items():
                library.import_symbol(name, location)
            name = f"lowgemm{next(_library_numbers)}"
            linked = library.export_symbol(ENTRY_SYMBOL).link(_jit(), name)
            linked.detach()  # code is never unloaded: a worker may be in it as Python exits
            _addresses[routine] = linked[ENTRY_SYMBOL]
        return _addresses[routine]
