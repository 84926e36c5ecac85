"""The launches that run a layer."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from lowgemm.cpu import catalog, host, launch
from lowgemm.cpu.codegen.values import F16, F32, I8, I32, U8, DType
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.kernels.abi import Slot
from lowgemm.cpu.kernels.driver import Schedule, fit, padded_stride, place_in_scratch, round_up
from lowgemm.cpu.kernels.packing import Order, PackPanels
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.kernels.tile import Tile
from lowgemm.cpu.linear.driver import Finish, LinearDriver
from lowgemm.cpu.linear.grouped import LONG_GROUP, GroupedLayout, GroupedTile, SumGroups
from lowgemm.cpu.linear.memory import Memory, row_wise_dot
from lowgemm.cpu.linear.rows import SCRATCH_ROWS, TERMS_BYTES, QuantizeRows
from lowgemm.cpu.runtime import entry, pool
from lowgemm.cpu.runtime.describe import Key
from lowgemm.model.problem import BFLOAT16, SIZE_CLASSES, Array, Layout, Problem, Step, size_class
from lowgemm.model.weights import GROUP_UNIT, HADAMARD

_MAX_BAND = 384  # rows; more would not make the weights' trip from memory any less noticeable


class Team(NamedTuple):
    """Whose threads run a call. The default is lowgemm's own, up to its limit."""

    threads: int = pool.MAX_THREADS
    start: int = 0  # the address of an OpenMP runtime's `GOMP_parallel`


class Style(NamedTuple):
    """All that layers must have in common to share launches."""

    grouped: GroupedLayout | None
    group_class: int  # bounds how far the last group reaches past K
    long_groups: bool
    rotated: bool
    biased: bool
    activation: str | None


@functools.cache
def launches(style: Style, team: Team, in_bfloat16: bool = False) -> dict[Any, launch.Compiled]:
    return {}


class PreparedLayer:
    """`operand` and `vectors` are what the entry takes as `b` and as `bias`."""

    def __init__(self, memory: Memory) -> None:
        form = memory.form
        self.operand = np.ndarray((form.depth, form.rows), I8, memory.data, form.start, (0, 0))
        self.vectors = np.ndarray((), U8, memory.data)
        self.style = Style(
            form.grouped,
            size_class(form.group),
            form.group > LONG_GROUP,
            form.rotated,
            True,
            form.activation,
        )

    def repeat(self, known: Any, x: Any) -> Any:
        """What the entry returns for `x`, given these launches."""
        return entry.enter(
            known,
            None,
            None,
            x,
            self.operand,
            None,
            0,
            0,
            self.vectors,
            None,
            None,
            "raise",
            False,
            None,
        )

    def run(self, x: Array, style: Style, team: Team) -> Array:
        """`x` must be float32, float16 or bfloat16's bits, and end in the layer's depth."""
        dtype, in_bfloat16 = x.dtype, x.dtype == BFLOAT16
        # As integers, the entry would scan those bits.
        x = x.view(F16) if in_bfloat16 else x
        known = launches(style, team, True) if in_bfloat16 else launches(style, team)
        result: Array | None = self.repeat(known, x)
        if result is None:
            key, m, n, k, _ = self.repeat(None, x)
            strided = Key.from_buffer_copy(key).steps_of(Slot.A)[1] != Step.UNIT
            m, n = (SIZE_CLASSES[size_class(size)] for size in (m, n))
            # The last size class is open, so there scratch is made for the greatest K seen so far.
            depth = max(k, SIZE_CLASSES[size_class(k)])
            schedule, cycles = _schedule(style, dtype, strided, m, n, depth)
            blocking = launch.assemble(schedule, products_per_cycle=max(m * n * depth, 1) / cycles)
            blocking.team = team.start
            known[key] = launch.seal(blocking, dtype, team.threads, depth)
            result = self.repeat(known[key], x)
        assert result is not None
        return result


def _plain_dot(m: int, n: int, k: int) -> tuple[Isa, Dot]:
    """That of the kernel which `matmul` would choose for int8 rows against these panels."""
    unit = Layout(I8, Step.STRIDED, Step.UNIT)
    problem = Problem(m, n, k, 1, unit, unit, unit._replace(dtype=I32), (I8, I8), packed=True)
    kernel = min(
        (x for x in catalog.kernels() if not x.refusal(problem)), key=lambda x: x.cost(problem)
    )
    return kernel.isa, kernel.dot


def _schedule(
    style: Style, dtype: DType, strided: bool, m: int, n: int, k: int
) -> tuple[Schedule, float]:
    """Also returns the estimated cycles."""
    layout, caches = style.grouped, host.caches()
    chosen, dot = row_wise_dot() if layout else _plain_dot(m, n, k)
    target, to_panels, sum_groups = chosen.target, None, None
    tile: Tile | GroupedTile
    if layout:
        row_type, tile = layout.row_type, GroupedTile(target, layout, style.long_groups)
        height, width, sum_groups = tile.rows, layout.columns, SumGroups(target, row_type)
    else:
        row_type = I8 if dot.any_signs else dot.partner(dot.factor(I8))
        tile = Tile(
            target,
            dot,
            Reader.plain(row_type),
            Reader(I8, I8, dot.factor(I8)),
            row_type == U8,
            False,
        )
        height, width = dot.rows, dot.columns
        if dot.by_lane:
            to_panels = PackPanels(
                target, dot.for_a, Reader.plain(row_type), Order.ALONG_LINES, False
            )
    quantize = QuantizeRows(target, dtype, strided, style.rotated, row_type)
    finish = Finish(target, F32 if layout else I32, dtype, style.biased, style.activation)
    driver = LinearDriver(target, dot, None, False, quantize, tile, finish, to_panels, sum_groups)

    reach = (
        k + GROUP_UNIT
        if style.group_class == len(SIZE_CLASSES) - 1
        else SIZE_CLASSES[style.group_class]
    )
    line_stride = padded_stride(
        (round_up(k, HADAMARD) + round_up(reach, HADAMARD)) * row_type.itemsize
    )
    depth = max(k, HADAMARD)
    band = fit(m, min(caches.l2 // 2 // (depth * row_type.itemsize), _MAX_BAND), height)
    rows_bytes = round_up(band, dot.lanes) * line_stride
    memory = place_in_scratch(
        line_stride,
        padded_stride(round_up(width, target.vector_bytes // 2) * F32.itemsize),
        a=rows_bytes,
        b=rows_bytes if to_panels else band * (k // GROUP_UNIT + 1) * F32.itemsize * bool(layout),
        sums=height * (width + HADAMARD) * F32.itemsize,
        row_sums=band * TERMS_BYTES,
        column_sums=SCRATCH_ROWS * round_up(k, HADAMARD) * F32.itemsize,
    )
    chunk = fit(n, caches.l2 // 8 // depth, width)
    # Cutting the columns makes each thread quantize the same rows, so rows are cut more readily.
    schedule = Schedule(
        driver,
        memory,
        band,
        1 << 40,
        height,
        width,
        1 << 40,
        chunk,
        4 if m <= 32 else 2,
        row_weight=16,
    )
    steps = dot.step_cycles(max(m, 1), -(-n // dot.lanes)) * (1.4 if layout else 1)
    # A model's weights seldom stay in cache between calls, and memory gives about 10 bytes a cycle.
    # Small ones count for half, since a thread loses time on them where they do stay.
    nbytes = n * k * (layout.bits if layout else 8) / 8
    streaming = nbytes / (10 if nbytes > caches.l2 // 2 else 20)
    return schedule, 500 + max(steps * -(-k // dot.group), streaming) + 0.5 * m * k + 0.2 * m * n
