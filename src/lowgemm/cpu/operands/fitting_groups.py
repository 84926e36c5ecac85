"""Searching each group of weights for the scale and the zero point with the least squared error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import Address, Function, Routine, Value, compiler
from lowgemm.model.formats import F16, F32, U8, Array
from lowgemm.model.weights import zero_steps

_LANES = 16  # groups at a time
_SHRINKS = (1.0, 0.93, 0.86)  # of a group's range, that searches start from under 8 bits
_REFITS = 2


class Fitted(NamedTuple):
    codes: Address
    scales: Address  # float16
    zeros: Address


class _Grid(NamedTuple):
    scale: Value
    zero: Value


@dataclass(frozen=True)
class FitGroups(Routine):
    """Weights and codes are [block][element][lane], where a block has a group in each lane."""

    bits: int

    def emit(self, f: Function, weights: Address, blocks: Value, group: Value, to: Fitted) -> None:
        top, fine, count = 2**self.bits - 1, zero_steps(self.bits), group.to(F32)

        def element(i: Value) -> Value:
            return f.load(weights + (block * group + i) * (_LANES * F32.itemsize), F32, _LANES)

        def totals(
            terms: Callable[[Value], list[Value]], *combine: Callable[..., Value]
        ) -> list[Value]:
            found = [f.variable(f.constant(0, F32, _LANES)) for _ in combine]
            with f.loop(0, group) as i:
                for total, term, both in zip(found, terms(element(i)), combine, strict=True):
                    total.set(both(total.get(), term))
            return [x.get() for x in found]

        def nearest_grid(scale: Value, start: Value) -> _Grid:
            """That can be stored, of that step and from that value."""
            scale = f.convert(f.convert(scale.max(2.0**-14), F16), F32)
            return _Grid(scale, _rounded(-start / scale * fine, 255) * (1 / fine))

        def coder(grid: _Grid) -> Callable[[Value], Value]:
            inverse = grid.scale.like(1) / grid.scale
            return lambda x: _rounded(x * inverse + grid.zero, top)

        def refitted(grid: _Grid) -> _Grid:
            """To the least-squares line through the group's values, against their codes."""
            code = coder(grid)
            codes, squares, products = totals(
                lambda x: [c := code(x), c * c, c * (x - mean)], *[Value.__add__] * 3
            )
            slope = products / (squares - codes * codes / count).max(1e-9)
            return nearest_grid(slope, mean - slope * codes / count)

        def error_of(grid: _Grid) -> Value:
            code = coder(grid)
            return totals(
                lambda x: [(miss := (code(x) - grid.zero) * grid.scale - x) * miss], Value.__add__
            )[0]

        with f.loop(0, blocks) as block:
            low, high, total = totals(lambda x: [x] * 3, Value.min, Value.max, Value.__add__)
            mean, best = total / count, nearest_grid((high - low) / top, low)
            least = error_of(best)
            for shrink in _SHRINKS if self.bits < 8 else ():
                width = (high - low) * shrink
                grid = nearest_grid(width / top, (high + low - width) * 0.5)
                for _ in range(_REFITS):
                    grid = refitted(grid)
                is_better = (error := error_of(grid)) < least
                best, least = _Grid(*map(is_better.select, grid, best)), least.min(error)
            f.store(to.scales + block * (_LANES * F16.itemsize), f.convert(best.scale, F16))
            f.store(to.zeros + block * _LANES, (best.zero * fine).nearest_integer().to(U8))
            code = coder(best)
            with f.loop(0, group) as i:
                f.store(
                    to.codes + (block * group + i) * _LANES,
                    code(element(i)).nearest_integer().to(U8),
                )


def _rounded(x: Value, top: int) -> Value:
    """To a whole number from 0 to `top`. Adding 2**23 makes the float unit round."""
    return x.max(0).min(top) + 2.0**23 - 2.0**23


def fit_groups(plain: Array, bits: int, group: int) -> tuple[Array, Array, Array]:
    """The codes, scales and zero points of a float32 matrix."""
    (rows, depth), groups = plain.shape, -(-plain.shape[1] // group)
    count, blocks = rows * groups, -(-rows * groups // _LANES)
    flat = np.zeros((blocks * _LANES, group), np.float32)
    padded = flat[:count].reshape(rows, groups * group)
    padded[:, :depth], padded[:, depth:] = plain, plain[:, -1:]
    weights = flat.reshape(blocks, _LANES, group).swapaxes(1, 2).copy()
    made = (
        np.empty(weights.shape, np.uint8),
        np.empty(len(flat), np.float16),
        np.empty(len(flat), np.uint8),
    )
    to = Fitted._make(x.ctypes.data for x in made)
    fit = compiler.function(FitGroups(isa.best().target, bits))
    fit(weights=weights.ctypes.data, blocks=blocks, group=group, to=to)
    codes = made[0].swapaxes(1, 2).reshape(flat.shape)[:count].reshape(padded.shape)[:, :depth]
    return codes, made[1][:count].reshape(rows, groups), made[2][:count].reshape(rows, groups)
