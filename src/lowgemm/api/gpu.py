"""The path of a call on GPU arrays. Arguments are checked as on the CPU, on stand-ins."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np

import lowgemm.cuda  # noqa: F401  (names the extra if torch or Triton is missing)

# isort: split
import torch

from lowgemm.api import overflow
from lowgemm.api.call import Call
from lowgemm.api.operands import batch_shape, check_operand
from lowgemm.api.packed import Packed
from lowgemm.api.run import Context, low_bits, remember
from lowgemm.cuda import interop, tilings
from lowgemm.cuda.geometry import Geometry
from lowgemm.cuda.launch import Arrays, Launch
from lowgemm.cuda.packed import Lines
from lowgemm.model import devices
from lowgemm.model.numbers import Range, Ranges
from lowgemm.model.problem import BFLOAT16, Array, Layout, Problem, StageKind
from lowgemm.model.stages import Stage
from lowgemm.selection import registry, rule
from lowgemm.selection.rule import Candidate

_ADDENDS = ("a_zero", "b_zero", "bias")

# A stage is immutable, so its parameters are uploaded once for each `interop.current_queue`.
_uploads: weakref.WeakKeyDictionary[Stage, dict[Hashable, Arrays]] = weakref.WeakKeyDictionary()


class Choice(NamedTuple):
    problem: Problem
    candidates: tuple[Candidate, ...]
    geometry: Geometry
    checked: Call  # on stand-ins
    result_type: torch.dtype


def multiply(given: Call, context: Context) -> Any:
    with interop.callers_stream(_lead(given)):
        call, arrays = _bind(given)
        result = run(call, arrays, call.output and call.output.kind, context)
        if given.out is None:
            return interop.like(given.a, result)
        torch.autograd.graph.increment_version(result)  # so that autograd notices the write
        if interop.needs_copy(given.out):
            given.out[...] = interop.like(given.out, result)
        return given.out


def pack(b: Any) -> tuple[Any, Lines]:
    """A stand-in with its shape and type, and its lines."""
    _check_type("b", b)
    stand_in = interop.stand_in(interop.as_tensor(b))
    check_operand("b", stand_in)
    return stand_in, Lines(b)


def as_workspace(buffer: Any) -> torch.Tensor:
    tensor: torch.Tensor = interop.as_tensor(buffer)
    if not tensor.is_contiguous():
        raise TypeError("workspace must be a contiguous buffer")
    return tensor.view(-1).view(torch.int8)


def consider(given: Call) -> Choice:
    with interop.callers_stream(_lead(given)):
        call, arrays = _bind(given)
        return _consider(call, arrays, call.output and call.output.kind)


def _lead(call: Call) -> Any:
    """An operand, after checking that all arrays that may be large are on one device."""
    named = {"a": call.a, "b": call.b._lines.values if getattr(call.b, "_lines", None) else call.b}
    named |= {
        name: x
        for name in ("out", *_ADDENDS)
        if devices.on_gpu(x := getattr(call, name)) or (name == "out" and x is not None)
    }
    places = {
        name: str(interop.device_of(x)) if devices.on_gpu(x) else "the host"
        for name, x in named.items()
    }
    if len(set(places.values())) > 1:
        raise ValueError(
            "the arrays must be on one device, but "
            + ", ".join(f"{n} is on {x}" for n, x in places.items())
        )
    return call.a


def _bind(given: Call) -> tuple[Call, Arrays]:
    """The call with torch tensors, and its tensors and ints by the names that kernels use."""
    call = Call(*map(interop.as_tensor, given))
    device, arrays = call.a.device, {"a": call.a, "b": call.b}
    if isinstance(call.b, Packed) and call.b._lines:
        arrays |= {"b": call.b._lines.values, "b_sums": call.b._lines.sums}
    if call.out is not None:
        arrays["out"] = call.out
    if not all(
        x is None or (type(x) is int and abs(x) < 2**63) or devices.on_gpu(x) for x in call[3:6]
    ):
        checked = _checked(call)  # host parameters take their canonical form before they go over
        call = call._replace(
            **{n: getattr(checked, n) for n in _ADDENDS if not devices.on_gpu(getattr(call, n))}
        )
    for name in _ADDENDS:
        value = getattr(call, name)
        arrays[name] = _host_addend(value, device) if isinstance(value, np.ndarray) else value
    if isinstance(call.output, Stage):
        arrays |= _stage_arrays(call.output, device)
    return call, arrays


def _host_addend(values: Array, device: torch.device) -> torch.Tensor | int:
    """One number travels as an argument of the kernel, and needs no upload."""
    values = low_bits(values)
    return (
        int(values.astype(np.int64).item()) if values.size == 1 else interop.upload(values, device)
    )


def _stage_parameter(name: str, values: Any, device: torch.device) -> torch.Tensor | np.generic:
    if not devices.on_gpu(values):
        return values.flat[0] if values.size == 1 else interop.upload(values, device)
    tensor: torch.Tensor = interop.as_tensor(values)
    if tensor.device != device:
        raise ValueError(f"the stage's {name} is on {tensor.device}, but a is on {device}")
    return tensor


def _stage_arrays(stage: Stage, device: torch.device) -> Arrays:
    queue = interop.current_queue(device)
    uploads = _uploads.setdefault(stage, {}) if queue else {}
    if queue not in uploads:
        uploads[queue] = {
            "offset" if name == "bias" else name: _stage_parameter(name, values, device)
            for name, values in stage.parameters.items()
        }
    return uploads[queue]


def _check_type(name: str, operand: Any) -> None:
    if str(operand.dtype).removeprefix("torch.") not in ("bool", "int8", "uint8"):
        raise TypeError(
            f"{name} has type {operand.dtype}, but on a GPU lowgemm multiplies bool, int8 and "
            "uint8; for floats call torch.matmul"
        )


def _checked(call: Call) -> Call:
    _check_type("a", call.a)
    _check_type("b", call.b)
    for name, zero, axis in (
        ("a_zero", call.a_zero, -1),
        ("b_zero", call.b_zero, -min(call.b.ndim, 2)),
    ):
        if isinstance(zero, torch.Tensor) and devices.on_gpu(zero):
            along_k = zero.ndim >= -axis and zero.shape[axis] > 1 and zero.stride(axis)
            if zero.is_floating_point() or (along_k and zero.ndim > 1):
                raise ValueError(
                    f"on a GPU, {name} must hold integers and have size 1 along K; "
                    f"got {zero.dtype} of shape {tuple(zero.shape)}"
                )
    stand_ins = (
        interop.stand_in(x) if isinstance(x, torch.Tensor) and devices.on_gpu(x) else x
        for x in call
    )
    return Call(*stand_ins).converted().checked()


def _consider(call: Call, arrays: Arrays, stage: StageKind | None) -> Choice:
    checked = _checked(call)
    dtype = checked.result_type
    result_type = (
        torch.bfloat16
        if call.output is not None and dtype == BFLOAT16
        else getattr(torch, dtype.name)
    )
    if call.out is not None and call.out.dtype != result_type:
        raise TypeError(f"out has type {call.out.dtype}, but the result has type {result_type}")
    tensors = {"out": torch.empty(checked.shape, device="meta")} | {
        n: x for n, x in arrays.items() if isinstance(x, torch.Tensor)
    }
    geometry = Geometry.of(tensors, batch_shape(checked.a.shape, checked.b.shape))
    m, n, k = geometry[:3]

    def layout(name: str, dtype: Any, rows: int, columns: int) -> Layout:
        return Layout(dtype, *geometry.strides[name].steps(rows, columns))

    a, b, out = (
        layout("a", checked.a.dtype, m, k),
        layout("b", checked.b.dtype, k, n),
        layout("out", dtype, m, n),
    )
    present: dict[str, Any] = {
        name: out
        for name in _ADDENDS
        if isinstance(arrays.get(name), torch.Tensor) or arrays.get(name)
    }
    problem = Problem(
        *(m, n, k, math.prod(geometry.batch), a, b, out, (a.dtype, b.dtype)),
        **present,
        stage=stage,
        packed="b_sums" in arrays,
        accumulate=bool(call.accumulate),
        device=interop.name_of(arrays["a"].device),
    )
    return Choice(
        problem, registry.candidates(problem, call.kernel), geometry, checked, result_type
    )


class _Prepared(NamedTuple):
    launch: Launch
    checked: Call
    result_type: torch.dtype
    proved: bool  # by types and K alone


def _signature(value: Any) -> Any:
    """What a prepared launch depends on. An addend's int counts, as it bounds the sums."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return value.dtype if isinstance(value, np.generic) else value


