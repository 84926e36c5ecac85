"""The one way from Python into the kernels: a generated CPython builtin.

    entry(launches, workspace, max_threads, a, b, out, a_zero, b_zero, bias, output, dtype,
          overflow, accumulate, kernel)

What it does depends on `launches`:
- a dict: run the launch stored under this kind of call, if there is one and it takes this K;
- a launch: run it, since Python has just made it for this very call;
- None: return (key, m, n, k, batch) and run nothing.
Whenever it has not run the call, for whatever reason, it returns None and has changed nothing.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.codegen.function import CACHE_LINE, Function
from lowgemm.cpu.codegen.routine import Routine, Target
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import F64, I32, I64, POINTER, U8, Value, Variable
from lowgemm.cpu.kernels.abi import Launch, Slot, Stop
from lowgemm.cpu.runtime import cpython, pool, progress, scratch, tasks, tensors
from lowgemm.cpu.runtime.cpython import Descr, NdArray, Object, extent, null
from lowgemm.cpu.runtime.describe import Arguments, Call, Describe, Key
from lowgemm.cpu.runtime.overlap import OutIsSeparate
from lowgemm.cpu.runtime.widths import MeasureWidths, Outcome, ScanPart, may_matter

DEFAULT_OPTIONS = (None, sys.intern("raise"), False, None)

# From here up, a result is aligned to cache lines: split stores would cost more than the view does.
_ALIGNED_RESULT_BYTES = 32 << 10
_BYTE = np.dtype(np.uint8)

_FUNCTIONS = """
    Py_IncRef Py_DecRef PyErr_Clear PyBytes_FromStringAndSize PyBytes_AsString PyTuple_New
    PyTuple_SetItem PyDict_GetItemWithError PyLong_FromLongLong PyList_GetItem PyList_SetItem
    PyObject_CallOneArg PyArray_NewFromDescr PyArray_Return PyArray_SetBaseObject
