"""Past the multiply peak on narrow values, by Winograd's inner-product identity.

For two adjacent groups of K, (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1. So one multiply
and two byte adds replace two multiplies, at the price of a term for each row and one for each
column. Two rows in three go this way, which fills the add pipes and the multiply pipes equally.

The sums must fit the bytes that the dot takes. So both operands lie in -64..63, and a0 gets 128
more, which keeps a0 + b1 unsigned. So do all the values of a row that is not paired.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lowgemm.cpu import host
from lowgemm.cpu.codegen import CACHE_LINE, FLAG, Address, Function, Routine, Span, Value, shuffles
from lowgemm.cpu.isa.base import Dot, Isa, TileCall
from lowgemm.cpu.methods.driver import Slab, Task
from lowgemm.cpu.methods.schedule import padded_stride
from lowgemm.cpu.methods.tile import Onward, Tile, store_sums
from lowgemm.cpu.methods.tiled import MAX_COLUMNS, Tiled
from lowgemm.cpu.methods.tiled_driver import BlockOfB, TiledDriver
from lowgemm.cpu.operands.packing import Lines, Order
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import I8, I32, U8, U64
from lowgemm.model.problem import Problem

ROWS, TRIPLE, _VECTORS = 12, 3, 2  # 24 accumulators, 4 vectors of B, 2 of A and 2 sums
_PAIR = 8  # elements of K in one step
_OFFSET = 128
_MAX_DEPTH = 2048  # of a slab
_TERMS_APART = MAX_COLUMNS * I32.itemsize  # between the column terms of the two kinds of row
TERMS_BYTES = 2 * _TERMS_APART
_SPEED = 1.35  # over the plain tile, as measured on Zen 5
_SPEED_ON_SHARED_PIPES = 0.75  # as counted: four operations in place of three


def speed() -> float:
    """Where adds share pipes with multiplies, as on Intel's CPUs, this is slower."""
    return _SPEED if host.has_spare_vector_pipes() else _SPEED_ON_SHARED_PIPES


def _is_paired(row: int) -> bool:
    return row % TRIPLE != TRIPLE - 1


