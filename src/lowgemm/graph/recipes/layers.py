"""Quantized layers, which a graph reads from the bytes of one of its inputs."""

from __future__ import annotations

import math
from typing import Any

from lowgemm.cpu import filter_memory, layer_memory
from lowgemm.graph.expressions import Expr, given, read, store
from lowgemm.graph.recipes import products
from lowgemm.graph.steps import Graph, Map, Packing, Product, Quantizing
from lowgemm.graph.views import View, dense
from lowgemm.model import formats
from lowgemm.model.filter_weights import WIDE
from lowgemm.model.formats import BOOL, F32, I8, I16, I32, I64, U8, Format
from lowgemm.model.ranges import Range
from lowgemm.model.symbolic import Size, symbol
from lowgemm.model.windows import Convolution

_LEAST_SCALE = 2.0**-126


def _part(data: View, offset: Size, format: Format, *shape: int) -> View:
    return View(data.buffer, format, shape, dense(shape, format.itemsize), data.offset + offset)


def _header_word(data: View, header: Any, name: str) -> Size:
    return symbol(
        "word", symbol("address", data.buffer.input), data.offset + getattr(header, name).offset
    )


def _expect(graph: Graph, data: View, header: Any, example: bytes) -> None:
    """The graph is then for any layer of the example's kind."""
    graph.checks.append((_header_word(data, header, "kind"), header.from_buffer_copy(example).kind))


def linear(
    graph: Graph,
    out: View,
    x: View,
    data: View,
    example: layer_memory.Memory,
    fuses: bool,
    part: Size = 0,
) -> None:
    """`part` picks one of a layer's experts."""
    form, matrix, header = example.form, example.matrix(), layer_memory.Header
    _expect(graph, data, header, example.header)
    rows, start = matrix.shape[1], data.offset + form.start + part * form.part_bytes
    vectors = {"scale": F32, "centred": BOOL, "bias": F32}
    quantizing = Quantizing(
        header.from_buffer_copy(example.header).inputs,
        _header_word(data, header, "inputs"),
        _part(data, form.offsets["balance"], F32),
        tuple(
            _part(data, form.offsets[name] + part * rows * format.itemsize, format, rows)
            for name, format in vectors.items()
        ),
    )
    x, out = (each.insert(0, each.ndim == 1) for each in (graph.contiguous(x), out))
    b = View(data.buffer, formats.of(matrix), matrix.shape, (0, 0), start)
    finish = given(F32).activated(form.activation)
    packing = Packing(matrix.storage.format, form.group)
    graph.add(Product(x, b, out, finish, form.source, packing, quantizing, fuses=fuses))


def conv2d(
    graph: Graph,
    out: View,
    x: View,
    data: View,
    example: filter_memory.FilterMemory,
    padding: Any = None,
    fuses: bool = True,
) -> None:
    """Both are (N, H, W, C). A `padding` takes the place of the layer's own."""
    form, places, count = example.form, example.places, example.form.shape[0]
    _expect(graph, data, filter_memory.Header, example.header)
    sizes = Convolution.trusting(x.shape, *form[:3], padding or form.padding, form.groups)
    x, sizes = products.subsampled(x, sizes, out)
    # Seven bits are signed, as Winograd's tile takes them.
    format, least = (I16, 0) if form.bits == WIDE else (U8, 0) if form.bits == 8 else (I8, -64)
    span = Range(least, least + 2 * form.levels + 1)
    codes, scale, zero = _quantized(graph, graph.contiguous(x), format, span)

    factors = [
        read(_part(data, at, F32, count).broadcast(out.shape)) for at in (places.scale, places.bias)
    ]
    real = given(I32).to(F32) * read(scale.broadcast(out.shape)) * factors[0] + factors[1]
    b = _part(data, places.filters, form.format, math.prod(form.shape[1:]), count)
    rest = {"a_zero": zero.broadcast(out.shape), "ranges": (span, Range(-form.levels, form.levels))}
    if places.storage:
        b = b._replace(strides=(0, 0))
        rest = rest | {"packing": Packing(places.storage.format, 0, places.part_stride)}
    products.convolve(
        graph, out, codes, b, sizes, real.activated(form.activation), fuses=fuses, **rest
    )


def _quantized(graph: Graph, x: View, format: Format, span: Range) -> tuple[View, View, View]:
    """Codes, and each image's scale and zero point. The scale is NaN if the image is not finite."""
    by_row, by_image = (*x.shape[:2], 1, 1), (x.shape[0], 1, 1, 1)
    ends = {name: View.new(F32, by_row) for name in ("least", "greatest")}  # threads share rows
    graph.add(
        Map.of(
            x.shape, *(store(to, read(x).apply(name)) for name, to in ends.items()), reduced=(2, 3)
        )
    )

    low = read(ends["least"]).apply("least").min(0)
    high = read(ends["greatest"]).apply("greatest").max(0)
    # One step is spare, so that rounding the zero point cannot take a value out of the span.
    steps = span.high - span.low - 1
    step = (high / steps - low / steps).max(_LEAST_SCALE)
    point: Expr = (-low / step + 0.49).apply("nearest") + span.low
    scale, inverse, zero = (View.new(each, by_image) for each in (F32, F32, I64))
    stores = store(scale, step + (step - step)), store(inverse, step.inverse()), store(zero, point)
    graph.add(Map.of(by_row, *stores, reduced=(1,)))

    whole = (read(x) * read(inverse)).apply("nearest") + read(zero).to(I32)
    return graph.compute(View.new(format, x.shape), whole), scale, zero
