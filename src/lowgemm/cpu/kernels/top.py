"""The stage of a search: it stores no scores, and keeps each query's best in a heap.

A candidate is one int64: its rank above the complement of its index, so that the greatest is the
best and, of equals, the first. That order is total, so the result does not depend on threads.

`heap` is the address of a query's record: k, the index of the corpus's first row in this call, and
then a heap of k candidates for each thread, least first. `threshold` is a rank that k candidates
have reached. Threads overwrite it freely, since any one's is a valid bound.
"""

from __future__ import annotations

from collections.abc import Callable

from lowgemm.cpu.codegen.function import Function, Span
from lowgemm.cpu.codegen.values import F32, F64, I32, I64, POINTER, Value

HEADER = 2  # the int64 fields before a record's heaps


def ranks(metric: str | None, dot: Value, given: dict[str, Value]) -> Value:
    """int32 that grows as the score gets better. The terms are squared norms, or inverse norms."""
    if metric == "l2":
        return dot + dot - (given["query_term"] + given["corpus_term"])
    if metric == "cosine":  # adding 0 turns -0 into 0
        bits = ((dot.to(F64) * given["query_term"] * given["corpus_term"]).to(F32) + 0).view(I32)
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return dot


def offer(
    f: Function,
    rank: Value,
    threshold: Value,
    span: Span,
    seat: Value,
    address_of: Callable[[str, Value], Value],
) -> None:
    """`address_of` gives a parameter's element for one lane."""
    hopeful = rank >= threshold
    with f.when(hopeful.any()):
        f.store(spilled := f.stack(rank.nbytes), rank)
        with f.each_lane(hopeful, span.count) as lane:
            own, bound = f.load(spilled + lane * I32.itemsize, I32), address_of("threshold", lane)
            with f.when(own >= f.load(bound, I32)):
                record = f.load(address_of("heap", lane), POINTER)
                k, index = (
                    f.load(record),
                    f.load(record + 8) + f.load(address_of("index", lane), I32).to(I64),
                )
                heap, candidate = (
                    record + (seat * k + HEADER) * 8,
                    (own.to(I64) << 32) | (~index & 0xFFFFFFFF),
                )
                with f.when(candidate > f.load(heap)):
                    _replace_least(f, heap, k, candidate)
                    f.store(bound, (f.load(heap) >> 32).to(I32).max(f.load(bound, I32)))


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
