"""Products of floats, convolutions and attention."""

from __future__ import annotations

from typing import Any

from lowgemm.graph.expressions import Expr, given, read
from lowgemm.graph.steps import Attention, Graph, Product
from lowgemm.graph.views import View, shared_axes
from lowgemm.model.formats import F32
from lowgemm.model.windows import Convolution


def _plus(bias: View | None, out: View) -> Expr:
    return given(F32) + read(bias.broadcast(out.shape)) if bias else given(F32)


def matmul(graph: Graph, out: View, a: View, b: View, bias: View | None = None) -> None:
    """As NumPy's, vectors included."""
    if b.ndim == 1:
        b, out, bias = b.insert(1), out.insert(out.ndim), bias and bias.insert(bias.ndim)
    if a.ndim == 1:
        a, out = a.insert(0), out.insert(out.ndim - 1)
    graph.add(
        Product(
            a.broadcast(out.shape[:-1], kept=1),
            b.broadcast(out.shape[:-2], kept=2),
            out,
            _plus(bias, out),
        )
    )


def conv2d(
    graph: Graph, out: View, x: View, w: View, sizes: Convolution, bias: View | None
) -> None:
    """In the axes of `lowgemm.conv2d`."""
    x, sizes = subsampled(x, sizes, out)
    if len(shared_axes([w], (1, 2, 3))) > 1:
        w = graph.compute(View.new(w.format, w.shape), read(w))
    stride = sum(axis.strides[0] for axis in shared_axes([w], (1, 2, 3)))  # of one axis, or none
    columns = w.with_axes([(sizes.depth, stride), w.axes[0]])
    convolve(graph, out, graph.contiguous(x), columns, sizes, _plus(bias, out))


def subsampled(x: View, sizes: Convolution, out: View) -> tuple[View, Convolution]:
    """A 1 x 1 window with a stride is a plain product of some of the pixels."""
    if sizes.filters[1:3] != (1, 1) or sizes.is_padded:
        return x, sizes
    for axis, step in enumerate(sizes.stride, 1):
        x = x.narrow(axis, 0, out.shape[axis], step)
    return x, sizes._replace(image=x.shape, stride=(1, 1))  # type: ignore[arg-type]


def convolve(
    graph: Graph, out: View, x: View, b: View, sizes: Convolution, finish: Expr, **rest: Any
) -> None:
    rows = out if out.is_contiguous() else View.new(out.format, out.shape)
    graph.add(
        Product(x, b, rows, finish, windows=None if sizes.is_plain_product else sizes, **rest)
    )
    if rows is not out:
        graph.compute(out, read(rows))


def attention(
    graph: Graph,
    out: View,
    q: View,
    k: View,
    v: View,
    scale: View,
    mask: View | None,
    group: int = 1,
    causal: bool = False,
) -> None:
    """`group` heads of queries share each head of keys and values."""
    rows = out if out.is_contiguous() else View.new(out.format, out.shape)
    batch, to = out.shape[:-2], rows
    q = graph.contiguous(q).broadcast(batch, kept=2)
    mask = mask and mask.broadcast((*out.shape[:-1], k.shape[-2]))
    k, v = map(graph.contiguous, (k, v))
    if group > 1:
        heads = batch[-1] // group, group
        q, to, mask = (x and x.split(len(batch) - 1, heads) for x in (q, to, mask))  # type: ignore[assignment]
        batch, (k, v) = to.shape[:-2], (x.insert(x.ndim - 2) for x in (k, v))
    k, v = (x.broadcast(batch, kept=2) for x in (k, v))
    graph.add(Attention(q, k, v, to, scale, mask, causal, graph.int8_from))
    if rows is not out:
        graph.compute(out, read(rows))