def run(call: Call, arrays: Arrays, stage: StageKind | None, context: Context) -> torch.Tensor:
    key = (stage, call.b.dtype, *call[7:], *((name, _signature(x)) for name, x in arrays.items()))
    try:
        prepared = context.launches.get(key)
    except TypeError:  # an option is unhashable, and checking it will say what is wrong
        prepared = None
    host_values = any(isinstance(x, np.ndarray) for x in call[3:6])
    if prepared is None:
        problem, candidates, geometry, checked, result_type = _consider(call, arrays, stage)
        tiling = rule.choose(candidates, problem)
        assert isinstance(tiling, tilings.Tiling)
        offsets = (-128 * (problem.a.dtype == np.uint8), -128 * (problem.b.dtype == np.uint8))
        proved = not host_values and _fits(call, checked, scan=False)
        prepared = _Prepared(
            Launch(tiling, problem, geometry, offsets), checked, result_type, proved
        )
        remember(context, key, prepared)
    launch, checked, result_type, proved = prepared
    if (
        call.overflow != "wrap"
        and (host_values or not proved)
        and not _fits(call, checked, scan=False)
    ):
        _rule_out_overflow(call, checked)

    out, workspace = arrays.get("out"), context.workspace
    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
    if workspace is not None:
        if not devices.on_gpu(workspace) or workspace.device != call.a.device:
            raise ValueError(f"workspace must be on {call.a.device}, as a is")
        if any(_overlap(workspace, x) for x in tensors.values()):
            raise ValueError("workspace overlaps another argument")
    if out is None:
        result = torch.empty(checked.shape, dtype=result_type, device=call.a.device)
        launch(arrays | {"out": result}, context.workspace)
        return result
    if any(_overlap(out, x) for name, x in tensors.items() if name != "out"):
        draft = out.clone()
        out.copy_(run(call._replace(out=draft), arrays | {"out": draft}, stage, context))
    else:
        launch(arrays, context.workspace)
    return cast(torch.Tensor, out)


