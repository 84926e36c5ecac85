"""The general path of a call: for one that the native entry has not seen, or cannot read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowgemm.api import checks
from lowgemm.cpu.binding import entry, progress
from lowgemm.dispatch import backends, routes
from lowgemm.model.call import Call, Context
from lowgemm.model.geometry import result_shape


def multiply(given: Call, context: Context) -> Any:
    backend = backends.of(*given.arrays)
    if (result := backend.shortcut(given, context)) is not None:
        return result
    with backend.calling(given):
        checks.check_all_labels(given)
        call, context = backend.adopt(given, context)
        result = backend.repeat(call, context)
        if result is None:
            result = routes.run(backend, checks.checked(call), context)
        return backend.deliver(given, result, context)


def run(*arguments: Any) -> Any:
    """`matmul` without the cost of keywords. It takes the arguments of the native entry."""
    result = entry.enter(*arguments)
    return multiply(Call(*arguments[1:]), arguments[0]) if result is None else result


def with_progress(call: Call, context: Context) -> Any:
    shapes = np.shape(call.a), np.shape(call.b)
    products = math.prod(result_shape(*shapes)) * shapes[0][-1] if all(shapes) else 0
    with progress.bar(products):
        return multiply(call, context)


def as_workspace(buffer: Any) -> Any:
    return backends.of(buffer).as_workspace(buffer)
