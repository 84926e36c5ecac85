"""Launching one kind of product. All that does not depend on addresses is worked out once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from lowgemm.cuda import kernels, tilings
from lowgemm.model.formats import I64, U8
from lowgemm.model.geometry import Geometry, Shape, Slot
from lowgemm.model.problem import Problem

_PREPARE_TILE = (32, 128)

Strided = tuple[Any, Shape, int, int]  # a tensor and its strides in elements: batch, down, across


def start(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    # A fused multiply-add would change the last bit of a stage's result.
    kernel[grid](*args, enable_fp_fusion=False, **options)


def prepare(source: Strided, batch: Shape, lines: int, depth: int, to: Any, sums: Any) -> None:
    """Fill `to` with the source's rows as int8, padded to the alignment, and `sums` with theirs."""
    if blocks := math.prod(batch) * -(-lines // _PREPARE_TILE[0]):
        destination = (to, tilings.aligned(depth), sums)
        start(kernels.prepare, (blocks,), lines, depth, batch, source, *destination, *_PREPARE_TILE)


def _as_parameter(tensor: Any, batch: Shape, down: int, across: int) -> tuple[Any, ...]:
    """In one of the forms that `epilogue.py` describes."""
    if isinstance(tensor, torch.Tensor):
        return tensor, batch, (down,) if down else (), (across,) if across or not down else ()
    if isinstance(tensor, np.floating):
        return (int(np.float64(tensor).view(np.int64)),)
    return (int(tensor),) if tensor else ()  # an absent integer reads as zero


class Grids:
    """The kernel launches of one kind of product, whose result has the given shape."""

    def __init__(self, tiling: tilings.Tiling, problem: Problem, geometry: Geometry, shape: Shape):
        self.tiling, self.problem, self.shape = tiling, problem, shape
        self.batch = geometry.batch or (1,)
        self.buffers, self.strides = tiling.buffers(problem), []
        for x in geometry.slots:
            strides = (*(x.batch or (0,)), x.down, x.across) if x else (0, 0)
            *batch, down, across = (stride // (x.format.itemsize if x else 1) for stride in strides)
            self.strides.append((tuple(batch), down, across))
        self.sizes = (problem.m, problem.n, problem.k, tiling.split_depth(problem), problem.batch)
        self.grid = (tiling.tiles(problem), tiling.splits(problem))
        self.operations = " ".join(f"{x.name}:{x.option}" for x in problem.epilogue)
        self.offsets = tuple(-128 * (format == U8) for format in problem.factors)
        self.sum_type = torch.int64 if problem.sums == I64 else torch.int32
        fits = problem.batch == 1 and problem.k > 0 and max(self.sizes) < 2**31
        has_engine = tilings.card(problem.device).generation >= 90
        self.bulk = fits and tiling.method == "tiled" and has_engine

    def launch(self, arrays: list[Any], workspace: torch.Tensor | None) -> None:
        """By slot: tensors, a packed b, an addend's int, and a stage's NumPy scalars."""
        if not self.grid[0]:
            return
        tiling, problem, out = self.tiling, self.problem, arrays[Slot.OUT]
        given = [(x, *strides) for x, strides in zip(arrays, self.strides, strict=True)]
        buffers = self._carve(workspace, out.device)
        a, a_sums = self._as_lines(given[Slot.A], problem.m, *buffers[:2])
        b, batch, down, across = given[Slot.B]
        columns = (b, batch, across, down)
        (b, batch, across, down), b_sums = self._as_lines(columns, problem.n, *buffers[2:4])
        if problem.packed:  # it has a sum for each line
            width = tilings.aligned(problem.k)
            counts = tuple(width and stride // width for stride in batch)
            b, b_sums = b.lines, _as_parameter(b.sums, counts, 0, 1)
        elif b_sums:
            b_sums = _as_parameter(b_sums[0], b_sums[1], 0, 1)
        b = (b, batch, down, across)
        partials = None if buffers[4] is None else buffers[4].view(self.sum_type)
        finishing = {
            "sizes": self.sizes,
            "shape": self.batch,
            "partials": partials,
            "out": given[Slot.OUT],
            "operands": tuple(
                tuple(_as_parameter(*given[slot]) for slot in operation.operands)
                for operation in problem.epilogue[:-1]
            ),
            "operations": self.operations,
            "BM": tiling.rows,
            "BN": tiling.columns,
        }
        a_descriptor, b_descriptor = self._descriptors(a, b)
        start(
            kernels.multiply,
            self.grid,
            a=a,
            b=b,
            a_descriptor=a_descriptor,
            b_descriptor=b_descriptor,
            zeros=(_as_parameter(*given[Slot.A_ZERO]), _as_parameter(*given[Slot.B_ZERO])),
            line_sums=(a_sums and _as_parameter(a_sums[0], a_sums[1], 1, 0), b_sums),
            offsets=self.offsets,
            wide=self.sum_type == torch.int64,
            BK=tiling.depth,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **finishing,
        )
        if partials is not None:
            start(kernels.add_partials, self.grid[:1], splits=self.grid[1], **finishing)

    def _carve(self, memory: Any, device: torch.device) -> list[torch.Tensor | None]:
        total = sum(self.buffers)
        if not total:
            return [None] * len(self.buffers)
        if memory is None:
            memory = torch.empty(total + 128, dtype=torch.int8, device=device)
        skip = -memory.data_ptr() % 128
        if len(memory) < skip + total:
            raise ValueError(
                f"workspace has {len(memory)} bytes, but this call needs {total + 128}"
            )
        parts = memory[skip : skip + total].split(self.buffers)
        return [part if len(part) else None for part in parts]

    def _as_lines(self, rows: Strided, lines: int, to: Any, sums: Any) -> tuple[Strided, Any]:
        """The rows as the kernel is to read them, with their sums if a first pass makes those."""
        if to is None or sums is None:
            return rows, ()
        width, sums = tilings.aligned(self.problem.k), sums.view(torch.int64)
        # A matrix that several products share is prepared once.
        own = tuple(size if stride else 1 for size, stride in zip(self.batch, rows[1], strict=True))
        prepare(rows, own, lines, self.problem.k, to, sums)
        counts = tuple(lines * math.prod(own[i + 1 :]) * (size > 1) for i, size in enumerate(own))
        return (to, tuple(count * width for count in counts), width, 1), (sums, counts)

    def _descriptors(self, a: Any, b: Any) -> tuple[TensorDescriptor | None, ...]:
        """For the bulk copy engine, if both operands are aligned int8, contiguous along K."""
        if not self.bulk:
            return None, None
        tiling, problem = self.tiling, self.problem
        sides = (
            (a[0], a[2], a[3], problem.m, tiling.rows),
            (b[0], b[3], b[2], problem.n, tiling.columns),
        )
        for tensor, stride, step, _, _ in sides:
            misaligned = (tensor.data_ptr() | stride) % tilings.ALIGNMENT
            if tensor.dtype != torch.int8 or step != 1 or stride < problem.k or misaligned:
                return None, None
        return tuple(
            TensorDescriptor(x, [lines, problem.k], [stride, 1], [block, tiling.depth])
            for x, stride, _, lines, block in sides
        )
