"""Estimated cycles of the parts that methods share.

The constants here and in each method's `cycles` were fitted together, to timings of every method
on 4,000 random problems on a Zen 5 core. `benchmarks/selection.py` shows how well they choose.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lowgemm.cpu import host
from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.kernels.abi import Slot, layouts_by_slot
from lowgemm.cpu.kernels.packing import Order
from lowgemm.model.problem import Layout, Problem, Step


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


class Packing(NamedTuple):
    cycles: float
    order: Order


def short_loads(target: Target, layout: Layout, length: int, lanes: int) -> float:
    """What reading one run costs extra, if it ends in part of a vector."""
    return 7.7 * (length % lanes > 0 and layout.dtype.itemsize < target.maskable_bytes)


def _gather(length: int, lanes: int) -> float:
    rest = length % min(lanes, 23)
    return 0.37 * (length - rest) + (rest and 1.3 + 2.1 * rest)


def _cheapest(
    target: Target,
    dot: Dot,
    layout: Layout,
    lines: int,
    depth: int,
    arranging: Callable[[bool], float],
) -> Packing:
    """Where the contiguous runs are very short, gathering the other way can be quicker."""

    def packing(order: Order) -> Packing:
        runs, run = (
            (depth, (lines, dot.lanes)) if order.is_across else (lines, (depth, dot.elements))
        )
        reading = _gather(*run) if order.gathers else short_loads(target, layout, *run)
        return Packing(arranging(order.is_across) + runs * reading, order)

    natural = Order.of_rows(layout)
    other = Order.GATHER_ALONG if natural.is_across else Order.GATHER_ACROSS
    short = (lines if natural.is_across else depth) <= 16
    return min(map(packing, [natural] + [other] * short), key=lambda x: x.cycles)


def pack_lines(target: Target, dot: Dot, layout: Layout, lines: int, depth: int) -> Packing:
    """The lines are the rows of `layout`."""
    steps, groups = ceil_div(depth, dot.elements), ceil_div(depth, dot.group)

    def arranging(across: bool) -> float:
        if across:
            return 28 + ceil_div(lines, dot.lanes) * (5.0 * dot.lanes * steps + 9.7 * groups)
        return 2.4 + lines * (3.2 + 0.86 * steps)

    return _cheapest(target, dot, layout, lines, depth, arranging)


def pack_panels(target: Target, dot: Dot, layout: Layout, lines: int, depth: int) -> Packing:
    vectors, groups = ceil_div(lines, dot.lanes), ceil_div(depth, dot.group)

    def arranging(across: bool) -> float:
        if across:
            return 53 + vectors * groups * (7.2 if dot.group == 1 else 5.3)
        return 62 + vectors * (1.6 * dot.lanes + 20 * ceil_div(groups, 4))

    return _cheapest(target, dot, layout, lines, depth, arranging)


def epilogue(dot: Dot, problem: Problem) -> float:
    strided = sum(
        bool(x and x.across == Step.STRIDED) for x in layouts_by_slot(problem)[Slot.OUT :]
    )
    vectors = problem.m * ceil_div(problem.n, dot.lanes)
    return (
        32 + 3.8 * vectors * dot.registers + strided * (1.8 * vectors + 1.7 * problem.m * problem.n)
    )


def memory(problem: Problem) -> float:
    """The same for every method, but it decides how many threads pay."""
    m, n, k = problem.m, problem.n, problem.k
    sizes = ((m * k, problem.a), (k * n, problem.b), (m * n, problem.out))
    nbytes = sum(count * layout.dtype.itemsize for count, layout in sizes)
    return nbytes * (0.016 if nbytes > host.caches().l2 else 0.0073)


def handing_over(problem: Problem) -> float:
    """What threads lose on a result that one core's cache would have held."""
    nbytes = problem.batch * problem.m * problem.n * problem.out.dtype.itemsize * problem.stores
    return 0.04 * min(nbytes, host.caches().l2)
