"""Padding, indexing and joining."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowgemm.graph.expressions import read
from lowgemm.graph.recipes import indexing
from lowgemm.graph.views import View
from lowgemm.model.formats import I32, I64
from lowgemm.torch.backend.arguments import axes_of
from lowgemm.torch.backend.translator import Translator, handles, require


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
    indexing.take(t.graph, out, input, axes_of(input, dim)[0], [index.insert(0, 1 - index.ndim)])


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
    indexing.gather(t.graph, out, input, axes_of(input, dim)[0], index)


@handles("index_copy_")
def _index_copy(t: Translator, out: View, input: View, dim: int, index: View, source: View) -> None:
    require(index.ndim == 1 and source.ndim == out.ndim, "is not implemented for a scalar")
    indexing.scatter(t.graph, out, axes_of(out, dim)[0], index, source)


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
