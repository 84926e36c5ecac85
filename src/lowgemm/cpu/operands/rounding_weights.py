"""The passes over a float weight that conditioning and rounding it take.

Each reads the *residual* `weight - centred[:, None] * mean`, and computes in float64, where no
square of a float32 overflows or vanishes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import Address, Function, Routine, Span, Value, compiler, shuffles
from lowgemm.cpu.operands.quantizing import LANES, blocks, rotated
from lowgemm.model import formats
from lowgemm.model.formats import F32, F64, I32, Array, Format
from lowgemm.model.small_sums import MOST_MAGNITUDES, STEP, SUMMED_STEPS
from lowgemm.model.weights import HADAMARD

_LEAST_SCALE = float(np.finfo(np.float32).smallest_subnormal)
_MOST_WEIGHTS = 1 << 20  # in one call
_FEW_WEIGHTS = 1 << 16  # for NumPy to go on with, while they are in cache


class Residual(NamedTuple):
    """Its vectors, like all here, are float64. Those along a row are padded to whole blocks."""

    weight: Address
    rows: Value
    depth: Value
    centred: Address
    mean: Address


def _at(f: Function, vector: Value, index: Value, lanes: int = 1) -> Value:
    return f.load(vector + index * F64.itemsize, F64, lanes)


@dataclass(frozen=True)
class _Pass(Routine):
    stored: Format

    def load(self, f: Function, x: Residual, row: Value, span: Span) -> Value:
        address = x.weight + (row * x.depth + span.start) * self.stored.itemsize
        values = f.convert(f.load(address, self.stored, span.width, count=span.count), F64)
        mean = _at(f, x.mean, span.start, span.width)
        return mean.intrinsic("fmuladd", -_at(f, x.centred, row), values)


@dataclass(frozen=True)
class SumRows(_Pass):
    """`residual**2 @ factors`"""

    def emit(self, f: Function, x: Residual, factors: Address, to: Address) -> None:
        with f.loop(0, x.rows) as row:
            total = f.variable(f.constant(0, F64, LANES))
            for span in f.spans(x.depth, [LANES], tail=LANES):
                values = self.load(f, x, row, span)
                weighted = values * _at(f, factors, span.start, LANES)
                total.set(values.intrinsic("fmuladd", weighted, total))
            f.store(to + row * F64.itemsize, shuffles.reduce(total.get(), Value.__add__))


@dataclass(frozen=True)
class SumColumns(_Pass):
    """Adds `factors @ residual`, or that of its squares."""

    squares: bool

    def emit(self, f: Function, x: Residual, factors: Address, to: Address) -> None:
        with f.loop(0, x.rows) as row:
            factor = _at(f, factors, row)
            for span in f.spans(x.depth, [LANES], tail=LANES):
                values, total = self.load(f, x, row, span), _at(f, to, span.start, LANES)
                weighted = values * factor if self.squares else factor
                f.store(
                    to + span.start * F64.itemsize, values.intrinsic("fmuladd", weighted, total)
                )


class Rounded(NamedTuple):
    steps: Address  # of each weight, in units of its row's scale
    scales: Address  # float32
    scratch: Address  # a padded row of float32


@dataclass(frozen=True)
class RoundRows(_Pass):
    """Multiplies columns by their gains, rotates rows, and scales each to the codes' range."""

    result: Format  # int8, or float32 for steps that are yet to be rounded in groups
    rotates: bool
    small_sums: bool  # whether the rounded steps must be `SMALL_SUMS`

    def emit(
        self, f: Function, x: Residual, norms: Address, gains: Address, levels: Value, to: Rounded
    ) -> None:
        """The gains are float32."""
        with f.loop(0, x.rows) as row:
            # Rows of any size are brought near 1, so that float32 serves for the rest.
            norm, largest = _at(f, norms, row), f.variable(f.constant(0, I32, LANES))
            inverse = (norm > 0).select(norm.like(1) / norm, 0)
            for span in blocks(f, x.depth):
                offset = span.start * F32.itemsize
                block = (self.load(f, x, row, span) * inverse).to(F32)
                block *= f.load(gains + offset, F32, span.width)
                block = rotated(f, block, span) if self.rotates else block
                f.store(to.scratch + offset, block)
                pairs = block + block.shuffle([lane ^ 1 for lane in range(span.width)])
                for each in (block, pairs)[: 1 + self.small_sums]:
                    sizes = abs(each).view(I32)  # which order as the floats do
                    largest.set(largest.max(shuffles.reduce(sizes, Value.max, LANES)))
            step = shuffles.reduce(largest.get(), Value.max).view(F32).to(F64) / levels.to(F64)
            if self.small_sums:  # each of a run's weights may be rounded up by half a step
                most = MOST_MAGNITUDES - SUMMED_STEPS - 0.01
                step = step.max(self._greatest_run(f, to.scratch, x.depth).to(F64) / most)
            # A subnormal scale is coarse, and must be rounded up for the codes to fit.
            scale = (step * norm + _LEAST_SCALE).to(F32)
            f.store(to.scales + row * F32.itemsize, (norm > 0).select(scale, 0))
            factor = (norm / scale.to(F64)).to(F32)
            for span in f.spans(x.depth, [2 * LANES], tail=LANES):
                steps = f.load(to.scratch + span.start * F32.itemsize, F32, span.width) * factor
                steps = steps if self.result.is_float else steps.nearest_integer().to(self.result)
                address = to.steps + (row * x.depth + span.start) * self.result.itemsize
                f.store(address, steps, count=span.count)

    def _greatest_run(self, f: Function, row: Value, depth: Value) -> Value:
        """The greatest sum of magnitudes that the kernel adds up in one int16."""
        run, greatest = SUMMED_STEPS * STEP, f.variable(f.constant(0, F32, STEP))
        with f.loop(0, depth - depth % run, run) as k:
            steps = (f.load(row + (k + i) * F32.itemsize, F32, STEP) for i in range(0, run, STEP))
            sums = functools.reduce(Value.__add__, map(abs, steps))
            greatest.set(greatest.max(sums + sums.shuffle([lane ^ 1 for lane in range(STEP)])))
        return shuffles.reduce(greatest.get(), Value.max)


