"""The driver that multiplies nothing: it runs a formula at each place of a job.

Lanes run across the columns. Reductions are over the columns, or over *inner* axes, which a job
holds past its batch axes, or over both. Each takes one pass, and passes keep nothing in memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu.abi import INDEXED, INNER, BlockRef, JobRef, Stop
from lowgemm.cpu.codegen import Address, Function, Ref, Routine, Span, Value, shuffles
from lowgemm.cpu.epilogue import terms
from lowgemm.model.formats import I64, U64, Format
from lowgemm.model.formulas import ACCESSES, REDUCTIONS, Formula, Term
from lowgemm.model.geometry import Step
from lowgemm.model.ranges import Range

_MOST_UNROLLED_TERMS = 48


class Access(NamedTuple):
    """How the array in one slot is read or written."""

    format: Format
    across: Step
    is_inner: bool  # whether it moves along the inner axes


@dataclass(frozen=True)
class Loop(Routine):
    formula: Formula
    accesses: tuple[Access, ...]
    inner_axes: int
    reduces_columns: bool

    def emit(self, f: Function, job: JobRef, block: BlockRef, scratch: Address) -> None:
        walk, columns = _Walk(self, f, job), block.columns
        views = [job.views[slot] for slot in range(len(self.accesses))]
        downs = [view.down for view in views]
        with f.loop(0, block.items) as item:
            corners = [
                block.matrix[slot] + x.item * item + x.down * block.row + x.across * block.column
                for slot, x in enumerate(views)
            ]
            with f.loop(0, block.rows) as row:
                origins = [x + down * row for x, down in zip(corners, downs, strict=True)]
                walk.row(_Place(origins, None, False, {}), columns)


class _Place(NamedTuple):
    """Where in the nest of loops the code is, and the terms that are known there."""

    origins: list[Value]  # by slot
    span: Span | None
    is_inner: bool
    known: dict[int, Value]


class _Walk:
    def __init__(self, loop: Loop, f: Function, job: Ref) -> None:
        self.loop, self.f, self.job, self.formula = loop, f, job, loop.formula
        self.across = [job.views[slot].across for slot in range(len(loop.accesses))]
        # For each term: whether it varies with the column and along the inner axes, and the number
        # of passes that come before it.
        self.wide: list[bool] = []
        self.inner: list[bool] = []
        self.stage: list[int] = []
        for term in self.formula:
            own = loop.accesses[term.option] if term.name in ACCESSES else None
            reduces = term.name in REDUCTIONS
            wide = any(self.wide[i] for i in term.args) or bool(own and own.across)
            inner = any(self.inner[i] for i in term.args) or bool(own and own.is_inner)
            self.wide.append(wide and not (reduces and loop.reduces_columns))
            self.inner.append(inner and not reduces)
            self.stage.append(max((self.stage[i] for i in term.args), default=0) + reduces)
        self.lanes = f.target.vector_bytes // 4
        is_light = len(self.formula) <= _MOST_UNROLLED_TERMS and not any(
            wide
            and (
                term.format.bits > 32 or term.name in ("sin", "cos") or self._is_lane_by_lane(term)
            )
            for wide, term in zip(self.wide, self.formula, strict=True)
        )
        self.widths = [4 * self.lanes] * is_light + [self.lanes]

    def _indices(self, term: Term) -> tuple[int, ...]:
        return term.args[term.name == "store" :] if term.name in ACCESSES else ()

    def _is_lane_by_lane(self, term: Term) -> bool:
        return any(self.wide[i] for i in self._indices(term))

    def row(self, place: _Place, columns: Value) -> None:
        """Columns that are not reduced are the outer loop, so that sums stay in registers."""
        self.columns, outer = columns, [place]
        self._settle(place, 0)
        for here in outer if self.loop.reduces_columns else self._spans(place):
            for stage in range(max(self.stage)):
                self._settle(here, stage)
                self._reduce(here, stage + 1)
            self._settle(here, max(self.stage))
            stores = [i for i, term in enumerate(self.formula) if term.name == "store"]
            for wide, inner in sorted({(self.wide[i], self.inner[i]) for i in stores}):
                for inside in self._pass(here, wide, inner):
                    for i in stores:
                        if (self.wide[i], self.inner[i]) == (wide, inner):
                            self._value(inside, i)

    def _settle(self, place: _Place, stage: int) -> None:
        """Compute all that can be known here, so that no deeper loop does."""
        for i, term in enumerate(self.formula):
            can = self.stage[i] <= stage and not self.inner[i] and (place.span or not self.wide[i])
            if can and term.name != "store":
                self._value(place, i)

    def _spans(self, place: _Place) -> Iterator[_Place]:
        for span in self.f.spans(self.columns, self.widths, tail=self.lanes):
            yield place._replace(span=span, known=dict(place.known))

    def _pass(self, place: _Place, wide: bool, inner: bool) -> Iterator[_Place]:
        f, origins = self.f, place.origins
        with contextlib.ExitStack() as loops:
            for axis in range(INNER, INNER + self.loop.inner_axes * inner):
                index = loops.enter_context(f.loop(0, self.job.batch[axis]))
                origins = [x + self.job.views[i].batch[axis] * index for i, x in enumerate(origins)]
            inside = _Place(origins, place.span, inner, dict(place.known))
            yield from self._spans(inside) if wide and not place.span else [inside]

    def _reduce(self, place: _Place, stage: int) -> None:
        f, lanes = self.f, place.span.width if place.span else self.lanes
        due = {
            i: x
            for i, x in enumerate(self.formula)
            if x.name in REDUCTIONS and self.stage[i] == stage
        }
        accs = {i: f.variable(_neutral(f, term).splat(lanes)) for i, term in due.items()}
        for inside in self._pass(place, wide=True, inner=True):
            assert inside.span
            for i, term in due.items():
                x = self._value(inside, term.args[0]).splat(inside.span.width)
                combine = terms.PLAIN[REDUCTIONS[term.name]]
                x = inside.span.existing(x, _neutral(f, term))
                accs[i].set(combine(accs[i].get(), shuffles.reduce(x, combine, lanes)))
        for i, term in due.items():
            combine, total = terms.PLAIN[REDUCTIONS[term.name]], accs[i].get()
            place.known[i] = total if place.span else shuffles.reduce(total, combine)

    def _value(self, place: _Place, i: int) -> Value:
        if i not in place.known:
            term = self.formula[i]
            args = [self._value(place, j) for j in term.args]
            if term.name in ACCESSES:
                place.known[i] = self._access(place, term, args)
            else:
                place.known[i] = terms.compute(self.f, term, args)
        return place.known[i]

    def _access(self, place: _Place, term: Term, args: list[Value]) -> Value:
        f, slot, span = self.f, term.option, place.span
        access, address = self.loop.accesses[slot], place.origins[slot]
        step = access.format.itemsize if access.across == Step.UNIT else self.across[slot]
        lanes, count = (span.width, span.count) if span and access.across else (1, None)
        if span and access.across:
            address += span.start * step
        if term.name == "count":
            first: Value = address.to(I64)
            return first + f.constant(range(lanes)) * f.value(step) if lanes > 1 else first
        stored = [terms.to_memory(f, args[0], access.format)] if term.name == "store" else []
        indices = args[len(stored) :]
        if self._is_lane_by_lane(term):
            assert span
            return self._lane_by_lane(term, span, address, indices, stored)
        address += self._displacement(slot, indices)
        stride = self.across[slot] if access.across == Step.STRIDED else None
        if stored:
            f.store(address, stored[0].splat(lanes), count=count, stride=stride)
            return stored[0]
        return terms.from_memory(
            f, f.load(address, access.format, lanes, count=count, stride=stride)
        )

    def _displacement(self, slot: int, indices: Iterable[Value]) -> Value:
        """An index past its axis ends the job."""
        f, axes, total = self.f, self.job.views[slot].batch, self.f.constant(0)
        for number, index in enumerate(indices):
            with f.when(index.to(U64) >= axes[INDEXED + 2 * number].to(U64)):
                f.atomic("or", self.job.field("cancelled").address, Stop.BAD_INDEX)
                f.ret()
            total += index * axes[INDEXED + 2 * number + 1]
        return total

    def _lane_by_lane(
        self, term: Term, span: Span, address: Value, indices: Sequence[Value], stored: list[Value]
    ) -> Value:
        f, format, room = self.f, self.loop.accesses[term.option].format, span.width * I64.itemsize
        values = f.staging(room * (len(indices) + 1))
        for number, vector in [*enumerate(stored), *enumerate(indices, 1)]:
            f.store(values + number * room, vector.splat(span.width))
        with f.loop(0, span.width if span.count is None else span.count) as lane:
            own = [f.load(values + (i + 1) * room + lane * 8) for i in range(len(indices))]
            element = (
                address + lane * self.across[term.option] + self._displacement(term.option, own)
            )
            ends = element, values + lane * format.itemsize
            source, to = ends[::-1] if stored else ends
            f.store(to, f.load(source, format))
        return terms.from_memory(f, f.load(values, format, span.width))


def _neutral(f: Function, term: Term) -> Value:
    ends = (-float("inf"), float("inf")) if term.format.is_float else Range.of_format(term.format)
    value = {"sum": 0, "greatest": ends[0], "least": ends[1]}[term.name]
    return f.constant(value, terms.in_registers(term.format))
