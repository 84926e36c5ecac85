"""Cutting a job into tasks, and finding a task's block from its number."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen.float_mode import standard_floats
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I64, POINTER, Value
from lowgemm.cpu.kernels.abi import Block, Job, Launch, Notes

_LEAST_ROWS = 24


def _blocks(f: Function, size: Value, largest: Value) -> Value:
    blocks = f.variable(1)
    with f.when(size > largest):  # spares small calls a division
        blocks.set(size.ceil_div(largest))
    return blocks.get()


def divide(f: Function, job: Ref) -> None:
    """Cut the job as its caches need, and then further until its threads get equal shares."""
    launch, threads = Ref(f, job.launch, Launch), job.threads
    rows = f.variable(_blocks(f, job.m, launch.block_rows))
    columns = f.variable(_blocks(f, job.n, launch.block_columns))
    items, outer = f.variable(1), f.variable(1)
    with f.loop(0, job.rank - 1) as axis:
        outer.set(outer * job.batch[axis])
    # A task takes several matrices only if it takes all of each, so that each is read once.
    with f.when(rows * columns > 1):
        items.set(job.items)
    with f.when(threads > 1):
        wanted = threads * launch.tasks_per_thread
        items.set(items.max(wanted.ceil_div(outer).min(job.items)))
        row_units, column_units = (
            job.m.ceil_div(launch.row_unit),
            job.n.ceil_div(launch.column_unit),
        )
        with f.when(launch.second_driver.ne(0)):  # a triangle's columns are dealt in equal pairs
            columns.set(columns.round_up(threads * 2).min(column_units))
        with f.repeat() as leave_if:
            tasks = outer * items * rows * columns
            leave_if(
                (tasks >= wanted) & (tasks % threads).eq(0) | (tasks >= wanted.max(threads * 8))
            )
            # Each block of rows reads or packs B again, which very few rows cannot pay for.
            tall = job.m >= (rows + 1) * _LEAST_ROWS
            more_rows = (rows < row_units) & (tall | (tasks < threads))
            more_columns = columns < column_units
            leave_if(~(more_rows | more_columns))
            # Halve the longer side, as each cut reads the other operand once more. Columns come in
            # coarse units, so they are cut only while that leaves them even.
            even = (column_units % (columns + 1)).eq(0) | (column_units >= columns * 8)
            wider = job.n * rows > job.m * columns * launch.row_weight
            cut_columns = more_columns & (wider & (even | ~tall) | ~more_rows)
            columns.set(columns + cut_columns.to(I64))
            rows.set(rows + (~cut_columns).to(I64))
    job.row_blocks, job.column_blocks, job.item_blocks = rows, columns, items
    job.tasks = outer * items * rows * columns


@dataclass(frozen=True)
class RunTask(Routine):
    """Tasks are numbered by batch, then columns, then rows, so neighbours share a block of B."""

    parameters = (POINTER, I64, I64, I64)  # as `Tasks.run_task` takes them

    def emit(
        self, f: Function, job_address: Value, number: Value, seat: Value, is_first: Value
    ) -> None:
        job, block = Ref(f, job_address, Job), Ref.on_stack(f, Block)
        launch, rest = Ref(f, job.launch, Launch), f.variable(number)

        def share(size: Value, unit: Value, blocks: Value) -> tuple[Value, Value]:
            start, stop = f.variable(0), f.variable(size)
            with f.when(blocks > 1):
                index, units = rest % blocks, size.ceil_div(unit)
                rest.set(rest // blocks)
                each, extra = units // blocks, units % blocks
                start.set((index * each + index.min(extra)) * unit)
                stop.set((start + (each + (index < extra).to(I64)) * unit).min(size))
            return start.get(), stop - start

        notes = Ref(f, job.scratch + job.scratch_stride * seat, Notes)
        with f.when(is_first.ne(0)):
            notes.packed.start, notes.kept.start, notes.unreported = -1, -1, 0
        with f.when(launch.rows_first.ne(0)):  # swap the two lowest digits of the number
            blocks = job.row_blocks * job.column_blocks
            row, column = rest % blocks // job.column_blocks, rest % job.column_blocks
            rest.set(rest // blocks * blocks + column * job.row_blocks + row)
        block.seat = seat
        block.row, block.rows = share(job.m, launch.row_unit, job.row_blocks)
        with f.when(launch.second_driver.ne(0)):  # the tallest, the shortest, the next tallest...
            place = rest % job.column_blocks
            column = (place & 1).eq(0).select(job.column_blocks - 1 - place // 2, place // 2)
            rest.set(rest - place + column)
        block.column, block.columns = share(job.n, launch.column_unit, job.column_blocks)
        with f.when(launch.second_driver.ne(0) & (block.row >= block.column + block.columns)):
            f.ret()  # it lies under the diagonal
        first_item, block.items = share(job.items, f.constant(1), job.item_blocks)
        with f.loop(0, job.slots) as slot:
            block.matrix[slot] = job.views[slot].data + job.views[slot].item * first_item
        with f.loop(0, job.rank - 1) as countdown:
            axis = job.rank - 2 - countdown
            index = rest % job.batch[axis]
            rest.set(rest // job.batch[axis])
            with f.loop(0, job.slots) as slot:
                block.matrix[slot] += job.views[slot].batch[axis] * index
        with standard_floats(f):
            f.call_address(job.driver, None, job_address, block.address, notes.address)
