"""The job of an attention."""

from __future__ import annotations

from lowgemm.cpu.attention.in_place import MOST_ROWS
from lowgemm.graph.lowering.job import LARGE, Job, Lowering, by_size, layouts, on_axes
from lowgemm.graph.steps import Attention
from lowgemm.graph.views import shared_axes
from lowgemm.model.epilogue import Keys, Source
from lowgemm.model.formats import F32, I8, I32
from lowgemm.model.problem import Problem
from lowgemm.model.symbolic import at_most, less, minimum

_MANY = 1024  # queries or keys, that a launch for any number is planned for


def lower(context: Lowering, step: Attention) -> Job:
    ndim, (keys, width) = step.out.ndim, step.k.shape[-2:]
    views = [
        step.q,
        step.v,
        step.out,
        step.k,
        step.scale.broadcast(step.out.shape),
        *filter(None, [step.mask]),
    ]
    batch, ends = shared_axes(views, range(ndim - 2)), [x.axes[-2:] for x in views]
    # Single queries that share their keys become the rows of one matrix, which reads them once.
    if (
        step.out.shape[-2] == 1
        and not step.causal
        and batch
        and not (batch[-1].strides[1] or batch[-1].strides[3])
    ):
        size, strides = batch.pop()
        for i in set(range(len(views))) - {1, 3}:
            ends[i][0] = size, strides[i]
    q, v, out, *rest = (
        x.with_axes(x.axes + end) for x, end in zip(on_axes(views, batch), ends, strict=True)
    )
    m, n, slots = out.shape[-2], out.shape[-1], [q, v, out, None, None, None, *rest]
    context.checks.append((less(0, keys), 1))

    height = m if isinstance(m, int) else _MANY
    source = Source("attention", keys=Keys(context.at_most(width), step.causal))
    sizes = height, context.at_most(n), keys if isinstance(keys, int) else _MANY, 1
    a, b, result, _, _, _, *parameters = layouts(sizes[:3], slots)
    assert a and b and result  # noqa: PT018

    def problem(in_bytes: bool) -> Problem:
        types = ((I8, I8), I32) if in_bytes else ((a.format, b.format), F32)
        return Problem(
            *sizes, a, b, result, *types, parameters=tuple(filter(None, parameters)), source=source
        )

    # Few queries are bound by reading the keys, which quantizing them could only slow.
    kinds = {LARGE: False}  # by the most queries or keys that each is for: whether it is in bytes
    if step.int8_from is not None and step.out.shape[-2] != 1 and height > MOST_ROWS:
        if all(at_most(step.int8_from, x) for x in (m, keys)):
            kinds = {LARGE: True}
        elif not any(at_most(x + 1, step.int8_from) for x in (m, keys)):
            kinds = {step.int8_from - 1: False, LARGE: True}
    choices = {bound: context.choose(problem(in_bytes)) for bound, in_bytes in kinds.items()}
    job = Job(
        by_size(minimum(m, keys), choices),
        list(choices.values()),
        tuple(x.size for x in batch),
        m,
        n,
        keys,
        slots,
    )
    job.fields["job", "group"] = width
    return job
