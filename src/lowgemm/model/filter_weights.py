"""A convolution layer's quantized filters, in the form that is stored. It depends on no CPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowgemm.model import weights
from lowgemm.model.formats import I8, I16, Array, Format
from lowgemm.model.geometry import Shape
from lowgemm.model.ranges import Range
from lowgemm.model.small_sums import MOST_ALIKE, alike_sums
from lowgemm.model.weights import NUMBERED_ACTIVATIONS
from lowgemm.model.windows import Pair, check_groups, checked_padding, pair

FORMAT_VERSION = 1
MAX_TAPS = 1 << 16  # of a filter, with its channels: 255 * 127 times this fits int32
WIDE = 12  # the bits of a sensitive layer


class FilterForm(NamedTuple):
    """All about a layer but its values."""

    shape: Shape  # filters, KH, KW, C / groups
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair] | str
    groups: int
    bits: int
    activation: str | None

    @classmethod
    def checked(
        cls, shape: Shape, stride: Any, dilation: Any, padding: Any, groups: Any, *rest: Any
    ) -> FilterForm:
        groups = check_groups(shape, groups)
        if math.prod(shape[1:]) > MAX_TAPS or not all(shape):
            raise ValueError(f"a layer needs filters of 1 to {MAX_TAPS} weights each, got {shape}")
        return cls(
            shape,
            pair("stride", stride),
            pair("dilation", dilation),
            checked_padding(padding),
            groups,
            *rest,
        )

    def numbers(self) -> list[int]:
        sides = [-1] * 4 if isinstance(self.padding, str) else [*self.padding[0], *self.padding[1]]
        rest = self.groups, self.bits, NUMBERED_ACTIVATIONS.index(self.activation)
        return [FORMAT_VERSION, *self.shape, *self.stride, *self.dilation, *sides, *rest]

    @classmethod
    def from_numbers(cls, numbers: list[int]) -> FilterForm:
        if numbers[0] != FORMAT_VERSION:
            raise ValueError(
                f"the layer is stored in format {numbers[0]}, "
                f"but this lowgemm reads version {FORMAT_VERSION}"
            )
        groups, bits, activation = numbers[-3:] if len(numbers) == 16 else (0, 0, 0)
        if bits not in (7, 8, WIDE) or activation not in range(len(NUMBERED_ACTIVATIONS)):
            raise ValueError(f"the layer's format is damaged: {numbers}")
        padding = "same" if numbers[9:13] == [-1] * 4 else (numbers[9:11], numbers[11:13])
        steps = numbers[5:7], numbers[7:9], padding, groups
        return cls.checked(tuple(numbers[1:5]), *steps, bits, NUMBERED_ACTIVATIONS[activation])

    @property
    def format(self) -> Format:
        return I16 if self.bits == WIDE else I8

    @property
    def levels(self) -> int:
        """The greatest magnitude of a code. An input has twice as many steps, and one more."""
        safe = math.isqrt(2**30 // math.prod(self.shape[1:])) - 1  # so that sums fit int32
        return min(2 ** (WIDE - 1) - 1, safe) if self.bits == WIDE else weights.levels(self.bits)


@dataclass(frozen=True, eq=False)
class FilterWeights:
    """The filters are `codes * scale`. At 8 bits, the codes have small pairs at the least."""

    form: FilterForm
    codes: Array
    scale: Array  # (filters,)
    bias: Array

    def state(self) -> dict[str, Array]:
        arrays = {"codes": self.codes, "scale": self.scale, "bias": self.bias}
        return {"format": np.array(self.form.numbers(), np.int64), **arrays}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> FilterWeights:
        form = FilterForm.from_numbers(weights.stored_header(state))
        codes = weights.stored_array(state, "codes", form.shape, form.format.name)
        pairs = alike_sums(codes.reshape(len(codes), -1), 1).max() * (form.bits == 8)
        if Range.of_values(codes).magnitude > form.levels or pairs > MOST_ALIKE:
            raise ValueError("the layer's codes are damaged: some are too large")
        return cls(
            form,
            codes,
            *(weights.stored_array(state, x, form.shape[:1], "float32") for x in ("scale", "bias")),
        )

    def dequantize(self) -> Array:
        return np.asarray(self.codes * self.scale[:, None, None, None], np.float32)