"""


class _LastKey(ctypes.Structure):
    _fields_ = (("object", ctypes.c_void_p), ("key", Key))


@dataclass(frozen=True)
class Respond(Routine):
    """All that the entry does with arrays."""

    describe: Describe
    out_is_separate: OutIsSeparate
    measure_widths: MeasureWidths
    run_task: tasks.RunTask
    share: pool.Share
    poll: progress.Poll

    parameters = (POINTER, POINTER)  # the arguments, and room for a `Call`
    returns = POINTER

    def imports(self) -> dict[str, int]:
        known = cpython.identities(none=None, dict=dict, ndarray=np.ndarray, byte=_BYTE)
        known |= cpython.identities(arenas=scratch.arenas, new_arena=scratch.new_arena)
        known |= {f"default{i}": id(value) for i, value in enumerate(DEFAULT_OPTIONS)}
        known["last_key"] = cpython.permanent(ctypes.sizeof(_LastKey))
        return known | cpython.addresses(_FUNCTIONS.split()) | pool.imports()

    def emit(self, f: Function, arguments: Value, room: Value) -> None:
        state = _Call(f, Ref(f, arguments, Arguments), Ref(f, room, Call))
        call, job, none = state.call, state.call.job, f.symbol("none")
        state.decline_if(f.run(self.describe, arguments, call.address).eq(0))
        launches = state.arguments.launches
        remembered = Ref(f, launches, Object).type.eq(f.symbol("dict"))
        with f.when((remembered | launches.eq(none)) & may_matter(call)):
            outcome = f.run(self.measure_widths, arguments, call.address)
            state.fail_if(outcome.eq(Outcome.INTERRUPTED))
            state.decline_if(outcome.eq(Outcome.NO_SCANNER))
        with f.when(launches.eq(none)):
            sizes = (job.m, job.n, job.k, call.matrices)
            numbers = (f.call("PyLong_FromLongLong", POINTER, size) for size in sizes)
            f.ret(state.new_tuple([state.new_key(), *numbers]))

        owner = f.variable(launches)
        with f.when(remembered):
            key = state.new_key()
            owner.set(f.call("PyDict_GetItemWithError", POINTER, launches, key))
            with f.when(owner.eq(0)):
                f.call("PyErr_Clear", None)  # an unhashable option, which Python will name
            state.decref(key)
            state.decline_if(owner.eq(0))
        job.launch = f.call("PyBytes_AsString", POINTER, owner)
        launch, out_given = Ref(f, job.launch, Launch), call.arrays[Slot.OUT].ne(0)
        state.decline_if(remembered & (job.k > launch.max_depth))
        with f.when(out_given):
            state.decline_if(f.run(self.out_is_separate, call.address).eq(0))

        state.hold(state.launch_owner, owner)
        for given in f.either(out_given):
            if given:
                state.hold(state.result, call.arrays[Slot.OUT])
            else:
                for stores in f.either(launch.result_type.ne(0)):
                    if stores:
                        state.allocate_result(launch)
                    else:
                        state.hold(state.result, owner)  # anything but None says that it ran
        with f.when(call.matrices.ne(0) & job.m.ne(0) & job.n.ne(0)):
            with f.loop((job.k <= launch.safe_depth).to(I64), 2) as is_product:
                job.launch = is_product.ne(0).select(launch.address, launch.check)
                self._run(f, state, Ref(f, job.launch, Launch))
        result = state.result.get()
        state.result.set(0)
        state.let_go()
        with f.when(call.ndim.eq(0) & ~out_given):
            f.ret(f.call("PyArray_Return", POINTER, result))
        f.ret(result)

    def _run(self, f: Function, state: _Call, launch: Ref) -> None:
        call, job = state.call, state.call.job
        products = job.m.to(F64) * job.n.to(F64) * job.k.max(1).to(F64) * call.matrices.to(F64)
        worth = (products / launch.products_per_thread).min(pool.MAX_THREADS).to(I64)
        job.run_task, job.team = f.address_of(self.run_task), launch.team
        job.threads = pool.threads_for(f, job, worth).min(launch.max_threads)
        state.take_scratch(launch)
        with pool.working(f, job, worth, self.poll):
            with f.when(launch.transposed.ne(0)):
                _transpose(f, job)
            with f.loop(0, launch.second_driver.eq(0).select(1, 2)) as phase:
                job.driver = phase.eq(0).select(launch.driver, launch.second_driver)
                pool.run(f, job, self.share, lambda: tasks.divide(f, job))
            with f.when(launch.transposed.ne(0) & launch.finding.ne(0)):
                _transpose(f, job)  # back, for the product that may follow
        state.return_scratch()
        state.fail_if((job.cancelled & Stop.EXCEPTION).ne(0))
        state.decline_if(job.cancelled.ne(0))


@dataclass(frozen=True)
class Entry(Routine):
    """Apart from `Respond`, because a `Call` takes almost all of the largest frame."""

    respond: Respond

    parameters = (POINTER, POINTER, I64)
    returns = POINTER

    def imports(self) -> dict[str, int]:
        return {"library": ctypes.addressof(tensors.library)}

    def emit(self, f: Function, _self: Value, arguments: Value, _count: Value) -> None:
        library = Ref(f, f.symbol("library"), tensors.Library)
        a = Ref(f, Ref(f, arguments, Arguments).arrays[Slot.A], Object)
        with f.when(a.type.eq(library.tensor_type)):
            f.ret(f.call_address(library.on_tensors, POINTER, f.own_address(), arguments))
        f.ret(f.run(self.respond, arguments, Ref.on_stack(f, Call).address))


def _transpose(f: Function, job: Ref) -> None:
    """Restate the job as `Problem.transposed` restates its problem."""
    job.m, job.n = job.n, job.m
    with f.when(job.slots.eq(Slot.B_ZERO)):
        job.slots += 1
    with f.loop(0, job.slots) as slot:
        view = job.views[slot]
        view.down, view.across = view.across, view.down
    for x, y in ((Slot.A, Slot.B), (Slot.A_ZERO, Slot.B_ZERO)):
        first, second = job.views[x], job.views[y]
        for name in ("data", "down", "across", "item"):
            first[name], second[name] = second[name], first[name]
        with f.loop(0, job.rank) as axis:
            first.batch[axis], second.batch[axis] = second.batch[axis], first.batch[axis]


class _Call:
    """The Python objects of one call. Every way out gives back the references that it holds."""

    def __init__(self, f: Function, arguments: Ref, call: Ref) -> None:
        self.f, self.arguments, self.call = f, arguments, call
        self.launch_owner, self.result, self.arena = (f.variable(null(f)) for _ in range(3))

    def incref(self, target: Value) -> Value:
        return cpython.incref(self.f, target)

    def decref(self, target: Value) -> None:
        cpython.decref(self.f, target)

    def hold(self, variable: Variable, target: Value) -> None:
        variable.set(self.incref(target))

    def let_go(self) -> None:
        for held in (self.launch_owner, self.result):
            with self.f.when(held.ne(0)):
                self.decref(held)

    def decline_if(self, condition: Value) -> None:
        with self.f.when(condition):
            self.let_go()
            self.f.ret(self.incref(self.f.symbol("none")))

    def fail_if(self, condition: Value) -> None:
        """Pass on the exception that is set."""
        with self.f.when(condition):
            self.let_go()
            self.f.ret(null(self.f))

    def checked(self, new: Value) -> Value:
        self.fail_if(new.eq(0))
        return new

    def new_tuple(self, items: list[Value]) -> Value:
        """Takes over the references to the items."""
        made = self.checked(self.f.call("PyTuple_New", POINTER, len(items)))
        for index, item in enumerate(items):
            self.f.call("PyTuple_SetItem", I32, made, index, self.checked(item))
        return made

    def new_key(self) -> Value:
        """The `Key` as bytes; with any option or stage, a tuple of those bytes and them."""
        f, call = self.f, self.call
        key, plain = f.variable(self._key_bytes()), call.stage_kind.eq(f.symbol("none"))
        options = [self.arguments.options[i] for i in range(len(DEFAULT_OPTIONS))]
        for index, option in enumerate(options):
            plain &= option.eq(f.symbol(f"default{index}"))
        with f.when(~plain):
            key.set(self.new_tuple([key.get(), *map(self.incref, (call.stage_kind, *options))]))
        return key.get()

    def _key_bytes(self) -> Value:
        """The last call's object serves again if it is equal, as its hash is known."""
        f, last, size = self.f, Ref(self.f, self.f.symbol("last_key"), _LastKey), ctypes.sizeof(Key)
        fields = f.load(self.call.key.address, U8, size)
        with f.when(last.object.eq(0) | fields.ne(f.load(last.key.address, U8, size)).any()):
            made = f.call("PyBytes_FromStringAndSize", POINTER, self.call.key.address, size)
            self.checked(made)
            self.decref(last.object)
            last.object = made
            f.store(last.key.address, fields)
        return self.incref(last.object)

    def _new_array(self, dtype: Value, ndim: Value, shape: Value, data: Value) -> Value:
        return self.checked(cpython.new_array(self.f, dtype, ndim, shape, null(self.f), data))

    def allocate_result(self, launch: Ref) -> None:
        f, call, job = self.f, self.call, self.call.job
        itemsize = Ref(f, launch.result_type, Descr).itemsize
        # Sizes that wrap here are refused by NumPy, when it makes the array of that shape.
        nbytes = call.matrices * job.m * job.n * itemsize
        for aligned in f.either((nbytes >= _ALIGNED_RESULT_BYTES) & (nbytes < 1 << 30)):
            if aligned:
                size = f.stack(8)
                f.store(size, nbytes + CACHE_LINE)
                self.result.set(self._new_array(f.symbol("byte"), f.constant(1), size, null(f)))
                data = _align(Ref(f, self.result, NdArray).data)
                view = self._new_array(launch.result_type, call.ndim, call.shape.address, data)
                f.call("PyArray_SetBaseObject", I32, view, self.result)
                self.result.set(view)
            else:
                made = self._new_array(launch.result_type, call.ndim, call.shape.address, null(f))
                self.result.set(made)
        out = job.views[Slot.OUT]
        out.data = Ref(f, self.result, NdArray).data
        for name in ("down", "across", "item"):
            out[name] *= itemsize
        with f.loop(0, job.rank) as axis:
            out.batch[axis] *= itemsize

    def take_scratch(self, launch: Ref) -> None:
        """A caller's workspace is sized for the product, so a check does not use it."""
        f, job, workspace = self.f, self.call.job, self.arguments.workspace
        per_thread = launch.scratch.nbytes
        for given in f.either(workspace.ne(f.symbol("none")) & launch.finding.eq(0)):
            if given:  # Python has made it a flat array of bytes
                array = Ref(f, workspace, NdArray)
                room = (extent(array, f.constant(0))[0] - CACHE_LINE).max(0)
                job.scratch, job.threads = _align(array.data), job.threads.min(room // per_thread)
                job.scratch_stride = per_thread
                self.decline_if(job.threads.eq(0))
            else:
                job.scratch_stride = per_thread + scratch.GAP
                self._take_arena(job.scratch_stride * job.threads - scratch.GAP)
                job.scratch = Ref(f, self.arena, NdArray).data

    def _take_arena(self, nbytes: Value) -> None:
        f = self.f
        for index, item in self._first_arena_slot(empty=False):
            with f.when(extent(Ref(f, item, NdArray), f.constant(0))[0] >= nbytes):
                self.hold(self.arena, item)
            f.call("PyList_SetItem", I32, f.symbol("arenas"), index, self.incref(f.symbol("none")))
        with f.when(self.arena.eq(0)):
            size = self.checked(f.call("PyLong_FromLongLong", POINTER, nbytes))
            self.arena.set(f.call("PyObject_CallOneArg", POINTER, f.symbol("new_arena"), size))
            self.decref(size)
            self.checked(self.arena)

    def return_scratch(self) -> None:
        f = self.f
        with f.when(self.arena.ne(0)):
            for index, _ in self._first_arena_slot(empty=True):
                f.call("PyList_SetItem", I32, f.symbol("arenas"), index, self.incref(self.arena))
            self.decref(self.arena)
            self.arena.set(0)

    def _first_arena_slot(self, empty: bool) -> Iterator[tuple[Value, Value]]:
        f, index = self.f, self.f.variable(0)
        with f.repeat() as leave_if:
            leave_if(index >= scratch.MAX_ARENAS)
            item = f.call("PyList_GetItem", POINTER, f.symbol("arenas"), index)
            found = item.eq(f.symbol("none")) if empty else item.ne(f.symbol("none"))
            with f.when(found):
                yield index.get(), item
            leave_if(found)
            index.set(index + 1)


def _align(address: Value) -> Value:
    return address + (-address.to(I64) & (CACHE_LINE - 1))


def routine(target: Target) -> Entry:
    work, poll = pool.Work(target), progress.Poll(target)
    threads = pool.Worker(target, work), pool.Guest(target, work)
    share = pool.Share(target, work, *threads, pool.Dismiss(target))
    measure = MeasureWidths(target, ScanPart(target), share, poll)
    parts = (Describe(target), OutIsSeparate(target), measure, tasks.RunTask(target), share, poll)
    return Entry(target, Respond(target, *parts))


def _load(*arguments: Any) -> Any:
    """Stands in for the builtin until its first use, so that importing compiles nothing."""
    global enter
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise RuntimeError("lowgemm needs the GIL; run this Python with PYTHON_GIL=1")
    enter = cpython.builtin(b"lowgemm_entry", compiler.address(routine(Target())))
    return enter(*arguments)


enter = _load
