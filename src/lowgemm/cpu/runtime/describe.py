"""From buffers to a `Job`, and to the `Key` that names its kind.

`Geometry` does the same in Python, for planning. A launch is stored under the key that Python
works out and looked up by this one, so if the two ever differed no wrong launch could run.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import Structure, c_int64, c_uint8
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from lowgemm.cpu.abi import SLOTS, Buffer, Image, JobRef, Kind
from lowgemm.cpu.codegen import Function, Ref, Routine, Value
from lowgemm.model.formats import I64, U8, U64
from lowgemm.model.geometry import MAX_DIMENSIONS, Slot, Step
from lowgemm.model.problem import SIZE_CLASSES, size_class

_CLASS_OF = np.searchsorted(SIZE_CLASSES, np.arange(SIZE_CLASSES[-2] + 2)).astype(np.uint8)


class Key(Structure):
    _fields_ = (
        ("classes", c_uint8 * 4),  # of m, n, k and the batch
        ("has_rows", c_uint8),  # whether a is more than a vector
        ("has_columns", c_uint8),
        ("mirrored", c_uint8),  # whether b is a's transpose, with the same zero point
        ("for_torch", c_uint8),  # this and the next are the binding's
        ("stage", c_int64),
        ("codes", c_uint8 * SLOTS),
        ("forms", c_uint8 * SLOTS),  # see `form`
    )


def form(kind: int, down: int, across: int) -> int:
    return 16 * kind + 4 * down + across


def depth_class(k: int) -> int:
    return size_class(k) if k <= SIZE_CLASSES[-1] else (k - 1).bit_length() + len(SIZE_CLASSES)


class Request(Structure):
    """A call's buffers, up to `job.slots`, and what `Describe` finds out about them."""

    _fields_ = (
        ("buffers", Buffer * SLOTS),
        ("key", Key),
        ("ndim", c_int64),  # of the result
        ("shape", c_int64 * MAX_DIMENSIONS),
        ("image", Image),  # of a convolution
    )


type RequestRef = Annotated[Ref, Request]


def extent(buffer: Ref, axis: Value) -> tuple[Value, Value]:
    """An axis's size, and its stride in bytes."""
    size, stride = (buffer.f.load(x + axis * 8) for x in (buffer.shape, buffer.strides))
    return size, stride * buffer.stride_unit


@dataclass(frozen=True)
class Describe(Routine):
    """Returns 1, or 0 if the buffers do not fit together.

    With no buffer for `out`, its view gets the strides of a new result, counted in elements.
    """

    returns = I64

    def imports(self) -> dict[str, int]:
        return {"class_of": _CLASS_OF.ctypes.data}

    def emit(self, f: Function, job: JobRef, request: RequestRef) -> None:
        describer = Describer(f, job, request)
        describer.broadcast_all()
        describer.fold_batch()
        describer.classify()
        describer.notice_symmetry()
        f.ret(1)


