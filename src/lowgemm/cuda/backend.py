"""An NVIDIA GPU as a backend. It works on torch tensors, which CuPy's arrays become."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from lowgemm.cuda import interop, tilings, uploads
from lowgemm.cuda.packed import PackedLines
from lowgemm.cuda.product import ADDENDS, Product
from lowgemm.model import devices, formats
from lowgemm.model.backend import Backend, Planned
from lowgemm.model.call import Call, Context
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.formats import BOOL, I8, U8, U64, Format
from lowgemm.model.geometry import Geometry, Shape, Slot
from lowgemm.model.kernel import Kernel
from lowgemm.model.packed import Prepared
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range
from lowgemm.model.stages import Stage
from lowgemm.model.weights import Weights


class Gpu(Backend):
    def calling(self, given: Call) -> Any:
        """Also checks that all arrays that may be large are on one device."""
        places = {
            name: str(interop.device_of(getattr(x, "held", x))) if devices.on_gpu(x) else "the host"
            for slot, (name, x) in enumerate(zip(Call._fields, given.arrays, strict=False))
            if devices.on_gpu(x) or (slot <= Slot.OUT and x is not None)
        }
        if len(set(places.values())) > 1:
            where = ", ".join(f"{name} is on {place}" for name, place in places.items())
            raise ValueError(f"the arrays must be on one device, but {where}")
        return interop.callers_stream(given.a)

    def adopt(self, given: Call, context: Context) -> tuple[Call, Context]:
        call, workspace = Call(*map(interop.as_tensor, given)), context.workspace
        call = call._replace(b=call.b.held) if isinstance(call.b, Prepared) else call
        if getattr(call.output, "source", STRIDED) == STRIDED:
            _check_bytes(a=call.a, b=call.b)
        if workspace is not None:
            if not devices.on_gpu(workspace) or workspace.device != call.a.device:
                raise ValueError(f"workspace must be on {call.a.device}, as a is")
            if any(_overlap(workspace, x) for x in call.arrays):
                raise ValueError("workspace overlaps another argument")
        return call, context

    def deliver(self, given: Call, result: Any, context: Context) -> Any:
        if given.out is None:
            return interop.like(given.a, result)
        torch.autograd.graph.increment_version(result)  # so that autograd notices the write
        if interop.needs_copy(given.out):
            given.out[...] = interop.like(given.out, result)
        return given.out

    def as_workspace(self, buffer: Any) -> Any:
        tensor = interop.as_tensor(buffer)
        if not tensor.is_contiguous():
            raise TypeError("workspace must be a contiguous buffer")
        return tensor.view(-1).view(torch.int8)

    def empty(self, like: Any, shape: Shape, format: Format) -> Any:
        return like.new_empty(shape, dtype=getattr(torch, format.name))

    def pack(self, b: Any) -> Any:
        _check_bytes(b=b)
        with interop.callers_stream(b):
            return PackedLines(interop.as_tensor(b))

    def pack_weights(self, weights: Weights, like: Any) -> Any:
        if weights.group or weights.bits != 8:
            raise ValueError(
                "on a GPU, Linear has 8 bits and no groups; "
                f"this one has {weights.bits} bits and group={weights.group or None}"
            )
        return self.pack(torch.from_numpy(weights.codes).to(interop.device_of(like)).T)

    def range_of(self, array: Any) -> Range:
        """It waits for the GPU."""
        if (format := formats.of(array)) in (BOOL, U64):
            return Range.of_format(format)
        signed = array if format.is_signed or format == U8 else array.long()
        return Range(*map(int, signed.aminmax())) if array.numel() else Range(0, 0)

    def kernels(self) -> tuple[Kernel, ...]:
        return tilings.KERNELS

    def describe(self, call: Call, geometry: Geometry) -> tuple[Problem, dict[Slot, Range | None]]:
        """Only what is on the host is read."""
        device = interop.name_of(call.a.device)
        problem = dataclasses.replace(Problem.of(call, geometry), device=device)
        on_host = (slot for slot in ADDENDS if isinstance(call[slot], int | np.ndarray))
        return problem, {slot: Range.of_values(call[slot]) for slot in on_host}

    def shortcut(self, given: Call, context: Context) -> Any:
        """Plain tensors on the current device need no adopting, and a repeat shows them right."""
        a = given.a
        is_plain = isinstance(a, torch.Tensor) and a.is_cuda and context.workspace is None
        if not is_plain or a.get_device() != torch.cuda.current_device():
            return None
        call = given._replace(b=given.b.held) if isinstance(given.b, Prepared) else given
        result = self.repeat(call, context)
        if result is None or given.out is None:
            return result
        return self.deliver(given, result, context)

    def repeat(self, call: Call, context: Context) -> Any:
        stage = call.output
        uploaded = uploads.of_stage(stage, call.a.device) if isinstance(stage, Stage) else None
        try:
            product = context.launches.get(_key(call, uploaded))
        except TypeError:  # an argument is of the wrong kind, and checking it will say how
            return None
        if product is None or _overwrites_an_input(call):
            return None
        return product(call, uploaded, context.workspace)

    def run(self, planned: Planned, context: Context) -> Any:
        call, tiling = planned.call, planned.kernel
        if _overwrites_an_input(call):
            return call._replace(out=call.out.clone())
        assert isinstance(tiling, tilings.Tiling)
        uploaded = call.output and uploads.of_stage(call.output, call.a.device)
        product = Product(tiling, call, uploaded)
        context.remember(_key(call, uploaded), product)
        return product(call, uploaded, context.workspace)

    def stopwatch(self, problem: Problem) -> tuple[object, Any]:
        clock = functools.partial(tilings.time_when_idle, problem.device)
        return tilings.card(problem.device), clock


GPU = Gpu()


def _check_bytes(**operands: Any) -> None:
    for name, x in operands.items():
        if formats.find(x.dtype) not in (BOOL, I8, U8):
            raise TypeError(
                f"{name} has type {x.dtype}, but on a GPU lowgemm multiplies bool, int8 and "
                "uint8; for floats call torch.matmul"
            )


def _signature(value: Any) -> Any:
    """All that a launch depends on. The values of host addends count, as they bound the sums."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, torch.Tensor):
        return interop.form(value), value.is_cuda
    if isinstance(value, PackedLines):
        return value.shape, value.dtype, value.device
    if isinstance(value, np.ndarray):
        is_whole = formats.find(value.dtype) in formats.INTEGERS
        return value.shape, value.strides, value.dtype, is_whole and Range.of_values(value)
    return type(value), value


def _key(call: Call, uploaded: uploads.Uploaded | None) -> Any:
    stage = uploaded.kind if uploaded else call.output
    return stage, *map(_signature, call.arrays), *call[Slot.PARAMETERS + 1 :]


def _overlap(x: torch.Tensor, y: Any) -> bool:
    if not isinstance(y, torch.Tensor):
        return False
    ours, theirs = x.untyped_storage(), y.untyped_storage()
    return bool(
        ours.data_ptr() < theirs.data_ptr() + theirs.nbytes()
        and theirs.data_ptr() < ours.data_ptr() + ours.nbytes()
    )


def _overwrites_an_input(call: Call) -> bool:
    return call.out is not None and any(
        _overlap(call.out, call[slot]) for slot in (Slot.A, Slot.B, *ADDENDS)
    )
