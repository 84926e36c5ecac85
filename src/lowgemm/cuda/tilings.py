"""The GPU's kernels: one for each tiling, with a cost model so that no first call has to tune."""

from __future__ import annotations

import functools
import math
import time
from typing import NamedTuple

import torch

from lowgemm.cuda.launches import Buffer
from lowgemm.model.formats import I8, U8
from lowgemm.model.geometry import Step
from lowgemm.model.kernel import Attribute, Kernel
from lowgemm.model.problem import Problem

_EXACT_DEPTH = 1 << 16  # of one split: 128 * 128 times this fits int32
_LEAST_SPLIT = 512  # a shallower one spends its time on the partial sums
_WORTH_PREPARING = 64  # lines of the other operand, from which a copy pays
ALIGNMENT = 16  # that the bulk copy engine and wide loads need


class Card(NamedTuple):
    name: str
    generation: int  # compute capability, such as 90
    processors: int
    shared_bytes: int  # that one block may use


@functools.cache
def card(device: str) -> Card:
    found = torch.cuda.get_device_properties(torch.device(device))
    return Card(
        found.name,
        10 * found.major + found.minor,
        found.multi_processor_count,
        found.shared_memory_per_block_optin,
    )


def time_when_idle(device: str) -> float:
    torch.cuda.synchronize(device)
    return time.perf_counter()


def aligned(nbytes: int, unit: int = ALIGNMENT) -> int:
    return -(-nbytes // unit) * unit


def prepares(problem: Problem) -> tuple[bool, bool]:
    """For A and B: whether a first pass brings it into the best form, with its sums."""
    offsets = [format == U8 for format in problem.factors]
    summed = (problem.b_zero or offsets[1], problem.a_zero or offsets[0])
    along = (problem.a.across, problem.b.down)
    wanted = [
        bool(summed[i] or format != I8 or along[i] != Step.UNIT or problem.k % ALIGNMENT)
        for i, format in enumerate(problem.factors)
    ]
    b_is_worth_it = problem.m > _WORTH_PREPARING and not problem.packed
    return wanted[0] and problem.n > _WORTH_PREPARING, wanted[1] and b_is_worth_it


class Tiling(Kernel):
    isa = "cuda"
    attributes = Attribute.BUILT_IN | Attribute.REPRODUCIBLE

    def __init__(self, rows: int, columns: int, depth: int, warps: int, stages: int) -> None:
        self.rows, self.columns, self.depth = rows, columns, depth
        self.warps, self.stages = warps, stages
        self.method = "split_k" if rows <= 32 else "tiled"
        self.name = f"cuda_int8_{rows}x{columns}x{depth}_{self.method}"

    def refusal(self, problem: Problem) -> str | None:
        if problem.device == "cpu":
            return "needs operands on a GPU"
        found = card(problem.device)
        if found.generation < 80:
            return "needs compute capability 8.0"
        needed = self.stages * (self.rows + self.columns) * self.depth
        fits = needed + 1024 <= found.shared_bytes
        return None if fits else f"needs {needed} bytes of shared memory"

    def tiles(self, problem: Problem) -> int:
        return problem.batch * -(-problem.m // self.rows) * -(-problem.n // self.columns)

    def split_depth(self, problem: Problem) -> int:
        """K is split until every processor has two blocks, so that few rows can fill the bus."""
        blocks = 2 * card(problem.device).processors * (self.method == "split_k")
        wanted = max(blocks // max(self.tiles(problem), 1), 1)
        return aligned(min(max(-(-problem.k // wanted), _LEAST_SPLIT), _EXACT_DEPTH), self.depth)

    def splits(self, problem: Problem) -> int:
        return max(-(-problem.k // self.split_depth(problem)), 1)

    def cost(self, problem: Problem) -> float:
        """Cycles, from an H100's data sheet. In one, a processor does 8192 int8 multiply-adds, or
        half that in tiles under 64 rows. It gets 64 bytes from L2, where B is if tiles share it."""
        splits = self.splits(problem)
        waves = math.ceil(self.tiles(problem) * splits / card(problem.device).processors)
        multiplying = self.rows * self.columns / (8192 if self.rows >= 64 else 4096)
        loading = (min(self.rows, problem.m) + self.columns) / (64 if problem.m > self.rows else 24)
        step = max(multiplying, loading)
        launches = 4000 + 2000 * (splits > 1)
        return launches + waves * (problem.k / splits * step + self.rows * self.columns / 8)

    def partial_bytes(self, problem: Problem) -> int:
        splits = self.splits(problem)
        return (splits > 1) * splits * problem.batch * problem.m * problem.n * problem.sums.itemsize

    def workspace(self, problem: Problem) -> int:
        """For the copies and sums of A and of B, and the partial sums."""
        sizes = [self.partial_bytes(problem)]
        for lines, prepared in zip((problem.m, problem.n), prepares(problem), strict=True):
            sizes += [prepared * problem.batch * lines * x for x in (aligned(problem.k), 8)]
        needed = sum(aligned(size, Buffer.ALIGNMENT) for size in sizes)
        return needed and needed + Buffer.ALIGNMENT  # with room to align a caller's buffer


KERNELS = (
    Tiling(128, 256, 128, warps=8, stages=4),
    Tiling(128, 128, 128, warps=4, stages=3),
    Tiling(64, 128, 256, warps=4, stages=4),
    Tiling(64, 64, 128, warps=4, stages=4),
    Tiling(32, 64, 256, warps=4, stages=3),
    Tiling(16, 64, 256, warps=4, stages=4),
)
