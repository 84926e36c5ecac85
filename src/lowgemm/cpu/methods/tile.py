"""The micro-kernel, or tile: a few rows of A times one panel of B."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from lowgemm.cpu.codegen import FLAG, POINTER, Address, Function, Operand, Routine, Value, Variable
from lowgemm.cpu.isa.base import Dot, TileCall
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import I8, I32, integer

_CHAINS = 8  # independent sums, that keep two pipes with a latency of four busy
_PANEL_AHEAD = 1024  # bytes


def panels_for(dot: Dot, rows: int) -> int:
    """One row by a narrow panel has too few sums to hide the dot's latency."""
    is_narrow = dot.vectors <= 2 and dot.registers == 1 and not (dot.by_lane or dot.own_tile)
    return _CHAINS // dot.vectors if rows == 1 and is_narrow else 1


def word_speed(steps: int, has_starts: bool = False) -> float:
    """Of a tile that adds up steps in int16, over one that widens each, as measured on Zen 3."""
    return 1 / (0.65 + (0.45 + 0.2 * has_starts) / steps) if steps > 1 else 1


def store_sums(
    f: Function,
    rows: list[tuple[Value, list[Value]]],
    add: bool,
    last_count: Value | None = None,
    stride: Value | None = None,
) -> None:
    """Write each row's vectors at its address, or add them to what is there."""
    for address, vectors in rows:
        for v, vector in enumerate(vectors):
            at, count = address + v * vector.nbytes, last_count if vector is vectors[-1] else None
            if add:
                vector += f.load(at, vector.format, vector.lanes, count=count, stride=stride)
            f.store(at, vector, count=count, stride=stride)


def strips(
    f: Function, rows: Value, most: int, unit: int, joined: Value | None = None
) -> Iterator[tuple[Value, Value]]:
    """(first row, height). The last two are evened out: a very short one is bound by its loads.

    Where `joined` holds, the strips of full height come as one.
    """
    done = f.variable(0)
    with f.repeat() as leave_if:
        row = done.get()
        left = rows - row
        height = (left <= most).select(left, left.ceil_div(2).round_up(unit).min(most))
        if joined is not None:
            full = left - (left % most).eq(0).select(0, left % most + most)
            height = (joined & (full > 0)).select(full, height)
        yield row, height
        done.set(row + height)
        leave_if(done >= rows)


class Onward(NamedTuple):
    """What `Tile` takes after a `TileCall`, to go on from one tile to the next."""

    panel_stride: Value
    ahead: Address  # what the first tile prefetches,
    ahead_stride: Value  # how far on the next one starts,
    pace: Value  # and how many bytes they move on for each element of K
    unwanted: Value  # how many of the first columns may be left out

    @classmethod
    def single(cls, f: Function) -> Onward:
        """For one tile, with nothing to prefetch."""
        zero = f.constant(0)
        return cls(zero, f.constant(0, POINTER), zero, zero, zero)


