"""The path of a call that the native entry has not seen, or cannot vouch for."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

import numpy as np

from lowgemm.api import overflow, wide
from lowgemm.api.call import Call
from lowgemm.api.run import Context, consider, run
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.runtime import entry
from lowgemm.model.numbers import Range


def multiply(given: Call, context: Context) -> Any:
    call, result = given.converted(), None
    if any(map(operator.is_not, given, call)):
        result = entry.enter(context.launches, context.workspace, *call)
    if result is None:
        result = _compute(call.checked(), context)
        if call.out is not None and result is not call.out:
            call.out[...] = result
    if given.out is not None:
        return given.out
    torch = sys.modules.get("torch")
    if torch and (isinstance(given.a, torch.Tensor) or isinstance(given.b, torch.Tensor)):
        return torch.from_numpy(np.asarray(result))
    return result


def _compute(call: Call, context: Context) -> Any:
    """The result, which is `call.out` itself only if that could be written in place."""
    if math.prod(call.shape) * call.result_type.itemsize > sys.maxsize:
        raise MemoryError(f"a result of shape {call.shape} is larger than any address space")
    choice, depth = consider(call), call.a.shape[-1]
    if isinstance(choice.kernel, CpuKernel) and (
        depth <= choice.safe_depth()
        or 0 in call.shape
        or depth <= overflow.safe_depth(overflow.actual_ranges(call), overflow.checked_type(call))
    ):
        return run(choice, context)
    total = wide.true_sum(call, choice, context._replace(launches=None))
    if call.overflow == "raise" and not call.is_float:
        overflow.check(Range.of_values(total), call)
    return wide.finish(call._replace(out=choice.call.out), total)
