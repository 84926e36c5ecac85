"""A linear layer's quantized weights, in the form that is stored. It depends on no CPU."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowgemm.model.formats import Array
from lowgemm.model.ranges import SEVEN_BITS, Range
from lowgemm.model.stages import ACTIVATIONS

FORMAT_VERSION = 2  # version 1 has no `centred`: all its outputs add x @ mean
HADAMARD = 64  # the size of a block of the rotation
GROUP_UNIT = 8  # groups are multiples of this, so that nibbles pair up on every instruction set
LEAST_ROW_RANGE = 2.0**-119  # keeps a row's scale a normal float32
INPUT_GROUPS = (64, 32, 16)  # the sizes of group in which inputs can have scales of their own
MOST_STRETCH = 2**20  # a row's scale over that of one of its groups
SAFE_TERM = 2.0**126  # two float32 values up to this add without overflow

MAX_FEATURES = 2**17 - HADAMARD  # 127 * 128 times this fits int32

NUMBERED_ACTIVATIONS = (None, *ACTIVATIONS)  # by their number in the format
_BY_ROW = ("codes", "scale", "bias", "centred", "group_scale", "group_zero", "group_offset")


class Treatment(enum.IntEnum):
    """What keeps the outliers of a layer's inputs harmless, by its number in the format."""

    NONE = 0
    ROTATION = 1
    GROUPS = 2


