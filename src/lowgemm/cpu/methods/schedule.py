"""How a method blocks a problem, and where it keeps things in a thread's scratch memory."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from lowgemm.cpu import host
from lowgemm.cpu.abi import Notes, Scratch
from lowgemm.cpu.codegen import CACHE_LINE
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.methods.driver import Driver
from lowgemm.cpu.operands.panels import round_up
from lowgemm.model.problem import SIZE_CLASSES

UNLIMITED = 1 << 40
MAX_KC = 1 << 14  # bounds scratch, and the time between polls


@dataclass(frozen=True)
class Schedule:
    driver: Driver
    scratch: Scratch
    mc: int  # the most rows and columns of a task
    nc: int
    kc: int  # the depth of a slab
    mr: int  # tasks start at multiples of these
    nr: int
    tasks_per_thread: int
    band: int = 0  # rows that are packed and finished together
    chunk: int = 0  # columns that pass one strip of rows before the next strip's turn
    row_weight: int = 1  # how much more readily threads cut rows than columns
    rows_first: bool = False  # whether a block of rows is finished before the next is begun
    triangular: bool = False  # whether tasks under the diagonal are left out
    mirror: Driver | None = None  # runs on the same tasks once all are done


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def fit(size: int, room: int, unit: int) -> int:
    """A block size in whole units: enough for `size`, or else the most that fits `room`."""
    return max(unit, min(round_up(size, unit), room // unit * unit))


def is_far(lines: int, depth: int, itemsize: int) -> bool:
    """Whether an operand comes from far enough for prefetching to pay."""
    unbounded = max(lines, depth) >= SIZE_CLASSES[-1]
    return unbounded or lines * depth * itemsize > 4 * host.caches().l2


def padded_stride(nbytes: int) -> int:
    """An odd number of cache lines, so that consecutive rows fall into different cache sets."""
    return round_up(nbytes, CACHE_LINE) | CACHE_LINE


def lay_out_scratch(
    dot: Dot, rows: int, columns: int, *, lines: int, line_bytes: int, has_sums: bool, **sizes: int
) -> Scratch:
    """For a block of sums and some packed lines. `sizes` gives the bytes of other buffers."""
    line_stride = padded_stride(line_bytes)
    stride = padded_stride(round_up(columns, dot.lanes) * dot.sums.itemsize)
    usual = {
        "a": round_up(lines, dot.lanes) * line_stride + CACHE_LINE,
        "b": 0,
        "sums": rows * stride * has_sums,
        "row_terms": (max(rows, lines) + dot.lanes) * dot.line_sums.itemsize,
        "column_sums": (columns + dot.lanes) * dot.line_sums.itemsize,
    }
    offsets, end = {}, round_up(ctypes.sizeof(Notes), CACHE_LINE)
    for name, size in (usual | sizes).items():
        offsets[name] = end
        end += round_up(size, CACHE_LINE)
    return Scratch(line_stride=line_stride, sums_stride=stride, nbytes=end, **offsets)
