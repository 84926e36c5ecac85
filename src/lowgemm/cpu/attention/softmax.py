"""From a band's scores against one block of keys to their weights, and merging the blocks.

Each block's weights are relative to its own greatest score, its *peak*. So a block with low scores
keeps its precision in 8 bits, and no block depends on another.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowgemm.cpu.codegen import Address, Function, Routine, Span, Value, rounding, shuffles
from lowgemm.cpu.epilogue.activations import LOG2_E, ROUGH_EXP2, exp2
from lowgemm.model.formats import BOOL, F32, I32, Format
from lowgemm.model.geometry import Layout, Step

_LOWEST = float(np.finfo(np.float32).min)
_NO_WEIGHT = -100.0  # a power of two under which a weight is zero, so that no product is subnormal
_FULL_WEIGHT = 255  # in 8 bits


class Rows(NamedTuple):
    first: Address
    stride: Value

    def at(self, row: Value | int, column: Value | int = 0, format: Format = F32) -> Value:
        return self.first + self.stride * row + column * format.itemsize


class Mask(NamedTuple):
    first: Address
    down: Value
    across: Value

    def load(self, f: Function, layout: Layout, row: Value, span: Span) -> Value:
        stride = None if layout.across == Step.UNIT else self.across
        across = layout.format.itemsize if stride is None else stride
        address = self.first + row * self.down + span.start * across
        values = f.load(address, layout.format, span.width, count=span.count, stride=stride)
        return values if layout.format == BOOL else f.convert(values, F32)


class Statistics(NamedTuple):
    """A float32 for each row."""

    peaks: Address
    totals: Address


def lanes_of(f: Function) -> int:
    return f.target.vector_bytes // F32.itemsize


def for_each_row(
    f: Function,
    rows: Value,
    vector: Callable[[Value], Value],
    combine: Callable[[Value, Value], Value],
    to: Value,
) -> None:
    """Store the lanes of each row's vector, combined. That is far cheaper for many rows at once."""
    lanes, size = lanes_of(f), f.target.vector_bytes
    held = f.staging(lanes * size)
    with f.loop(0, rows, lanes) as first:
        with f.loop(first, (first + lanes).min(rows)) as row:
            f.store(held + (row - first) * size, vector(row))
        last = (rows - first - 1) * size
        vectors = [f.load(held + last.min(i * size), F32, lanes) for i in range(lanes)]
        f.store(to + first * F32.itemsize, shuffles.totals(vectors, combine))