@dataclass(frozen=True)
class Tile(Routine):
    """Holds one loop for each tile shape up to `dot.rows` x `dot.vectors`.

    Either the rows or the columns may be those of several whole tiles, which spares shallow ones
    most of their overhead. It reads A in whole groups, so up to a group past `depth`; the panel is
    zero there.
    """

    dot: Dot
    a: Reader
    b: Reader
    folds: bool  # whether sums start from `weight` times the column sums
    prefetches: bool
    panels: int = field(default=1, kw_only=True)  # that a single row takes at once
    steps: int = field(default=1, kw_only=True)  # whose products are added up in int16

    @property
    def shape(self) -> tuple[int, int]:
        return self.dot.rows, self.dot.columns

    def heights(self) -> range:
        return range(1, self.dot.rows + 1)

    def emit(self, f: Function, t: TileCall, onward: Onward) -> None:
        dot, whole = self.dot, t
        if dot.own_tile:
            with self.each_tile(f, whole, onward) as (t, _):
                return dot.emit_tile(f, t, self.a.result, self.b.result)
        if self.panels > 1:
            whole = self._several_panels(f, whole, onward)
        rows, columns = whole.rows.min(dot.rows), whole.columns.min(dot.columns)
        heights = self.heights()
        shape = (rows - 1) * dot.vectors + (columns - 1) // dot.lanes
        for case in f.switch(
            shape, range((heights[0] - 1) * dot.vectors, heights[-1] * dot.vectors)
        ):
            height, width = case // dot.vectors + 1, case % dot.vectors + 1
            may_repeat = height == dot.rows, width == dot.vectors
            with self.each_tile(f, whole, onward, *may_repeat) as parts:
                self._multiply(f, *parts, height, width)

    def _several_panels(self, f: Function, whole: TileCall, onward: Onward) -> TileCall:
        """Returns the rest of the call, if there is any."""
        dot, span = self.dot, self.panels * self.dot.columns

        def onwards_from(column: Value) -> TileCall:
            return whole._replace(
                columns=whole.columns - column,
                panel=whole.panel + column // dot.columns * onward.panel_stride,
                sums=whole.sums + column * dot.sums.itemsize,
                column_sums=whole.column_sums + column * dot.line_sums.itemsize,
            )

        done = whole.rows.eq(1).select(whole.columns - whole.columns % span, 0)
        with f.loop(0, done, span) as column:
            some = onwards_from(column)._replace(columns=f.constant(span))
            self._multiply(f, some, onward, 1, self.panels * dot.vectors)
        with f.when(done.eq(whole.columns)):
            f.ret()
        return onwards_from(done)

    def places(self, t: TileCall, onward: Onward, width: int) -> list[tuple[Value, int, int]]:
        """For each vector of B: its panel, how many vectors that has, and which of them it is."""
        each = min(width, self.dot.vectors)
        return [(t.panel + onward.panel_stride * (v // each), each, v % each) for v in range(width)]

    @contextmanager
    def each_tile(
        self, f: Function, whole: TileCall, onward: Onward, down: bool = True, across: bool = True
    ) -> Iterator[tuple[TileCall, Onward]]:
        """`down` and `across` say in which directions there may be more than one."""
        dot = self.dot
        if not (down or across):
            yield whole, onward
            return
        goes_down = whole.rows > dot.rows if down and across else f.constant(down, FLAG)
        size = goes_down.select(whole.rows, whole.columns)
        step = goes_down.select(dot.rows, dot.columns)
        rows, columns = goes_down.select(dot.rows, 0), goes_down.select(0, dot.columns)
        steps = {
            "a": rows * whole.a_stride,
            "panel": goes_down.select(0, onward.panel_stride),
            "sums": rows * whole.sums_stride + columns * dot.sums.itemsize,
            "column_sums": columns * dot.line_sums.itemsize,
        }
        height, width = whole.rows.min(dot.rows), whole.columns.min(dot.columns)
        places = {name: f.variable(getattr(whole, name)) for name in steps}
        left, ahead = f.variable(size), f.variable(onward.ahead)
        with f.repeat() as leave_if:
            now = {name: place.get() for name, place in places.items()}
            unwanted = left.eq(size).select(onward.unwanted, 0)
            tile = whole._replace(rows=height, columns=width, **now)
            yield tile, onward._replace(ahead=ahead.get(), unwanted=unwanted)
            left.set(left - step)
            leave_if(left <= 0)
            ahead.set(ahead + onward.ahead_stride)
            for name, place in places.items():
                place.set(place + steps[name])

    def prefetch(self, f: Function, onward: Onward, k: Value) -> None:
        if self.prefetches:
            f.prefetch(onward.ahead + k * onward.pace)

    def _multiply(self, f: Function, t: TileCall, onward: Onward, height: int, width: int) -> None:
        dot = self.dot
        starts = [dot.zero(f)] * width
        if self.folds:
            addresses = (t.column_sums + v * dot.lanes * I32.itemsize for v in range(width))
            starts = [f.load(x, I32, dot.lanes) * t.weight.to(I32) for x in addresses]
        finished = self.products(f, t, onward, height, starts)
        results = [(t.sums + t.sums_stride * i, vectors) for i, vectors in enumerate(finished)]
        count = t.columns - (width - 1) * dot.lanes
        # Short stores branch where masks are slow, so a whole tile asks once for all its rows.
        for is_whole in f.either(count >= dot.lanes) if f.target.maskable_bytes > 1 else [False]:
            for adding in f.either(t.add.ne(0)):
                store_sums(f, results, adding, None if is_whole else count)

    def products(
        self, f: Function, t: TileCall, onward: Onward, height: int, starts: list[Value]
    ) -> list[list[Value]]:
        """Each row's vectors of sums."""
        dot, rows = self.dot, range(0, height, self.dot.rows_together)
        accs = [[f.variable(dot.for_rows(start)) for start in starts] for _ in rows]
        self.sum(f, t, onward, height, accs)
        by_row = (zip(*(dot.rows_of(acc.get()) for acc in row), strict=True) for row in accs)
        return [list(vectors) for rows_of_acc in by_row for vectors in rows_of_acc][:height]

    def sum(
        self, f: Function, t: TileCall, onward: Onward, height: int, accs: list[list[Variable]]
    ) -> None:
        """The loop over K."""
        dot, width = self.dot, len(accs[0])

        def step(to: list[list[Variable]], k: Value) -> None:
            self.step(f, t, height, to, k, self.columns(f, t, onward, width, k))

        paired = f.constant(0)
        if self.steps > 1:
            paired = t.depth - t.depth % (self.steps * dot.group)
            self.sum_in_words(
                f, t, onward, accs, self.runs(f, onward, width, 0, paired, self.steps)
            )
        # A column of single vectors has too few sums to hide the dot's latency, so it takes two
        # groups at a time. Floats must be summed in the same order by every tile.
        elif width == 1 < dot.vectors and height == dot.rows < 8 and not dot.sums.is_float:
            others = [[f.variable(dot.for_rows(dot.zero(f)))] for _ in accs]
            paired = t.depth - t.depth % (2 * dot.group)
            with f.loop(0, paired, 2 * dot.group) as k:
                self.prefetch(f, onward, k)
                step(accs, k)
                step(others, k + dot.group)
            for [acc], [other] in zip(accs, others, strict=True):
                acc.set(acc + other)
        with f.loop(paired, t.depth, dot.group) as k:
            if width <= dot.vectors:
                self.prefetch(f, onward, k)
            step(accs, k)

    def columns(
        self, f: Function, t: TileCall, onward: Onward, width: int, k: Value
    ) -> Iterator[Value]:
        """Each vector of B's group at depth k."""
        dot, size = self.dot, self.b.stored.itemsize
        addresses = [
            panel + k * (vectors * dot.lanes * size) + v * dot.elements * size
            for panel, vectors, v in self.places(t, onward, width)
        ]
        for address in addresses[:: dot.vectors] if width > dot.vectors else ():
            f.prefetch(address + _PANEL_AHEAD)
        return (self.b.load(f, x, dot.elements) for x in addresses)

    def runs(
        self, f: Function, onward: Onward, width: int, start: Operand, stop: Value, steps: int
    ) -> Iterator[list[Value]]:
        """A loop over part of K. It yields the depths of so many consecutive steps."""
        with f.loop(start, stop, steps * self.dot.group) as first:
            ks = [first + n * self.dot.group for n in range(steps)]
            for k in ks[::2] if width <= self.dot.vectors else ():
                self.prefetch(f, onward, k)
            yield ks

    def sum_in_words(
        self,
        f: Function,
        t: TileCall,
        onward: Onward,
        accs: list[list[Variable]],
        runs: Iterable[list[Value]],
        starts: Callable[[list[Value]], list[Value]] | None = None,
    ) -> None:
        """Part of the loop over K, that widens its sums only after each run of steps.

        The int16 sums take the registers, so the wide ones wait in memory. `starts` gives what to
        add to each of a run's sums.
        """
        dot, width, every = self.dot, len(accs[0]), [acc for row in accs for acc in row]
        held = f.stack(len(every) * dot.elements, pinned=True)
        places = [held + i * dot.elements for i in range(len(every))]
        for place, acc in zip(places, every, strict=True):
            f.store(place, acc.get())
        for ks in runs:
            steps = ((k, self.columns(f, t, onward, width, k)) for k in ks)
            words = self.in_words(f, t, len(accs), steps)
            if starts:
                words = [x + start for x, start in zip(words, starts(ks), strict=True)]
            for place, word in zip(places, words, strict=True):
                f.store(place, f.load(place, dot.sums, dot.lanes) + dot.widened(f, word))
        for place, acc in zip(places, every, strict=True):
            acc.set(f.load(place, dot.sums, dot.lanes))

    def in_words(
        self, f: Function, t: TileCall, height: int, steps: Iterable[tuple[Value, Iterable[Value]]]
    ) -> list[Value]:
        """The int16 sums of some steps, row after row. A step is its depth and its vectors of B."""
        words: dict[tuple[int, int], Value] = {}
        # Left to itself, LLVM would load early and regroup the additions, and run out of registers.
        for n, (k, vectors) in enumerate(steps):
            columns = list(vectors)
            for row, factor in enumerate(self.factors(f, t, height, k)):
                for v, column in enumerate(columns):
                    unsigned_first = (column, factor) if factor.format == I8 else (factor, column)
                    product = self.dot.narrow_step(f, *unsigned_first)
                    words[row, v] = (words[row, v] + product).fenced() if n else product
                f.keep_order()
        return list(words.values())

    def step(
        self,
        f: Function,
        t: TileCall,
        height: int,
        accs: list[list[Variable]],
        k: Value,
        columns: Iterable[Value],
    ) -> None:
        """Multiply one group of K."""
        dot = self.dot
        factors = self.factors(f, t, height, k)
        # The operand that takes fewer registers is held, and the other passes through.
        if dot.by_lane:
            held = list(factors)
            for v, column in enumerate(columns):
                for row, factor in zip(accs, held, strict=True):
                    row[v].set(dot.multiply(f, row[v], factor, column))
        else:
            held = list(columns)
            for row, factor in zip(accs, factors, strict=True):
                for acc, column in zip(row, held, strict=True):
                    acc.set(dot.multiply(f, acc, factor, column))

    def factors(self, f: Function, t: TileCall, height: int, k: Value) -> Iterator[Value]:
        """For each accumulator's rows, their group at depth k, repeated across a vector."""
        dot, size = self.dot, self.a.stored.itemsize
        if not dot.by_lane:
            for row in range(height):
                yield self.a.broadcast(f, dot, t.a + t.a_stride * row + k * size)
            return
        vectors, together = -(-height // dot.lanes), dot.rows_together
        for v in range(vectors):
            address = t.a + (k * (vectors * dot.lanes) + v * dot.elements) * size
            groups = self.a.load(f, address, dot.elements).view(integer(dot.group * size))
            for row in range(0, min(height - v * dot.lanes, dot.lanes), together):
                lanes = [*range(row, row + together)] * (dot.lanes // together)
                yield groups.shuffle(lanes).view(self.a.result)
