"""Past the multiply peak on operands of two or three values, by counting bits.

For values 0 and 1, a sum is the count of `a & b`. For a in -1, 0, 1, let t be how far b lies above
its least value, so that t is the count of B's two planes. Flipping both where a is negative leaves
2 - t, and setting one and clearing the other where a is zero leaves 1. So the two planes count
a * (t - 1) + 1, in two operations of three-way logic. `operands/planes.py` has the layouts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from lowgemm.cpu import host
from lowgemm.cpu.codegen import CACHE_LINE, Function, Value, Variable
from lowgemm.cpu.isa.arithmetic import Differences
from lowgemm.cpu.isa.base import Dot, Isa, TileCall
from lowgemm.cpu.methods.driver import Slab, Task
from lowgemm.cpu.methods.schedule import ceil_div, fit
from lowgemm.cpu.methods.tile import Onward, Tile
from lowgemm.cpu.methods.tiled import MAX_COLUMNS, Tiled
from lowgemm.cpu.methods.tiled_driver import BlockOfB, TiledDriver
from lowgemm.cpu.operands import panels
from lowgemm.cpu.operands.packing import Lines, Order
from lowgemm.cpu.operands.planes import HEAD, WORD, WORD_BYTES, PanelPlanes, RowPlanes
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.unpacking import PanelReader
from lowgemm.model.formats import I8, I32, U32
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range

_MAX_DEPTH = 8192
_CHUNK = 256  # of K, that passes through L1 as bytes on its way to planes
_MOST_ROWS = 96  # of a band, whose bytes may have to be gathered first
_BINARY = Range(0, 1)
# As counted, for each vector of bytes that becomes planes.
_ROW_CYCLES, _PANEL_CYCLES = 1.0, 1.5


@dataclass(frozen=True)
class CountingTile(Tile):
    counter: Differences
    planes: int

    def sum(
        self, f: Function, t: TileCall, onward: Onward, height: int, accs: list[list[Variable]]
    ) -> None:
        lanes, width, planes = self.dot.lanes, len(accs[0]), range(self.planes)
        lines = [t.a + t.a_stride * row for row in range(height)]
        for line, row in zip(lines, accs, strict=True):
            for acc in row:
                acc.set(acc + f.load(line, I32))
        step = self.planes * WORD_BYTES
        with f.loop(0, t.depth.ceil_div(WORD) * step, step) as offset:
            first, vector = t.panel + offset * (width * lanes), lanes * WORD_BYTES
            columns = [
                [f.load(first + (plane * width + v) * vector, U32, lanes) for plane in planes]
                for v in range(width)
            ]
            for line, row in zip(lines, accs, strict=True):
                a = [f.load(line + offset + (HEAD + x * WORD_BYTES), U32) for x in planes]
                for acc, b in zip(row, columns, strict=True):
                    counted = [b[0] & a[0]] if len(a) == 1 else _two_planes(a, b)
                    acc.set(self.counter.count(acc.get(), *counted))


def _two_planes(a: list[Value], b: list[Value]) -> list[Value]:
    negative, zero = (x.splat(b[0].lanes) for x in a)
    return [(b[0] ^ negative) | zero, (b[1] ^ negative) & ~zero]


@dataclass(frozen=True)
class PopcountDriver(TiledDriver):
    row_planes: RowPlanes
    panel_planes: PanelPlanes

    def _bytes(self, depth: Value) -> Value:
        """Of one line's planes."""
        return depth.ceil_div(WORD) * (self.row_planes.planes * WORD_BYTES)

    def block_of_b(self, task: Task, item: Value, slab: Slab) -> BlockOfB:
        f, dot, source = task.f, self.dot, task.columns_of_b(item, slab)
        stored = self.stored_block(task, item, slab) if self.storage else None
        column_bytes, sums = self._bytes(slab.depth), stored.sums if stored else task.column_sums
        with task.unless_just_packed(source, task.block.column):
            with f.loop(0, task.columns, dot.columns) as column:
                width = (task.columns - column).min(dot.columns)
                vectors, to = width.ceil_div(dot.lanes), task.packed_b + column * column_bytes
                if stored:
                    panel = stored.at(dot, column, width)
                    f.run(self.panel_planes, panel=panel, vectors=vectors, depth=slab.depth, to=to)
                else:
                    origin, terms = source.origin + column * source.line_stride, sums + column * 4
                    lines = source._replace(origin=origin, lines=width)
                    self._pack_panel(task, lines, to, terms, slab)
        return BlockOfB(task.packed_b, column_bytes, f.constant(0), sums, sums)

    def _pack_panel(self, task: Task, source: Lines, to: Value, sums: Value, slab: Slab) -> None:
        assert self.pack_b
        f, staged, vectors = task.f, task.for_method, source.lines.ceil_div(self.dot.lanes)
        with f.loop(0, source.depth, _CHUNK) as k:
            origin, depth = source.origin + k * source.depth_stride, (source.depth - k).min(_CHUNK)
            chunk, later = source._replace(origin=origin, depth=depth), slab.resume | k
            task.pack(self.pack_b, chunk, staged, f.constant(0), sums, slab._replace(resume=later))
            place = to + self._bytes(k) * vectors * self.dot.lanes
            f.run(self.panel_planes, panel=staged, vectors=vectors, depth=depth, to=place)

    def copy_band(self, task: Task, source: Lines, to: Value, sums: Value, slab: Slab) -> None:
        if self.pack_a.order is not Order.ALONG_LINES:
            staged, stride = task.for_method, task.current.kc + CACHE_LINE
            task.pack(self.pack_a, source, staged, stride, sums, slab)
            unit = task.f.constant(1)
            source = source._replace(origin=staged, line_stride=stride, depth_stride=unit)
        task.f.run(self.row_planes, rows=source, to=to, stride=task.line_stride)


