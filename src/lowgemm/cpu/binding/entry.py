"""The one way from Python into the kernels: a generated CPython builtin.

    enter(context, a, b, ...)

takes a `Context` and the fields of a `Call`, either the first two, seven or all. It runs the launch
that the context has for this kind of call, and returns the result. If it has not run the call, for
whatever reason, it returns None and has changed nothing.
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from lowgemm.cpu.abi import Job, JobRef, Launch, Stop
from lowgemm.cpu.binding import arguments, cpython, progress, results, scratch, tensors
from lowgemm.cpu.binding.arguments import Arguments
from lowgemm.cpu.binding.cpython import Descr, NdArray, decref, incref, null, tuple_item
from lowgemm.cpu.codegen import FLAG, POINTER, Address, Function, Ref, Routine, Target, Value
from lowgemm.cpu.runtime import pool, sharing, system
from lowgemm.cpu.runtime.describe import Describe, Key, Request
from lowgemm.cpu.runtime.job import RunJob, worth
from lowgemm.cpu.runtime.overlap import OutIsSeparate
from lowgemm.cpu.runtime.widths import MeasureWidths, ScanPart
from lowgemm.model.call import Call, Context
from lowgemm.model.formats import I64
from lowgemm.model.geometry import Slot

OPTIONS = Call._fields[Call._fields.index("output") + 1 :]  # they go into the key, unread
DEFAULTS = tuple(map(Call._field_defaults.get, OPTIONS))

_SCAN_SHARE = 8  # a scan is taken to be this much shorter than its product

_FUNCTIONS = """
    Py_IncRef Py_DecRef PyErr_Clear PyErr_Fetch PyErr_Restore PyBytes_FromStringAndSize PyTuple_New
    PyByteArray_AsString PyDict_GetItemWithError PyObject_CallOneArg
    PyArray_Return
"""


class _LastKey(ctypes.Structure):
    _fields_ = (("object", ctypes.c_void_p), ("key", Key))


@dataclass(frozen=True)
class Respond(Routine):
    describe: Describe
    out_is_separate: OutIsSeparate
    measure_widths: MeasureWidths
    run_job: RunJob
    poll: progress.Poll

    returns = POINTER

    def imports(self) -> dict[str, int]:
        known = cpython.identities(none=None, true=True) | results.imports()
        known |= cpython.identities(**dict(zip(OPTIONS, DEFAULTS, strict=True)))
        known["last_key"] = system.permanent(ctypes.sizeof(_LastKey))
        parts = arguments.imports() | scratch.imports() | progress.imports() | pool.imports()
        return known | parts | cpython.addresses(_FUNCTIONS.split())

    def emit(self, f: Function, given: Address, count: Value, job: JobRef) -> None:
        call = _Response(f, f.load(given, POINTER), Arguments(f, given + 8, count - 1), job)
        request, out_given = call.request, call.arguments["out"].ne(f.symbol("none"))
        call.arguments.read(job, request.buffers, call.decline_if)
        describer, record = f.variable(f.address_of(self.describe)), call.from_context("record")
        with f.when(record.ne(f.symbol("none"))):
            describer.set(f.load(data := Ref(f, record, NdArray).data, POINTER))
            job.for_source = data + POINTER.itemsize
        call.decline_if(f.run_at(describer, Describe, job=job, request=request).eq(0))
        has_tensors = call.arguments.is_tensor("a") | call.arguments.is_tensor("b")
        request.key.for_torch = has_tensors | call.from_context("for_torch").eq(f.symbol("true"))
        request.key.stage = call.arguments.stage_key

        job.launch = call.look_up()
        with f.when(Ref(f, job.launch, Launch).measured.ne(0)):
            self._follow_widths(f, call)
        launch = Ref(f, job.launch, Launch)
        call.decline_if(job.k > launch.max_depth)
        for exists in f.either(out_given):
            if exists:
                call.decline_if(f.run(self.out_is_separate, request=request, slots=job.slots).eq(0))
                call.result.set(incref(f, call.arguments["out"]))
            else:
                call.allocate_result(launch)

        work, workspace = worth(job, launch), call.from_context("workspace")
        job.threads, job.team = sharing.threads_for(f, launch, work), launch.team
        with scratch.lent(f, job, request, workspace, call.decline_if, call.checked):
            with progress.unlocked(f, job, self.poll, work, pays=work > 0):
                f.run(self.run_job, job=job)
        with f.when(call.arguments.is_tensor("out") & job.cancelled.ne(Stop.MAY_NOT_FIT)):
            tensors.note_write(f, call.arguments.library, call.arguments["out"])
        call.fail_if((job.cancelled & Stop.BY_POLL).ne(0))
        call.decline_if(job.cancelled.ne(0))

        result = f.variable(incref(f, call.result))
        with f.when(~out_given & launch.result_type.ne(0)):
            with f.when(has_tensors):
                decref(f, result)
                result.set(f.call("PyObject_CallOneArg", POINTER, launch.to_tensor, call.result))
            with f.when(~has_tensors & request.ndim.eq(0)):
                result.set(f.call("PyArray_Return", POINTER, result))
        call.let_go()
        f.ret(result)

    def _follow_widths(self, f: Function, call: _Response) -> None:
        """Move along the chain of launches, to the one for this call's values."""
        job = call.job
        work = worth(job, Ref(f, job.launch, Launch))
        with progress.unlocked(f, job, self.poll, work, pays=work >= _SCAN_SHARE):
            widths = f.run(self.measure_widths, job=job, request=call.request)
        call.fail_if(job.cancelled.ne(0))
        with f.repeat() as leave_if:
            leave_if(Ref(f, job.launch, Launch).widths.eq(widths))
            job.launch = Ref(f, job.launch, Launch).next
            call.decline_if(job.launch.eq(0))


