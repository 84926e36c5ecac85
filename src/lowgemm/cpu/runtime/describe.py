"""Reading a call's arguments natively: into a `Job`, and into a key that names its kind.

Every call passes through here, so broadcasting, batch folding and the classes of layout are
defined once. Python builds its `Problem` from the same key.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import Structure, c_int64, c_uint8, c_void_p
from dataclasses import dataclass

import numpy as np

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I32, I64, POINTER, U64, Value
from lowgemm.cpu.kernels.abi import MAX_STAGE_PARAMETERS, SLOTS, Job, Slot
from lowgemm.cpu.runtime import cpython
from lowgemm.cpu.runtime.cpython import Descr, NdArray, Object, extent
from lowgemm.model.problem import (
    MAX_DIMENSIONS,
    SIZE_CLASSES,
    Layout,
    PackedOperand,
    Step,
)
from lowgemm.model.stages import Stage

TYPES = {np.dtype(code).num: np.dtype(np.dtype(code).str) for code in "?bBhHiIlLqQefd"}
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_CLASS_OF = np.searchsorted(SIZE_CLASSES, np.arange(SIZE_CLASSES[-2] + 2)).astype(np.uint8)
_ATTRIBUTES = {"panels_name": sys.intern("_panels"), "native_name": sys.intern("_native")}
_FUNCTIONS = """
    PyType_IsSubtype PyObject_GetAttr PyLong_AsLongLong Py_DecRef PyErr_Occurred PyErr_Clear
    PyTuple_Size PyTuple_GetItem
