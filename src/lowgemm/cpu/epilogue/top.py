"""The operation that ends a search: it stores no scores, and keeps each query's best in a heap.

A candidate is one int64: its rank above the complement of its index, so that the greatest is the
best and, of equals, the first. That order is total, so the result does not depend on threads.

It has three operands. `threshold` is a rank that k candidates have reached. Threads overwrite it
freely, since any one's is a valid bound. `heap` is the address of a query's record: k, the index of
the corpus's first row in this call, and then a heap of k candidates for each thread, least first.
`index` is each column's number after that first row, or -1 if the column is to be left out.
"""

from __future__ import annotations

from lowgemm.cpu.codegen import POINTER, Function, Value
from lowgemm.cpu.epilogue.site import Site
from lowgemm.model.epilogue import Operation
from lowgemm.model.formats import I32, I64

HEADER = 2  # the int64 fields before a record's heaps
NO_RANK, NO_KEY = -(2**31), -(2**63)


def _ranks(x: Value) -> Value:
    """int32 that grows as x does. Adding 0 turns -0 into 0."""
    if not x.format.is_float:
        return x
    bits = (x + 0).view(I32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _key(rank: Value, index: Value) -> Value:
    return (rank.to(I64) << 32) | (~index & 0xFFFFFFFF)


def candidate(at: Site, x: Value, operation: Operation) -> Value:
    index, first = (each.to(I64).splat(x.lanes) for each in at.operands(operation))
    return (index < 0).select(NO_KEY, _key(_ranks(x), index + first))


def top(at: Site, x: Value, operation: Operation) -> Value:
    f, rank, (threshold, heaps, indices) = at.f, _ranks(x), operation.operands
    hopeful = rank >= at.read(threshold)
    with f.when(hopeful.any()):
        f.store(spilled := f.stack(rank.nbytes), rank)
        with f.each_lane(hopeful & (at.read(indices) >= 0), at.span.count) as lane:
            own, bound = f.load(spilled + lane * I32.itemsize, I32), at.element(threshold, lane)
            with f.when(own >= f.load(bound, I32)):
                record = f.load(at.element(heaps, lane), POINTER)
                k, first = f.load(record), f.load(record + 8)
                index = f.load(at.element(indices, lane), I32).to(I64)
                heap = record + (at.block.thread * k + HEADER) * 8
                key = _key(own, first + index)
                with f.when(key > f.load(heap)):
                    _replace_least(f, heap, k, key)
                    f.store(bound, (f.load(heap) >> 32).to(I32).max(f.load(bound, I32)))
    return x


def drain(f: Function, record: Value, length: Value, ranks: Value, indices: Value) -> None:
    """Write out the best of a record of `length` fields, best first, and leave its heaps empty."""
    k, heap = f.load(record), record + HEADER * 8
    with f.loop(k, length - HEADER) as place:  # the other threads' heaps join the first
        key = f.load(heap + place * 8)
        with f.when(key > f.load(heap)):
            _replace_least(f, heap, k, key)
        f.store(heap + place * 8, f.constant(NO_KEY))
    with f.loop(0, k) as taken:
        last, least = k - 1 - taken, f.load(heap)
        f.store(ranks + last * I32.itemsize, (least >> 32).to(I32))
        f.store(indices + last * I64.itemsize, ~least & 0xFFFFFFFF)
        _replace_least(f, heap, last, f.load(heap + last * 8))
        f.store(heap + last * 8, f.constant(NO_KEY))


def _replace_least(f: Function, heap: Value, k: Value, candidate: Value) -> None:
    hole = f.variable(0)
    with f.repeat() as leave_if:
        left = hole * 2 + 1
        leave_if(left >= k)
        right = (left + 1).min(k - 1)
        child = (f.load(heap + right * 8) < f.load(heap + left * 8)).select(right, left)
        leave_if(f.load(heap + child * 8) >= candidate)
        f.store(heap + hole * 8, f.load(heap + child * 8))
        hole.set(child)
    f.store(heap + hole * 8, candidate)
