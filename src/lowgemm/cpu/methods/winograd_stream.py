"""The stream method on Winograd's tile, for layers of 7 bits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from lowgemm.cpu.codegen import Value
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.methods import winograd
from lowgemm.cpu.methods.driver import Task
from lowgemm.cpu.methods.stream import StreamDriver, Streaming
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import I7, I8, I32, U8
from lowgemm.model.problem import Problem


@dataclass(frozen=True)
class PairedDriver(StreamDriver):
    shift_rows: winograd.ShiftRows
    column_terms: winograd.ColumnTerms

    def prepare_rows(self, task: Task, rows: Lines) -> None:
        task.f.run(self.shift_rows, lines=rows, band=rows.origin)

    def prepare_chunk(self, task: Task, b: Value, first: Value) -> None:
        for column, vectors in self.panels_of_chunk(task, first):
            task.f.run(
                self.column_terms,
                columns=vectors * self.dot.lanes,
                depth=task.k,
                panel=self.panel(task, b, column),
                terms=task.for_method + (column - first) * I32.itemsize,
            )

    def starts(self, task: Task, patch: Patch, place_in_chunk: Value) -> Value:
        terms: Value = task.for_method + place_in_chunk * I32.itemsize
        return terms


class PairedStreaming(Streaming):
    method = "paired"
    sources = ("quantizing",)

    def __init__(self, isa: Isa, dot: Dot) -> None:
        super().__init__(isa, replace(dot, rows=winograd.ROWS))

    @staticmethod
    def suits(each: Isa, dot: Dot) -> bool:
        return winograd.Winograd.suits(each, dot) and Streaming.suits(each, dot)

    def layout_refusal(self, problem: Problem) -> str | None:
        if problem.stored != I7:
            return "needs a layer of 7 bits"
        return super().layout_refusal(problem)

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        return Reader(problem.a.format, I8, I8), Reader.plain(I8)

    def speed(self, problem: Problem) -> float:
        """The columns' terms cost a triple of rows, and rows come in triples."""
        return winograd.speed() * max(problem.m, 1) / (problem.m + 2 * winograd.TRIPLE)

    def line_bytes(self, problem: Problem) -> int:
        return winograd.line_stride(problem.k)

    def own_bytes(self, problem: Problem, rows: int) -> int:
        return winograd.TERMS_BYTES

    def driver(self, problem: Problem) -> StreamDriver:
        target = self.target
        dot = self.dot
        stride = self.line_bytes(problem)
        codes = Reader.plain(I8)
        tile = winograd.PairedTile(target, dot, Reader.plain(U8), codes, False, True, stride)
        fields: dict[str, Any] = vars(super().driver(problem)) | {
            "tile": tile,
            "strip_unit": winograd.TRIPLE,
        }
        return PairedDriver(
            **fields,
            shift_rows=winograd.ShiftRows(target, dot, codes, stride),
            column_terms=winograd.ColumnTerms(target, dot),
        )
