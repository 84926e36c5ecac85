"""The loops of attention: a block of keys stays in cache while bands of queries pass it."""

from __future__ import annotations

import abc
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowgemm.cpu.attention.softmax import Columns, Mask, Merge, Rows, Softmax, Statistics, lanes_of
from lowgemm.cpu.codegen import CACHE_LINE, Function, Routine, Span, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.methods.driver import Driver, Task
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.panels import round_up
from lowgemm.model.formats import BOOL, F32, I64, U64
from lowgemm.model.geometry import Layout, Slot

KEYS, SCALE, MASK = range(Slot.PARAMETERS, Slot.PARAMETERS + 3)  # slots


class Buffers(NamedTuple):
    """A thread's scratch: the offset or address of each buffer, and then their rows' strides."""

    queries: Any
    query_scales: Any
    keys: Any
    key_scales: Any
    key_sums: Any
    key_means: Any
    values: Any
    value_means: Any
    value_scales: Any
    staged: Any  # quantized rows of keys or values, on their way to panels
    scores: Any
    weights: Any
    sums: Any
    results: Any
    band_vectors: Any  # four, with a float for each row of a band
    peaks: Any
    totals: Any
    ends: Any  # for each band, how many keys it sees
    nbytes: Any
    query_stride: Any
    score_stride: Any
    sums_stride: Any

    @classmethod
    def of(cls, start: Any, dot: Dot, sizes: tuple[Any, ...]) -> Buffers:
        """From Python's numbers, or from a kernel's values."""
        rows, band, keys, width, columns = sizes
        rows, width, columns = round_up(rows, 32) + 16, round_up(width, 64), round_up(columns, 64)
        factor, real = dot.factor(dot.takes[-1]).itemsize, F32.itemsize
        query_stride = width * factor | CACHE_LINE
        score_stride = (keys * real + CACHE_LINE) | CACHE_LINE
        sums_stride = columns * real | CACHE_LINE
        lengths = {
            "queries": rows * query_stride,
            "query_scales": rows * real,
            "keys": keys * width * factor + dot.overrun,
            "key_scales": keys * real,
            "key_sums": keys * real,
            "key_means": width * real,
            "values": keys * columns * factor + dot.overrun,
            "value_means": columns * real,
            "value_scales": columns * real,
            "staged": keys * (width + columns),
            "scores": band * score_stride,
            "weights": band * score_stride,
            "sums": band * sums_stride,
            "results": rows * sums_stride,
            "band_vectors": 4 * _BAND_VECTOR,
            "peaks": rows * real,
            "totals": rows * real,
            "ends": rows * I64.itemsize,
        }
        *offsets, end = itertools.accumulate(lengths.values(), initial=start)
        return cls(
            **dict(zip(lengths, offsets, strict=True)),
            nbytes=end,
            query_stride=query_stride,
            score_stride=score_stride,
            sums_stride=sums_stride,
        )


_BAND_VECTOR = 64 * F32.itemsize


@dataclass(frozen=True)
class LastSeen(Routine):
    """One past the last key that any of some queries sees, and at least 1."""

    mask: Layout | None
    causal: bool

    returns = I64

    def emit(self, f: Function, mask: Mask, first: Value, rows: Value, keys: Value) -> None:
        if self.mask is None:
            return f.ret((first + rows).min(keys) if self.causal else keys)
        end, lanes = f.variable(1), lanes_of(f) * (4 if self.mask.format == BOOL else 1)
        with f.loop(0, mask.down.eq(0).select(1, rows)) as countdown:
            row = first + rows - 1 - countdown
            stop = f.variable((row + 1).min(keys) if self.causal else keys)
            with f.repeat() as leave_if:
                leave_if(stop <= end)
                start = (stop - 1) // lanes * lanes
                given = mask.load(f, self.mask, row, Span(start, lanes, stop - start))
                hidden = given.eq(0 if given.format == BOOL else -np.inf)
                beyond = -(stop - start) + 64
                seen = ((~hidden).as_bits() << beyond.to(U64)).bit_length() - beyond
                end.set(end.max((seen > 0).select(start + seen, 0)))
                stop.set(start)
            with f.when(end.eq(keys)):
                f.ret(end)
        f.ret(end)


class Band(NamedTuple):
    """Some queries of a task, against the first `keys` of a block."""

    row: Value
    rows: Value
    keys: Value


class Block(NamedTuple):
    keys: Lines  # each a key
    values: Lines  # each a column
    is_first: Value


