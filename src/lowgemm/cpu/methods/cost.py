"""Estimated cycles of the parts that methods share.

`COSTS` holds the constants for these and for each method's `cycles`. `benchmarks/fit_costs.py` fits
them together and writes them to `costs.json`; `benchmarks/selection.py` shows how well they choose.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lowgemm.cpu import host
from lowgemm.cpu.codegen import Target
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.methods.schedule import ceil_div
from lowgemm.cpu.operands.packing import Order
from lowgemm.model.formats import BITS, Format
from lowgemm.model.geometry import Layout, Slot, Step
from lowgemm.model.problem import Problem

COSTS_FILE = Path(__file__).with_name("costs.json")
_GATHER_BLOCK = 16  # elements that `ragged.load` gathers at a time, if they are bytes
# Cycles for each byte of a result that one core's cache would have held. The fit times one thread,
# so this was set by hand, from where a second thread starts to pay on shallow products.
_HANDING_OVER = 0.04
# A result that is written down its columns, far apart, often has them all in one set of L1, and a
# store then takes 17 to 27 cycles. Size classes hide the exact stride, so part of that is counted.
_WAYS, _LONG_STRIDE, _CONFLICT = 8, 512, 6
_WINDOW_VECTOR = 3.5  # cycles to copy a vector of a window, as measured on Zen 5


class _Costs:
    def __getattr__(self, name: str) -> float:
        raise AttributeError(f"{COSTS_FILE.name} has no {name}")


COSTS = _Costs()
vars(COSTS).update(json.loads(COSTS_FILE.read_bytes())["cycles"])


class Packing(NamedTuple):
    cycles: float
    order: Order


def short_loads(target: Target, layout: Layout, length: int, lanes: int) -> float:
    """What reading one run costs extra, if it ends in part of a vector."""
    is_masked = layout.format.itemsize >= target.maskable_bytes
    return COSTS.short_load * (length % lanes > 0 and not is_masked)


def converting(layout: Layout, factor: Format) -> float:
    """Counted, for each vector that becomes a float factor. Half floats take one instruction."""
    stored = layout.format
    if not factor.is_float or stored == factor or (stored.is_float and stored.bits > 8):
        return 0
    return 2.0 if stored.is_float else 1.0


def _gather(length: int, lanes: int) -> float:
    rest = length % min(lanes, _GATHER_BLOCK)
    ending = rest and COSTS.gather_rest + COSTS.gather_rest_element * rest
    return COSTS.gather * (length - rest) + ending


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
        across, along = (depth, (lines, dot.lanes)), (lines, (depth, dot.elements))
        runs, run = across if order.is_across else along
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
            each = COSTS.lines_across_step * dot.lanes * steps + COSTS.lines_across_group * groups
            return COSTS.lines_across + ceil_div(lines, dot.lanes) * each
        return COSTS.lines_along + lines * (COSTS.lines_along_line + COSTS.lines_along_step * steps)

    return _cheapest(target, dot, layout, lines, depth, arranging)


def pack_windows(dot: Dot, problem: Problem) -> Packing:
    window = problem.source.window
    vectors = problem.m * window.runs * ceil_div(window.run, dot.elements)
    return Packing(_WINDOW_VECTOR * vectors * (1 + dot.by_lane), Order.GATHER_ALONG)


def short_groups(dot: Dot, layout: Layout, lines: int, depth: int) -> int:
    """For `PackPanels`. Many short rows of bits are hashes, which fill their size class."""
    groups, is_hash = depth // dot.group, layout.format == BITS and layout.across == Step.UNIT
    return groups if is_hash and lines >= 64 and groups in (1, 2, 4, 8) else 0


def pack_panels(target: Target, dot: Dot, layout: Layout, lines: int, depth: int) -> Packing:
    vectors, groups = ceil_div(lines, dot.lanes), ceil_div(depth, dot.group)
    if short := short_groups(dot, layout, lines, depth):
        shuffling = vectors * short * short.bit_length() / 2  # as counted
        return Packing(COSTS.panels_along + shuffling, Order.ALONG_LINES)

    def arranging(across: bool) -> float:
        if across:
            each = COSTS.panels_across_single if dot.group == 1 else COSTS.panels_across_group
            return COSTS.panels_across + vectors * groups * each
        each = COSTS.panels_along_lane * dot.lanes + COSTS.panels_along_block * ceil_div(groups, 4)
        return COSTS.panels_along + vectors * each

    return _cheapest(target, dot, layout, lines, depth, arranging)


def epilogue(dot: Dot, problem: Problem) -> float:
    strided = sum(bool(x and x.across == Step.STRIDED) for x in problem.layouts[Slot.OUT :])
    vectors = problem.m * ceil_div(problem.n, dot.lanes)
    scattering = COSTS.epilogue_strided_vector * vectors
    scattering += COSTS.epilogue_strided_element * problem.m * problem.n
    if problem.out.across == Step.STRIDED and problem.n > _WAYS and problem.m >= _LONG_STRIDE:
        scattering += _CONFLICT * problem.m * problem.n
    return COSTS.epilogue + COSTS.epilogue_vector * vectors * dot.registers + strided * scattering


def memory(problem: Problem) -> float:
    """The same for every method, but it decides how many threads pay."""
    m, n, k = problem.m, problem.n, problem.k
    sizes = ((m * k, problem.a), (k * n, problem.b), (m * n, problem.out))
    nbytes = sum(count * layout.format.itemsize for count, layout in sizes)
    return nbytes * (COSTS.far_byte if nbytes > host.caches().l2 else COSTS.near_byte)


def handing_over(problem: Problem) -> float:
    """What threads lose on a result that one core's cache would have held."""
    nbytes = problem.batch * problem.m * problem.n * problem.out.format.itemsize * problem.stores
    return _HANDING_OVER * min(nbytes, host.caches().l2)