def _sum_steps(
    f: Function,
    dot: Dot,
    depth: Value,
    panel: Value,
    step: Value,
    starts: list[list[Value]],
    groups: list[Callable[[Span, int], Value]],
    at_each: Callable[[Value], None] = lambda k: None,
) -> list[list[Value]]:
    """`step` is the bytes of a group of the panel; `groups[row](span, half)` broadcasts A."""
    accs = [[f.variable(start) for start in row] for row in starts]
    for span in f.spans(depth, [_PAIR], tail=dot.group):
        at_each(span.start)
        halves, first = range(span.width // dot.group), panel + span.start // dot.group * step
        offsets = range(0, len(starts[0]) * dot.elements, dot.elements)
        b = [[f.load(first + step * h + x, I8, dot.elements) for x in offsets] for h in halves]
        for number, (row, group) in enumerate(zip(accs, groups, strict=True)):
            a = [group(span, h) for h in halves]
            for v, acc in enumerate(row):
                if len(halves) == 2 and _is_paired(number):
                    acc.set(dot.multiply(f, acc, a[0] + b[1][v].to(U8), a[1].to(I8) + b[0][v]))
                else:
                    for h in halves:
                        acc.set(dot.multiply(f, acc, a[h], b[h][v]))
    return [[acc.get() for acc in row] for row in accs]


def line_stride(depth: int) -> int:
    """A line ends with its row's term. It is compiled in, so that 12 rows need one register."""
    return padded_stride(round_up(depth, CACHE_LINE) + I32.itemsize)


@dataclass(frozen=True)
class ShiftRows(Routine):
    """Copies a band of rows, with offsets, and puts each one's term at the end of its line."""

    dot: Dot
    reader: Reader
    stride: int

    def emit(self, f: Function, lines: Lines, band: Address) -> None:
        source, stride, _, rows, depth = lines
        dot, paired_depth, lanes = self.dot, depth // _PAIR * _PAIR, range(self.dot.elements)
        in_pairs = f.constant([_OFFSET * (lane % _PAIR < dot.group) for lane in lanes], U8)
        with f.loop(0, rows) as row:
            line, terms = band + row * self.stride, [f.variable(dot.zero(f)) for _ in range(4)]
            is_paired = (row % TRIPLE).ne(TRIPLE - 1)
            paired, offsets = is_paired.select(paired_depth, 0), is_paired.select(in_pairs, _OFFSET)
            for span in f.spans(depth, [len(terms) * dot.elements], tail=dot.elements):
                address = source + row * stride + span.start * self.reader.stored.itemsize
                values = self.reader.load(f, address, span.width, span.count).to(U8)
                inside = f.constant(1, FLAG)
                if span.count is not None:
                    reach = (paired - span.start).max(0).min(dot.elements)
                    inside = f.constant(lanes, I8) < reach.to(I8)
                for i, vector in enumerate(shuffles.split(values, dot.elements)):
                    x = vector + inside.select(offsets, _OFFSET)
                    f.store(line + span.start + i * dot.elements, x)
                    # a1 under a0, and zeros
                    second = (inside.select(x, 0).view(U64) >> 32).view(I8)
                    terms[i].set(dot.multiply(f, terms[i], x, second))
            term = functools.reduce(Value.__add__, (x.get() for x in terms))
            f.store(line + (self.stride - I32.itemsize), shuffles.reduce(term, Value.__add__))


@dataclass(frozen=True)
class ColumnTerms(Routine):
    """What a row of zeros would sum to, for each kind of row."""

    dot: Dot

    def emit(
        self, f: Function, columns: Value, depth: Value, panel: Address, terms: Address
    ) -> None:
        dot = self.dot

        def zeros(row: int) -> Callable[[Span, int], Value]:
            return lambda span, half: f.constant(
                0 if half and _is_paired(row) else _OFFSET, U8, dot.elements
            )

        step = columns.round_up(dot.lanes) * dot.group
        for width in f.switch(columns.ceil_div(dot.lanes), range(1, dot.vectors + 1)):
            starts = [[dot.zero(f)] * width] * TRIPLE
            groups = [zeros(row) for row in range(TRIPLE)]
            paired, _, plain = _sum_steps(f, dot, depth, panel, step, starts, groups)
            store_sums(f, [(terms, paired), (terms + _TERMS_APART, plain)], add=False)


@dataclass(frozen=True)
class PairedTile(Tile):
    """Its `column_sums` are the column terms. It goes over a panel in halves."""

    stride: int

    def emit(self, f: Function, t: TileCall, onward: Onward) -> None:
        dot, half = self.dot, _VECTORS * self.dot.lanes
        with (
            self.each_tile(f, t, onward) as (t, onward),
            f.loop(onward.unwanted // half * half, t.columns, half) as first,
        ):
            count = (t.columns - first).min(half)
            shape = (t.rows - 1) // TRIPLE * _VECTORS + (count - 1) // dot.lanes
            for case in f.switch(shape, range(ROWS // TRIPLE * _VECTORS)):
                height, width = (case // _VECTORS + 1) * TRIPLE, case % _VECTORS + 1
                self._half(f, t, onward, first, count, height, width)

    def _half(
        self,
        f: Function,
        t: TileCall,
        onward: Onward,
        first: Value,
        count: Value,
        height: int,
        width: int,
    ) -> None:
        dot, lines = self.dot, [t.a + row * self.stride for row in range(height)]
        starts = []
        for row, line in enumerate(lines):
            terms = t.column_sums + first * I32.itemsize + _TERMS_APART * (not _is_paired(row))
            vector = dot.lanes * I32.itemsize
            columns = [-f.load(terms + v * vector, I32, dot.lanes) for v in range(width)]
            own = f.load(line + (self.stride - I32.itemsize), I32) if _is_paired(row) else 0
            starts.append([x - own for x in columns])

        def of(line: Value) -> Callable[[Span, int], Value]:
            return lambda span, half: self.a.broadcast(f, dot, line + span.start + half * dot.group)

        step = t.columns.round_up(dot.lanes) * dot.group
        panel, prefetch = t.panel + first * dot.group, functools.partial(self.prefetch, f, onward)
        sums = _sum_steps(f, dot, t.depth, panel, step, starts, list(map(of, lines)), prefetch)
        for adding in f.either(t.add.ne(0)):
            for row, vectors in enumerate(sums):
                with f.when(t.rows > row) if row > height - TRIPLE else contextlib.nullcontext():
                    address = t.sums + t.sums_stride * row + first * I32.itemsize
                    store_sums(f, [(address, vectors)], adding, count - (width - 1) * dot.lanes)


@dataclass(frozen=True)
class WinogradDriver(TiledDriver):
    shift_rows: ShiftRows
    column_terms: ColumnTerms

    def block_of_b(self, task: Task, item: Value, slab: Slab) -> BlockOfB:
        f, dot, found = task.f, self.dot, super().block_of_b(task, item, slab)
        with f.loop(0, task.columns, dot.columns) as column:
            width = (task.columns - column).min(dot.columns)
            panel, terms = found.at(dot, column, width), task.for_method + column * I32.itemsize
            f.run(self.column_terms, columns=width, depth=slab.depth, panel=panel, terms=terms)
        return found._replace(starts=task.for_method)

    def copy_band(self, task: Task, source: Lines, to: Value, sums: Value, slab: Slab) -> None:
        if self.pack_a.order is not Order.ALONG_LINES:
            super().copy_band(task, source, to, sums, slab)
            source = source._replace(origin=to, line_stride=task.line_stride)
        task.f.run(self.shift_rows, lines=source, band=to)


class Winograd(Tiled):
    method = "winograd"
    deepest = _MAX_DEPTH
    widens = unpacks_in_tile = fuses = False

    def __init__(self, isa: Isa, dot: Dot) -> None:
        super().__init__(isa, replace(dot, rows=ROWS))

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        """It needs unsigned by signed bytes, and 32 registers."""
        has_mixed_bytes = (
            I8 in dot.takes and dot.group == 4 and dot.partner(I8) == U8 and not dot.own_tile
        )
        return has_mixed_bytes and isa.target.registers == 32

    def layout_refusal(self, problem: Problem) -> str | None:
        if not all(problem.spans):
            return "needs operands of 7 bits, and a product large enough to scan them"
        return "takes no zero point for its right operand" if problem.b_zero else None

    def exact_depth(self) -> int:
        return (1 << 31) // 64**2 - 1

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        return Reader(problem.a.format, I8, I8), Reader(problem.b.format, I8, I8)

    def a_in_place(self, problem: Problem) -> bool:
        return False

    def multiplying_cycles(self, problem: Problem) -> float:
        return super().multiplying_cycles(replace(problem, m=problem.m + TRIPLE)) / speed()

    def driver(self, problem: Problem) -> TiledDriver:
        plain, stride = super().driver(problem), line_stride(_MAX_DEPTH)
        target, dot, direct = self.target, self.dot, plain.pack_a.order is Order.ALONG_LINES
        readers = Reader.plain(U8), Reader.plain(I8)
        tile = PairedTile(
            target, dot, *readers, folds=False, prefetches=plain.tile.prefetches, stride=stride
        )
        rows = plain.pack_a.reader if direct else Reader.plain(I8)
        fields: dict[str, Any] = vars(plain) | {"tile": tile, "strip_unit": TRIPLE}
        return WinogradDriver(
            **fields,
            shift_rows=ShiftRows(target, dot, rows, stride),
            column_terms=ColumnTerms(target, dot),
        )

    def buffers(self, problem: Problem, driver: TiledDriver, band: int) -> dict[str, int]:
        return super().buffers(problem, driver, band) | {"for_method": TERMS_BYTES}

    def line_bytes(self, problem: Problem, depth: int) -> int:
        return line_stride(_MAX_DEPTH)
