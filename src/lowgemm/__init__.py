"""Exact, fast, low-precision matrix multiplication."""

import importlib
import sys
from typing import TYPE_CHECKING

from lowgemm import thread_control
from lowgemm.model import forking
from lowgemm.model.errors import NoKernelError
from lowgemm.model.kernel import Attribute, Kernel
from lowgemm.model.problem import Problem
from lowgemm.model.quantized import Quantized
from lowgemm.model.stages import Blend, Dequantize, Multiplier, Requantize
from lowgemm.selection.rule import Select

__version__ = "0.1.0"

__all__ = [
    "Attribute",
    "Bits",
    "Blend",
    "Conv2d",
    "Dequantize",
    "Filters",
    "Kernel",
    "Linear",
    "Multiplier",
    "NoKernelError",
    "Packed",
    "Plan",
    "Problem",
    "Quantized",
    "Requantize",
    "Select",
    "attention",
    "conv2d",
    "get_num_threads",
    "kernels",
    "matmul",
    "pack",
    "pack_filters",
    "plan",
    "plan_attention",
    "plan_conv2d",
    "quantize",
    "register",
    "release",
    "set_num_threads",
    "topk",
    "unregister",
]

thread_control.register(sys.modules[__name__])


def __dir__() -> list[str]:
    return __all__


if TYPE_CHECKING:
    from lowgemm.api.public import *  # noqa: F403
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'lowgemm' has no attribute {name!r}")
        with forking.lock:
            public = importlib.import_module("lowgemm.api.public")
        globals().update({each: getattr(public, each) for each in public.__all__})
        globals().pop("__getattr__", None)  # while it exists, CPython looks attributes up slowly
        return globals()[name]
