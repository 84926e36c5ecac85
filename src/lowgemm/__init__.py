"""Exact, fast, low-precision matrix multiplication.

Multiplying
    matmul(a, b)              a @ b, exact for integers, with zero points, a bias and a stage
    pack(b), Bits(data, bits) an operand that is reused, and one of 1, 2 or 4 bits
    Requantize, Dequantize    stages, which turn sums into bytes or floats inside the kernel
    conv2d(x, w)              the same on the windows of images
    attention(q, k, v)        softmax(q @ k.mT * scale) @ v
    topk(queries, corpus, k)  each query's best rows

Layers and models
    Linear, Conv2d            floats in and out, int8 inside, with no calibration data
    quantize(x)               floats as integers with scales
    lowgemm.torch             compile(model) and quantize(model), for PyTorch

Control
    plan(a, b)                shows and fixes the choice of kernel
    set_num_threads(n)        the most threads for one call
"""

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

__version__ = "0.2.0"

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
        public = forking.locked(importlib.import_module)("lowgemm.api.public")
        globals().update({each: getattr(public, each) for each in public.__all__})
        globals().pop("__getattr__", None)  # while it exists, CPython looks attributes up slowly
        return globals()[name]
