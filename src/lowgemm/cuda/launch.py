"""Launching one kind of product. All that does not depend on addresses is worked out once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from lowgemm.cuda import kernels, tilings
from lowgemm.cuda.geometry import Geometry, Strides
from lowgemm.model.problem import Problem

# The parameters of each stage, in the order in which `epilogue.py` takes them.
_PARAMETERS = {
    "requantize": ("scale", "exponent", "zero", "low", "high"),
    "dequantize": ("scale", "row_scale", "shift", "centred", "unit", "offset"),
    "blend": ("alpha", "beta", "offset"),
}
_PREPARE_TILE = (32, 128)

Arrays = dict[str, Any]  # by name: tensors, an addend's int, and a stage's NumPy scalars


def start(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    # A fused multiply-add would change the last bit of a stage's result.
    kernel[grid](*args, enable_fp_fusion=False, **options)


def prepare(
    source: torch.Tensor,
    strides: Strides,
    batch: tuple[int, ...],
    lines: int,
    depth: int,
    to: torch.Tensor,
    sums: torch.Tensor,
) -> None:
    """Fill `to` with int8 lines, padded to the alignment, and `sums` with their sums."""
    if blocks := math.prod(batch) * -(-lines // _PREPARE_TILE[0]):
        start(
            kernels.prepare,
            (blocks,),
            lines,
            depth,
            batch,
            (source, *strides),
            to,
            tilings.aligned(depth),
            sums,
            *_PREPARE_TILE,
        )


class Launch:
    def __init__(
        self, tiling: tilings.Tiling, problem: Problem, geometry: Geometry, offsets: tuple[int, int]
    ) -> None:
        self.tiling, self.problem, self.geometry, self.offsets = tiling, problem, geometry, offsets
        self.buffers, self.prepares = tiling.buffers(problem), tilings.prepares(problem)
        self.sizes = (problem.m, problem.n, problem.k, tiling.split_depth(problem), problem.batch)
        self.grid = (tiling.tiles(problem), tiling.splits(problem))
        self.parameters = {name: x.as_parameter() for name, x in geometry.strides.items()}
        self.sum_type = torch.int64 if problem.sum_type.itemsize == 8 else torch.int32
        fits = problem.batch == 1 and problem.k > 0 and max(self.sizes) < 2**31
        self.bulk = (
            fits and tiling.method == "tiled" and tilings.card(problem.device).generation >= 90
        )

    def __call__(self, arrays: Arrays, workspace: torch.Tensor | None) -> None:
        if not self.grid[0]:
            return
        tiling, geometry, out = self.tiling, self.geometry, arrays["out"]
        buffers = self._carve(workspace, out.device)
        a, a_sums = self._operand(arrays, "a", *buffers[:2])
        b, b_sums = self._operand(arrays, "b", *buffers[2:4])
        partials = None if buffers[4] is None else buffers[4].view(self.sum_type)

        def parameter(name: str) -> tuple[Any, ...]:
            """In one of the forms that `epilogue.py` describes."""
            given = arrays.get(name)
            if isinstance(given, torch.Tensor):
                return (given, *self.parameters[name])
            if isinstance(given, np.floating):
                return (int(np.float64(given).view(np.int64)),)
            return (int(given),) if given else ()  # an absent integer reads as zero

        stage = self.problem.stage
        finishing = {
            "sizes": self.sizes,
            "shape": geometry.batch,
            "partials": partials,
            "out": (out, *geometry.strides["out"]),
            "bias": parameter("bias"),
            "given": tuple(map(parameter, _PARAMETERS[stage.name])) if stage else (),
            "stage": stage and stage.name,
            "variant": stage and stage.variant,
            "accumulate": self.problem.accumulate,
            "small": "low" in arrays and arrays["low"].itemsize == 4,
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
            zeros=(parameter("a_zero"), parameter("b_zero")),
            line_sums=(a_sums, b_sums or parameter("b_sums")),
            offsets=self.offsets,
            wide=self.sum_type == torch.int64,
            BK=tiling.depth,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **finishing,
        )
        if partials is not None:
            start(kernels.add_partials, self.grid[:1], splits=self.grid[1], **finishing)

    def _carve(
        self, workspace: torch.Tensor | None, device: torch.device
    ) -> list[torch.Tensor | None]:
        total = sum(self.buffers)
        if not total:
            return [None] * len(self.buffers)
        memory = (
            torch.empty(total + 128, dtype=torch.int8, device=device)
            if workspace is None
            else workspace
        )
        skip = -memory.data_ptr() % 128
        if len(memory) < skip + total:
            raise ValueError(
                f"workspace has {len(memory)} bytes, but this call needs {total + 128}"
            )
        return [
            part if len(part) else None for part in memory[skip : skip + total].split(self.buffers)
        ]

    def _operand(
        self, arrays: Arrays, name: str, to: torch.Tensor | None, sums: torch.Tensor | None
    ) -> tuple[Any, Any]:
        """The operand as the kernel is to read it, and its line sums if a first pass made them."""
        geometry, strides = self.geometry, self.geometry.strides[name]
        if to is None or sums is None:
            return (arrays[name], *strides), ()
        lines, width, sums = (
            geometry.m if name == "a" else geometry.n,
            tilings.aligned(geometry.k),
            sums.view(torch.int64),
        )
        as_lines = strides if name == "a" else Strides(strides.batch, strides.across, strides.down)
        # A matrix that several products share is prepared once.
        own = tuple(
            size if stride else 1
            for size, stride in zip(geometry.batch, strides.batch, strict=True)
        )
        prepare(arrays[name], as_lines, own, lines, geometry.k, to, sums)
        counts = tuple(
            lines * math.prod(own[axis + 1 :]) * (size > 1) for axis, size in enumerate(own)
        )
        batch = tuple(count * width for count in counts)
        if name == "a":
            return (to, batch, width, 1), (sums, *Strides(counts, 1, 0).as_parameter())
        return (to, batch, 1, width), (sums, *Strides(counts, 0, 1).as_parameter())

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