"""


class Arguments(Structure):
    """What the entry is called with, in order."""

    _fields_ = (
        ("launches", c_void_p),
        ("workspace", c_void_p),
        ("max_threads", c_void_p),
        ("arrays", c_void_p * Slot.STAGE),
        ("output", c_void_p),
        ("options", c_void_p * 4),  # dtype, overflow, accumulate, kernel
    )


class Key(Structure):
    _fields_ = (
        ("classes", c_uint8 * 4),  # of m, n, k and the batch
        # Bit 0: a is a matrix; 1: b is; 2: b is packed; 3: out is given; 4: b is a.T.
        ("form", c_uint8),
        ("types", c_uint8 * SLOTS),  # NumPy's number plus 1, or 0 for an empty slot
        ("steps", c_uint8 * SLOTS),  # 4 * down + across
        ("widths", c_uint8 * Slot.STAGE),  # of the integers that were scanned, or 0
    )

    def steps_of(self, slot: int) -> tuple[Step, Step]:
        return Step(self.steps[slot] // 4), Step(self.steps[slot] % 4)

    def layout(self, slot: int) -> Layout | None:
        if not self.types[slot]:
            return None
        return Layout(TYPES[self.types[slot] - 1], *self.steps_of(slot))


class Call(Structure):
    """All that `Describe` finds out."""

    _fields_ = (
        ("job", Job),
        ("key", Key),
        ("matrices", c_int64),
        ("ndim", c_int64),  # of the result
        ("shape", c_int64 * MAX_DIMENSIONS),
        ("arrays", c_void_p * SLOTS),  # null for an empty slot or a Python int
        ("scalars", c_int64 * Slot.STAGE),  # where a view's `data` points for a Python int
        ("stage_kind", c_void_p),
    )


@dataclass(frozen=True)
class Describe(Routine):
    """Fills a `Call` and returns 1, or returns 0 for anything that Python must look at first."""

    parameters = (POINTER, POINTER)
    returns = I64

    def imports(self) -> dict[str, int]:
        types = cpython.identities(int=int, tuple=tuple, ndarray=np.ndarray, integer=np.integer)
        others = cpython.identities(none=None, stage=Stage, packed=PackedOperand, **_ATTRIBUTES)
        return (
            types
            | others
            | cpython.addresses(_FUNCTIONS.split())
            | {"class_of": _CLASS_OF.ctypes.data}
        )

    def emit(self, f: Function, arguments: Value, call: Value) -> None:
        reader = _Reader(f, Ref(f, arguments, Arguments), Ref(f, call, Call))
        reader.collect()
        reader.measure()
        with f.loop(0, reader.job.slots) as slot:
            reader.broadcast(slot)
        reader.fold_batch()
        reader.classify()
        reader.notice_symmetry()
        f.ret(1)


def is_array(f: Function, candidate: Value) -> Value:
    return Ref(f, candidate, Object).type.eq(f.symbol("ndarray"))  # type: ignore[no-any-return]


class _Reader:
    def __init__(self, f: Function, arguments: Ref, call: Ref) -> None:
        self.f, self.arguments, self.call, self.job, self.key = (
            f,
            arguments,
            call,
            call.job,
            call.key,
        )
        self.packed = f.variable(0)

    def refuse_if(self, condition: Value) -> None:
        with self.f.when(condition):
            self.f.ret(0)

    def _is_a(self, candidate: Value, name: str) -> Value:
        f = self.f
        return f.call("PyType_IsSubtype", I32, Ref(f, candidate, Object).type, f.symbol(name)).ne(0)

    def _unless_error(self, suspect: Value) -> None:
        f = self.f
        with f.when(suspect), f.when(f.call("PyErr_Occurred", POINTER).ne(0)):
            f.call("PyErr_Clear", None)
            f.ret(0)

    def _attribute(self, owner: Value, kind: str, name: str) -> Value:
        """Borrowed: the owner is immutable, and the caller holds it."""
        self.refuse_if(~self._is_a(owner, kind))
        value = self.f.call("PyObject_GetAttr", POINTER, owner, self.f.symbol(name))
        self._unless_error(value.eq(0))
        self.f.call("Py_DecRef", None, value)
        return value

    def collect(self) -> None:
        """Find each slot's array or integer."""
        f, call, job = self.f, self.call, self.job
        f.store(self.key.address, f.constant(0, np.dtype(np.uint8), ctypes.sizeof(Key)))
        job.slots, call.stage_kind = Slot.A_ZERO, f.symbol("none")
        for slot in range(Slot.STAGE):
            given = self.arguments.arrays[slot]
            call.arrays[slot], job.views[slot].data = given, 0
            with f.when(~is_array(f, given)):
                call.arrays[slot] = 0
                if slot == Slot.A:
                    f.ret(0)
                elif slot == Slot.B:
                    call.arrays[slot] = self._attribute(given, "packed", "panels_name")
                    self.refuse_if(~is_array(f, call.arrays[slot]))
                    stand_in = Ref(f, call.arrays[slot], NdArray)
                    self.packed.set(extent(stand_in, stand_in.ndim.to(I64) - 1)[1].eq(0).to(I64))
                elif slot == Slot.OUT:
                    self.refuse_if(given.ne(f.symbol("none")))
                else:
                    with f.when(given.ne(f.symbol("none")) if slot == Slot.BIAS else given.ne(0)):
                        self._collect_integer(slot, given)
            if slot > Slot.OUT:
                with f.when(call.arrays[slot].ne(0)):
                    job.slots = slot + 1

        with f.when(self.arguments.output.ne(f.symbol("none"))):
            native = self._attribute(self.arguments.output, "stage", "native_name")
            self.refuse_if(Ref(f, native, Object).type.ne(f.symbol("tuple")))
            count = f.call("PyTuple_Size", I64, native) - 1
            self.refuse_if(count.to(U64) > MAX_STAGE_PARAMETERS)
            call.stage_kind, job.slots = (
                f.call("PyTuple_GetItem", POINTER, native, 0),
                count + Slot.STAGE,
            )
            with f.loop(0, count) as index:
                call.arrays[index + Slot.STAGE] = f.call(
                    "PyTuple_GetItem", POINTER, native, index + 1
                )

    def _collect_integer(self, slot: int, given: Value) -> None:
        f, view = self.f, self.job.views[slot]
        with f.when(Ref(f, given, Object).type.ne(f.symbol("int"))):
            self.refuse_if(~self._is_a(given, "integer"))
        number = f.call("PyLong_AsLongLong", I64, given)
        self._unless_error(number.eq(-1))
        # A bias of 0 stays, so that Python can refuse it where it refuses any other.
        with f.when(number.ne(0) | (slot == Slot.BIAS)):
            self.call.scalars[slot], view.data = number, self.call.scalars.member(slot).address
            self.key.types[slot], self.job.slots = np.dtype(np.int64).num + 1, slot + 1

    def measure(self) -> None:
        """Take the sizes from the operands; `broadcast` then checks every array against them."""
        f, call, job = self.f, self.call, self.job
        a, b = (Ref(f, call.arrays[slot], NdArray) for slot in (Slot.A, Slot.B))
        a_ndim, b_ndim = a.ndim.to(I64), b.ndim.to(I64)
        self.refuse_if((a_ndim.min(b_ndim) < 1) | (a_ndim.max(b_ndim) > MAX_DIMENSIONS))
        self.has_rows, self.has_columns = a_ndim > 1, b_ndim > 1
        job.k = extent(a, a_ndim - 1)[0]
        job.m = self.has_rows.select(extent(a, (a_ndim - 2).max(0))[0], 1)
        job.n = self.has_columns.select(extent(b, b_ndim - 1)[0], 1)
        rank = job.rank = a_ndim.max(b_ndim).max(2) - 2
        with f.loop(0, rank) as axis:
            size = f.variable(1)
            for operand, ndim in ((a, a_ndim), (b, b_ndim)):
                own = axis - rank + ndim - 2
                with f.when((own >= 0) & size.eq(1)):
                    size.set(extent(operand, own)[0])
            job.batch[axis] = call.shape[axis] = size
        columns_axis = rank + self.has_rows.to(I64)
        call.shape[rank] = job.m
        call.shape[columns_axis] = job.n
        call.ndim = columns_axis + self.has_columns.to(I64)
        flags = (self.has_rows, self.has_columns, self.packed, call.arrays[Slot.OUT].ne(0))
        bits = (flag.to(I64) << bit for bit, flag in enumerate(flags))
        self.key.form = functools.reduce(Value.__or__, bits)

    def broadcast(self, slot: Value) -> None:
        f, job, view = self.f, self.job, self.job.views[slot]
        view.down = view.across = 0
        with f.loop(0, job.rank) as axis:
            view.batch[axis] = 0
        for given in f.either(self.call.arrays[slot].ne(0)):
            if given:
                self.refuse_if(~is_array(f, self.call.arrays[slot]))
                self._broadcast_array(slot, Ref(f, self.call.arrays[slot], NdArray))
            else:
                with f.when(slot.eq(Slot.OUT)):
                    self._lay_out_result(view)

    def _lay_out_result(self, view: Ref) -> None:
        """In elements, until the launch has said how large they are."""
        f, job = self.f, self.job
        view.across, view.down = (job.n > 1).to(I64), (job.m > 1).select(job.n, 0)
        stride = f.variable(job.m * job.n)
        with f.loop(0, job.rank) as countdown:
            axis = job.rank - 1 - countdown
            view.batch[axis] = stride
            stride.set(stride * job.batch[axis])

    def _broadcast_array(self, slot: Value, array: Ref) -> None:
        f, job, view = self.f, self.job, self.job.views[slot]
        dtype = Ref(f, array.dtype, Descr)
        number = dtype.number.to(I64)
        known = (f.constant(sum(1 << n for n in TYPES)) >> number.to(U64).min(63).to(I64)) & 1
        self.refuse_if(known.eq(0) | dtype.byteorder.eq(_SWAPPED))
        self.key.types[slot], view.data = number + 1, array.data

        of_a, of_b = slot.eq(Slot.A) | slot.eq(Slot.A_ZERO), slot.eq(Slot.B) | slot.eq(Slot.B_ZERO)
        is_parameter, is_out = slot > Slot.OUT, slot.eq(Slot.OUT)
        depth = is_parameter.select(1, job.k)  # zero points are constant along K
        left = f.variable(array.ndim.to(I64))
        self.refuse_if(is_out & (left.ne(self.call.ndim) | (array.flags & cpython.WRITEABLE).eq(0)))

        def take(size: Value, stretches: Value, put: Callable[[Value], None]) -> None:
            """Match the array's last unmatched axis, if it has one, against `size`."""
            with f.when(left > 0):
                left.set(left - 1)
                own, stride = extent(array, left)
                self.refuse_if(own.ne(size) & ~(own.eq(1) & stretches))
                put(own.eq(1).select(0, stride))

        with f.when(of_a | self.has_columns):
            take(
                of_a.select(depth, job.n),
                is_parameter,
                functools.partial(view.__setitem__, "across"),
            )
        with f.when(of_b | self.has_rows):
            take(
                of_b.select(depth, job.m), is_parameter, functools.partial(view.__setitem__, "down")
            )
        self.refuse_if(left > job.rank)
        with f.loop(0, job.rank) as countdown:
            axis = job.rank - 1 - countdown
            take(job.batch[axis], ~is_out, functools.partial(view.batch.__setitem__, axis))

    def fold_batch(self) -> None:
        """Turn trailing batch axes that share one B into more rows, where every stride allows."""
        f, job = self.f, self.job
        with f.repeat() as leave_if:
            leave_if(job.rank.eq(0))
            axis, m = job.rank - 1, job.m
            with f.when(job.batch[axis].ne(1)):
                with f.loop(0, job.slots) as slot:
                    view, of_b = job.views[slot], slot.eq(Slot.B) | slot.eq(Slot.B_ZERO)
                    stride = view.batch[axis]
                    leave_if(of_b.select(stride.ne(0), m.ne(1) & stride.ne(m * view.down)))
                with f.when(m.eq(1)), f.loop(0, job.slots) as slot:
                    with f.when(slot.ne(Slot.B) & slot.ne(Slot.B_ZERO)):
                        job.views[slot].down = job.views[slot].batch[axis]
                job.m = m * job.batch[axis]
            job.rank = axis

    def notice_symmetry(self) -> None:
        """Whether b is a's transpose, with the same zero point."""
        f, job, types = self.f, self.job, self.key.types
        a, b = job.views[Slot.A], job.views[Slot.B]
        with f.when(a.data.eq(b.data)):
            same = f.variable(job.m.eq(job.n) & types[Slot.A].eq(types[Slot.B]) & self.packed.eq(0))
            same.set(same & a.down.eq(b.across) & a.across.eq(b.down))
            with f.loop(0, job.rank) as axis:
                same.set(same & a.batch[axis].eq(b.batch[axis]))
            zeros = []
            for slot in (Slot.A_ZERO, Slot.B_ZERO):
                same.set(same & self.call.arrays[slot].eq(0))
                zeros.append(types[slot].ne(0).select(self.call.scalars[slot], 0))
            self.key.form |= (same & zeros[0].eq(zeros[1])).select(16, 0).to(np.dtype(np.uint8))

    def classify(self) -> None:
        f, call, job, key = self.f, self.call, self.job, self.key
        matrices, rank = f.variable(1), job.rank
        with f.loop(0, rank) as axis:
            matrices.set(matrices * job.batch[axis])
        last = (rank - 1).max(0)
        call.matrices, job.items = matrices, (rank > 0).select(job.batch[last], 1)
        for index, size in enumerate((job.m, job.n, job.k, matrices)):
            place = size.to(U64).min(len(_CLASS_OF) - 1).to(I64)
            key.classes[index] = f.load(f.symbol("class_of") + place, np.dtype(np.uint8))
        with f.when(job.k > SIZE_CLASSES[-1]):  # as `rounded_depth` does
            key.classes[2] = (job.k - 1).bit_length() + len(SIZE_CLASSES)

        with f.loop(0, job.slots) as slot:
            view, itemsize = job.views[slot], f.variable(1)
            view.item = (rank > 0).select(view.batch[last], 0)
            with f.when(call.arrays[slot].ne(0)):
                itemsize.set(cpython.itemsize(Ref(f, call.arrays[slot], NdArray)))

            def step(stride: Value, size: Value) -> Value:
                moving = stride.eq(itemsize).select(Step.UNIT, Step.STRIDED)
                still = (size <= 1).select(Step.UNIT, moving)
                return (slot > Slot.OUT).select(stride.eq(0).select(Step.NONE, moving), still)

            down = step(view.down, slot.eq(Slot.B).select(job.k, job.m))
            across = step(view.across, slot.eq(Slot.A).select(job.k, job.n))
            gathered = (slot < Slot.OUT) & down.eq(Step.STRIDED) & across.eq(Step.STRIDED)
            shorter = (abs(view.down) < abs(view.across)).select(4, 1)
            key.steps[slot] = down * 4 + across + gathered.select(shorter, 0)