@dataclass(frozen=True)
class Softmax(Routine):
    """Leaves each row of weights padded with zeros, and its peak and the sum of its weights."""

    weights: Format  # integers, if the scores are; a score is then times its key's scale
    padding: int  # how many zeros the tile reads past a row's weights
    mask: Layout | None
    causal: bool

    def emit(
        self,
        f: Function,
        rows: Value,
        keys: Value,
        first_row_sees: Value,
        scores: Rows,
        row_scales: Address,
        key_scales: Address,
        mask: Mask,
        weights: Rows,
        found: Statistics,
    ) -> None:
        lanes, is_float = lanes_of(f), self.weights.is_float
        # Integers' rows have positive scales, which can wait until the peak has been taken away.
        scales_late = not is_float and not (self.mask and self.mask.format.is_float)

        widest = lanes * (2 if is_float and f.target.registers == 16 else 4)

        def seen(row: Value) -> Value:
            return (first_row_sees + row).min(keys).max(0) if self.causal else keys

        def greatest(row: Value) -> Value:
            scale = f.load(row_scales + (0 if is_float else row * F32.itemsize), F32)
            peak = f.variable(f.constant(_LOWEST, F32, lanes))
            for span in f.spans(seen(row), [4 * lanes], tail=lanes):
                x = f.load(scores.at(row, span.start), F32 if is_float else I32, span.width).to(F32)
                if not is_float:
                    x *= f.load(key_scales + span.start * F32.itemsize, F32, span.width)
                x = self._masked(f, x if scales_late else x * scale, mask, row, span)
                f.store(scores.at(row, span.start), x := span.existing(x, -np.inf))
                peak.set(peak.max(shuffles.reduce(x, Value.max, lanes)))
            return peak.get()

        def weigh(row: Value) -> Value:
            place, total = row * F32.itemsize, f.variable(f.constant(0, F32, lanes))
            peak, slope = f.load(found.peaks + place, F32), f.constant(LOG2_E, F32)
            if scales_late:
                scale = f.load(row_scales + place, F32)
                f.store(found.peaks + place, peak.eq(_LOWEST).select(peak, peak * scale))
                slope *= scale
            for span in f.spans(seen(row), [widest], tail=lanes):
                power = (f.load(scores.at(row, span.start), F32, span.width) - peak) * slope
                if is_float:
                    weight = _weight(f, power)
                    stored = f.convert(weight, self.weights)
                else:
                    weight = exp2(f, power.max(_NO_WEIGHT), [x * _FULL_WEIGHT for x in ROUGH_EXP2])
                    stored = rounding.rounded(f, weight, self.weights)
                f.store(weights.at(row, span.start, self.weights), stored)
                total.set(total + shuffles.reduce(weight, Value.__add__, lanes))
            if self.causal or self.padding > lanes:
                zeros = f.constant(0, self.weights, f.target.vector_bytes // self.weights.itemsize)
                with f.loop(
                    seen(row).round_up(lanes), keys.round_up(self.padding), zeros.lanes
                ) as key:
                    f.store(weights.at(row, key, self.weights), zeros)
            return total.get()

        for_each_row(f, rows, greatest, Value.max, found.peaks)
        for_each_row(f, rows, weigh, Value.__add__, found.totals)

    def _masked(self, f: Function, x: Value, mask: Mask, row: Value, span: Span) -> Value:
        if self.mask is None:
            return x
        given = mask.load(f, self.mask, row, span)
        return given.eq(0).select(-np.inf, x) if given.format == BOOL else x + given


def _weight(f: Function, power: Value) -> Value:
    return (power < _NO_WEIGHT).select(0, exp2(f, power))


class Columns(NamedTuple):
    """A float32 for each column of a block of quantized values."""

    means: Address
    scales: Address


@dataclass(frozen=True)
class Merge(Routine):
    """Adds a block's weighted values to those of earlier blocks. The last goes to `out`."""

    raw: Format
    out: Format

    def emit(
        self,
        f: Function,
        rows: Value,
        width: Value,
        resume: Value,
        is_last: Value,
        sums: Rows,
        columns: Columns,
        found: Statistics,
        so_far: Statistics,
        results: Rows,
        out: Rows,
        factors: Statistics,
    ) -> None:
        lanes, (old_factors, new_factors) = lanes_of(f), factors
        for span in f.spans(rows, [], tail=lanes):
            place = span.start * F32.itemsize
            peak, total = (f.variable(f.load(x + place, F32, lanes)) for x in found)
            old, new = (f.variable(f.constant(x, F32, lanes)) for x in (0, 1))
            with f.when(resume.ne(0)):
                old_peak, old_total = (f.load(x + place, F32, lanes) for x in so_far)
                greater = old_peak.max(peak)
                old.set(_weight(f, (old_peak - greater) * LOG2_E))
                new.set(_weight(f, (peak - greater) * LOG2_E))
                peak.set(greater)
                total.set(old_total * old + total * new)
            for to, running in zip(so_far, (peak, total), strict=True):
                f.store(to + place, running.get(), count=span.count)
            # A row that sees no key has a total of zero, or of the least weights that exist.
            inverse = (total < 0.5).select(0, total.like(1) / total)
            inverse = is_last.ne(0).select(inverse, 1)
            f.store(old_factors + place, old * inverse)
            f.store(new_factors + place, new * inverse)

        for case in f.switch(resume.min(1) * 2 + is_last.min(1), range(4)):
            for span in f.spans(width, [2 * lanes], tail=lanes):
                if not self.raw.is_float:
                    mean, scale = (
                        f.load(x + span.start * F32.itemsize, F32, span.width) for x in columns
                    )
                with f.loop(0, rows) as row:
                    kept, share, weight = (
                        f.load(x + row * F32.itemsize, F32) for x in (*factors, found.totals)
                    )
                    x = f.load(sums.at(row, span.start), self.raw, span.width).to(F32)
                    if not self.raw.is_float:  # what rounding takes from weights goes to the mean
                        x = x.intrinsic("fmuladd", scale, mean * weight)
                    x *= share
                    if case >= 2:
                        earlier = f.load(results.at(row, span.start), F32, span.width)
                        x = earlier.intrinsic("fmuladd", kept, x)
                    if case % 2:
                        f.store(
                            out.at(row, span.start, self.out),
                            f.convert(x, self.out),
                            count=span.count,
                        )
                    else:
                        f.store(results.at(row, span.start), x)
