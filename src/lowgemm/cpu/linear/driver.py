"""One task of a linear layer.

Quantizing a row costs far more than copying it, so unlike `tiled`, this keeps a band of quantized
rows in cache and streams the weights past it.

The layer's memory, as `memory.py` lays it out, arrives in the place of a bias.
"""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen.function import Function, Span
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import F32, F64, FLAG, I32, I64, POINTER, U8, DType, Value
from lowgemm.cpu.kernels import panels
from lowgemm.cpu.kernels.abi import Slot
from lowgemm.cpu.kernels.activations import ACTIVATIONS
from lowgemm.cpu.kernels.driver import Driver, Slab, Task
from lowgemm.cpu.kernels.packing import PackPanels
from lowgemm.cpu.kernels.tile import Tile, strips
from lowgemm.cpu.linear import floats
from lowgemm.cpu.linear.grouped import GroupedTile, SumGroups
from lowgemm.cpu.linear.memory import Header, vector_offsets
from lowgemm.cpu.linear.rows import TERMS_BYTES, QuantizeRows, RowTerms
from lowgemm.model.weights import HADAMARD


@dataclass(frozen=True)
class Finish(Routine):
    """activation(sum * (row scale * scale) + centred * (x @ mean) + bias), for one tile."""

    sums: DType
    result: DType
    biased: bool
    activation: str | None

    # rows, columns; the sums and their stride; `RowTerms`; the columns' scales, biases and centred
    # flags; out and its stride
    parameters = (I64, I64, POINTER, I64, POINTER, POINTER, POINTER, POINTER, POINTER, I64)

    def emit(
        self, f: Function, rows: Value, columns: Value, sums: Value, stride: Value, *args: Value
    ) -> None:
        terms, scales, biases, flags, out, out_stride = args
        lanes = self.target.vector_bytes // F32.itemsize

        def finish(span: Span, extreme: bool) -> None:
            offset, kind = span.start * F32.itemsize, F64 if extreme else F32
            scale, bias = (f.load(x + offset, F32, span.width).to(kind) for x in (scales, biases))
            centred = f.load(flags + span.start, U8, span.width).to(I32).to(kind)
            with f.loop(0, rows) as row:
                own = Ref(f, terms + row * TERMS_BYTES, RowTerms)
                # Testing each row would slow the usual ones, so the extreme ones are done over.
                with f.when(own.extreme.ne(0) if extreme else f.constant(1, FLAG)):
                    row_scale = own.scale.to(F64) / own.gain if extreme else own.scale
                    shift = own.wide_shift if extreme else own.shift
                    total = f.load(sums + row * stride + offset, self.sums, span.width)
                    real = total.to(kind) * (row_scale * scale) + shift * centred
                    real = (real + bias if self.biased else real).to(F32)
                    real = ACTIVATIONS[self.activation](real) if self.activation else real
                    floats.store(f, self.result, out + row * out_stride, span, real)

        for span in f.spans(columns, [4 * lanes, 2 * lanes], tail=lanes):
            finish(span, extreme=False)
        any_extreme = f.variable(0)
        with f.loop(0, rows) as row:
            any_extreme.set(any_extreme | Ref(f, terms + row * TERMS_BYTES, RowTerms).extreme)
        with f.when(any_extreme.ne(0)):
            for span in f.spans(columns, [], tail=lanes):
                finish(span, extreme=True)


