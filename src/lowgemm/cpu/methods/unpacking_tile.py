"""The tile for a few rows against panels that it unpacks in registers, as they stream past."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass

from lowgemm.cpu.codegen import Function, Variable
from lowgemm.cpu.isa.base import TileCall
from lowgemm.cpu.methods.tile import Onward, Tile
from lowgemm.cpu.operands.unpacking import PanelReader

MOST_ROWS = 4  # up to here, a size class is one number of rows


@dataclass(frozen=True)
class UnpackingTile(Tile):
    panel: PanelReader
    height: int

    def heights(self) -> range:
        return range(self.height, self.height + 1)

    def sum(
        self, f: Function, t: TileCall, onward: Onward, height: int, accs: list[list[Variable]]
    ) -> None:
        dot, unit, width = self.dot, self.panel.storage.unit, len(accs[0])
        # One row has too few sums to hide the dot's latency, so two sets take turns.
        sets = [accs]
        if height == 1 and unit > dot.group and width <= dot.vectors and not dot.b_values:
            sets.append([[f.variable(dot.for_rows(dot.zero(f))) for _ in range(width)]])
        # One row multiplies the codes as they are, and their offset once for all of its vectors.
        low = self.panel.offset if height == 1 else 0
        if low:
            sets = [[[*row, f.variable(dot.for_rows(dot.zero(f)))]] for [row] in sets]
        offsets = [f.constant(low, self.panel.result, dot.elements)] * bool(low)
        for span in f.spans(t.depth, [unit], tail=unit):
            loaded = (
                self.panel.load(f, panel, f.constant(vectors), span.start, f.constant(v), less=low)
                for panel, vectors, v in self.places(t, onward, width)
            )
            if dot.b_values and span.count is None:  # a unit's codes add up to at most 30
                whole = [*loaded, *([x] * (unit // dot.group) for x in offsets)]
                steps = enumerate(zip(*whole, strict=True))
                by_depth = ((span.start + n * self.dot.group, columns) for n, columns in steps)
                words = self.in_words(f, t, height, by_depth)
                for acc, word in zip((x for row in sets[0] for x in row), words, strict=True):
                    acc.set(acc + dot.widened(f, word))
                continue
            for n, columns in enumerate(zip(*loaded, strict=True)):
                k, is_sure = span.start + n * dot.group, span.count is None or not n
                with nullcontext() if is_sure else f.when(k < t.depth):
                    self.step(f, t, height, sets[n % len(sets)], k, [*columns, *offsets])
        for others in sets[1:]:
            for acc, other in zip(sets[0][0], others[0], strict=True):
                acc.set(acc + other)
        for acc in accs[0] if low else ():
            acc.set(acc + sets[0][0][-1])