@dataclass(frozen=True)
class AttentionDriver(Driver):
    """`job.group` is the width of a query. Subclasses have the two products."""

    last_seen: LastSeen
    softmax: Softmax
    merge: Merge

    @abc.abstractmethod
    def prepare_queries(self, task: Task, at: Buffers, queries: Lines, scale: Value) -> None: ...

    def prepare_block(self, task: Task, at: Buffers, block: Block) -> None:
        """It may be left out where the last task had the same block."""

    @abc.abstractmethod
    def score(self, task: Task, at: Buffers, block: Block, band: Band) -> None: ...

    @abc.abstractmethod
    def weigh(self, task: Task, at: Buffers, block: Block, band: Band, weights: Rows) -> None: ...

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        job, height, top = task.job, task.current.band, task.block.row
        sizes = task.current.mc, height, task.kc, job.group, job.n
        at = Buffers.of(task.for_method, self.dot, sizes)
        first_key, scale, first_mask = (
            task.block.matrix[x] + job.views[x].item * item for x in (KEYS, SCALE, MASK)
        )
        mask = Mask(first_mask, job.views[MASK].down, job.views[MASK].across)
        by_key = job.views[KEYS]

        # Blocks end where the whole matrix's do, so that their scales do not depend on the threads.
        keys = f.run(self.last_seen, mask=mask, first=0, rows=job.m, keys=task.k)
        reach = f.variable(0)
        with f.loop(0, task.rows, height) as row:
            rows = (task.rows - row).min(height)
            end = f.run(self.last_seen, mask=mask, first=top + row, rows=rows, keys=keys)
            f.store(at.ends + row * 8, end)
            reach.set(reach.max(end))
        queries = task.rows_of_a(item, task.whole_depth(), 0, task.rows)._replace(depth=job.group)
        self.prepare_queries(task, at, queries, scale)

        with f.loop(0, reach, task.kc) as start:
            count = (keys - start).min(task.kc)
            block = Block(
                Lines(
                    first_key + start * by_key.down, by_key.down, by_key.across, count, job.group
                ),
                task.columns_of_b(item, task.whole_depth()._replace(start=start, depth=count)),
                start.eq(0),
            )
            with f.when(task.has_other_lines(block.keys, block.values) | (keys > task.kc)):
                self.prepare_block(task, at, block)
            with f.loop(0, task.rows, height) as row:
                left = f.load(at.ends + row * 8) - start
                with f.when(left > 0):
                    band = Band(row, (task.rows - row).min(height), left.min(count))
                    task.report(band.rows * band.keys, job.group + job.n)
                    corner = mask._replace(
                        first=mask.first + (top + row) * mask.down + start * mask.across
                    )
                    self.score(task, at, block, band)
                    weights = self._softmax(f, at, band, top + row + 1 - start, corner, scale)
                    self.weigh(task, at, block, band, weights)
                    self._merge(f, task, at, item, band, start, left <= task.kc)

    def _softmax(
        self, f: Function, at: Buffers, band: Band, sees: Value, mask: Mask, scale: Value
    ) -> Rows:
        format = self.softmax.weights
        weights = Rows(at.scores if format == F32 else at.weights, at.score_stride)
        f.run(
            self.softmax,
            rows=band.rows,
            keys=band.keys,
            first_row_sees=sees,
            scores=Rows(at.scores, at.score_stride),
            row_scales=scale if format.is_float else at.query_scales + band.row * F32.itemsize,
            key_scales=at.key_scales,
            mask=mask,
            weights=weights,
            found=_band_statistics(at, 0),
        )
        return weights

    def _merge(
        self,
        f: Function,
        task: Task,
        at: Buffers,
        item: Value,
        band: Band,
        start: Value,
        is_last: Value,
    ) -> None:
        out, place = task.out, band.row * F32.itemsize
        f.run(
            self.merge,
            rows=band.rows,
            width=task.job.n,
            resume=start,
            is_last=is_last.to(I64),
            sums=Rows(at.sums, at.sums_stride),
            columns=Columns(at.value_means, at.value_scales),
            found=_band_statistics(at, 0),
            so_far=Statistics(at.peaks + place, at.totals + place),
            results=Rows(at.results + band.row * at.sums_stride, at.sums_stride),
            out=Rows(out.origin + item * out.item + band.row * out.down, out.down),
            factors=_band_statistics(at, 2),
        )


def _band_statistics(at: Buffers, first: int) -> Statistics:
    return Statistics(*(at.band_vectors + i * _BAND_VECTOR for i in (first, first + 1)))