@dataclass(frozen=True)
class LinearDriver(Driver):
    """`launch.band` is how many columns pass each strip of rows before the next strip's turn."""

    quantize: QuantizeRows
    tile: Tile | GroupedTile
    finish: Finish
    to_panels: PackPanels | None  # for a tile that takes A by lanes
    sum_groups: SumGroups | None

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        dot, memory, zero = self.dot, task.block.matrix[Slot.BIAS], f.constant(0)
        header, offsets = Ref(f, memory, Header), vector_offsets(task.job.n, task.k)
        scales, biases, flags = (memory + offsets[name] for name in ("scale", "bias", "centred"))
        self._prepare_rows(f, task, item, header, memory + offsets["balance"])

        grouped = isinstance(self.tile, GroupedTile)
        most, width = dot.rows, dot.columns
        if isinstance(self.tile, GroupedTile):
            most, width = self.tile.rows, self.tile.layout.columns
        chunk = task.launch.band
        with f.loop(zero, task.columns, chunk) as first:
            task.report(task.rows * (task.columns - first).min(chunk), task.k)
            for row, height in strips(f, task.rows, most, 1 if grouped else dot.strip_unit):
                with f.loop(first, (first + chunk).min(task.columns), width) as local:
                    column, count = task.block.column + local, (task.columns - local).min(width)
                    self._tile(f, task, header, row, height, column, count)
                    out = (
                        task.out.origin
                        + item * task.out.item
                        + row * task.out.down
                        + local * self.finish.result.itemsize
                    )
                    parameters = (
                        task.row_sums + row * TERMS_BYTES,
                        *(x + column * F32.itemsize for x in (scales, biases)),
                        flags + column,
                    )
                    f.run(
                        self.finish,
                        height,
                        count,
                        task.own_sums,
                        task.own_sums_stride,
                        *parameters,
                        out,
                        task.out.down,
                    )

    def _prepare_rows(
        self, f: Function, task: Task, item: Value, header: Ref, balance: Value
    ) -> None:
        """Quantize the task's rows into `packed_a`; `packed_b` takes their other form, if any."""
        zero, rows = f.constant(0), task.packed_b if self.to_panels else task.packed_a
        x = task.rows_of_a(item, Slab(zero, task.k, zero, zero), 0, task.rows)
        with task.unless_just_packed(x, task.block.row):
            given = (
                x.lines,
                x.depth,
                x.origin,
                x.line_stride,
                x.depth_stride,
                balance,
                header.safe_row_scale,
            )
            f.run(self.quantize, *given, task.column_sums, rows, task.line_stride, task.row_sums)
            if self.to_panels:
                source = (rows, task.line_stride, self.quantize.result.itemsize, task.rows, task.k)
                f.run(
                    self.to_panels,
                    *source,
                    task.packed_a,
                    task.line_stride * self.dot.rows,
                    rows,
                    0,
                )
            if self.sum_groups:
                group = header.group
                padded = task.k.round_up(HADAMARD)
                # The last group may reach past the last block.
                with (
                    f.loop(0, task.rows) as row,
                    f.loop(padded, task.k.round_up(group), HADAMARD) as k,
                ):
                    dtype = self.quantize.result
                    f.store(
                        rows + row * task.line_stride + k * dtype.itemsize,
                        f.constant(0, dtype, HADAMARD),
                    )
                groups = task.k.ceil_div(group)
                f.run(
                    self.sum_groups,
                    rows,
                    task.rows,
                    task.line_stride,
                    groups,
                    group,
                    task.packed_b,
                    groups * F32.itemsize,
                )

    def _tile(
        self,
        f: Function,
        task: Task,
        header: Ref,
        row: Value,
        height: Value,
        column: Value,
        count: Value,
    ) -> None:
        a, weights, dot = (
            (task.packed_a + row * task.line_stride, task.line_stride),
            task.b.origin,
            self.dot,
        )
        sums = (task.own_sums, task.own_sums_stride)
        if isinstance(self.tile, GroupedTile):
            layout, group = self.tile.layout, header.group
            groups = task.k.ceil_div(group)
            panel = weights + column * groups * (group * layout.bits // 8 + layout.parameter_bytes)
            group_sums = (task.packed_b + row * groups * F32.itemsize, groups * F32.itemsize)
            f.run(self.tile, height, groups, group, *a, *group_sums, panel, *sums)
        else:
            panel = (
                weights
                + panels.panels_offset(dot, task.job.n)
                + column * panels.column_bytes(dot, task.k, 1)
            )
            column_sums = weights + panels.SUMS_OFFSET + column * I32.itemsize
            weight = -128 * (self.quantize.result == U8)
            tile = (height, count, task.k, *a, panel, *sums, 0, column_sums, weight)
            f.run(self.tile, *tile, 0, panel, 0, 0, 0)
