"""The names of `lowgemm` that need the kernel generator, and so are loaded at their first use."""

from lowgemm.api.attention import attention, plan_attention
from lowgemm.api.bits import Bits
from lowgemm.api.conv_layer import Conv2d
from lowgemm.api.convolution import conv2d, plan_conv2d
from lowgemm.api.filters import Filters, pack_filters
from lowgemm.api.linear import Linear
from lowgemm.api.matmul import matmul
from lowgemm.api.packed import Packed, pack
from lowgemm.api.plan import Plan, plan
from lowgemm.api.quantize import quantize
from lowgemm.api.threads import get_num_threads, release, set_num_threads
from lowgemm.api.topk import topk
from lowgemm.dispatch.registry import kernels, register, unregister

__all__ = [
    "Bits",
    "Conv2d",
    "Filters",
    "Linear",
    "Packed",
    "Plan",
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
