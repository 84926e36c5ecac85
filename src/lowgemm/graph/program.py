"""Assembling a graph: its jobs in order, with a place in memory for every buffer."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from lowgemm.cpu import host
from lowgemm.cpu.binding.scratch import GAP
from lowgemm.cpu.codegen import CACHE_LINE
from lowgemm.cpu.program.assembler import Assembler, Path, field, number_of
from lowgemm.graph.lowering import Lowering, lower
from lowgemm.graph.passes import arena
from lowgemm.graph.steps import BLOCK_ROWS, BLOCK_START, Graph, Map, Product, Step
from lowgemm.graph.views import COUNTING, Buffer, View
from lowgemm.model.bars import Bar
from lowgemm.model.symbolic import Size, choose, less, maximum, minimum, symbol

_ROW_UNIT = 12  # whole tiles on most CPUs
_LEAST_ROWS, _MOST_ROWS = 96, 384  # of a chain's block; fewer would not pay for reading the weights


def _aligned(nbytes: Size) -> Size:
    return (nbytes + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE


class Program:
    """`frame` is what the native runner takes. It points into `code`, and to what `jobs` hold."""

    def __init__(self, graph: Graph, context: Lowering, shows_progress: bool) -> None:
        self.graph, self._code = graph, Assembler(graph.inputs, len(graph.results))
        numbers, steps = range(len(graph.steps)), graph.steps
        stages = [
            list(x) for _, x in itertools.groupby(numbers, lambda i: steps[i].chain or -1 - i)
        ]
        users = Counter(x for stage in stages for x in arena.buffers_of(steps[i] for i in stage))
        self._own = {x for x in users if x.whole} - {x.buffer for x in graph.results}
        # What only one chain uses need hold only a block of rows, for each thread.
        self._local = {
            x for x in arena.buffers_of(x for x in steps if x.chain) if users[x] == 1
        } & self._own
        shown = (
            Bar(steps, "compiling", leave=False, disable=None, delay=1) if shows_progress else steps
        )
        self.jobs = [lower(context, self._for_block(x) if x.chain else x) for x in shown]
        self._addresses: dict[Buffer, Size] = {COUNTING: 0}
        self.likely = context.likely
        self._series: dict[object, int] = {}

        for x, y in dict.fromkeys((*graph.checks, *context.checks)):
            self._code.check(x, y)
        self._describe_results()
        blocks = self._lay_out([[steps[i] for i in stage] for stage in stages])
        for stage in stages:
            if chain := steps[stage[0]].chain:
                self._chain(stage, blocks[chain])
            else:
                self._run(stage[0], 0)
        self.frame, self.code = self._code.finish()

    def _for_block(self, step: Step) -> Step:
        weights = step.b if isinstance(step, Product) else None
        part = step.changed(
            lambda x: (
                x
                if x == weights
                else x.narrow(0, 0 if x.buffer in self._local else BLOCK_START, BLOCK_ROWS)
            )
        )
        return replace(part, shape=(BLOCK_ROWS, *part.shape[1:])) if isinstance(part, Map) else part

    def _describe_results(self) -> None:
        for number, x in enumerate(self.graph.results):
            # The formats' types live as long as the process.
            fields: dict[Path, Size] = {
                ("dtype",): id(x.format.dtype),
                ("ndim",): x.ndim,
                ("nbytes",): x.buffer.nbytes,
            }
            fields["zeroed",] = int(x.buffer in self.graph.zeroed)
            for axis, (size, stride) in enumerate(x.axes):
                fields |= {("shape", axis): size, ("strides", axis): stride}
            for path, size in fields.items():
                self._code.set(self._code.result_field(number, *path), size)
            self._addresses[x.buffer] = symbol("register", self._code.result_field(number, "data"))

    def _lay_out(self, stages: list[list[Step]]) -> dict[int, Size]:
        """The arena has each thread's scratch, frame and local buffers, and then all others.

        Returns the rows in a block of each chain.
        """
        code, likely = self._code, self.likely
        scratch = _aligned(
            max((x.launch.scratch_bytes for job in self.jobs for x in job.choices), default=0)
        )
        blocks, most = {}, scratch
        for stage in (x for x in stages if x[0].chain):
            pitches = {x.buffer: x.strides[0] for step in stage for x in step.writes}
            plan = arena.plan([[x] for x in stage], self._local, pitches.__getitem__, likely)
            block = code.settled(_block(stage[0].writes[0].shape[0], likely(sum(plan.sizes))))
            starts = self._starts(field("nbytes") + scratch, [x * block for x in plan.sizes])
            self._addresses |= {
                x: field("job", "scratch") + starts[i] for x, i in plan.places.items()
            }
            blocks[stage[0].chain], most = block, code.settled(maximum(most, starts[-1]))
        plan = arena.plan(stages, self._own - self._local, lambda x: x.nbytes, likely)
        starts = self._starts((most + GAP) * field("threads") - GAP, plan.sizes)
        work = sum(
            math.prod(x.writes[0].shape) * job.k
            for x, job in zip(self.graph.steps, self.jobs, strict=True)
        )
        code.set(number_of("job", "scratch_stride"), most + GAP)
        for name, size in (("copy_offset", scratch), ("arena_bytes", starts[-1]), ("work", work)):
            code.set(number_of(name), size)
        code.end_first_part()
        self._addresses |= {
            x: code.settled(field("arena") + starts[i]) for x, i in plan.places.items()
        }
        return blocks

    def _starts(self, first: Size, sizes: Sequence[Size]) -> list[Size]:
        return list(
            itertools.accumulate(
                sizes, lambda x, size: self._code.settled(x + _aligned(size)), initial=first
            )
        )

    def _address(self, view: View) -> Size:
        buffer = view.buffer
        if buffer.constant is not None:
            return int(buffer.constant.ctypes.data) + view.offset
        if buffer.input is None:
            return self._addresses[buffer] + view.offset
        return symbol("address", buffer.input) + view.offset

    def _chain(self, numbers: list[int], block: Size) -> None:
        code, rows = self._code, self.graph.steps[numbers[0]].writes[0].shape[0]
        tasks, start = (rows + block - 1) // block, field("task") * block
        stop = minimum(start + block, rows)
        if cuts := self.graph.cuts:
            places = ((field("task") + i) * cuts.format.itemsize for i in range(2))
            start, stop = (symbol("word", self._address(cuts), x) for x in places)
            tasks = cuts.shape[0] - 1
        with code.shared(tasks):
            code.define(BLOCK_START, start)
            code.define(BLOCK_ROWS, stop - start)
            for number in numbers:
                self._run(number, field("task"))

    def _run(self, number: int, task: Size) -> None:
        job = self.jobs[number]
        address = self._address
        series = getattr(self.graph.steps[number], "series", 0)
        if series:
            series = self._series.setdefault((series, *(x.rows for x in job.choices)), number + 1)
        rank = len(job.batch)
        own: dict[Path, Size] = {(name,): getattr(job, name) for name in ("launch", "m", "n", "k")}
        own |= {("rank",): rank, ("slots",): len(job.views), ("transposed",): 0}
        own |= {("matrices",): math.prod(job.batch), ("items",): job.batch[-1] if rank else 1}
        own["series",] = series and field("series") + task * len(self.jobs) + series
        own |= {("batch", axis): size for axis, size in enumerate(job.batch)}
        for slot, view in enumerate(job.views):
            if view:
                *batch, down, across = view.strides
                parts = {
                    "data": address(view),
                    "down": down,
                    "across": across,
                    "item": batch[-1] if rank else 0,
                }
                own |= {("views", slot, name): x for name, x in parts.items()}
                own |= {("views", slot, "batch", axis): x for axis, x in enumerate(batch)}
        fields = {("job", *path): x for path, x in own.items()} | job.fields
        fields |= {path: address(view) for path, view in job.pointers.items()}
        self._code.run(number, fields, any(x.transposes for x in job.choices))


def _block(rows: Size, row_bytes: int) -> Size:
    """Blocks are as even as can be, and as many for each thread. Few rows make one block."""
    least = min(max(host.caches().l2 // 2 // max(row_bytes, 1), _LEAST_ROWS), _MOST_ROWS)
    threads = field("threads")
    blocks = maximum(rows // (threads * least), 1) * threads
    even = ((rows + blocks - 1) // blocks + _ROW_UNIT - 1) // _ROW_UNIT * _ROW_UNIT
    return maximum(choose(less(rows, threads * _LEAST_ROWS), rows, even), 1)
