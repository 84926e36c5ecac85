"""The CPU as a backend."""

from __future__ import annotations

import sys
import time
from typing import Any

import numpy as np

from lowgemm.cpu import catalog, checking
from lowgemm.cpu.binding import arguments, entry, launches, tensors
from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.isa import wide
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.operands import packed, scan
from lowgemm.cpu.runtime import pool, widths
from lowgemm.model import devices, formats, overflow
from lowgemm.model.arguments import as_array, has_memory
from lowgemm.model.backend import Backend, Planned
from lowgemm.model.call import Call, Context
from lowgemm.model.encoded import Encoded
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.formats import I8, I64, U8, Array, Format
from lowgemm.model.geometry import Geometry, Shape, Shaped, Slot
from lowgemm.model.kernel import Kernel
from lowgemm.model.packed import PackedMatrix, Prepared
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range, distinct
from lowgemm.model.windows import Windows

_LARGE = 96  # rows, columns and depth from which a scan of bytes costs under a tenth of the product
_FEW_COLUMNS = 8  # panels of these would be mostly padding, so kernels read a plain copy
_SLICE_BYTES = 256 << 20


class Cpu(Backend):
    def calling(self, given: Call) -> Any:
        return tensors.writing(given.out)

    def adopt(self, given: Call, context: Context) -> tuple[Call, Context]:
        torch = sys.modules.get("torch")
        if torch and any(isinstance(x, torch.Tensor) for x in given.arrays):
            tensors.admit(torch)
            for_torch = any(isinstance(x, torch.Tensor) for x in given[:2])
            context = context._replace(for_torch=for_torch)
        a, b, out, *addends = given.arrays
        arrays = [
            _as_operand("a", a),
            b.held if isinstance(b, Prepared) else _as_operand("b", b),
            out if out is None or type(out) is Shaped else _as_destination(out),
            *(
                as_array(name, x) if has_memory(x) else x
                for name, x in zip(Call._fields[Slot.A_ZERO :], addends, strict=False)
            ),
        ]
        if context.workspace is not None:
            if not isinstance(context.workspace, np.ndarray):
                raise ValueError("workspace is on a GPU, but the operands are on the host")
            for name, x in zip(Call._fields, arrays, strict=False):
                if isinstance(x, np.ndarray) and np.may_share_memory(context.workspace, x):
                    raise ValueError(f"workspace overlaps {name}")
        return Call(*map(self.admitted, arrays), *given[Slot.PARAMETERS :]), context

    def admitted(self, array: Any) -> Any:
        """An array of a format that NumPy lacks, with the one `dtype` that the entry knows."""
        format = formats.find(array.dtype) if isinstance(array, np.ndarray) else None
        if format is None or format.in_numpy:
            return array
        arguments.admit(format.dtype)
        return array.view(format.dtype)

    def deliver(self, given: Call, result: Any, context: Context) -> Any:
        if given.out is None:
            converts = context.for_torch and result is not True  # which stands for no result
            return tensors.converter(formats.of(result))(np.asarray(result)) if converts else result
        if isinstance(given.out, np.ndarray) and not given.out.dtype.isnative:
            given.out[...] = result
        return given.out

    def as_workspace(self, buffer: Any) -> Any:
        try:
            if not isinstance(buffer, np.ndarray) and has_memory(buffer):
                with tensors.writing(buffer):
                    buffer = np.from_dlpack(buffer)
            workspace = np.frombuffer(buffer, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise TypeError(f"workspace must be a contiguous buffer: {error}") from None
        if not workspace.flags.writeable or getattr(buffer, "dtype", workspace.dtype) == np.object_:
            raise ValueError("workspace must be writable, and hold no Python objects")
        return workspace

    def empty(self, like: Any, shape: Shape, format: Format) -> Any:
        return np.empty(shape, format.dtype)

    def pack(self, b: Any, few_columns_too: bool = False) -> Any:
        matrices = self.admitted(b if b.ndim > 1 else b[:, None])
        is_narrow = matrices.shape[-1] <= _FEW_COLUMNS and not few_columns_too
        if is_narrow or matrices.shape[-2] > wide.DEEPEST:
            copy = matrices.mT.copy().mT
            return copy if b.ndim > 1 else copy[:, 0]
        return packed.Panels.of(b)

    def range_of(self, array: Any) -> Range:
        return Range.of_values(array)

    def kernels(self) -> tuple[Kernel, ...]:
        return catalog.kernels()

    def describe(self, call: Call, geometry: Geometry) -> tuple[Problem, dict[Slot, Range | None]]:
        """Wide integers may have narrow values. Bytes are scanned only if a bit may be gained."""
        if call.output and any(map(devices.on_gpu, call.output.parameters.values())):
            raise ValueError("the stage's parameters are on a GPU, but a and b are on the host")
        problem = Problem.of(call, geometry, launches.is_mirrored(call, geometry))
        if call.is_float or call.source != STRIDED:
            return problem, {}
        rounded = problem.rounded()
        is_large = min(rounded.m, rounded.n, rounded.k) >= _LARGE
        hopeful = is_large and catalog.gains_from_narrow_bytes()
        addends = (Slot.A_ZERO, Slot.B_ZERO, Slot.BIAS, *[Slot.OUT] * bool(call.accumulate))
        is_bounded = call.must_fit or (call.output and call.sums == I64)  # to narrow those sums

        if not is_bounded:  # an image's padding holds its zero point
            addends = (Slot.A_ZERO,) * isinstance(call.a, Windows)

        def is_measured(slot: Slot, format: Format) -> bool:
            is_free = slot == Slot.B and problem.packed
            return (
                format.bits > 8 or is_free or (hopeful and slot < Slot.OUT and format in (I8, U8))
            )

        return problem, {
            slot: _scanned(call[slot], layout.format)
            for slot in (Slot.A, Slot.B, *addends)
            if (layout := problem.layouts[slot]) and is_measured(slot, layout.format)
        }

    def threads(self, kernel: Kernel, problem: Problem) -> int:
        if not isinstance(kernel, CpuKernel):
            return 1
        worth = problem.products / launches.products_per_thread(kernel, problem)
        return max(1, min(int(worth), pool.get_limit()))

    def max_depth(self, planned: Planned) -> int:
        assert isinstance(planned.kernel, CpuKernel)
        return min(planned.kernel.max_depth(planned.problem), _streaming_depth(planned.problem))

    def can_check(self, planned: Planned) -> bool:
        problem, kernel, ranges = planned.problem, planned.kernel, planned.ranges
        assert isinstance(kernel, CpuKernel) and ranges  # noqa: PT018
        # Slices need a temporary anyway, and one of int64 makes the check free.
        in_slices = problem.k > min(_streaming_depth(problem), wide.DEEPEST)
        if in_slices and problem.k <= ranges.safe_depth(I64):
            return False
        return problem.k <= kernel.max_depth(problem) and not isinstance(planned.call.a, Windows)

    def repeat(self, call: Call, context: Context) -> Any:
        return _enter(context, call)

    def run(self, planned: Planned, context: Context) -> Any:
        call, problem, kernel = planned.call, planned.problem, planned.kernel
        assert isinstance(kernel, CpuKernel)
        if not (problem.out.format.is_named or context.for_torch):
            raise TypeError(f"{problem.out.format} results are for tensors, or need ml_dtypes")
        checks: Any = [None]
        max_depth = min(self.max_depth(planned), planned.safe_depth)
        if not planned.is_safe:
            checks, max_depth = checking.choose(planned), kernel.max_depth(problem)
            if isinstance(checks, Call):
                return checks
        key = launches.key_of(planned, context)
        for check in checks:
            # It is tried alone, so that what a check finds is about this call.
            compiled = launches.Compiled(planned, context, max(max_depth, problem.k), check)
            result = _enter(context._replace(launches={key: compiled}), call)
            if (found := compiled.stopped_at()) is None:
                break
            possible = planned.ranges and planned.ranges.sums(problem.k)
            overflow.check(Range(found, found), call, possible)
        if max_depth >= problem.k:
            compiled.remember(context, key)
        if result is not None:
            return result
        # `out` overlaps an input or itself, or else the values have changed since they were read.
        return call if call.out is None else call._replace(out=call.out.copy())

    def stopwatch(self, problem: Problem) -> tuple[object, Any]:
        return (compiler.host_cpu(), pool.get_limit()), time.perf_counter


CPU = Cpu()


def _as_operand(name: str, given: Any) -> Any:
    return given if isinstance(given, Shaped) else as_array(name, given)


def _as_destination(out: Any) -> Array:
    """In another byte order it is a copy, which `deliver` puts back."""
    if not has_memory(out):
        raise TypeError(f"out must be an array or a tensor, got {type(out).__name__}")
    if hasattr(out, "is_neg") and out.is_neg():
        raise ValueError("out is a negated view, which cannot be written in place")
    array = np.asarray(out) if isinstance(out, np.ndarray) else as_array("out", out)
    if not array.flags.writeable:
        raise ValueError(f"out is read-only (shape {array.shape}, type {array.dtype})")
    return as_array("out", array)


def _enter(context: Context, call: Call) -> Any:
    """The context says how a convolution's windows lie in its image."""
    return entry.enter(context, call.a.image if isinstance(call.a, Windows) else call.a, *call[1:])


def _scanned(array: Any, format: Format) -> Range | None:
    """What the native scan will find, or None where it does not look."""
    if isinstance(array, Windows):
        return _scanned(array.image, format)
    if isinstance(array, Encoded):
        return scan.as_scanned(array.span, format)
    if isinstance(array, Shaped):
        return scan.as_scanned(array.values, format) if isinstance(array, PackedMatrix) else None
    values = distinct(np.asarray(array))
    if format.bits == 8 and values.size > widths.MOST_BYTES:
        return None
    glance = scan.as_scanned(Range.of_values(values.flat[:2048]), format)
    is_settled = glance == Range.of_format(format)
    return glance if is_settled else scan.as_scanned(Range.of_values(values), format)


def _streaming_depth(problem: Problem) -> int:
    """Very deep operands go in slices of K that stay in memory while all tasks read them."""
    rounded, itemsize = problem.rounded(), problem.sums.itemsize
    small = rounded.batch * rounded.m * rounded.n * itemsize <= _SLICE_BYTES // 4
    adds_up = problem.is_plain and problem.out.format.itemsize == itemsize
    if problem.packed or problem.source != STRIDED or not (small and adds_up):
        return sys.maxsize
    bytes_per_k = rounded.m * problem.a.format.itemsize + rounded.n * problem.b.format.itemsize
    return max(_SLICE_BYTES // max(bytes_per_k, 1), 1 << 15)
