"""The launches of one kind of product, with `launches.py`'s stand-ins for its arrays."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from lowgemm.cuda import kernels, tilings
from lowgemm.cuda.launches import Buffer, Descriptor, Half, Launch, Pointer
from lowgemm.model.formats import I64, U8
from lowgemm.model.geometry import Geometry, Shape, Slot
from lowgemm.model.problem import Problem

PACKED_SUMS = Pointer("packed sums", torch.int64)


class Strided(NamedTuple):
    """An array and its strides in elements. A number has none."""

    first: Any
    batch: Shape
    down: int
    across: int

    def transposed(self) -> Strided:
        return self._replace(down=self.across, across=self.down)

    def as_parameter(self) -> tuple[Any, ...]:
        """In one of the forms that `epilogue.py` describes."""
        first, batch, down, across = self
        if isinstance(first, Pointer):
            return first, batch, (down,) if down else (), (across,) if across or not down else ()
        if isinstance(first, Half):
            return first, Half(first.name, 32)
        return (int(first),) if first else ()  # an absent integer reads as zero


def preparing(
    source: Strided, batch: Shape, lines: int, depth: int, to: Pointer, sums: Pointer
) -> Launch:
    """Fills `to` with the source's rows as aligned int8, and `sums` with theirs."""
    height, width = 32, 128
    return Launch(
        kernels.prepare,
        (math.prod(batch) * -(-lines // height),),
        lines=lines,
        depth=depth,
        shape=batch,
        source=tuple(source),
        to=to,
        to_stride=tilings.aligned(depth),
        sums=sums,
        BL=height,
        BK=width,
    )


class Grids:
    """`arrays` are by slot. `is_aligned` says whether A and B start where the copy engine can."""

    def __init__(
        self,
        tiling: tilings.Tiling,
        problem: Problem,
        geometry: Geometry,
        arrays: list[Any],
        is_aligned: tuple[bool, bool],
    ) -> None:
        self.tiling, self.problem, self.batch = tiling, problem, geometry.batch or (1,)
        self.launches: list[Launch] = []
        self.workspace = Buffer("workspace")
        if not tiling.tiles(problem):
            return
        given = []
        for array, x in zip(arrays, geometry.slots, strict=True):
            strides = (*(x.batch or (0,)), x.down, x.across) if x else (0, 0)
            *batch, down, across = (stride // (x.format.itemsize if x else 1) for stride in strides)
            given.append(Strided(array, tuple(batch), down, across))

        # Both operands become lines along K: the rows of A, and the columns of B.
        a, b, a_sums, b_sums = given[Slot.A], given[Slot.B].transposed(), None, None
        prepares = tilings.prepares(problem)
        if prepares[0]:
            a, a_sums = self._prepare(a, problem.m)
        if prepares[1]:
            b, b_sums = self._prepare(b, problem.n)
        elif problem.packed:
            width = tilings.aligned(problem.k)
            b_sums = Strided(PACKED_SUMS, tuple(width and x // width for x in b.batch), 1, 0)
        in_bulk = all(np.logical_or(prepares, is_aligned)) and self._suits_copy_engine(a, b)

        grid = (tiling.tiles(problem), tiling.splits(problem))
        partials = None
        if grid[1] > 1:
            kind = torch.int64 if problem.sums == I64 else torch.int32
            partials = self.workspace.part(tiling.partial_bytes(problem), kind)
        finishing = {
            "sizes": (problem.m, problem.n, problem.k, tiling.split_depth(problem), problem.batch),
            "shape": self.batch,
            "partials": partials,
            "out": tuple(given[Slot.OUT]),
            "operands": tuple(
                tuple(given[slot].as_parameter() for slot in operation.operands)
                for operation in problem.epilogue[:-1]
            ),
            "operations": " ".join(f"{x.name}:{x.option}" for x in problem.epilogue),
            "BM": tiling.rows,
            "BN": tiling.columns,
        }
        multiplying = Launch(
            kernels.multiply,
            grid,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            a=tuple(a),
            b=tuple(b.transposed()),
            a_descriptor=self._descriptor(a, problem.m, tiling.rows) if in_bulk else None,
            b_descriptor=self._descriptor(b, problem.n, tiling.columns) if in_bulk else None,
            zeros=(given[Slot.A_ZERO].as_parameter(), given[Slot.B_ZERO].as_parameter()),
            line_sums=(
                a_sums.as_parameter() if a_sums else (),
                b_sums.transposed().as_parameter() if b_sums else (),
            ),
            offsets=tuple(-128 * (format == U8) for format in problem.factors),
            wide=problem.sums == I64,
            BK=tiling.depth,
            **finishing,
        )
        self.launches.append(multiplying)
        if partials:
            adding = Launch(kernels.add_partials, grid[:1], splits=grid[1], **finishing)
            self.launches.append(adding)

    def _prepare(self, rows: Strided, lines: int) -> tuple[Strided, Strided]:
        """Add a first pass, and return the copy of the rows and the sums that it makes."""
        # A matrix that several products share is prepared once.
        own = tuple(size if x else 1 for size, x in zip(self.batch, rows.batch, strict=True))
        width, count = tilings.aligned(self.problem.k), math.prod(own) * lines
        to = self.workspace.part(count * width, torch.int8)
        sums = self.workspace.part(count * I64.itemsize, torch.int64)
        self.launches.append(preparing(rows, own, lines, self.problem.k, to, sums))
        counts = tuple(lines * math.prod(own[i + 1 :]) * (size > 1) for i, size in enumerate(own))
        return Strided(to, tuple(x * width for x in counts), width, 1), Strided(sums, counts, 1, 0)

    def _suits_copy_engine(self, *operands: Strided) -> bool:
        problem = self.problem
        fits = problem.batch == 1 and problem.k > 0 and max(problem.m, problem.n, problem.k) < 2**31
        has_engine = tilings.card(problem.device).generation >= 90
        are_plain = all(
            x.first.dtype == torch.int8
            and x.across == 1
            and x.down >= problem.k
            and x.down % tilings.ALIGNMENT == 0
            for x in operands
        )
        return fits and has_engine and are_plain and self.tiling.method == "tiled"

    def _descriptor(self, x: Strided, lines: int, block: int) -> Descriptor:
        return Descriptor(x.first, [lines, self.problem.k], [x.down, 1], [block, self.tiling.depth])
