"""Attention's products in 8 bits.

Each query and each key has a scale, and so has each column of a block of values. Keys lose the mean
of their first block, which changes no weight, and values lose that of their own.
"""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.attention.driver import Band, Block, Buffers
from lowgemm.cpu.attention.softmax import Columns, Rows, for_each_row, lanes_of
from lowgemm.cpu.attention.tiled import TiledAttention
from lowgemm.cpu.codegen import Address, Function, Routine, Span, Value, rounding, shuffles
from lowgemm.cpu.methods.driver import Task
from lowgemm.cpu.operands.packing import Lines
from lowgemm.model.formats import F32, I8, I32, Format
from lowgemm.model.weights import LEAST_ROW_RANGE


def _load(f: Function, rows: Lines, stored: Format, row: Value, span: Span) -> Value:
    address = rows.origin + row * rows.line_stride + span.start * stored.itemsize
    return f.convert(f.load(address, stored, span.width, count=span.count), F32)


def _greater_magnitude(x: Value, y: Value) -> Value:
    """Of two that have no sign. Compared as integers, a NaN is greater than any number."""
    return x.view(I32).max(y.view(I32)).view(F32)


@dataclass(frozen=True)
class QuantizeLines(Routine):
    """Each line, less the means, with a scale of its own. Its codes are padded with zeros."""

    stored: Format
    codes: Format
    offset: int
    is_centred: bool
    padding: int

    def emit(
        self, f: Function, lines: Lines, means: Address, gain: Address, to: Rows, scales: Address
    ) -> None:
        """The scales are times the float at `gain`, whose sign goes into the codes."""
        lanes, widths = lanes_of(f), [4 * lanes_of(f), 2 * lanes_of(f)]

        def centred(row: Value, span: Span) -> Value:
            x = _load(f, some, self.stored, row, span)
            if not self.is_centred:
                return x
            return span.existing(x - f.load(means + span.start * F32.itemsize, F32, span.width), 0)

        def largest(row: Value) -> Value:
            size = f.variable(f.constant(LEAST_ROW_RANGE, F32, lanes))
            for span in f.spans(lines.depth, widths, tail=lanes):
                part = shuffles.reduce(abs(centred(row, span)), _greater_magnitude, lanes)
                size.set(_greater_magnitude(size.get(), part))
            return size.get()

        factor, inverses = f.load(gain, F32), f.stack(f.target.vector_bytes)
        with f.loop(0, lines.lines, lanes) as first:
            some = lines._replace(
                origin=lines.origin + first * lines.line_stride,
                lines=(lines.lines - first).min(lanes),
            )
            for_each_row(f, some.lines, largest, _greater_magnitude, inverses)
            size = f.load(inverses, F32, lanes)
            f.store(scales + first * F32.itemsize, (size * (abs(factor) / 127)).max(2.0**-126))
            f.store(inverses, size.like(127).intrinsic("copysign", factor) / size)
            with f.loop(0, some.lines) as row:
                inverse = f.load(inverses + row * F32.itemsize, F32)
                for span in f.spans(lines.depth, widths, tail=lanes):
                    codes = rounding.rounded(
                        f, centred(row, span) * inverse, self.codes, self.offset
                    )
                    f.store(to.at(first + row, span.start, self.codes), codes)
                if self.padding:
                    f.store(
                        to.at(first + row, lines.depth, self.codes),
                        f.constant(0, self.codes, self.padding),
                    )


@dataclass(frozen=True)
class QuantizeColumns(Routine):
    """Finds each column's mean. If it `writes`, it also quantizes the rest, by a scale for each."""

    stored: Format
    writes: bool

    def emit(self, f: Function, rows: Lines, found: Columns, to: Rows) -> None:
        lanes = lanes_of(f)
        widths = [4 * lanes] * (self.target.registers > 16) + [2 * lanes]
        for span in f.spans(rows.depth, widths, tail=lanes):
            first = _load(f, rows, self.stored, f.constant(0), span)
            total, low, high = (f.variable(first) for _ in range(3))
            with f.loop(1, rows.lines) as row:
                total.set(total + (x := _load(f, rows, self.stored, row, span)))
                low.set(low.min(x))
                high.set(high.max(x))
            mean = total / rows.lines.to(F32)
            f.store(found.means + span.start * F32.itemsize, mean)
            if self.writes:
                size = (high - mean).max(mean - low).max(LEAST_ROW_RANGE)
                f.store(found.scales + span.start * F32.itemsize, size / 127)
                inverse = size.like(127) / size
                with f.loop(0, rows.lines) as row:
                    scaled = (_load(f, rows, self.stored, row, span) - mean) * inverse
                    f.store(to.at(row, span.start, I8), rounding.rounded(f, scaled, I8))


@dataclass(frozen=True)
class QuantizedAttention(TiledAttention):
    quantize_queries: QuantizeLines
    key_means: QuantizeColumns
    quantize_keys: QuantizeLines
    quantize_values: QuantizeColumns

    def prepare_queries(self, task: Task, at: Buffers, queries: Lines, scale: Value) -> None:
        to = Rows(at.queries, at.query_stride)
        task.f.run(
            self.quantize_queries,
            lines=queries,
            means=scale,
            gain=scale,
            to=to,
            scales=at.query_scales,
        )

    def prepare_block(self, task: Task, at: Buffers, block: Block) -> None:
        f, (keys, values, _), one = task.f, block, task.f.constant(1)
        staged, means = Rows(at.staged, keys.depth.round_up(lanes_of(f))), at.key_means
        with f.when(block.is_first):
            f.run(self.key_means, rows=keys, found=Columns(means, means), to=staged)
        f.store(gain := f.stack(F32.itemsize), f.constant(1, F32))
        f.run(
            self.quantize_keys, lines=keys, means=means, gain=gain, to=staged, scales=at.key_scales
        )
        self.to_panels(
            task, at, self.pack_keys, Lines(*staged, one, keys.lines, keys.depth), at.keys
        )

        staged = Rows(at.staged, values.lines.round_up(lanes_of(f)))
        by_key = Lines(
            values.origin, values.depth_stride, values.line_stride, values.depth, values.lines
        )
        f.run(
            self.quantize_values,
            rows=by_key,
            found=Columns(at.value_means, at.value_scales),
            to=staged,
        )
        codes = values._replace(origin=staged.first, line_stride=one, depth_stride=staged.stride)
        self.to_panels(task, at, self.pack_values, codes, at.values)

    def weigh(self, task: Task, at: Buffers, block: Block, band: Band, weights: Rows) -> None:
        super().weigh(task, at, block, band, weights)
        if offset := self.pack_values.reader.offset:  # where a dot's factors must have one sign
            f, dot, format = task.f, self.dot, self.softmax.weights
            with f.loop(0, band.rows) as row:
                total = f.variable(dot.no_line_sums(f))
                with f.loop(0, band.keys, dot.elements) as key:
                    total.set(
                        dot.add_up(
                            f, total, f.load(weights.at(row, key, format), format, dot.elements)
                        )
                    )
                excess = shuffles.reduce(total.get(), Value.__add__) * offset
                with f.loop(0, block.values.lines, dot.lanes) as column:
                    address = Rows(at.sums, at.sums_stride).at(row, column)
                    f.store(address, f.load(address, I32, dot.lanes) - excess)