class Describer:
    def __init__(self, f: Function, job: Ref, request: Ref) -> None:
        """Takes the sizes from the operands; `broadcast_all` checks every array against them."""
        self.f, self.job, self.request, self.key = f, job, request, request.key
        self.buffers = request.buffers
        f.store(request.key.address, f.constant(0, U8, ctypes.sizeof(Key)))
        a, b = self.buffers[Slot.A], self.buffers[Slot.B]
        a_ndim, b_ndim = a.ndim, b.ndim
        self.refuse_if((a_ndim.min(b_ndim) < 1) | (a_ndim.max(b_ndim) > MAX_DIMENSIONS))
        self.key.has_rows = self.has_rows = a_ndim > 1
        self.key.has_columns = self.has_columns = b_ndim > 1
        job.k, job.transposed, job.series = extent(a, a_ndim - 1)[0], 0, 0
        job.m = self.has_rows.select(extent(a, (a_ndim - 2).max(0))[0], 1)
        job.n = self.has_columns.select(extent(b, b_ndim - 1)[0], 1)
        rank = job.rank = a_ndim.max(b_ndim).max(2) - 2
        with f.loop(0, rank) as axis:
            size = f.variable(1)
            for operand, ndim in ((a, a_ndim), (b, b_ndim)):
                own = axis - rank + ndim - 2
                with f.when((own >= 0) & size.eq(1)):
                    size.set(extent(operand, own)[0])
            job.batch[axis] = request.shape[axis] = size
        columns_axis = rank + self.has_rows.to(I64)
        request.shape[rank] = job.m
        request.shape[columns_axis] = job.n
        request.ndim, job.group = columns_axis + self.has_columns.to(I64), b.group

    def refuse_if(self, condition: Value) -> None:
        with self.f.when(condition):
            self.f.ret(0)

    def broadcast_all(self) -> None:
        with self.f.loop(0, self.job.slots) as slot:
            self._broadcast(slot)

    def _broadcast(self, slot: Value) -> None:
        f, job, view, buffer = self.f, self.job, self.job.views[slot], self.buffers[slot]
        view.down = view.across = 0
        with f.loop(0, job.rank) as axis:
            view.batch[axis] = 0
        for given in f.either(buffer.code.ne(0)):
            if given:
                self.key.codes[slot], view.data = buffer.code, buffer.data
                self._broadcast_buffer(slot, buffer, view)
            else:
                with f.when(slot.eq(Slot.OUT)):
                    self._lay_out_result(view)

    def _lay_out_result(self, view: Ref) -> None:
        f, job = self.f, self.job
        view.across, view.down = (job.n > 1).to(I64), (job.m > 1).select(job.n, 0)
        stride = f.variable(job.m * job.n)
        with f.loop(0, job.rank) as countdown:
            axis = job.rank - 1 - countdown
            view.batch[axis] = stride
            stride.set(stride * job.batch[axis])

    def _broadcast_buffer(self, slot: Value, buffer: Ref, view: Ref) -> None:
        f, job = self.f, self.job
        of_a, of_b = slot.eq(Slot.A) | slot.eq(Slot.A_ZERO), slot.eq(Slot.B) | slot.eq(Slot.B_ZERO)
        is_parameter, is_out = slot > Slot.OUT, slot.eq(Slot.OUT)
        depth = is_parameter.select(1, job.k)  # zero points are constant along K
        left = f.variable(buffer.ndim)
        self.refuse_if(is_out & left.ne(self.request.ndim))

        def take(size: Value, stretches: Value, put: Callable[[Value], None]) -> None:
            """Match the buffer's last unmatched axis, if it has one, against `size`."""
            with f.when(left > 0):
                left.set(left - 1)
                own, stride = extent(buffer, left)
                self.refuse_if(own.ne(size) & ~(own.eq(1) & stretches))
                put(own.eq(1).select(0, stride))

        for name, along_k, exists, size in (
            ("across", of_a, self.has_columns, job.n),
            ("down", of_b, self.has_rows, job.m),
        ):
            with f.when(along_k | exists):
                put = functools.partial(view.__setitem__, name)
                take(along_k.select(depth, size), is_parameter, put)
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
        f, job, codes = self.f, self.job, self.key.codes
        a, b = job.views[Slot.A], job.views[Slot.B]
        with f.when(a.data.eq(b.data)):
            same = f.variable(job.m.eq(job.n) & codes[Slot.A].eq(codes[Slot.B]))
            same.set(same & a.down.eq(b.across) & a.across.eq(b.down))
            with f.loop(0, job.rank) as axis:
                same.set(same & a.batch[axis].eq(b.batch[axis]))
            zeros = [f.variable(0), f.variable(0)]
            for slot, zero in zip((Slot.A_ZERO, Slot.B_ZERO), zeros, strict=True):
                with f.when(codes[slot].ne(0)):
                    same.set(same & self.buffers[slot].kind.eq(Kind.NUMBER))
                    with f.when(same):
                        zero.set(f.load(self.buffers[slot].data))
            self.key.mirrored = same & zeros[0].eq(zeros[1])

    def classify(self) -> None:
        f, job, key = self.f, self.job, self.key
        matrices, rank = f.variable(1), job.rank
        with f.loop(0, rank) as axis:
            matrices.set(matrices * job.batch[axis])
        last = (rank - 1).max(0)
        job.matrices, job.items = matrices, (rank > 0).select(job.batch[last], 1)
        for index, size in enumerate((job.m, job.n, job.k, matrices)):
            place = size.to(U64).min(len(_CLASS_OF) - 1).to(I64)
            key.classes[index] = f.load(f.symbol("class_of") + place, U8)
        with f.when(job.k > SIZE_CLASSES[-1]):
            key.classes[2] = (job.k - 1).bit_length() + len(SIZE_CLASSES)

        with f.loop(0, job.slots) as slot:
            view, buffer = job.views[slot], self.buffers[slot]
            view.item = (rank > 0).select(view.batch[last], 0)
            given = buffer.code.ne(0)
            itemsize, kind = given.select(buffer.itemsize, 1), given.select(buffer.kind, 0)

            def step(stride: Value, size: Value) -> Value:
                moving = stride.eq(itemsize).select(Step.UNIT, Step.STRIDED)
                still = (size <= 1).select(Step.UNIT, moving)
                return (slot > Slot.OUT).select(stride.eq(0).select(Step.NONE, moving), still)

            down = step(view.down, slot.eq(Slot.B).select(job.k, job.m))
            across = step(view.across, slot.eq(Slot.A).select(job.k, job.n))
            gathered = (slot < Slot.OUT) & down.eq(Step.STRIDED) & across.eq(Step.STRIDED)
            shorter = (abs(view.down) < abs(view.across)).select(4, 1)
            key.forms[slot] = kind * 16 + down * 4 + across + gathered.select(shorter, 0)
