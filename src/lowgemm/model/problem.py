"""A multiplication with the data taken out: all that choosing and generating a kernel needs."""

from __future__ import annotations

import bisect
import enum
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from lowgemm.model.numbers import Range

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

MAX_DIMENSIONS = 32
BFLOAT16: DType = np.dtype(np.uint16)  # NumPy has no such type, so its bits travel as this

# Built-in kernels are chosen and blocked for sizes rounded up to these, so that one decision serves
# a whole class of shapes. They lie closest where the best method changes. The last class is open,
# except for K, whose classes go on doubling: it decides how wide the sums must be.
SIZE_CLASSES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 96, *(128 << n for n in range(8)))


def size_class(size: int) -> int:
    return min(bisect.bisect_left(SIZE_CLASSES, size), len(SIZE_CLASSES) - 1)


def rounded_depth(k: int) -> int:
    return SIZE_CLASSES[size_class(k)] if k <= SIZE_CLASSES[-1] else 1 << (k - 1).bit_length()


class Step(enum.IntEnum):
    """How an array's address moves along one axis."""

    NONE = 0  # a parameter with one value for the whole axis
    UNIT = 1
    STRIDED = 2
    SHORTER = 3  # in an operand that is strided both ways, the axis with the shorter stride


class Layout(NamedTuple):
    """The type and storage order of one array's last two axes."""

    dtype: DType
    down: Step  # from one row to the next
    across: Step  # from one column to the next

    def transposed(self) -> Layout:
        return Layout(self.dtype, self.across, self.down)


class StageKind(NamedTuple):
    """The part of an output stage that shapes its code."""

    name: str
    dtype: DType | None  # None for that of the product
    variant: str | None  # such as its rounding or activation
    parameters: tuple[str, ...]


class Check(NamedTuple):
    """Makes a problem an overflow check. See `estimates.py`."""

    fits: DType
    sum_type: DType  # of the estimates; a float stands for a product of magnitudes
    shifts: tuple[int, int] = (0, 0)  # the low bits that a and b lose
    bits: int = 0  # in which a doubtful element is summed again; 0 to give up at the first
    stores: bool = False  # whether the result is stored too


class PackedOperand:
    """A right operand in a kernel's own layout.

    `_panels` has its shape, type and batch strides, and points at its storage. Its last stride is
    zero, unless it holds the plain values.
    """

    __slots__ = ("_panels",)
    _panels: Array


@dataclass(frozen=True)
class Problem:
    """`batch` products of an `m` x `k` matrix and a `k` x `n` matrix."""

    m: int
    n: int
    k: int
    batch: int
    a: Layout
    b: Layout
    out: Layout
    factors: tuple[DType, DType]  # the narrowest types known to hold the values of a and of b
    a_zero: Layout | None = None
    b_zero: Layout | None = None
    bias: Layout | None = None
    stage: StageKind | None = None
    stage_parameters: tuple[Layout, ...] = ()
    packed: bool = False
    accumulate: bool = False
    spans: tuple[Range | None, Range | None] = (None, None)  # of a and b, where under 8 bits
    symmetric: bool = False  # whether b is a transposed, and nothing else tells them apart
    device: str = "cpu"
    check: Check | None = None

    @property
    def sum_type(self) -> DType:
        """The type in which zero points and bias are applied. Narrower results truncate it."""
        if self.check:
            return self.check.sum_type
        if self.a.dtype.kind == "f":
            return np.dtype(np.float32)
        wide = self.stage is None and self.out.dtype.itemsize == 8
        return np.dtype(np.int64 if wide else np.int32)

    @property
    def stores(self) -> bool:
        """Whether there is a matrix of results, which a search does not have."""
        if self.check:
            return self.check.stores
        return self.stage is None or self.stage.name != "top"

    def rounded(self) -> Problem:
        """The problem that stands for this one's size class."""
        m, n, batch = (SIZE_CLASSES[size_class(x)] for x in (self.m, self.n, self.batch))
        return replace(self, m=m, n=n, k=rounded_depth(self.k), batch=batch)

    def transposed(self) -> Problem:
        """The same product as `b.T @ a.T`, written to `out.T`."""
        return replace(
            self,
            m=self.n,
            n=self.m,
            a=self.b.transposed(),
            b=self.a.transposed(),
            out=self.out.transposed(),
            factors=self.factors[::-1],
            spans=self.spans[::-1],
            check=self.check and self.check._replace(shifts=self.check.shifts[::-1]),
            a_zero=self.b_zero and self.b_zero.transposed(),
            b_zero=self.a_zero and self.a_zero.transposed(),
            bias=self.bias and self.bias.transposed(),
            stage_parameters=tuple(layout.transposed() for layout in self.stage_parameters),
        )

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch != 1 else ""
        b_order = "packed" if self.packed else _order(self.b)
        return (
            f"{batch}{self.m}x{self.k} {self.a.dtype} ({_order(self.a)}) @ "
            f"{self.k}x{self.n} {self.b.dtype} ({b_order}) -> {self.out.dtype}"
        )


def _order(layout: Layout) -> str:
    if layout.across == Step.UNIT:
        return "row-major"
    return "column-major" if layout.down == Step.UNIT else "strided"
