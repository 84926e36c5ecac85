"""Attention's products for a few queries, which could not pay for packing keys and values."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.attention.driver import AttentionDriver, Band, Block, Buffers
from lowgemm.cpu.attention.softmax import Rows, lanes_of
from lowgemm.cpu.codegen import Function, Routine, Value, shuffles
from lowgemm.cpu.methods.driver import Task
from lowgemm.cpu.operands.packing import Lines, PackLines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import F32

MOST_ROWS = 4
_AHEAD = 16  # keys; hardware does not fetch across a cache's gaps between heads


@dataclass(frozen=True)
class ScoreKeys(Routine):
    """The queries are float32, padded with zeros."""

    reader: Reader

    def emit(self, f: Function, rows: Value, queries: Rows, keys: Lines, to: Rows) -> None:
        lanes, together, size = lanes_of(f), self.target.registers // 8, self.reader.stored.itemsize
        for height in f.switch(rows, range(1, MOST_ROWS + 1)):
            with f.loop(0, keys.lines, together) as first:
                lines = [
                    keys.origin + (first + i).min(keys.lines - 1) * keys.line_stride
                    for i in range(together)
                ]
                accs = [
                    [f.variable(f.constant(0, F32, lanes)) for _ in lines] for _ in range(height)
                ]
                for span in f.spans(keys.depth, [lanes], tail=lanes):
                    parts = [
                        self.reader.load(f, x + span.start * size, lanes, span.count) for x in lines
                    ]
                    for line in lines:
                        f.prefetch(line + span.start * size + keys.line_stride * _AHEAD)
                    for row, sums in enumerate(accs):
                        query = f.load(queries.at(row, span.start), F32, lanes)
                        for acc, key in zip(sums, parts, strict=True):
                            acc.set(query.intrinsic("fmuladd", key, acc))
                for row, sums in enumerate(accs):
                    f.store(to.at(row, first), shuffles.totals([x.get() for x in sums]))


@dataclass(frozen=True)
class WeighValues(Routine):
    reader: Reader

    def emit(self, f: Function, rows: Value, weights: Rows, values: Lines, to: Rows) -> None:
        lanes, size = lanes_of(f), self.reader.stored.itemsize
        for height in f.switch(rows, range(1, MOST_ROWS + 1)):
            widest = lanes * (4 if height * 8 <= self.target.registers else 2)
            for span in f.spans(
                values.lines, sorted({widest, 2 * lanes}, reverse=True), tail=lanes
            ):
                accs = [f.variable(f.constant(0, F32, span.width)) for _ in range(height)]
                with f.loop(0, values.depth) as key:
                    address = values.origin + key * values.depth_stride + span.start * size
                    value = self.reader.load(f, address, span.width, span.count)
                    for line in range(0, span.width * size, 64):
                        f.prefetch(address + values.depth_stride * _AHEAD + line)
                    for row, acc in enumerate(accs):
                        acc.set(value.intrinsic("fmuladd", f.load(weights.at(row, key), F32), acc))
                for row, acc in enumerate(accs):
                    f.store(to.at(row, span.start), acc.get())


@dataclass(frozen=True)
class InPlaceAttention(AttentionDriver):
    pack_queries: PackLines
    score_keys: ScoreKeys
    weigh_values: WeighValues

    def prepare_queries(self, task: Task, at: Buffers, queries: Lines, scale: Value) -> None:
        task.pack(
            self.pack_queries, queries, at.queries, at.query_stride, at.key_sums, task.whole_depth()
        )

    def score(self, task: Task, at: Buffers, block: Block, band: Band) -> None:
        queries = Rows(at.queries + band.row * at.query_stride, at.query_stride)
        keys, to = block.keys._replace(lines=band.keys), Rows(at.scores, at.score_stride)
        task.f.run(self.score_keys, rows=band.rows, queries=queries, keys=keys, to=to)

    def weigh(self, task: Task, at: Buffers, block: Block, band: Band, weights: Rows) -> None:
        values, to = block.values._replace(depth=band.keys), Rows(at.sums, at.sums_stride)
        task.f.run(self.weigh_values, rows=band.rows, weights=weights, values=values, to=to)
