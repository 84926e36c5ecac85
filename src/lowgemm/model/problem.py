"""A multiplication with the data taken out: all that choosing and generating a kernel needs."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, replace
from typing import Any

from lowgemm.model.arguments import as_format
from lowgemm.model.call import Call
from lowgemm.model.epilogue import ADD_OUT, STORE, STRIDED, Operation, Source
from lowgemm.model.formats import I7, I8, I32, Format
from lowgemm.model.geometry import Geometry, Layout, Shape, Shaped, Slot, Step
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.ranges import SEVEN_BITS, Range, Ranges, factor_format
from lowgemm.model.windows import Windows

# Built-in kernels are chosen and blocked for sizes rounded up to these, so that one decision serves
# a whole class of shapes. They lie closest where the best method changes. The last class is open,
# except for K, whose classes go on doubling: it decides how wide the sums must be.
SIZE_CLASSES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 96, *(128 << n for n in range(8)))

# A transposed problem finds each operand, and its zero point, in the other's slot.
TRANSPOSED_SLOTS = ((Slot.A, Slot.B), (Slot.A_ZERO, Slot.B_ZERO))


def size_class(size: int) -> int:
    return min(bisect.bisect_left(SIZE_CLASSES, size), len(SIZE_CLASSES) - 1)


def rounded_depth(k: int) -> int:
    return SIZE_CLASSES[size_class(k)] if k <= SIZE_CLASSES[-1] else 1 << (k - 1).bit_length()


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
    factors: tuple[Format, Format]  # the narrowest formats known to hold the values of a and of b
    sums: Format  # in which zero points and bias are applied; narrower results truncate it
    a_zero: Layout | None = None
    b_zero: Layout | None = None
    bias: Layout | None = None
    parameters: tuple[Layout, ...] = ()  # of the output stage
    epilogue: tuple[Operation, ...] = (STORE,)
    source: Source = STRIDED
    packed: bool = False
    stored: Format | None = None  # in which a packed b holds its values; by default, its factor's
    spans: tuple[Range | None, Range | None] = (None, None)  # of a and b, where under 8 bits
    symmetric: bool = False  # whether b is a transposed, and nothing else tells them apart
    shifts: tuple[int, int] = (0, 0)  # the low bits that a and b lose, in an estimate
    magnitudes: bool = False  # whether they lose their signs, in an estimate
    device: str = "cpu"

    @classmethod
    def from_shapes(
        cls, a: Shape, b: Shape, a_type: Any = "int8", b_type: Any = None, **options: Any
    ) -> Problem:
        """That of `matmul(a, b, **options)`, for row-major operands with any values."""
        left = Shaped(a, as_format("a_type", a_type))
        call = Call(left, Shaped(b, as_format("b_type", b_type or a_type)), **options)
        return cls.of(call, Geometry.of(call.by_slot()))

    @classmethod
    def of(cls, call: Call, geometry: Geometry, mirrored: bool = False) -> Problem:
        """`mirrored` says that b is a's transpose, with the same zero point."""
        a, b, out, a_zero, b_zero, bias, *rest = map(geometry.layout, range(len(geometry.slots)))
        assert a and b and out  # noqa: PT018
        problem = cls(
            m=geometry.m,
            n=geometry.n,
            k=geometry.k,
            batch=math.prod(geometry.batch),
            a=a,
            b=b,
            out=out,
            factors=(a.format if call.source == STRIDED else I8, b.format),
            sums=call.sums,
            a_zero=a_zero,
            b_zero=b_zero,
            bias=bias,
            parameters=tuple(filter(None, rest)),
            epilogue=call.epilogue(),
            source=call.a.source if isinstance(call.a, Windows) else call.source,
            packed=isinstance(call.b, PackedMatrix),
            stored=getattr(call.b, "stored", None),
        )
        if problem.stored == I7 and call.source != STRIDED:
            problem = replace(problem, spans=(SEVEN_BITS, SEVEN_BITS))
        if not problem.stores:  # then no way round is worse for it
            return replace(problem, out=Layout(out.format, Step.UNIT, Step.UNIT))
        uniform = not any(x and (x.down or x.across) for x in (bias, *rest))
        return replace(problem, symmetric=mirrored and uniform and not problem.reads_out)

    def with_ranges(self, ranges: Ranges) -> Problem:
        """With what the values of integer operands allow."""
        stage_fits = not self.is_plain and rounded_depth(self.k) <= ranges.safe_depth(I32)
        sums = I32 if stage_fits else self.sums
        kept = (self.out.format if self.is_plain else sums).itemsize
        a = factor_format(self.a.format, ranges.a, kept, prefer_unsigned=True)
        b = factor_format(self.b.format, ranges.b, 8 if self.packed else kept)
        a_span, b_span = (x if SEVEN_BITS.holds(x) else None for x in ranges[:2])
        return replace(self, sums=sums, factors=(a, b), spans=(a_span, b_span))

    @property
    def layouts(self) -> tuple[Layout | None, ...]:
        """By `Slot`."""
        return self.a, self.b, self.out, self.a_zero, self.b_zero, self.bias, *self.parameters

    @property
    def stores(self) -> bool:
        """Whether there is a matrix of results, which a search and a check do not have."""
        return self.epilogue[-1] == STORE

    @property
    def is_plain(self) -> bool:
        """Whether the results are the sums, with no output stage."""
        return self.stores and not self.parameters

    @property
    def accumulate(self) -> bool:
        return ADD_OUT in self.epilogue

    @property
    def reads_out(self) -> bool:
        return any(Slot.OUT in operation.operands for operation in self.epilogue)

    @property
    def products(self) -> int:
        return math.prod(max(size, 1) for size in (self.m, self.n, self.k, self.batch))

    def rounded(self) -> Problem:
        """The problem that stands for this one's size class."""
        m, n, batch = (SIZE_CLASSES[size_class(x)] for x in (self.m, self.n, self.batch))
        sizes = (m, n, k := rounded_depth(self.k), batch)
        same = sizes == (self.m, self.n, self.k, self.batch)
        return self if same else replace(self, m=m, n=n, k=k, batch=batch)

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
            shifts=self.shifts[::-1],
            a_zero=self.b_zero and self.b_zero.transposed(),
            b_zero=self.a_zero and self.a_zero.transposed(),
            bias=self.bias and self.bias.transposed(),
            parameters=tuple(layout.transposed() for layout in self.parameters),
        )

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch != 1 else ""
        a_order = _order(self.a) + ("" if self.source == STRIDED else f", {self.source.name}")
        return (
            f"{batch}{self.m}x{self.k} {self.a.format} ({a_order}) @ {self.k}x{self.n} "
            f"{self.b.format.name} ({'packed' if self.packed else _order(self.b)}) "
            f"-> {self.out.format}"
        )


def _order(layout: Layout) -> str:
    if layout.across == Step.UNIT:
        return "row-major"
    return "column-major" if layout.down == Step.UNIT else "strided"
