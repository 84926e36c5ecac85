"""The three kinds of step, and a graph of them. Steps run in order, and are never changed."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from lowgemm.graph import expressions
from lowgemm.graph.expressions import Expr
from lowgemm.graph.views import Buffer, Sizes, View
from lowgemm.model.epilogue import STRIDED, Source
from lowgemm.model.formats import Format
from lowgemm.model.formulas import ACCESSES
from lowgemm.model.ranges import Range
from lowgemm.model.symbolic import Size, symbol
from lowgemm.model.windows import Convolution

BLOCK_START, BLOCK_ROWS = symbol("block start"), symbol("block rows")  # within a chain

Change = Callable[[View], View]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(abc.ABC):
    names: tuple[str, ...] = ()  # of the operators that it stands for
    chain: int = 0  # if not 0, steps with this number may take a block of rows through them all

    @property
    @abc.abstractmethod
    def reads(self) -> list[View]: ...

    @property
    @abc.abstractmethod
    def writes(self) -> list[View]: ...

    @abc.abstractmethod
    def changed(self, change: Change) -> Self:
        """With what that makes of each view."""


@dataclass(frozen=True, eq=False)
class Map(Step):
    """Evaluates some stores at each place of `shape`, which all their views start with."""

    shape: Sizes
    stores: tuple[Expr, ...]
    reduced: tuple[int, ...] = ()  # the axes of any reductions

    @classmethod
    def of(cls, shape: Sizes, *stores: Expr, reduced: Iterable[int] = ()) -> Map:
        """It broadcasts the views."""

        def broadcast(x: Expr) -> Expr:
            if x.name not in ACCESSES:
                return x
            return replace(x, option=x.option.broadcast(shape, len(x.indices)))

        return cls(shape, expressions.rewrite(stores, broadcast), tuple(reduced))

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return expressions.nodes(self.stores)

    @functools.cached_property
    def reads(self) -> list[View]:
        return list(dict.fromkeys(x.option for x in self.nodes if x.name in ("read", "count")))

    @property
    def writes(self) -> list[View]:
        return [x.option for x in self.stores]

    @property
    def only_store(self) -> Expr | None:
        """If it has just one, and that is not indexed."""
        return self.stores[0] if len(self.stores) == 1 and not self.stores[0].indices else None

    @property
    def copied(self) -> View | None:
        """What it reads, if it does nothing but copy that."""
        if not self.only_store or len(self.nodes) != 2 or self.nodes[0].name != "read":
            return None
        return self.reads[0] if self.reads[0].format == self.writes[0].format else None

    def changed(self, change: Change) -> Map:
        return replace(self, stores=expressions.with_views(self.stores, change))

    def split(self, axis: int, sizes: Sizes) -> Map:
        new = range(axis, axis + len(sizes))
        reduced = [
            j
            for i in self.reduced
            for j in (new if i == axis else [i + (i > axis) * (len(new) - 1)])
        ]
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])
        return replace(
            self.changed(lambda x: x.split(axis, sizes)), shape=shape, reduced=tuple(reduced)
        )


class Packing(NamedTuple):
    """Of a B that was packed ahead of time. Its view gives only its place and its shape."""

    stored: Format
    group: int = 0
    part_stride: int = 0


class Quantizing(NamedTuple):
    """What a linear layer has beside its packed weights."""

    inputs: int  # equal for layers that condition and round their rows alike
    inputs_now: Size  # the same, of the layer that a call gives
    for_source: View
    restoring: tuple[View, ...]  # the operands of "restore"


@dataclass(frozen=True, eq=False)
class Product(Step):
    """`out = finish(a @ b)`, where `finish` has views of the shape of `out`.

    In a convolution, `a` is the image, and `b` has a filter in each column.
    """

    a: View  # with the leading axes of `out`
    b: View  # likewise, or a matrix
    out: View
    finish: Expr
    source: Source = STRIDED
    packing: Packing | None = None
    quantizing: Quantizing | None = None
    windows: Convolution | None = None
    a_zero: View | None = None
    ranges: tuple[Range, Range] | None = None  # of integers; their sums are promised to fit int32
    fuses: bool = True  # whether passes may join it with its neighbours
    series: int = 0  # if not 0, products with this number have one A, and quantize it once

    @functools.cached_property
    def operands(self) -> list[View]:
        """Of `finish`."""
        return expressions.views_in([self.finish])

    @property
    def reads(self) -> list[View]:
        return [self.a, self.b, *self.operands, *filter(None, [self.a_zero])]

    @property
    def writes(self) -> list[View]:
        return [self.out]

    def changed(self, change: Change) -> Product:
        [finish] = expressions.with_views([self.finish], change)
        a, b, out, a_zero = (x and change(x) for x in (self.a, self.b, self.out, self.a_zero))
        return replace(self, a=a, b=b, out=out, a_zero=a_zero, finish=finish)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Attention(Step):
    """All views but `scale` have the same leading axes, and all but `mask` contiguous rows."""

    q: View
    k: View
    v: View
    out: View
    scale: View  # one float32
    mask: View | None = None
    causal: bool = False
    int8_from: int | None = None  # as in `Graph`

    @property
    def reads(self) -> list[View]:
        return [self.q, self.k, self.v, self.scale, *filter(None, [self.mask])]

    @property
    def writes(self) -> list[View]:
        return [self.out]

    def changed(self, change: Change) -> Attention:
        q, k, v, out = map(change, (self.q, self.k, self.v, self.out))
        return replace(self, q=q, k=k, v=v, out=out, mask=self.mask and change(self.mask))

    def split(self, axis: int, sizes: Sizes) -> Attention:
        return self.changed(lambda x: x.split(axis, sizes))


@dataclass
class Graph:
    inputs: int
    steps: list[Step] = field(default_factory=list)
    results: list[View] = field(default_factory=list)  # each the whole of a buffer
    checks: list[tuple[Size, Size]] = field(default_factory=list)  # it runs only if each is equal
    zeroed: set[Buffer] = field(default_factory=set)  # the results that are to start as zeros
    int8_from: int | None = None  # the number of queries and keys from which attention is in int8
    cuts: View | None = None  # an input with the int64 rows where chains' blocks start, and end

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def compute(self, out: View, value: Expr) -> View:
        self.add(Map.of(out.shape, expressions.store(out, value)))
        return out

    def contiguous(self, x: View, axis: int = -1) -> View:
        """It or a copy, in which that axis is."""
        if x.is_contiguous(axis):
            return x
        others = [i for i in range(x.ndim) if i != axis % x.ndim]
        copy = View.new(x.format, x.permute(*others, axis).shape)
        order = list(range(x.ndim - 1))
        order.insert(axis % x.ndim, x.ndim - 1)
        return self.compute(copy.permute(*order), expressions.read(x))
