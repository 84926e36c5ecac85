"""A formula's job: which axis the lanes take, and which becomes the rows."""

from __future__ import annotations

import ctypes
import functools
import math

from lowgemm.cpu import isa
from lowgemm.cpu.abi import INDEXED, INNER, Notes, Pass, Scratch
from lowgemm.cpu.binding import launches
from lowgemm.cpu.codegen import Routine, compiler
from lowgemm.cpu.methods.loop import Access, Loop
from lowgemm.cpu.methods.schedule import UNLIMITED
from lowgemm.cpu.methods.transpose import Transpose
from lowgemm.graph import expressions
from lowgemm.graph.lowering.job import Choice, Job, Lowering, on_axes, or_single
from lowgemm.graph.steps import Map
from lowgemm.graph.views import COUNTING, Axis, View, shared_axes
from lowgemm.model.formulas import ACCESSES
from lowgemm.model.geometry import Step
from lowgemm.model.symbolic import Size, at_most

_TERMS_PER_THREAD = 300_000  # a few microseconds
_COLUMN_UNIT = 256
_FEW = 4  # channels, which would leave most of a transposed square empty
_GATHER, _ROW = 16, 12  # the costs of a strided vector and of starting a row, in plain vectors


def lower(context: Lowering, step: Map) -> Job:
    views, likely = list(dict.fromkeys(step.writes + step.reads)), context.likely
    outermost_first = sorted(
        range(len(step.shape)),
        key=lambda i: [-likely(x.strides[i]) for x in views if x.strides[i]][:1],
    )
    kept = shared_axes(views, [i for i in outermost_first if i not in step.reduced])
    inner = shared_axes(views, [i for i in outermost_first if i in step.reduced])
    indices = expressions.views_in(
        index for x in step.nodes if x.name in ACCESSES for index in x.indices
    )

    def cost(axis: Axis) -> float:
        """Of each element, if the lanes take that axis."""
        steps = [_step(x, stride) for x, stride in zip(views, axis.strides, strict=True)]
        slow = sum(
            s and (x in indices or (s == Step.STRIDED and x.buffer is not COUNTING))
            for x, s in zip(views, steps, strict=True)
        )
        size = max(likely(axis.size), 1)
        return (math.ceil(size / 16) * (len(views) + _GATHER * slow) + _ROW) / size

    columns = min(or_single(kept[::-1] + inner, len(views)), key=cost)
    down = next((x for x in kept if x.strides[-1] == views[-1].format.itemsize), None)
    across = next((x for x in kept if x.strides[0] == views[0].format.itemsize), None)
    transposes = bool(step.copied and down and across and down is not across)
    transposes &= all(not x or not at_most(x.size, _FEW) for x in (down, across))
    columns = across if transposes and across else columns
    reduces_columns = any(x is columns for x in inner) or not step.reduced
    kept, inner = ([x for x in axes if x is not columns] for axes in (kept, inner))
    rows = down if transposes and down else or_single(kept, len(views))[-1]
    batch = [x for x in kept if x is not rows]

    if transposes:
        choice = _choice(
            Transpose(isa.best().target, views[0].format.itemsize), 4, 16, _COLUMN_UNIT
        )
    else:
        accesses = [
            Access(
                x.format,
                Step.UNIT if columns.size == 1 else _step(x, columns.strides[i]),
                any(axis.strides[i] for axis in inner),
            )
            for i, x in enumerate(views)
        ]
        formula = expressions.formula(step.stores, {x: i for i, x in enumerate(views)})
        loop = Loop(isa.best().target, formula, tuple(accesses), len(inner), reduces_columns)
        choice = _choice(
            loop, len(formula), 1, UNLIMITED if step.reduced and reduces_columns else _COLUMN_UNIT
        )

    sizes = tuple(x.size for x in batch), rows.size, columns.size, math.prod(x.size for x in inner)
    job = Job(
        ctypes.addressof(choice.launch), [choice], *sizes, on_axes(views, [*batch, rows, columns])
    )
    for number, axis in enumerate(inner, INNER):
        job.fields["job", "batch", number] = axis.size
        job.fields |= {
            ("job", "views", slot, "batch", number): x for slot, x in enumerate(axis.strides)
        }
    for slot, view in enumerate(views):
        indexed = (x for axis in view.axes[len(step.shape) :] for x in axis)
        job.fields |= {
            ("job", "views", slot, "batch", i): x for i, x in enumerate(indexed, INDEXED)
        }
    return job


def _step(view: View, stride: Size) -> Step:
    if not stride:
        return Step.NONE
    return Step.UNIT if stride == view.format.itemsize else Step.STRIDED


@functools.lru_cache(maxsize=256)
def _choice(driver: Routine, terms: int, mr: int, nr: int) -> Choice:
    scratch = Scratch(nbytes=ctypes.sizeof(Notes))
    only = Pass(compiler.address(driver), mc=UNLIMITED, nc=UNLIMITED, mr=mr, nr=nr, scratch=scratch)
    only.tasks_per_thread, only.row_weight = 1, _COLUMN_UNIT
    return Choice(type(driver).__name__.lower(), launches.bare([only], _TERMS_PER_THREAD / terms))
