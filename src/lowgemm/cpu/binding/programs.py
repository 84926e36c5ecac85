"""The way from Python into a program: a generated CPython builtin.

    run(frame, *inputs)

takes a new copy of a program's frame, and arrays, tensors and ints. It returns a tuple of the new
arrays. If the program is not for these inputs, it returns None and has changed nothing.
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from lowgemm.cpu.abi import Buffer, Stop
from lowgemm.cpu.binding import arguments, cpython, progress, results, scratch, tensors
from lowgemm.cpu.binding.cpython import NdArray, decref, has_type, incref, null
from lowgemm.cpu.codegen import FLAG, POINTER, Address, Function, Ref, Routine, Target, Value
from lowgemm.cpu.program.execute import Execute
from lowgemm.cpu.program.frame import Frame, Input, Result, form
from lowgemm.cpu.runtime import pool, system
from lowgemm.cpu.runtime.borrowing import Borrow
from lowgemm.model.formats import I64

_WORK_PER_THREAD = 1 << 19  # products that take a few microseconds
_SERIES_PER_CALL = 1 << 32
_FUNCTIONS = ("PyTuple_New", "PyErr_Clear", "PyErr_SetObject", "PyObject_CallOneArg")
_BAD_INDEX = "index out of range in a compiled graph"


@dataclass(frozen=True)
class RunProgram(Routine):
    execute: Execute
    poll: progress.Poll
    borrow: Borrow

    returns = POINTER

    def imports(self) -> dict[str, int]:
        known = cpython.identities(none=None, index_error=IndexError, bad_index=_BAD_INDEX)
        known |= {"series": system.permanent(8)} | cpython.addresses(_FUNCTIONS)
        for part in (arguments, pool, progress, results, scratch):
            known |= part.imports()
        return known

    def emit(self, f: Function, _self: Address, given: Address, count: Value) -> None:
        frame = Ref(f, Ref(f, f.load(given, POINTER), NdArray).data, Frame)
        job, inputs = frame.job, frame.address + ctypes.sizeof(Frame)
        _decline_if(f, count.ne(frame.inputs + 1))
        buffer = Ref.on_stack(f, Buffer)
        with f.loop(0, frame.inputs) as i:
            to = Ref(f, inputs + i * ctypes.sizeof(Input), Input)
            _read(f, f.load(given + (i + 1) * 8, POINTER), buffer, to, frame.is_guarded)
        threads = frame.threads.eq(0).select(pool.ref(f).limit, frame.threads)
        frame.threads = threads.min(pool.MAX_THREADS)
        frame.execute, frame.series = f.address_of(self.execute), f.load(f.symbol("series"))
        f.store(f.symbol("series"), frame.series + _SERIES_PER_CALL)
        _decline_if(f, f.run_at(frame.execute, Execute, frame=frame, start=frame.first_part).ne(0))

        made = f.call("PyTuple_New", POINTER, frame.results)

        def checked(new: Value) -> Value:
            with f.when(new.eq(0)):
                decref(f, made)
                f.ret(null(f))
            return new

        checked(made)
        first_result = inputs + frame.inputs * ctypes.sizeof(Input)
        with f.loop(0, frame.results) as i:
            x = Ref(f, first_result + i * ctypes.sizeof(Result), Result)
            layout = x.ndim, x.shape.address, x.strides.address, x.nbytes, x.zeroed.ne(0)
            array = checked(results.new(f, x.dtype.to(POINTER), *layout))
            f.store(made + cpython.TUPLE_ITEMS + i * 8, array)
            x.data = Ref(f, array, NdArray).data

        arena, worth = scratch.take(f, frame.arena_bytes, checked), frame.work // _WORK_PER_THREAD
        frame.arena = job.scratch = Ref(f, arena, NdArray).data
        # `after_step` may take the GIL on any thread.
        with progress.unlocked(f, job, self.poll, worth, (worth > 0) | frame.after_step.ne(0)):
            wanted = (worth > 1).select(frame.threads, 1)
            code = {"routine": frame.execute, "argument": frame.second_part}
            stop = f.run(self.borrow, work=frame, threads=wanted, **code)
        scratch.give_back(f, arena)
        with f.when(stop.eq(Stop.BAD_INDEX)):
            f.call("PyErr_SetObject", None, f.symbol("index_error"), f.symbol("bad_index"))
        f.ret(checked(stop.eq(0).select(made, null(f))))


def _decline_if(f: Function, condition: Value) -> None:
    with f.when(condition):
        f.call("PyErr_Clear", None)
        f.ret(incref(f, f.symbol("none")))


def _read(f: Function, given: Value, buffer: Ref, to: Ref, is_guarded: Value) -> None:
    known = Ref(f, f.symbol("library"), tensors.Library)
    is_tensor = has_type(f, given, known.tensor_type) | has_type(f, given, known.parameter_type)
    for is_number in f.either(has_type(f, given, f.symbol("int"))):
        if is_number:
            to.data, to.form = f.call("PyLong_AsLongLong", I64, given), 0
            _decline_if(f, f.call("PyErr_Occurred", POINTER).ne(0))
            continue
        for from_torch in f.either(is_tensor):
            if from_torch:
                read = f.run_at(
                    known.read, tensors.ReadTensor, tensor=given, to=buffer, is_plain=is_guarded
                )
                _decline_if(f, read.eq(0))
            else:
                _decline_if(f, ~cpython.is_array(f, given))
                array, writes = Ref(f, given, NdArray), f.constant(0, FLAG)
                _decline_if(f, arguments.read_array(f, array, buffer, writes))
        to.data, to.form = buffer.data, buffer.code + buffer.ndim * form(0, 1)
        to.shape, to.strides, to.stride_unit = buffer.shape, buffer.strides, buffer.stride_unit


@functools.cache
def runner() -> Any:
    cpython.check_gil()
    target = Target()
    parts = Execute.of(target), progress.Poll(target), Borrow.of(target)
    return cpython.builtin(b"lowgemm_program", RunProgram(target, *parts))