def _overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    ours, theirs = x.untyped_storage(), y.untyped_storage()
    return bool(
        ours.data_ptr() < theirs.data_ptr() + theirs.nbytes()
        and theirs.data_ptr() < ours.data_ptr() + ours.nbytes()
    )


def _range(value: Any, scan: bool) -> Range:
    if isinstance(value, Packed):
        return Range.of_type(value.dtype)
    if not (isinstance(value, torch.Tensor) and devices.on_gpu(value)):
        return Range.of_values(0 if value is None else value)
    if not scan or value.dtype in (torch.bool, torch.uint64):
        return Range.of_type(interop.numpy_type(value.dtype))
    signed = value if value.is_signed() or value.dtype == torch.uint8 else value.long()
    return Range(*map(int, signed.aminmax())) if value.numel() else Range(0, 0)


def _fits(call: Call, checked: Call, scan: bool, dtype: Any = None) -> bool:
    """With `scan`, this waits for the GPU."""
    values = (
        call.a,
        call.b,
        call.a_zero,
        call.b_zero,
        call.bias,
        call.out if call.accumulate else None,
    )
    ranges = Ranges(*(_range(x, scan) for x in values))
    return bool(
        call.a.shape[-1] <= overflow.safe_depth(ranges, dtype or overflow.checked_type(checked))
    )


def _rule_out_overflow(call: Call, checked: Call) -> None:
    """By scanning the arguments, and failing that by computing the sums in int64."""
    if _fits(call, checked, scan=True):
        return
    if not _fits(call, checked, scan=True, dtype=np.dtype(np.int64)):
        raise OverflowError(
            'the sum may pass int64, which the GPU cannot check; pass overflow="wrap"'
        )
    out = call.out.to(torch.int64, copy=True) if call.accumulate else None
    wider = call._replace(out=out, output=None, dtype=np.int64, overflow="wrap", kernel=None)
    overflow.check(_range(multiply(wider, Context({})), scan=True), checked)
