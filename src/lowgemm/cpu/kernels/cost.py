"""Estimated cycles of the parts that methods share.

The constants here and in each method's `cycles` were fitted together, to timings of every method
on 2,000 random problems on a Zen 5 core. `benchmarks/selection.py` shows how well they choose.
"""

from __future__ import annotations

from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.kernels.abi import Slot, layouts_by_slot
from lowgemm.cpu.kernels.packing import Order
from lowgemm.model.problem import Problem, Step


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def pack_lines(dot: Dot, order: Order, lines: int, depth: int) -> float:
    steps = ceil_div(depth, dot.elements)
    if order is Order.ALONG_LINES:
        return 110 + lines * (1.4 + 2 * steps)
    if order.gathers:
        return _gather(lines, depth)
    return 160 + ceil_div(lines, dot.lanes) * (
        3.6 * dot.lanes * steps + 4.9 * ceil_div(depth, dot.group)
    )


def pack_panels(dot: Dot, order: Order, lines: int, depth: int) -> float:
    vectors, groups = ceil_div(lines, dot.lanes), ceil_div(depth, dot.group)
    if order is Order.ACROSS_LINES:
        return 16 + vectors * groups * (6.2 if dot.group == 1 else 3.7)
    if order.gathers:
        return _gather(vectors * dot.lanes, depth)
    return 57 + vectors * (4.4 * dot.lanes * ceil_div(depth, dot.elements))


def _gather(lines: int, depth: int) -> float:
    return lines * (20 + 1.2 * depth)


def epilogue(dot: Dot, problem: Problem) -> float:
    strided = sum(
        bool(x and x.across == Step.STRIDED) for x in layouts_by_slot(problem)[Slot.OUT :]
    )
    vectors = problem.m * ceil_div(problem.n, dot.lanes)
    return (
        190
        + 3.5 * vectors * dot.registers
        + strided * (3.2 * vectors + 1.4 * problem.m * problem.n)
    )


def memory(problem: Problem) -> float:
    """The same for every method, but it decides how many threads pay."""
    m, n, k = problem.m, problem.n, problem.k
    sizes = ((m * k, problem.a), (k * n, problem.b), (m * n, problem.out))
    return 0.0073 * sum(count * layout.dtype.itemsize for count, layout in sizes)
