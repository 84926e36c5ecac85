"""A linear layer's quantized weights, in the form that is stored. It depends on no CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowgemm.model.problem import Array
from lowgemm.model.stages import ACTIVATIONS

FORMAT_VERSION = 1
HADAMARD = 64  # the size of a block of the rotation
GROUP_UNIT = 8  # groups are multiples of this, so that nibbles pair up on every instruction set
LEAST_ROW_RANGE = 2.0**-119  # keeps a row's scale a normal float32
MAX_FEATURES = 2**17 - HADAMARD  # 127 * 128 times this fits int32

_ACTIVATIONS = (None, *ACTIVATIONS)  # by their number in the format


@dataclass(frozen=True, eq=False)
class Weights:
    """For a row x, let q be (x * balance) @ H, where H is the identity unless `rotated`.

    The layer gives `activation(q @ W.T + x @ mean + bias)`. Without groups, W is `codes * scale`.
    With them, it is `(codes - group_zero / zero_steps) * group_scale * scale`, and `codes` has
    unsigned values, one in each byte here. H is not normalised: its entries are 1 and -1.
    """

    codes: Array  # (out, in)
    scale: Array  # (out,)
    bias: Array  # (out,)
    balance: Array  # (in,)
    mean: Array  # (in,)
    rotated: bool
    activation: str | None
    bits: int = 8
    group: int = 0
    group_scale: Array | None = None  # (out, groups), float16 or float32
    group_zero: Array | None = None  # (out, groups), uint8

    def state(self) -> dict[str, Array]:
        header = (
            self.codes.shape[1],
            self.bits,
            self.group,
            self.rotated,
            _ACTIVATIONS.index(self.activation),
        )
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        if self.bits == 4:  # even columns in the low nibbles
            even = np.pad(self.codes, ((0, 0), (0, self.codes.shape[1] % 2)))
            arrays["codes"] = even[:, ::2] | even[:, 1::2] << 4
        return {"format": np.array([FORMAT_VERSION, *header], np.int64), **arrays}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Weights:
        """Kernels trust these shapes, so all are checked."""
        header = np.asarray(state.get("format", [None])).tolist()
        if header[:1] != [FORMAT_VERSION] or len(header) != 6:
            raise ValueError(
                f"the layer is stored in format {header}, "
                f"but this lowgemm reads version {FORMAT_VERSION}"
            )
        _, depth, bits, group, rotated, activation = header
        fits = (
            0 <= depth <= MAX_FEATURES
            and 0 <= group <= depth + GROUP_UNIT
            and not group % GROUP_UNIT
        )
        if not (
            fits and bits in ((4, 8) if group else (8,)) and 0 <= activation < len(_ACTIVATIONS)
        ):
            raise ValueError(f"the layer's format is damaged: {header}")

        def array(name: str, shape: tuple[int, ...], *types: str) -> Array:
            found = np.asarray(state.get(name))
            if found.shape != shape or found.dtype.name not in types:
                raise ValueError(
                    f"the layer's {name} must be {types[0]} of shape {shape}, "
                    f"got {found.dtype} of {found.shape}"
                )
            return found.astype(found.dtype.name)

        rows, groups = np.size(state.get("scale", ())), {}
        codes = array("codes", (rows, -(-depth * bits // 8)), "uint8" if group else "int8")
        if bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(rows, 2 * codes.shape[1])[
                :, :depth
            ]
        if group:
            shape = (rows, -(-depth // group))
            groups["group_scale"] = array("group_scale", shape, "float16", "float32")
            groups["group_zero"] = array("group_zero", shape, "uint8")
        scale, bias = (array(name, (rows,), "float32") for name in ("scale", "bias"))
        balance, mean = (array(name, (depth,), "float32") for name in ("balance", "mean"))
        return cls(
            codes,
            scale,
            bias,
            balance,
            mean,
            bool(rotated),
            _ACTIVATIONS[activation],
            bits,
            group,
            **groups,
        )

    def steps(self) -> Array:
        """W without `scale`, in float32."""
        if self.group_scale is None or self.group_zero is None:
            return self.codes.astype(np.float32)
        of_column = np.arange(self.codes.shape[1]) // self.group
        zero = self.group_zero[:, of_column] / np.float32(zero_steps(self.bits))
        return np.asarray((self.codes - zero) * self.group_scale[:, of_column], np.float32)

    def dequantize(self) -> Array:
        """The float32 matrix that these weights stand for."""
        plain = self.steps() * self.scale[:, None]
        return np.asarray((hadamard(plain) if self.rotated else plain) * self.balance + self.mean)


def zero_steps(bits: int) -> int:
    """A zero point has a whole byte, so at 4 bits it counts in sixteenths."""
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
        low, high = (
            columns[: pairs * 2 * distance].reshape(pairs, 2, distance, len(rows)).swapaxes(0, 1)
        )
        low[...], high[...] = low + high, low - high
    return columns.T
