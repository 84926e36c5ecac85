"""Operators that are more than one formula: layers, norms, reductions, pooling and indexing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowgemm.api.adapters import FilterMemory, Memory
from lowgemm.api.attention import MAX_WIDTH
from lowgemm.graph.expressions import number, read, store
from lowgemm.graph.recipes import indexing, layers, norms, products
from lowgemm.graph.steps import Map
from lowgemm.graph.views import View
from lowgemm.model.formats import BOOL, F32, I32, I64
from lowgemm.model.windows import Convolution
from lowgemm.torch.backend.translator import HANDLERS, Translator, handles, require

_INT8_FROM = 64  # keys; fewer do not pay for being quantized


def _floats(*views: View | None) -> None:
    require(all(x.format.is_float for x in views if x), "is not implemented for integers")


def _axes(x: View, dim: Any) -> list[int]:
    require(x.ndim, "is not implemented for a scalar")
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in given)


def _pair(given: Any, first: int | None = None) -> tuple[int, int]:
    """`first` is for the rows of an image that has only columns."""
    values = [given] if isinstance(given, int) else list(given)
    require(all(isinstance(x, int) for x in values), "has steps that change from call to call")
    return values[0] if first is None else first, values[-1]


def _pixels(x: View) -> View:
    return x.permute(0, 2, 3, 1)


# Products


@handles("lowgemm.linear")
def _layer(
    t: Translator, out: View, x: View, data: View, out_features: int, fuse: bool = True
) -> None:
    _floats(x)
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
    _floats(x)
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
    _floats(input, weight)
    require(all(isinstance(x, int) for x in weight.shape), "has filters whose shape changes")
    rows = 4 - weight.ndim
    out, x, w = (
        each.insert(0, weight.ndim - each.ndim).insert(2, rows) for each in (out, input, weight)
    )
    if padding != "same":
        padding = tuple(
            (size, size)
            for size in _pair(0 if padding == "valid" else padding, 0 if rows else None)
        )
    x, padding = _unpadded(t, x, padding)
    x = x._replace(shape=(x.shape[0], w.shape[1] * groups, *x.shape[2:]))
    steps = [_pair(each, rows or None) for each in (stride, dilation)]
    sizes = Convolution.trusting(_pixels(x).shape, _pixels(w).shape, *steps, padding, groups)  # type: ignore[arg-type, call-arg]
    products.conv2d(t.graph, _pixels(out), _pixels(x), _pixels(w), sizes, bias)


@handles("matmul", "bmm", "mm")
def _matmul(t: Translator, out: View, input: View, other: View) -> None:
    _floats(input, other)
    products.matmul(t.graph, out, input, other)


@handles("linear")
def _linear(t: Translator, out: View, input: View, weight: View, bias: View | None = None) -> None:
    _floats(input, weight)
    products.matmul(t.graph, out, input, weight.permute(*reversed(range(weight.ndim))), bias)


@handles("addmm")
def _addmm(t: Translator, out: View, input: View, mat1: View, mat2: View) -> None:
    _floats(mat1, mat2)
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
    int8_from = _INT8_FROM if t.options.get("attention_bits") == 8 else None
    products.attention(
        t.graph,
        out,
        query,
        key,
        value,
        factor,
        attn_mask,
        group,
        causal=is_causal,
        int8_from=int8_from,
    )


# Norms and reductions


@handles("layer_norm")
def _layer_norm(
    t: Translator,
    out: View,
    input: View,
    normalized_shape: Any,
    weight: View | None = None,
    bias: View | None = None,
    eps: float = 1e-5,
) -> None:
    axes = range(input.ndim - len(normalized_shape), input.ndim)
    norms.normalize(t.graph, out, input, axes, weight, bias, eps, centres=True)


@handles("rms_norm")
def _rms_norm(
    t: Translator,
    out: View,
    input: View,
    normalized_shape: Any,
    weight: View | None = None,
    eps: float | None = None,
) -> None:
    require(eps is not None or input.format == F32, "has no eps")
    axes = range(input.ndim - len(normalized_shape), input.ndim)
    norms.normalize(
        t.graph, out, input, axes, weight, None, 2.0**-23 if eps is None else eps, centres=False
    )


@handles("group_norm")
def _group_norm(
    t: Translator,
    out: View,
    input: View,
    num_groups: int,
    weight: View | None = None,
    bias: View | None = None,
    eps: float = 1e-5,
) -> None:
    groups = num_groups, input.shape[1] // num_groups
    weight, bias = (x and x.split(0, groups).insert(2, input.ndim - 2) for x in (weight, bias))
    out, x = (each.split(1, groups) for each in (out, input))
    norms.normalize(t.graph, out, x, range(2, x.ndim), weight, bias, eps, centres=True)


@handles("batch_norm")
def _batch_norm(
    t: Translator,
    out: View,
    input: View,
    running_mean: View,
    running_var: View,
    weight: View | None = None,
    bias: View | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> None:
    require(not training, "is in training mode")
    norms.batch_norm(t.graph, out, input, running_mean, running_var, weight, bias, eps)


@handles("softmax")
def _softmax(
    t: Translator, out: View, input: View, dim: int, _stacklevel: Any = None, dtype: Any = None
) -> None:
    _floats(input)
    require(
        isinstance(dim, int) and out.format in (input.format, F32),
        "is not implemented for its arguments",
    )
    norms.softmax(t.graph, out, input, _axes(input, dim)[0])


def _reduce(
    name: str,
    t: Translator,
    out: View,
    input: View,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> None:
    require(out.format != BOOL, "is not implemented for bool")
    axes, x = _axes(input, dim), read(input).to(F32 if out.format.is_float else out.format)
    for axis in () if keepdim else axes:
        out = out.insert(axis)
    count = norms.count_of(input, axes)
    value = (
        norms.total(x, count)
        if name == "sum"
        else norms.mean(x, count)
        if name == "mean"
        else x.apply(name)
    )
    t.graph.add(Map.of(input.shape, store(out, value), reduced=axes))


for _name, _kind in {"sum": "sum", "mean": "mean", "amax": "greatest", "amin": "least"}.items():
    HANDLERS[_name] = functools.partial(_reduce, _kind)


@handles("adaptive_avg_pool2d", "adaptive_avg_pool1d")
def _adaptive_pool(t: Translator, out: View, input: View, output_size: Any) -> None:
    axes = [axis for axis in (-2, -1) if out.shape[axis] != input.shape[axis]] or [-1]
    require(all(out.shape[axis] == 1 for axis in axes), "is implemented only for one result")
    _reduce("mean", t, out, input, axes, keepdim=True)


@handles("max_pool2d")
def _max_pool(
    t: Translator,
    out: View,
    input: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> None:
    require(_pair(dilation) == (1, 1), "is not implemented with a dilation")
    indexing.pool(
        t.graph,
        out,
        input,
        _pair(kernel_size),
        _pair(stride or kernel_size),
        _pair(padding),
        mean=False,
    )


@handles("avg_pool2d")
def _avg_pool(
    t: Translator,
    out: View,
    input: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> None:
    _floats(input)
    require(
        not (divisor_override or (ceil_mode and count_include_pad)),
        "is not implemented for its arguments",
    )
    steps = _pair(kernel_size), _pair(stride or kernel_size), _pair(padding)
    indexing.pool(t.graph, out, input, *steps, mean=True, counts_padding=count_include_pad)


# Indexing and joining


@handles("pad")
def _pad(
    t: Translator,
    out: View,
    input: View,
    pad: Sequence[Any],
    mode: str = "constant",
    value: float | None = None,
) -> None:
    require(
        mode == "constant" and input.format.is_float, "is implemented only for a constant float"
    )
    sides = dict(
        zip(reversed(range(input.ndim)), zip(pad[::2], pad[1::2], strict=True), strict=False)
    )
    before = {axis: pair[0] for axis, pair in sides.items() if pair != (0, 0)}
    if before:
        indexing.pad(t.graph, out, input, before, value or 0)
    else:
        t.graph.compute(out, read(input))
    if (
        input.ndim == len(pad) == 4
        and not value
        and all(isinstance(x, int) and x >= 0 for x in pad)
    ):
        t.padded[out] = input, (sides[2], sides[3])


@handles("embedding")
def _embedding(
    t: Translator,
    out: View,
    input: View,
    weight: View,
    padding_idx: Any = None,
    max_norm: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    require(max_norm is None and weight.format.is_float, "is not implemented for its arguments")
    indexing.take(t.graph, out, weight, 0, [input])


@handles("index_select")
def _index_select(t: Translator, out: View, input: View, dim: int, index: View) -> None:
    indexing.take(t.graph, out, input, _axes(input, dim)[0], [index.insert(0, 1 - index.ndim)])


@handles("getitem")
def _index(t: Translator, out: View, input: View, index: Any) -> None:
    indices = list(index) if type(index) is tuple else [index]
    axis = next((i for i, x in enumerate(indices) if x != slice(None)), 0)
    while indices and indices[-1] == slice(None):
        indices.pop()
    is_simple = all(isinstance(x, View) and x.format in (I64, I32) for x in indices[axis:])
    require(
        is_simple and isinstance(input, View) and len(indices) - axis <= 4,
        "is not implemented for its indices",
    )
    indexing.take(t.graph, out, input, axis, indices[axis:], wraps=True)


@handles("gather")
def _gather(t: Translator, out: View, input: View, dim: int, index: View) -> None:
    indexing.gather(t.graph, out, input, _axes(input, dim)[0], index)


@handles("index_copy_")
def _index_copy(t: Translator, out: View, input: View, dim: int, index: View, source: View) -> None:
    require(index.ndim == 1 and source.ndim == out.ndim, "is not implemented for a scalar")
    indexing.scatter(t.graph, out, _axes(out, dim)[0], index, source)


@handles("cat", "concat")
def _cat(t: Translator, out: View, tensors: Sequence[Any], dim: int = 0) -> None:
    indexing.join(t.graph, out, [x for x in tensors if x is not ...], dim % out.ndim)


@handles("stack")
def _stack(t: Translator, out: View, tensors: Sequence[View], dim: int = 0) -> None:
    _cat(t, out, [x.insert(dim % out.ndim) for x in tensors], dim)


@handles("repeat")
def _repeat(t: Translator, out: View, input: View, *repeats: Any) -> None:
    x = input.insert(0, out.ndim - input.ndim)
    counts = repeats[0] if isinstance(repeats[0], list | tuple) else repeats
    for axis in reversed(range(out.ndim)):
        out, x = out.split(axis, (counts[axis], x.shape[axis])), x.insert(axis)
    t.graph.compute(out, read(x))
