"""The path of a call that the native entry has not seen, or cannot vouch for."""

from __future__ import annotations

import importlib
import math
import operator
import sys
from types import ModuleType
from typing import Any

import numpy as np

from lowgemm.api import overflow, wide
from lowgemm.api.call import Call
from lowgemm.api.operands import result_shape
from lowgemm.api.run import Context, can_check, consider, run
from lowgemm.cpu.runtime import entry, progress, tensors
from lowgemm.model import devices, forking
from lowgemm.model.numbers import Range


def uses_gpu(call: Call) -> bool:
    return any(map(devices.on_gpu, call[:6]))


def gpu_path() -> ModuleType:
    with forking.lock:
        return importlib.import_module("lowgemm.api.gpu")


def as_workspace(buffer: Any) -> Any:
    if devices.on_gpu(buffer):
        return gpu_path().as_workspace(buffer)
    try:
        if not isinstance(buffer, np.ndarray) and hasattr(buffer, "__dlpack__"):
            with tensors.writing(buffer):
                buffer = np.from_dlpack(buffer)
        workspace = np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise TypeError(f"workspace must be a contiguous buffer: {error}") from None
    if not workspace.flags.writeable or getattr(buffer, "dtype", workspace.dtype) == np.object_:
        raise ValueError("workspace must be writable, and hold no Python objects")
    return workspace


def dispatch(call: Call, context: Context) -> Any:
    """What `matmul` does, for callers with a context of their own."""
    if uses_gpu(call):
        return gpu_path().multiply(call, context)
    if context.workspace is not None:
        if not isinstance(context.workspace, np.ndarray):
            raise ValueError("workspace is on a GPU, but the operands are on the host")
        for name, x in zip(call._fields[:6], call, strict=False):
            if hasattr(x, "__dlpack__") and np.may_share_memory(context.workspace, x):
                raise ValueError(f"workspace overlaps {name}")
    result = entry.enter(*context, *call)
    return multiply(call, context) if result is None else result


def with_progress(call: Call, context: Context) -> Any:
    shapes = np.shape(call.a), np.shape(call.b)
    products = math.prod(result_shape(*shapes)) * shapes[0][-1] if all(shapes) else 0
    with progress.bar(products):
        return dispatch(call, context)


def multiply(given: Call, context: Context) -> Any:
    if uses_gpu(given):
        return gpu_path().multiply(given, context)
    torch = sys.modules.get("torch")
    from_torch = torch and (isinstance(given.a, torch.Tensor) or isinstance(given.b, torch.Tensor))
    in_bfloat16, result = given.in_bfloat16, None
    if from_torch:
        tensors.admit(torch)
    if in_bfloat16:
        if not (torch and from_torch):
            raise TypeError("bfloat16 results are for torch tensors, as NumPy has no such type")
        # Kept apart, where a call with NumPy arrays does not find them.
        context = context._replace(launches=context.launches.setdefault("bfloat16", {}))
    call = given.converted()
    with tensors.writing(given.out):
        if any(map(operator.is_not, given, call)):
            result = entry.enter(*context, *call)
        if result is None:
            result = _compute(call.checked(), context)
            if call.out is not None and result is not call.out:
                call.out[...] = result
    if given.out is not None:
        return given.out
    if torch and from_torch:
        tensor = torch.from_numpy(np.asarray(result))
        return tensor.view(torch.bfloat16) if in_bfloat16 else tensor
    return result


def _compute(call: Call, context: Context) -> Any:
    """The result, which is `call.out` itself only if that could be written in place."""
    if math.prod(call.shape) * call.result_type.itemsize > sys.maxsize:
        raise MemoryError(f"a result of shape {call.shape} is larger than any address space")
    if call.output and any(map(devices.on_gpu, call.output.parameters.values())):
        raise ValueError("the stage's parameters are on a GPU, but the operands are on the host")
    choice = consider(call)
    if can_check(choice):
        return run(choice, context)
    total = wide.true_sum(call, choice, context._replace(launches={}))
    if call.overflow == "raise" and not call.is_float:
        overflow.check(Range.of_values(total), call)
    return wide.finish(call._replace(out=choice.call.out), total)