class FloatWeight:
    """Contiguous matrices of floats that count as one, each below the last."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts, self.shape = parts, (sum(map(len, parts)), parts[0].shape[1])
        self.centre(np.zeros(self.shape[0]), np.zeros(self.shape[1]))

    def centre(self, centred: Array, mean: Array) -> None:
        self._centred, self._mean = centred.astype(np.float64), self._padded(mean)

    def _padded(self, values: Array | float, dtype: type = np.float64) -> Array:
        padded: Array = np.zeros(self.shape[1] + HADAMARD, dtype)
        padded[: self.shape[1]] = values
        return padded

    def _pieces(self, weights: int) -> list[tuple[slice, Format, Residual]]:
        pieces, start, most = [], 0, max(weights // max(self.shape[1], 1), 1)
        for rows in (x[i : i + most] for x in self.parts for i in range(0, len(x), most)):
            vectors = _address(self._centred[start:]), _address(self._mean)
            residual = Residual._make([_address(rows), *rows.shape, *vectors])
            pieces.append((slice(start, start := start + len(rows)), formats.of(rows), residual))
        return pieces

    def row_sums(self, factors: Array | float = 1) -> Array:
        """`residual**2 @ factors`"""
        padded, sums = self._padded(factors), np.empty(self.shape[0])
        for rows, stored, x in self._pieces(_MOST_WEIGHTS):
            add_up = compiler.function(SumRows(isa.best().target, stored))
            add_up(x=x, factors=_address(padded), to=_address(sums[rows]))
        return sums

    def column_sums(self, factors: Array, squares: bool) -> Array:
        """`factors @ residual`, or that of its squares."""
        sums = self._padded(0)
        for rows, stored, x in self._pieces(_MOST_WEIGHTS):
            add_up = compiler.function(SumColumns(isa.best().target, stored, squares))
            add_up(x=x, factors=_address(factors[rows]), to=_address(sums))
        return sums[: self.shape[1]]

    def rounded(
        self, norms: Array, gains: Array, levels: int, result: Format, **options: bool
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Some rows at a time, with their steps and scales. See `RoundRows`."""
        padded, scratch = self._padded(gains, np.float32), self._padded(0, np.float32)
        for rows, stored, x in self._pieces(_FEW_WEIGHTS if result.is_float else _MOST_WEIGHTS):
            steps = np.empty((rows.stop - rows.start, self.shape[1]), result.dtype)
            scales = np.empty(len(steps), np.float32)
            to = Rounded._make(map(_address, (steps, scales, scratch)))
            routine = compiler.function(RoundRows(isa.best().target, stored, result, **options))
            routine(x=x, norms=_address(norms[rows]), gains=_address(padded), levels=levels, to=to)
            yield rows, steps, scales


def _address(array: Array) -> int:
    return int(array.ctypes.data)
