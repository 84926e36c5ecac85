"""What `lowgemm.compat`, `lowgemm.torch` and `lowgemm.dask` may use beyond the public names."""

from __future__ import annotations

import functools
from typing import Any

from lowgemm.api import checks
from lowgemm.api.matmul import CONTEXT
from lowgemm.api.multiply import as_workspace, run
from lowgemm.cpu import isa
from lowgemm.cpu.backend import CPU
from lowgemm.cpu.binding import flat_buffers, regroup, tensors
from lowgemm.cpu.filter_memory import FilterMemory
from lowgemm.cpu.layer_memory import Memory
from lowgemm.dispatch import planning, routes
from lowgemm.dispatch.registry import Choice
from lowgemm.dispatch.true_sums import TrueSums, empty_operands
from lowgemm.model.call import Call, Context
from lowgemm.model.formats import I8

__all__ = [
    "CONTEXT",
    "Choice",
    "FilterMemory",
    "Memory",
    "as_workspace",
    "checked",
    "empty_operands",
    "flat_buffers",
    "regroup",
    "run",
    "tensors",
]

workspace_bytes = functools.partial(planning.workspace_bytes, CPU)


def has_byte_dot() -> bool:
    """Whether this CPU multiplies int8 several times as fast as float32."""
    return isa.packer(I8)[1].group >= 4


def checked(call: Call) -> Call:
    """A call on host arrays, or on `Shaped` ones, in the form that the engine takes."""
    checks.check_all_labels(call)
    return checks.checked(CPU.adopt(call, CONTEXT)[0])


def python_integers(call: Call, context: Context) -> Any:
    """The sums of a checked call, however large."""
    again = functools.partial(routes.run, CPU, context=context)
    return TrueSums(CPU, again, planning.plan(CPU, call)[0], None).form(call)
