"""The job of a product or a convolution, as `Geometry` and `DescribeWindows` would make it."""

from __future__ import annotations

import math
from dataclasses import replace

from lowgemm.cpu.program.assembler import field, number_of
from lowgemm.cpu.runtime.describe_windows import fields_of
from lowgemm.graph import expressions
from lowgemm.graph.lowering.job import LARGE, Job, Lowering, by_size, layouts, on_axes, or_single
from lowgemm.graph.steps import Product
from lowgemm.graph.views import View, dense, shared_axes
from lowgemm.model.epilogue import STORE, STRIDED, Operation, Source
from lowgemm.model.formats import F32, I7, I8, I32
from lowgemm.model.geometry import Slot
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import SEVEN_BITS, Range, Ranges
from lowgemm.model.symbolic import Size, less
from lowgemm.model.windows import Convolution
from lowgemm.selection.rule import BUILT_IN

# A layer has one kernel, but its threads and blocks depend on its rows. Any other product is
# planned for enough rows and columns that its kernel suits all.
_LAYER_ROWS, _MANY = (4, 12, 32, 128, 1024), 256


def lower(context: Lowering, step: Product) -> Job:
    out, (k, n) = step.out, step.b.shape[-2:]
    vectors = step.quantizing.restoring if step.quantizing else ()
    restoring = [x.broadcast(out.shape) for x in vectors]
    a = step.a
    if step.windows:  # an address in A is the number of a window's element
        shape = (*out.shape[:-1], k)
        a = View.counting(shape, dense(shape, a.format.itemsize))._replace(format=a.format)
    b = step.b.broadcast(out.shape[:-2], kept=2)
    by_rows = b.with_axes([*b.axes[:-2], (out.shape[-2], 0), b.axes[-1]])
    views = [a, by_rows, out, step.a_zero or by_rows, *restoring, *step.operands]

    axes = shared_axes(views, range(out.ndim - 1))
    if not axes or axes[-1].strides[Slot.B]:  # then no axis shares one B, so there is one row
        axes += or_single([], len(views))
    *batch, rows = axes
    a, b, out, a_zero, *parameters = (
        x.with_axes([*x.axes, (old.shape[-1], old.strides[-1] if old.shape[-1] != 1 else 0)])
        for x, old in zip(on_axes(views, [*batch, rows]), views, strict=True)
    )
    b = b.with_axes([*b.axes[:-2], step.b.axes[-2], b.axes[-1]])
    slots = [a, b, out, a_zero if step.a_zero else None, None, None, *parameters]
    used = slots if parameters or step.a_zero else slots[:3]
    job = Job(0, [], tuple(x.size for x in batch), rows.size, n, k, used)
    source = _describe_windows(context, step, step.windows, job) if step.windows else step.source
    if step.packing and step.packing.group:
        job.fields["job", "group"] = step.packing.group
    if step.quantizing:
        job.pointers["job", "for_source"] = step.quantizing.for_source

    def stand_in(size: Size) -> int:
        return size if isinstance(size, int) else max(context.likely(size), _MANY)

    heights = _LAYER_ROWS if step.quantizing and not isinstance(job.m, int) else [stand_in(job.m)]
    rest = stand_in(job.n), k if isinstance(k, int) else LARGE, context.likely(math.prod(job.batch))
    # The methods for thin operands count on their sizes being near those that they were made for.
    varies = source == STRIDED and not all(isinstance(x, int) for x in (job.m, job.n, k))
    kernel = replace(BUILT_IN, method="tiled") if varies else None
    choices = {m: context.choose(_problem(step, job, source, (m, *rest)), kernel) for m in heights}
    return replace(job, launch=by_size(job.m, choices), choices=list(choices.values()))


def _problem(step: Product, job: Job, source: Source, sizes: tuple[int, int, int, int]) -> Problem:
    a, b, out, a_zero, _, _, *parameters = layouts(
        sizes[:3], [*job.views, *[None] * (Slot.PARAMETERS - len(job.views))]
    )
    assert a and b and out  # noqa: PT018
    first = Slot.PARAMETERS + (len(step.quantizing.restoring) if step.quantizing else 0)
    restore = Operation("restore", tuple(range(Slot.PARAMETERS, first)))
    operations = [restore] if step.quantizing else []
    if step.finish.name != "given":
        slots = {x: slot for slot, x in enumerate(step.operands, first)}
        operations.append(Operation("formula", option=expressions.formula([step.finish], slots)))
    problem = Problem(
        *sizes,
        a,
        b,
        out,
        factors=(I8 if step.quantizing else a.format, b.format),
        sums=b.format.sums if step.quantizing else I32 if step.ranges else F32,
        a_zero=a_zero,
        parameters=tuple(filter(None, parameters)),
        epilogue=(*operations, STORE),
        source=source,
        packed=bool(step.packing),
        stored=step.packing.stored if step.packing else None,
    )
    if step.ranges:
        spans = Ranges(*step.ranges, *[Range(0, 0)] * 4)
        return replace(problem.with_ranges(spans), sums=I32, factors=problem.factors)
    return replace(problem, spans=(SEVEN_BITS, SEVEN_BITS)) if problem.stored == I7 else problem


def _describe_windows(context: Lowering, step: Product, sizes: Convolution, job: Job) -> Source:
    image, itemsize = step.a, step.a.format.itemsize
    likely = sizes._replace(
        image=tuple(map(context.likely, sizes.image)),
        padding=tuple(tuple(map(context.likely, sides)) for sides in sizes.padding),  # type: ignore[arg-type]
    )
    if (source := likely.source).name == "windows":  # staging has room for rows of this width
        width = source.window.padded_width
        context.checks += [
            (less(width, sizes.padded[1]), 0),
            (less(width // 2, sizes.padded[1]), 1),
        ]

    for name, value in fields_of(sizes).items():
        parts = (
            {(name, i): x for i, x in enumerate(value)}
            if isinstance(value, tuple)
            else {(name,): value}
        )
        job.fields |= {("image", "sizes", *path): x for path, x in parts.items()}
    job.fields |= {("image", "strides", i): x for i, x in enumerate(image.strides)}
    last = sum((size - 1) * stride for size, stride in image.axes)
    job.pointers["image", "data"] = image
    job.pointers["image", "end"] = image._replace(offset=image.offset + last + itemsize)
    job.fields["job", "for_source"] = field("itself") + 8 * number_of("image")
    job.fields["image", "zeros_stride"] = step.a_zero.strides[0] if step.a_zero else 0
    if step.a_zero:
        job.pointers["image", "zeros"] = step.a_zero
    else:
        job.fields["image", "zeros"] = field("itself") + 8 * number_of("image", "sizes", "nothing")

    if (parts_ := sizes.parts).size > 1:
        job.batch, job.n = (*job.batch, parts_.size), job.n // parts_.size
        whole = math.prod(sizes.pixels) * sizes.depth * itemsize
        own = {Slot.A: whole} | ({Slot.B: step.packing.part_stride} if step.packing else {})

        def cut(slot: int, x: View) -> View:
            size, across = x.axes[-1]
            apart = parts_.size if parts_.interleaved and slot != Slot.A else 1
            stride = own.get(slot, across * (1 if parts_.interleaved else job.n))  # type: ignore[call-overload]
            return x.with_axes(
                [*x.axes[:-2], (parts_.size, stride), x.axes[-2], (size, across * apart)]
            )

        job.views = [x and cut(slot, x) for slot, x in enumerate(job.views)]
    return source
