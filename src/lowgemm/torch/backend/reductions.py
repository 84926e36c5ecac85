"""Norms, reductions and pooling."""

from __future__ import annotations

import functools
from typing import Any

from lowgemm.graph.expressions import read, store
from lowgemm.graph.recipes import indexing, norms
from lowgemm.graph.steps import Map
from lowgemm.graph.views import View
from lowgemm.model.formats import BOOL, F32
from lowgemm.torch.backend.arguments import axes_of, need_floats, pair_of
from lowgemm.torch.backend.translator import HANDLERS, Translator, handles, require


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
    need_floats(input)
    require(
        isinstance(dim, int) and out.format in (input.format, F32),
        "is not implemented for its arguments",
    )
    norms.softmax(t.graph, out, input, axes_of(input, dim)[0])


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
    axes, x = axes_of(input, dim), read(input).to(F32 if out.format.is_float else out.format)
    for axis in () if keepdim else axes:
        out = out.insert(axis)
    count = norms.count_of(input, axes)
    adding = {"sum": norms.total, "mean": norms.mean}.get(name)
    value = adding(x, count) if adding else x.apply(name)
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
    require(pair_of(dilation) == (1, 1), "is not implemented with a dilation")
    indexing.pool(
        t.graph,
        out,
        input,
        pair_of(kernel_size),
        pair_of(stride or kernel_size),
        pair_of(padding),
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
    need_floats(input)
    require(
        not (divisor_override or (ceil_mode and count_include_pad)),
        "is not implemented for its arguments",
    )
    steps = pair_of(kernel_size), pair_of(stride or kernel_size), pair_of(padding)
    indexing.pool(t.graph, out, input, *steps, mean=True, counts_padding=count_include_pad)
