"""Describing a convolution's job, as `model/windows.py` does in Python."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

from lowgemm.cpu.abi import JobRef, Kind, WindowSizes
from lowgemm.cpu.codegen import Function, Ref
from lowgemm.cpu.runtime import overlap
from lowgemm.cpu.runtime.describe import Describe, Describer, RequestRef, extent
from lowgemm.model.formats import I64, U8
from lowgemm.model.geometry import Shaped, Slot
from lowgemm.model.windows import Convolution


def fields_of(sizes: Convolution) -> dict[str, Any]:
    """Of its `WindowSizes`."""
    matrix = Shaped((*sizes.pixels, sizes.depth), U8)
    return dict(  # noqa: C408
        image=sizes.image,
        window=sizes.filters[1:3],
        stride=sizes.stride,
        dilation=sizes.dilation,
        before=tuple(before for before, _ in sizes.padding),
        channels=sizes.filters[3],
        sharing=sizes.dilation[1] // math.gcd(sizes.stride[1], sizes.dilation[1]),
        parts=sizes.parts.size,
        interleaved=sizes.parts.interleaved,
        shape=matrix.shape,
        strides=matrix.strides,
    )


@dataclass(frozen=True)
class DescribeWindows(Describe):
    """A's buffer is the image. The job gets the matrix of windows instead, at address 0.

    So an address in A is the number of a window's element, which its source then looks up.
    """

    def emit(self, f: Function, job: JobRef, request: RequestRef) -> None:
        image, buffer = request.image, request.buffers[Slot.A]
        f.store(image.sizes.address, f.load(job.for_source, I64, ctypes.sizeof(WindowSizes) // 8))
        job.for_source, sizes = image.address, image.sizes
        with f.when(buffer.ndim.ne(4) | request.buffers[Slot.B].ndim.ne(2)):
            f.ret(0)
        with f.loop(0, 4) as axis:
            size, image.strides[axis] = extent(buffer, axis)
            with f.when(size.ne(sizes.image[axis])):
                f.ret(0)
        start, end = overlap.bounds(f, buffer)
        with f.when((start < end) & (sizes.image[3] > 1) & image.strides[3].ne(buffer.itemsize)):
            f.ret(0)
        image.data, image.end = buffer.data, end

        own = {name: buffer[name] for name in ("data", "shape", "strides", "stride_unit")}
        buffer.data, buffer.shape, buffer.strides = 0, sizes.shape.address, sizes.strides.address
        buffer.stride_unit = buffer.itemsize
        describer = Describer(f, job, request)
        describer.broadcast_all()
        for name, value in own.items():  # for the scan, and the check that `out` lies apart
            buffer[name] = value

        self._find_padding(f, describer, image)
        describer.fold_batch()
        with f.when(sizes.parts > 1):
            self._split(f, job, request, sizes)
        describer.classify()
        f.ret(1)

    def _find_padding(self, f: Function, describer: Describer, image: Ref) -> None:
        job, zero = describer.job, describer.job.views[Slot.A_ZERO]
        image.zeros, image.zeros_stride = image.sizes.field("nothing").address, 0
        with f.when(job.slots > Slot.A_ZERO), f.when(describer.buffers[Slot.A_ZERO].code.ne(0)):
            describer.refuse_if(zero.down.ne(0) | zero.batch[1].ne(0))
            image.zeros, image.zeros_stride = zero.data, zero.batch[0]

    def _split(self, f: Function, job: Ref, request: Ref, sizes: Ref) -> None:
        """As `Geometry.split` does."""
        axis, parts, interleaved = job.rank, sizes.parts, sizes.interleaved.ne(0)
        job.batch[axis], job.rank, job.n = parts, axis + 1, job.n // parts
        with f.loop(0, job.slots) as slot:
            view = job.views[slot]
            view.batch[axis] = view.across * interleaved.select(1, job.n)
            view.across *= (interleaved & slot.ne(Slot.A)).select(parts, 1)
        a, b = request.buffers[Slot.A], request.buffers[Slot.B]
        job.views[Slot.A].batch[axis] = sizes.shape[0] * sizes.strides[0] * a.itemsize
        with f.when(b.kind.eq(Kind.PACKED)):
            job.views[Slot.B].batch[axis] = b.part_stride
