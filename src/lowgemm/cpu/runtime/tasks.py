"""Cutting a job into tasks, and finding a task's block from its number."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.abi import Block, Job, Notes, Pass
from lowgemm.cpu.codegen import Address, Function, Ref, Value
from lowgemm.cpu.codegen.float_mode import standard_floats
from lowgemm.cpu.methods.driver import Driver
from lowgemm.cpu.runtime.workers import RunsTask
from lowgemm.model.formats import I64

_LEAST_ROWS = 24  # of a block, unless threads would otherwise be idle


def _blocks(f: Function, size: Value, largest: Value) -> Value:
    blocks = f.variable(1)
    with f.when(size > largest):  # spares small calls a division
        blocks.set(size.ceil_div(largest))
    return blocks.get()


def divide(f: Function, job: Ref) -> None:
    """Cut the job as its caches need, and then further until its threads get equal shares."""
    current, threads = Ref(f, job.current, Pass), job.threads
    rows = f.variable(_blocks(f, job.m, current.mc))
    columns = f.variable(_blocks(f, job.n, current.nc))
    items, outer = f.variable(1), f.variable(1)
    with f.loop(0, job.rank - 1) as axis:
        outer.set(outer * job.batch[axis])
    # A task takes several matrices only if it takes all of each, so that each is read once.
    with f.when(rows * columns > 1):
        items.set(job.items)
    with f.when(threads > 1):
        wanted = threads * current.tasks_per_thread
        items.set(items.max(wanted.ceil_div(outer).min(job.items)))
        row_units, column_units = (job.m.ceil_div(current.mr), job.n.ceil_div(current.nr))
        with f.when(current.triangular.ne(0)):  # a triangle's columns are dealt in equal pairs
            columns.set(columns.round_up(threads * 2).min(column_units))
        with f.repeat() as leave_if:
            tasks = outer * items * rows * columns
            balanced = (tasks >= wanted) & (tasks % threads).eq(0)
            leave_if(balanced | (tasks >= wanted.max(threads * 8)))
            # Each block of rows reads or packs B again, which very few rows cannot pay for.
            tall = job.m >= (rows + 1) * _LEAST_ROWS
            more_rows = (rows < row_units) & (tall | (tasks < threads))
            more_columns = columns < column_units
            leave_if(~(more_rows | more_columns))
            # Halve the longer side, as each cut reads the other operand once more. Columns come in
            # coarse units, so they are cut only while that leaves them even.
            even = (column_units % (columns + 1)).eq(0) | (column_units >= columns * 8)
            wider = job.n * rows > job.m * columns * current.row_weight
            cut_columns = more_columns & (wider & (even | ~tall) | ~more_rows)
            columns.set(columns + cut_columns.to(I64))
            rows.set(rows + (~cut_columns).to(I64))
    job.row_blocks, job.column_blocks, job.item_blocks = rows, columns, items
    job.tasks = outer * items * rows * columns


@dataclass(frozen=True)
class RunTask(RunsTask):
    """Tasks are numbered by batch, then columns, then rows, so neighbours share a block of B."""

    def emit(self, f: Function, work: Address, task: Value, thread: Value, is_first: Value) -> None:
        job, block = Ref(f, work, Job), Ref.on_stack(f, Block)
        current, rest = Ref(f, job.current, Pass), f.variable(task)

        def share(size: Value, unit: Value, blocks: Value) -> tuple[Value, Value]:
            start, stop = f.variable(0), f.variable(size)
            with f.when(blocks > 1):
                index, units = rest % blocks, size.ceil_div(unit)
                rest.set(rest // blocks)
                each, extra = units // blocks, units % blocks
                start.set((index * each + index.min(extra)) * unit)
                stop.set((start + (each + (index < extra).to(I64)) * unit).min(size))
            return start.get(), stop - start

        notes = Ref(f, job.scratch + job.scratch_stride * thread, Notes)
        with f.when(is_first.ne(0) & (job.series.eq(0) | job.series.ne(notes.series))):
            notes.packed.start, notes.kept.start, notes.unreported = -1, -1, 0
            notes.series = job.series
        with f.when(current.rows_first.ne(0)):  # swap the two lowest digits of the number
            blocks = job.row_blocks * job.column_blocks
            row, column = rest % blocks // job.column_blocks, rest % job.column_blocks
            rest.set(rest // blocks * blocks + column * job.row_blocks + row)
        block.thread = thread
        block.row, block.rows = share(job.m, current.mr, job.row_blocks)
        with f.when(current.triangular.ne(0)):  # the tallest, the shortest, the next tallest...
            place = rest % job.column_blocks
            column = (place & 1).eq(0).select(job.column_blocks - 1 - place // 2, place // 2)
            rest.set(rest - place + column)
        block.column, block.columns = share(job.n, current.nr, job.column_blocks)
        with f.when(current.triangular.ne(0) & (block.row >= block.column + block.columns)):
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
            f.run_at(current.driver, Driver, job=job, block=block, scratch=notes)
