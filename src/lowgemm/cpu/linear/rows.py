"""Conditioning and quantizing rows of the input, each from its own values alone.

The vectors here have the same lanes on every CPU and nothing inexact is fused, so the result
does not depend on the CPU. `reference.quantize_rows` defines it.
"""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import Structure, c_float
from dataclasses import dataclass

from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.function import Function, Span
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import F32, I32, I64, POINTER, U8, DType, Value
from lowgemm.cpu.kernels.activations import round_to_integer
from lowgemm.cpu.linear import floats
from lowgemm.model.weights import HADAMARD, LEAST_ROW_RANGE

_LANES = 16
_INFINITY = 0x7F800000


class RowTerms(Structure):
    """What finishing a row needs: its scale, which is NaN if it is not finite, and x @ mean."""

    _fields_ = (("scale", c_float), ("shift", c_float))


@dataclass(frozen=True)
class QuantizeRows(Routine):
    """Rows are padded with zeros to whole blocks of 64."""

    stored: DType
    strided: bool
    rotated: bool  # and centred
    result: DType  # uint8 stands for the value plus 128

    # rows and their depth; x and its two strides; the balance, which the mean follows; room for a
    # row of floats; the quantized rows and their stride; their `RowTerms`
    parameters = (I64, I64, POINTER, I64, I64, POINTER, POINTER, POINTER, I64, POINTER)

    def emit(
        self, f: Function, rows: Value, depth: Value, x: Value, down: Value, *args: Value
    ) -> None:
        across, balance, conditioned, to, stride, terms = args
        padded, row_bytes = depth.round_up(HADAMARD), depth.round_up(HADAMARD) * F32.itemsize
        # Two rows take turns, so that one's work hides the latency of the other's reductions.
        with f.loop(0, rows + 1) as row:
            with f.when(row < rows):
                to_floats = conditioned + (row & 1) * row_bytes
                own = Ref(f, terms + row * 8, RowTerms)
                self._condition(
                    f,
                    x + row * down,
                    across if self.strided else None,
                    depth,
                    balance,
                    to_floats,
                    own,
                )
            with f.when(row > 0):
                last = row - 1
                inverse = f.constant(1, F32) / Ref(f, terms + last * 8, RowTerms).scale
                with f.loop(0, padded, HADAMARD) as k:
                    real = f.load(
                        conditioned + (last & 1) * row_bytes + k * F32.itemsize, F32, HADAMARD
                    )
                    whole = round_to_integer(real * inverse) + 128 * (self.result == U8)
                    f.store(to + last * stride + k * self.result.itemsize, whole.to(self.result))

    def _condition(
        self,
        f: Function,
        x: Value,
        stride: Value | None,
        depth: Value,
        balance: Value,
        to: Value,
        terms: Ref,
    ) -> None:
        mean = balance + depth.round_up(HADAMARD) * F32.itemsize
        # Compared as integers, a NaN is greater than any number.
        largest, shift = (
            f.variable(f.constant(0, I32, _LANES)),
            f.variable(f.constant(0, F32, _LANES)),
        )
        for span in _blocks(f, depth):
            offset, values = span.start * F32.itemsize, floats.load(f, self.stored, x, span, stride)
            block = values * f.load(balance + offset, F32, span.width)
            if self.rotated:
                products = values * f.load(mean + offset, F32, span.width)
                shift.set(shift + shuffles.reduce(products, Value.__add__, _LANES))
                block = _hadamard(f, block, span)
            padding = [block.like(0)] * (HADAMARD // span.width - 1)
            f.store(to + offset, shuffles.concat([block, *padding]))
            largest.set(largest.max(shuffles.reduce(abs(block).view(I32), Value.max, _LANES)))
        bits = shuffles.reduce(largest.get(), Value.max)
        scale = bits.view(F32).max(LEAST_ROW_RANGE) / 127
        terms.scale = (bits < _INFINITY).select(scale, float("nan"))
        terms.shift = shuffles.reduce(shift.get(), Value.__add__)


def _blocks(f: Function, depth: Value) -> Iterator[Span]:
    """A short last block is only as wide as it needs to be."""
    yield from f.spans(depth, [HADAMARD])
    rest = depth % HADAMARD
    for vectors in f.switch(rest.ceil_div(_LANES).min(3), (1, 2, 3)):
        yield Span(depth - rest, _LANES << (vectors - 1), rest)


def _hadamard(f: Function, block: Value, span: Span) -> Value:
    lanes = range(span.width)
    widest = span.width if span.count is None else min(span.width, HADAMARD // 2)
    for distance in (1 << bit for bit in range(widest.bit_length() - 1)):
        # x0 x1 -> x0 + x1, x0 - x1
        if distance < _LANES:  # multiplying by 1 or -1 is exact, so fusing changes nothing
            signs = f.constant([-1.0 if lane & distance else 1.0 for lane in lanes], F32)
            mixed = block.intrinsic("fmuladd", signs, block.shuffle([x ^ distance for x in lanes]))
        else:
            parts = shuffles.split(block, distance)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            mixed = shuffles.concat([z for x, y in pairs for z in (x + y, x - y)])
        if span.count is not None:  # smaller blocks come last, and stop at their own size
            reach = (span.count & -2 * distance).to(I32)
            mixed = (f.constant(lanes, I32) < reach).select(mixed, block)
        block = mixed
    return block
