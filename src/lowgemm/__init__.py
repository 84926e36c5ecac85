"""Exact, fast, low-precision matrix multiplication."""

from lowgemm.api.matmul import matmul
from lowgemm.api.packed import Packed, pack
from lowgemm.api.plan import Plan, plan
from lowgemm.api.runtime import get_num_threads, release, set_num_threads
from lowgemm.model.errors import NoKernelError
from lowgemm.model.kernel import Attribute, Kernel
from lowgemm.model.problem import Problem
from lowgemm.model.stages import Blend, Dequantize, Multiplier, Requantize
from lowgemm.selection.registry import kernels, register, unregister
from lowgemm.selection.rule import Select

__version__ = "0.1.0"

__all__ = [
    "Attribute",
    "Blend",
    "Dequantize",
    "Kernel",
    "Multiplier",
    "NoKernelError",
    "Packed",
    "Plan",
    "Problem",
    "Requantize",
    "Select",
    "get_num_threads",
    "kernels",
    "matmul",
    "pack",
    "plan",
    "register",
    "release",
    "set_num_threads",
    "unregister",
]
