"""What becomes of each sum: a list of small operations, which any product may have.

An operation takes the value so far, x, and elements of some of the call's arrays, and gives the
next value. Each backend has one definition of each.

    add, multiply   x + or x * the product of the operands, taken in the format of x
    convert         x in the format that the option names
    clamp           x, between the two operands
    round_even      the nearest integer between the two operands, ties to even. The option may
                    promise that x is a scaled-down sum, on its way to "bytes" or "clamped bytes"
    round_away      the nearest integer, ties away from zero, in the option's format
    saturate        the nearest int32, ties to even
    fixed_point     x scaled by a `Multiplier`, rounded as the option says, and clamped
    activation      the function that the option names
    formula         the last term of the option: see `formulas.py`
    restore         the real sum of quantized rows: see `Weights`
    distance        2 * x less the two operands, which for squared norms is minus the l2 distance
    negate          -x
    jaccard         from a count of differing bits and two counts of ones, the shared ones over all
    candidate       x and its index as one int64, which is greater if it is better
    check           stops the job unless x plus the operands fits: see `estimates.py`
    top             offers x to a heap of the greatest: see `cpu/epilogue/top.py`
    store           writes x to `out`
"""

from __future__ import annotations

from typing import Any, NamedTuple

from lowgemm.model.geometry import Slot


class Operation(NamedTuple):
    name: str
    operands: tuple[Any, ...] = ()  # slots; a stage may also name its parameters
    option: Any = None


ADD_BIAS = Operation("add", (Slot.BIAS,))
ADD_OUT = Operation("add", (Slot.OUT,))
STORE = Operation("store")


class Window(NamedTuple):
    """What blocking a convolution depends on, beside M, N and K. Pairs are for down and across."""

    size: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    channels: int = 0
    padded_width: int = 1  # of the image, rounded up to a power of two

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple((x - 1) * d + 1 for x, d in zip(self.size, self.dilation, strict=True))

    @property
    def runs(self) -> int:
        """How many contiguous parts it has, in an image that is."""
        return self.size[0] * (1 if self.dilation[1] == 1 else self.size[1])

    @property
    def run(self) -> int:
        """The elements of each."""
        return self.size[0] * self.size[1] * self.channels // self.runs

    @property
    def least_windows_across(self) -> int:
        return max((self.padded_width // 2 - self.reach[1]) // self.stride[1] + 1, 1)


class Keys(NamedTuple):
    """What blocking an attention depends on, beside its queries (M), values (N) and keys (K)."""

    width: int = 0  # of a query, rounded up
    causal: bool = False


class Source(NamedTuple):
    """Where the rows of A come from.

    They lie in "strided" memory, or come from "quantizing" the floats in it, or are the "windows"
    of an image. In a "depthwise" convolution, each column has windows of its own. In
    "attention", they are the weights that each query gives to the keys.
    """

    name: str = "strided"
    # Quantizing reads a float32 array: the `Weights`' balance and mean, each padded with zeros to
    # whole blocks of the rotation, and then their `safe_row_scale`.
    rotated: bool = False  # whether it first centres and rotates a row
    levels: int = 127  # the greatest magnitude that it rounds to
    group: int = 0  # if not 0, each that many of a row have a scale of their own
    window: Window = Window()
    keys: Keys = Keys()


STRIDED = Source()
