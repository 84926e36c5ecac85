"""Attention as a kernel: its costs, its blocks, and the routines for each type."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any

from lowgemm.cpu import host
from lowgemm.cpu.abi import Notes, Scratch
from lowgemm.cpu.attention import in_place
from lowgemm.cpu.attention.driver import KEYS, MASK, AttentionDriver, Buffers, LastSeen
from lowgemm.cpu.attention.quantized import QuantizeColumns, QuantizedAttention, QuantizeLines
from lowgemm.cpu.attention.softmax import Merge, Softmax
from lowgemm.cpu.attention.tiled import TiledAttention
from lowgemm.cpu.codegen import CACHE_LINE
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.schedule import UNLIMITED, Schedule, ceil_div, fit
from lowgemm.cpu.methods.tile import Tile
from lowgemm.cpu.operands.packing import Order, PackLines, PackPanels
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import F32, I8, U8, Format
from lowgemm.model.geometry import Layout, Slot
from lowgemm.model.problem import Problem

_MOST_KEYS = 256  # of a block; a band's scores then stay in L1
_BAND = 24
_SOFTMAX_CYCLES, _PACKING_CYCLES, _MATRIX_CYCLES = 5, 2, 400  # as counted, for each vector


class Attending(CpuKernel):
    method = "attention"
    sources = ("attention",)
    widens = False

    def __init__(self, isa: Isa, dot: Dot) -> None:
        """Weights come in lines, so its tile broadcasts them."""
        super().__init__(isa, replace(dot, by_lane=False, rows=6) if dot.by_lane else dot)

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        return dot.name in ("int8", "bfloat16", "float32") and (dot.own_tile or not dot.tiled_only)

    def layout_refusal(self, problem: Problem) -> str | None:
        return None

    def _in_place(self, problem: Problem) -> bool:
        return problem.m <= in_place.MOST_ROWS and self.dot.name == "float32"

    def cycles(self, problem: Problem) -> float:
        dot = self.dot
        m = max(problem.m, 1)
        keys = problem.k
        lanes = self.target.vector_bytes // 4
        widths = problem.source.keys.width, problem.n
        vectors = keys * sum(ceil_div(x, lanes) for x in widths)
        cycles = _MATRIX_CYCLES + _SOFTMAX_CYCLES * m * keys / lanes
        if self._in_place(problem):
            return cycles + vectors * (1 + m * dot.cycles)
        for depth, columns in ((widths[0], keys), (keys, widths[1])):
            cycles += dot.step_cycles(m, ceil_div(columns, dot.lanes)) * ceil_div(depth, dot.group)
        return cycles + _PACKING_CYCLES * vectors

    def schedule(self, problem: Problem) -> Schedule:
        dot, widths, l2 = self.dot, (problem.source.keys.width, problem.n), host.caches().l2
        band = in_place.MOST_ROWS if self._in_place(problem) else round_up(_BAND, dot.rows)
        keys = fit(_MOST_KEYS, l2 // 2 // (4 * sum(widths)), 64)
        rows = fit(problem.m, l2 // 2 // (4 * sum(widths)), band)
        start = round_up(ctypes.sizeof(Notes), CACHE_LINE)
        nbytes = Buffers.of(start, dot, (rows, band, keys, *widths)).nbytes
        return Schedule(
            driver=self._driver(problem),
            scratch=Scratch(for_method=start, nbytes=round_up(nbytes, CACHE_LINE)),
            mc=rows,
            nc=UNLIMITED,
            kc=keys,
            mr=band,  # so that bands, and with them all results, do not depend on the threads
            nr=UNLIMITED,
            band=band,
            tasks_per_thread=2,
        )

    def _driver(self, problem: Problem) -> AttentionDriver:
        target, dot, causal = self.target, self.dot, problem.source.keys.causal
        q, k, v = (_layout(problem, slot).format for slot in (Slot.A, KEYS, Slot.B))
        mask = _layout(problem, MASK) if len(problem.layouts) > MASK else None
        mask = mask and Layout(mask.format, mask.across, mask.across)  # rows go by their stride
        weights = dot.factor(U8 if dot.name == "int8" else F32)
        padding = dot.elements if dot.own_tile or dot.partner(weights) == U8 else dot.group
        common: dict[str, Any] = {
            "target": target,
            "dot": dot,
            "epilogue": None,
            "accumulate": False,
            "last_seen": LastSeen(target, mask, causal),
            "softmax": Softmax(target, weights, padding, mask, causal),
            "merge": Merge(target, dot.sums, problem.out.format),
        }
        if not dot.sums.is_float:
            return self._quantized(common, q, k, v)
        queries, keys, values = (Reader(x, x, weights) for x in (q, k, v))
        common["pack_queries"] = PackLines(target, dot, queries, Order.ALONG_LINES, False)
        if self._in_place(problem):
            return in_place.InPlaceAttention(
                **common,
                score_keys=in_place.ScoreKeys(target, keys),
                weigh_values=in_place.WeighValues(target, values),
            )
        return TiledAttention(**common, **self._tiles(queries, keys, values, weights))

    def _tiles(
        self, queries: Reader, keys: Reader, values: Reader, weights: Format
    ) -> dict[str, Any]:
        target, dot, has_offset = self.target, self.dot, bool(queries.offset)

        def tile(a: Format, b: Format, folds: bool) -> Tile:
            return Tile(target, dot, Reader.plain(a), Reader.plain(b), folds, prefetches=False)

        return {
            "pack_keys": PackPanels(target, dot, keys, Order.ALONG_LINES, summing=has_offset),
            "pack_values": PackPanels(target, dot, values, Order.ACROSS_LINES, summing=False),
            "score_tile": tile(queries.result, keys.result, folds=has_offset),
            "weigh_tile": tile(weights, values.result, folds=False),
            "query_offset": queries.offset,
        }

    def _quantized(
        self, common: dict[str, Any], q: Format, k: Format, v: Format
    ) -> AttentionDriver:
        target, dot = self.target, self.dot
        keys, weights = Reader(I8, I8, dot.factor(I8)), dot.factor(U8)
        queries = Reader(I8, I8, keys.result if dot.any_signs else dot.partner(keys.result))
        padding = dot.elements * dot.own_tile
        return QuantizedAttention(
            **common,
            **self._tiles(queries, keys, Reader(I8, I8, dot.partner(weights)), weights),
            pack_queries=None,
            quantize_queries=QuantizeLines(
                target, q, queries.result, queries.offset, is_centred=False, padding=padding
            ),
            key_means=QuantizeColumns(target, k, writes=False),
            quantize_keys=QuantizeLines(target, k, I8, offset=0, is_centred=True, padding=0),
            quantize_values=QuantizeColumns(target, v, writes=True),
        )


def _layout(problem: Problem, slot: int) -> Layout:
    layout = problem.layouts[slot]
    assert layout
    return layout