@dataclass(frozen=True, eq=False)
class Weights:
    """For a row x, let q be (x * balance) @ H, where H is the identity unless `rotated`.

    The layer gives `activation(q @ W.T + centred * (x @ mean) + bias)`. Without groups, W is
    `codes * scale`. With them, it is `(codes - group_zero / zero_steps) * group_scale * scale`, or
    `(codes * group_scale + group_offset) * scale`, and `codes` has unsigned values, one in each
    byte here. H is not normalised: its entries are ±1.
    """

    codes: Array  # (out, in)
    scale: Array  # (out,)
    bias: Array  # (out,)
    balance: Array  # (in,)
    mean: Array  # (in,)
    centred: Array  # (out,), bool: whether `mean` was taken out of that output's weights
    rotated: bool
    activation: str | None
    bits: int = 8
    group: int = 0
    group_scale: Array | None = None  # (out, groups), float16 or float32
    group_zero: Array | None = None  # (out, groups), uint8
    group_offset: Array | None = None  # in place of that, and of the type of `group_scale`
    groups_inputs: bool = False  # whether each group of q is rounded with a scale of its own
    parts: int = 1  # the number of experts, which have as many rows each

    def state(self) -> dict[str, Array]:
        activation = NUMBERED_ACTIVATIONS.index(self.activation)
        header = (self.codes.shape[1], self.bits, self.group, self.treatment, activation)
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        if self.bits < 7:  # the first column in the lowest bits
            arrays["codes"] = stack_codes(self.codes, self.bits, axis=1)
        if self.parts > 1:
            arrays["parts"] = np.array([self.parts], np.int64)
        return {"format": np.array([FORMAT_VERSION, *header], np.int64), **arrays}

    @property
    def treatment(self) -> Treatment:
        return Treatment(self.rotated + 2 * self.groups_inputs)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Weights:
        """Kernels trust these shapes, so all are checked."""
        version, depth, bits, group, treatment, activation = _header(state)

        array = functools.partial(stored_array, state)
        rows = np.size(state.get("scale", ()))
        groups: dict[str, Any] = {}
        codes = array("codes", (rows, stacked_length(depth, bits)), "uint8" if group else "int8")
        codes = unstack_codes(codes, bits, axis=1)[:, :depth] if bits < 7 else codes
        if bits == 7 and not SEVEN_BITS.holds(Range.of_values(codes)):
            raise ValueError("the layer's codes are damaged: they pass 7 bits")
        if group:
            shape = (rows, -(-depth // group))
            groups["group_scale"] = array("group_scale", shape, "float16", "float32")
            if "group_offset" in state:
                groups["group_offset"] = array(
                    "group_offset", shape, groups["group_scale"].dtype.name
                )
            else:
                groups["group_zero"] = array("group_zero", shape, "uint8")
            groups["groups_inputs"] = treatment == Treatment.GROUPS
        parts = int(array("parts", (1,), "int64")[0]) if "parts" in state else 1
        if parts < 1 or rows % parts:
            raise ValueError(f"the layer is damaged: its {rows} rows are not {parts} equal parts")
        scale, bias = (array(name, (rows,), "float32") for name in ("scale", "bias"))
        balance, mean = (array(name, (depth,), "float32") for name in ("balance", "mean"))
        centred = np.ones(rows, bool) if version == 1 else array("centred", (rows,), "bool")
        form = (treatment == Treatment.ROTATION, NUMBERED_ACTIVATIONS[activation], bits, group)
        return cls(codes, scale, bias, balance, mean, centred, *form, **groups, parts=parts)

    def rows(self, part: slice) -> Weights:
        own = {x: vars(self)[x][part] for x in _BY_ROW if vars(self)[x] is not None}
        return replace(self, **own, parts=1)

    def steps(self) -> Array:
        """W without `scale`, in float32."""
        if self.group_scale is None:
            return self.codes.astype(np.float32)
        of_column = np.arange(self.codes.shape[1]) // self.group
        if self.group_offset is not None:
            scaled = self.codes.astype(np.float32) * self.group_scale[:, of_column]
            return np.asarray(scaled + self.group_offset[:, of_column])
        assert self.group_zero is not None
        zero = self.group_zero[:, of_column] / np.float32(zero_steps(self.bits))
        return np.asarray((self.codes - zero) * self.group_scale[:, of_column], np.float32)

    def dequantize(self) -> Array:
        """The float32 matrix that these weights stand for."""
        # The rotation's sums, and a weight less its mean, can pass float32's range where the
        # weight does not. So the scale's exponent is applied late, and the sum is made in halves.
        fraction, exponent = np.frexp(self.scale[:, None])
        plain = self.steps() * fraction
        half = np.multiply(hadamard(plain) if self.rotated else plain, self.balance, order="C")
        half *= np.ldexp(np.float32(1), exponent - 1)
        np.add(half, self.mean / 2, half, where=self.centred[:, None])
        return np.asarray(half * 2)

    def safe_row_scale(self) -> float:
        """Up to this scale of an input row, no term of `q @ W.T` passes `SAFE_TERM`."""
        factors = (x for x in (self.group_scale, self.group_offset) if x is not None)
        group_scale = sum(float(abs(x).max(initial=0)) for x in factors) if self.group else 1
        greatest_sum = max(127 * 255 * self.codes.shape[1] * float(group_scale), 1)
        # Nearly all layers get the ceiling, and so can share their rows.
        return SAFE_TERM / max(greatest_sum * float(abs(self.scale).max(initial=0)), 2.0**36)


def stored_array(state: Mapping[str, Any], name: str, shape: tuple[int, ...], *types: str) -> Array:
    found = np.asarray(state.get(name))
    if found.shape != shape or found.dtype.name not in types:
        raise ValueError(
            f"the layer's {name} must be {types[0]} of shape {shape}, "
            f"got {found.dtype} of {found.shape}"
        )
    if found.dtype.kind == "f" and not np.isfinite(found).all():
        raise ValueError(f"the layer's {name} is damaged: it is not finite")
    return found.astype(found.dtype.name, copy=False)


def stored_header(state: Mapping[str, Any]) -> list[int]:
    if not isinstance(state, Mapping):
        raise TypeError(f"the layer's state must be a mapping, got {type(state).__name__}")
    if "format" not in state:
        raise ValueError(f"the layer's state has no 'format', only {list(state)}")
    stored = np.asarray(state["format"])
    if stored.dtype.kind not in "iu" or stored.ndim != 1 or not stored.size:
        raise ValueError(
            f"the layer's format must be a vector of integers, got {stored.dtype} of shape "
            f"{stored.shape}; a quantized layer's state cannot be cast to another type"
        )
    return list(map(int, stored))


def _header(state: Mapping[str, Any]) -> list[int]:
    header = stored_header(state)
    if not 1 <= header[0] <= FORMAT_VERSION:
        raise ValueError(
            f"the layer is stored in format {header[0]}, "
            f"but this lowgemm reads versions 1 to {FORMAT_VERSION}"
        )
    if len(header) != 6 or not is_valid_form(*header[1:]):
        raise ValueError(f"the layer's format is damaged: {header}")
    return header


def is_valid_form(depth: int, bits: int, group: int, treatment: int, activation: int) -> bool:
    """Whether kernels can run a layer that is described by these stored numbers."""
    return (
        0 <= depth <= MAX_FEATURES
        and group in range(0, depth + max(INPUT_GROUPS) + 1, GROUP_UNIT)
        and bits in ((2, 4, 5, 6, 8) if group else (7, 8))
        and group * bits % 32 == 0
        and treatment in list(Treatment)[: 3 if group in INPUT_GROUPS else 2]
        and 0 <= activation < len(NUMBERED_ACTIVATIONS)
    )


def group_unit(bits: int) -> int:
    """Groups are multiples of this, so that the codes for a lane of any dot fill whole bytes."""
    return max(32 // math.gcd(bits, 32), GROUP_UNIT)


def run_of(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 1 if bits >= 7 else 8 // math.gcd(bits, 8)


def stacked_length(count: int, bits: int) -> int:
    return count if bits >= 7 else -(-count // run_of(bits)) * (run_of(bits) * bits // 8)


def stack_codes(codes: Array, bits: int, axis: int) -> Array:
    """Neighbours along an axis come to share a byte, the first in its lowest bits.

    At 5 and 6 bits, each run has first its low four bits like that, and then a byte of the rest.
    """
    if bits in (5, 6):
        padding = [(0, -size % run_of(bits) * (i == axis)) for i, size in enumerate(codes.shape)]
        runs = _in_runs(np.pad(codes, padding), run_of(bits), axis)
        planes = stack_codes(runs & 15, 4, axis + 1), stack_codes(runs >> 4, bits - 4, axis + 1)
        return _joined(np.concatenate(planes, axis + 1), axis)
    each, first = 8 // bits, np.moveaxis(codes, axis, 0)
    stacked = first[::each].copy("K")
    for number in range(1, each):
        stacked[: len(first[number::each])] |= first[number::each] << number * bits
    return np.moveaxis(stacked, 0, axis)


def unstack_codes(stacked: Array, bits: int, axis: int) -> Array:
    if bits in (5, 6):
        low, high = np.split(_in_runs(stacked, stacked_length(1, bits), axis), [-1], axis + 1)
        runs = unstack_codes(low, 4, axis + 1) | unstack_codes(high, bits - 4, axis + 1) << 4
        return _joined(runs, axis)
    parts = [stacked >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return _joined(np.stack(parts, axis + 1), axis)


def _in_runs(x: Array, run: int, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] // run, run, *x.shape[axis + 1 :])


def _joined(x: Array, axis: int) -> Array:
    """That axis with the next."""
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def levels(bits: int) -> int:
    """The greatest magnitude of a layer's rounded inputs, and of weights that have no groups."""
    return 63 if bits == 7 else 127


def zero_steps(bits: int) -> int:
    """A zero point has a whole byte, so with fewer bits it counts in fractions."""
    return 1 << (8 - bits)


def block_sizes(depth: int) -> Array:
    """For each column, the size of its block: 64, and then ever smaller powers of two."""
    tail = [1 << bit for bit in reversed(range(6)) if depth >> bit & 1]
    sizes = np.array([HADAMARD] * (depth // HADAMARD) + tail, int)
    return sizes.repeat(sizes)


def hadamard(rows: Array) -> Array:
    """Multiply by the blocks of 1 and -1, as butterflies between ever more distant columns."""
    columns = np.array(rows.T, order="C")  # so that each butterfly works on long runs
    for distance in (1 << bit for bit in range(6)):
        pairs = len(columns) // (2 * distance)
        paired = columns[: pairs * 2 * distance].reshape(pairs, 2, distance, len(rows))
        low, high = paired.swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    return columns.T