@dataclass(frozen=True)
class Entry(Routine):
    """Apart from `Respond`, because a `Job` takes almost all of the largest frame."""

    respond: Respond

    returns = POINTER

    @classmethod
    def of(cls, target: Target) -> Entry:
        run_job = RunJob.of(target)
        measure = MeasureWidths(target, ScanPart(target), run_job.share)
        parts = (Describe(target), OutIsSeparate(target), measure, run_job, progress.Poll(target))
        return cls(target, Respond(target, *parts))

    def emit(self, f: Function, _self: Address, given: Address, count: Value) -> None:
        f.ret(f.run(self.respond, given=given, count=count, job=Ref.on_stack(f, Job)))


class _Response:
    """The Python objects of one call. Every way out gives back the references that it holds."""

    def __init__(self, f: Function, context: Value, given: Arguments, job: Ref) -> None:
        self.f, self.context, self.arguments, self.job = f, context, given, job
        self.request = Ref.on_stack(f, Request)
        self.launches, self.result = f.variable(null(f)), f.variable(null(f))
        self._declining, self._failing = (f.builder.append_basic_block() for _ in range(2))
        for block in (self._declining, self._failing):
            with f.builder.goto_block(block):
                self.let_go()
                f.builder.ret((null(f) if block is self._failing else incref(f, given.none)).raw)

    def from_context(self, name: str) -> Value:
        return tuple_item(self.f, self.context, Context._fields.index(name))

    def let_go(self) -> None:
        decref(self.f, self.launches)
        decref(self.f, self.result)

    def decline_if(self, condition: Value) -> None:
        self.f.jump_if(condition, self._declining)

    def fail_if(self, condition: Value) -> None:
        """Pass on the exception that is set."""
        self.f.jump_if(condition, self._failing)

    def checked(self, new: Value) -> Value:
        self.fail_if(new.eq(0))
        return new

    def look_up(self) -> Value:
        """The first of the launches for this kind of call."""
        f, key = self.f, self._new_key()
        found = f.call("PyDict_GetItemWithError", POINTER, self.from_context("launches"), key)
        self.launches.set(incref(f, found))
        decref(f, key)
        with f.when(found.eq(0)):
            f.call("PyErr_Clear", None)  # an unhashable option, which Python will name
        self.decline_if(found.eq(0))
        return f.call("PyByteArray_AsString", POINTER, found)

    def _new_key(self) -> Value:
        """The `Key` as bytes; with any option, a tuple of those bytes and all options."""
        f, given, key = self.f, self.arguments, self.f.variable(self._key_bytes())
        with f.when(given.count >= len(Call._fields)):
            options = {name: given[name] for name in OPTIONS}
            differing = (x.ne(f.symbol(name)) for name, x in options.items())
            with f.when(functools.reduce(Value.__or__, differing)):
                made = self.checked(f.call("PyTuple_New", POINTER, 1 + len(options)))
                for index, item in enumerate([key, *(incref(f, x) for x in options.values())]):
                    f.store(made + (cpython.TUPLE_ITEMS + 8 * index), item)
                key.set(made)
        return key.get()

    def _key_bytes(self) -> Value:
        """The last call's object serves again if it is equal, as its hash is known."""
        f, last, size = self.f, Ref(self.f, self.f.symbol("last_key"), _LastKey), ctypes.sizeof(Key)
        fields, earlier = (f.load(x.key.address, I64, size // 8) for x in (self.request, last))
        with f.when(last.object.eq(0) | fields.ne(earlier).any()):
            made = f.call("PyBytes_FromStringAndSize", POINTER, self.request.key.address, size)
            self.checked(made)
            decref(f, last.object)
            last.object = made
            f.store(last.key.address, fields)
        return incref(f, last.object)

    def allocate_result(self, launch: Ref) -> None:
        f, job, dtype = self.f, self.job, launch.result_type
        ndim, shape = self.request.ndim, self.request.shape.address
        with f.block() as done_if:
            with f.when(dtype.eq(0)):  # anything but None says that it ran
                self.result.set(incref(f, f.symbol("true")))
            done_if(dtype.eq(0))
            itemsize = Ref(f, dtype, Descr).itemsize
            nbytes = job.matrices * job.m * job.n * itemsize
            made = results.new(f, dtype, ndim, shape, null(f), nbytes, zeroed=f.constant(0, FLAG))
            self.result.set(self.checked(made))
            out = job.views[Slot.OUT]
            out.data = Ref(f, self.result, NdArray).data
            for name in ("down", "across", "item"):
                out[name] *= itemsize
            with f.loop(0, job.rank) as axis:
                out.batch[axis] *= itemsize


def _load(*given: Any) -> Any:
    """Stands in for the builtin until its first use, so that importing compiles nothing."""
    global enter
    cpython.check_gil()
    if not given[0].launches:  # it would find nothing, and the call may well be refused
        return None
    enter = cpython.builtin(b"lowgemm_entry", Entry.of(Target()))
    return enter(*given)


enter = _load