class Popcount(Tiled):
    """Its `dot` is one for bytes, which packs and sums the operands on their way to planes."""

    method = "popcount"
    sources = ("strided",)
    widens = unpacks_in_tile = fuses = False

    def __init__(self, isa: Isa, dot: Dot) -> None:
        assert isinstance(dot, Differences) and dot.for_bytes  # noqa: PT018
        super().__init__(isa, dot.for_bytes)
        self.counter, self.name = dot, f"{isa}_{dot.name}_{self.method}"

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        return isinstance(dot, Differences) and dot.for_bytes is not None

    def layout_refusal(self, problem: Problem) -> str | None:
        if not all(x and x.high - x.low <= 2 for x in problem.spans):
            return "needs values in -1..1 or 0..2, and a product large enough to scan them"
        return "takes no zero point for B" if problem.b_zero else None

    def exact_depth(self) -> int:
        return 1 << 28

    def _planes(self, problem: Problem) -> int:
        return 1 if all(x and _BINARY.holds(x) for x in problem.spans) else 2

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        return Reader(problem.a.format, I8, I8), Reader(problem.b.format, I8, I8)

    def a_in_place(self, problem: Problem) -> bool:
        return False

    def copies_b(self, problem: Problem) -> bool:
        return True

    def multiplying_cycles(self, problem: Problem) -> float:
        vectors, words = ceil_div(problem.n, self.dot.lanes), ceil_div(problem.k, WORD)
        return problem.m * vectors * words * self._planes(problem) * self.counter.cycles

    def cycles(self, problem: Problem) -> float:
        vectors = ceil_div(problem.k, self.dot.elements) * self._planes(problem)
        converting = vectors * (_ROW_CYCLES * problem.m + _PANEL_CYCLES * problem.n)
        return super().cycles(problem) + converting

    def line_bytes(self, problem: Problem, depth: int) -> int:
        return HEAD + ceil_div(depth, 2 * WORD) * 2 * self._planes(problem) * WORD_BYTES

    def block(self, problem: Problem) -> tuple[int, int]:
        depth = fit(problem.k, _MAX_DEPTH, _CHUNK)
        room = host.caches().l2 // 2 // self.line_bytes(problem, depth)
        return depth, fit(problem.n, min(room, MAX_COLUMNS), self.dot.columns)

    def block_bytes(self, problem: Problem) -> int:
        depth, columns = self.block(problem)
        return columns * self.line_bytes(problem, depth)

    def band(self, problem: Problem, driver: TiledDriver) -> int:
        return min(super().band(problem, driver), fit(_MOST_ROWS, _MOST_ROWS, self.dot.rows))

    def buffers(self, problem: Problem, driver: TiledDriver, band: int) -> dict[str, int]:
        return {"for_method": _MOST_ROWS * (_MAX_DEPTH + CACHE_LINE)}

    def driver(self, problem: Problem) -> TiledDriver:
        target = self.target
        dot = self.dot
        plain = super().driver(problem)
        planes = self._planes(problem)
        a_middle, b_middle = (int(bool(x and x.high > 1)) for x in problem.spans)
        b_least = 0 if planes == 1 else b_middle - 1
        storage = plain.storage or panels.Storage(dot, I8)
        tile: dict[str, Any] = vars(plain.tile) | {
            "folds": bool(a_middle),
            "prefetches": False,
            "panels": 1,
        }
        is_direct = plain.pack_a.order is Order.ALONG_LINES
        rows = plain.pack_a.reader if is_direct else Reader.plain(I8)
        summing = bool(a_middle or problem.a_zero)
        fields: dict[str, Any] = vars(plain) | {
            "tile": CountingTile(**tile, counter=self.counter, planes=planes),
            "pack_b": plain.pack_b and replace(plain.pack_b, summing=summing),
            "expand": None,
            "a_offset": -a_middle,
        }
        return PopcountDriver(
            **fields,
            row_planes=RowPlanes(target, dot, rows, planes, a_middle, b_middle),
            panel_planes=PanelPlanes(target, PanelReader(storage, dot, I8), planes, b_least),
        )
