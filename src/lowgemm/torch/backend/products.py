"""Layers, products, convolutions and attention."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowgemm.api.adapters import FilterMemory, Memory
from lowgemm.api.attention import MAX_WIDTH
from lowgemm.graph.expressions import number
from lowgemm.graph.recipes import layers, products
from lowgemm.graph.views import View
from lowgemm.model.formats import F32
from lowgemm.model.windows import Convolution
from lowgemm.torch.backend.arguments import need_floats, pair_of
from lowgemm.torch.backend.translator import Translator, handles, require


def _pixels(x: View) -> View:
    return x.permute(0, 2, 3, 1)


@handles("lowgemm.linear")
def _layer(
    t: Translator, out: View, x: View, data: View, out_features: int, fuse: bool = True
) -> None:
    need_floats(x)
    memory = Memory(t.bytes_of(data))
    require(memory.is_native, "has weights that were packed for another CPU")
    t.graph.checks += [(x.shape[-1], memory.form.depth), (out.shape[-1], memory.form.rows)]
    x, out = (
        each._replace(shape=(*each.shape[:-1], size))
        for each, size in ((x, memory.form.depth), (out, memory.form.rows))
    )
    layers.linear(t.graph, out, x, data, memory, fuse)


@handles("lowgemm.conv2d")
def _conv_layer(
    t: Translator, out: View, x: View, data: View, form: list[int], in_planes: bool, fuse: bool
) -> None:
    need_floats(x)
    memory = FilterMemory(t.bytes_of(data))
    require(
        memory.is_native and memory.form.numbers() == list(form),
        "has weights that were packed for another CPU",
    )
    x, padding = _unpadded(t, x, memory.form.padding)
    layers.conv2d(t.graph, _pixels(out), _pixels(x), data, memory, padding, fuse)


def _unpadded(t: Translator, x: View, padding: Any) -> tuple[View, Any]:
    """A convolution pads for nothing."""
    if x not in t.padded or isinstance(padding, str):
        return x, padding
    x, more = t.padded[x]
    return x, tuple((a + c, b + d) for (a, b), (c, d) in zip(padding, more, strict=True))


@handles("conv1d", "conv2d")
def _conv(
    t: Translator,
    out: View,
    input: View,
    weight: View,
    bias: View | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> None:
    need_floats(input, weight)
    require(all(isinstance(x, int) for x in weight.shape), "has filters whose shape changes")
    rows = 4 - weight.ndim
    out, x, w = (
        each.insert(0, weight.ndim - each.ndim).insert(2, rows) for each in (out, input, weight)
    )
    if padding != "same":
        padding = tuple(
            (size, size)
            for size in pair_of(0 if padding == "valid" else padding, 0 if rows else None)
        )
    x, padding = _unpadded(t, x, padding)
    x = x._replace(shape=(x.shape[0], w.shape[1] * groups, *x.shape[2:]))
    steps = [pair_of(each, rows or None) for each in (stride, dilation)]
    sizes = Convolution.trusting(_pixels(x).shape, _pixels(w).shape, *steps, padding, groups)  # type: ignore[arg-type, call-arg]
    products.conv2d(t.graph, _pixels(out), _pixels(x), _pixels(w), sizes, bias)


@handles("matmul", "bmm", "mm")
def _matmul(t: Translator, out: View, input: View, other: View) -> None:
    need_floats(input, other)
    products.matmul(t.graph, out, input, other)


@handles("linear")
def _linear(t: Translator, out: View, input: View, weight: View, bias: View | None = None) -> None:
    need_floats(input, weight)
    products.matmul(t.graph, out, input, weight.permute(*reversed(range(weight.ndim))), bias)


@handles("addmm")
def _addmm(t: Translator, out: View, input: View, mat1: View, mat2: View) -> None:
    need_floats(mat1, mat2)
    products.matmul(t.graph, out, mat1, mat2, input)


@handles("scaled_dot_product_attention")
def _attention(
    t: Translator,
    out: View,
    query: View,
    key: View,
    value: View,
    attn_mask: View | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    require(not dropout_p, "drops weights at random")
    require(query.format == key.format == value.format, "has mixed types")
    require(
        all(not isinstance(x.shape[-1], int) or x.shape[-1] <= MAX_WIDTH for x in (key, value)),
        "is too wide",
    )
    group: Any = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    require(
        isinstance(group, int) and (not enable_gqa or key.shape[-3] == value.shape[-3]),
        "has heads that change",
    )
    if scale is None and isinstance(query.shape[-1], int):
        scale = query.shape[-1] ** -0.5
    if scale is None:
        factor = t.graph.compute(
            View.new(F32, ()), number(query.shape[-1], F32).apply("sqrt").inverse()
        )
    else:
        factor = View.of_constant(np.array(scale, np.float32))
    products.attention(t.graph, out, query, key, value, factor, attn_mask, group, is_causal)
