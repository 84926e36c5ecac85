"""The problems that `lowgemm verify` gives each kernel, with the results that they must have."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import lowgemm as lg
from lowgemm import reference
from lowgemm.api.conditioning import from_floats
from lowgemm.api.given_weights import Groups, from_groups
from lowgemm.cpu import catalog, isa
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.operands import grouped, panels
from lowgemm.model import formats
from lowgemm.model.formats import Array
from lowgemm.model.ranges import Range
from lowgemm.model.weights import Weights

# For each family: operand types that need it, and the options under which it may run.
_FAMILIES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "int8": (["int8 int8", "uint8 int8", "uint8 uint8"], {}),
    "int7": (["int8 int8", "uint8 uint8"], {}),
    "int16": (["int16 int16"], {}),
    "int16wrap": (["int16 int16"], {"dtype": np.int32, "overflow": "wrap"}),
    "int32": (["int32 int32"], {"overflow": "wrap"}),
    "int64": (["int64 int64"], {"overflow": "wrap"}),
    "float32": (["float32 float16", "float32 int8", "bfloat16 float8_e5m2"], {}),
    "float64": (["float64 float64", "int32 float32"], {}),
    "bfloat16": (
        ["bfloat16 bfloat16", "float8_e4m3fn float4_e2m1fn", "bfloat16 float8_e4m3fn"],
        {},
    ),
    "bits": (["bits bits"], {}),
}
# Ragged on every axis, deep enough for several slabs, and large enough for threads.
_SHAPES = ((9, 150, 131), (37, 203, 330), (11, 21, 4200))
_SCANNED_SHAPES = ((97, 150, 131), (101, 99, 4204))


def _values(rng: np.random.Generator, name: str, shape: tuple[int, int]) -> Array:
    """Floats are small whole numbers, so that their sums are exact in any order."""
    format = formats.BY_NAME[name]
    if format.is_float:
        return rng.integers(-4, 5, shape).astype(np.float32).astype(name)
    low, high = Range.of_format(format)
    values = rng.integers(low, high, shape, formats.integer(format.itemsize, low < 0).dtype, True)
    values[0], values[:, 0], values[-1] = low, low, high
    return values.view(format.dtype)


def _cases(kernel: CpuKernel) -> Iterator[tuple[Array, Any, dict[str, Any]]]:
    rng, family = np.random.default_rng(0), kernel.name.split("_")[1]
    a: Array
    b: Array
    if kernel.method == "popcount":
        for (m, n, k), (low, high) in itertools.product(_SCANNED_SHAPES, [(0, 2), (-1, 2), (0, 3)]):
            a, b = (rng.integers(low, high, shape, np.int8) for shape in ((m, k), (k, n)))
            yield from ((a, right, {}) for right in (b, np.asfortranarray(b)))
        return
    pairs, options = _FAMILIES[family]
    narrow = kernel.method == "winograd" or kernel.dot.b_values
    for pair in filter(can_be_made, pairs):
        for m, n, k in _SCANNED_SHAPES if narrow else _SHAPES:
            a, b = map(_values, (rng, rng), pair.split(), ((m, k), (k, n)))
            if narrow:  # bool is narrow on any CPU, without a scan
                a, b = (x >> 2 if catalog.gains_from_narrow_bytes() else x > 0 for x in (a, b))
            b = np.asfortranarray(b) if kernel.method == "dots" else b
            yield a, lg.pack(b) if kernel.method == "stream" else b, options
        if kernel.method == "tiled":  # three rows are too few for a scan
            packed = lg.pack(np.asfortranarray(b))
            yield from ((rows, packed, options) for rows in ([a] if narrow else [a, a[:3]]))
    if family == "int8":
        stage = lg.Requantize(rng.uniform(1e-5, 1e-4, n), zero=3)
        zeros = {"a_zero": 120, "b_zero": 0 if kernel.method == "winograd" else b[1]}
        right = lg.pack(b) if kernel.method == "stream" else b
        yield a, right, zeros | {"bias": b[2], "output": stage}
        if kernel.method == "tiled":
            yield from ((rows, lg.pack(b >> 6), {}) for rows in (a, a[:1]))


def can_be_made(pair: str) -> bool:
    return all(formats.BY_NAME[name].is_named for name in pair.split() if "float" in name)


class Trial(NamedTuple):
    plan: lg.Plan
    arrays: tuple[Any, ...]
    expected: Array
    error: float = 0


def _products(kernel: CpuKernel) -> Iterator[Trial]:
    for a, b, options in _cases(kernel):
        yield Trial(
            lg.plan(a, b, kernel=kernel, **options), (a, b), reference.matmul(a, b, **options)
        )


def _convolutions(kernel: CpuKernel) -> Iterator[Trial]:
    rng, (pairs, options) = np.random.default_rng(0), _FAMILIES[kernel.name.split("_")[1]]
    groups, (first, second) = 70 if kernel.method == "depthwise" else 1, pairs[0].split()
    channels = (128 if kernel.dot.b_values else 24) if groups == 1 else groups
    options = options | {"padding": 1, "groups": groups}
    x = _values(rng, first, (2 * 9 * 11, channels)).reshape(2, 9, 11, -1)
    w = _values(rng, second, (70, 9 * channels // groups)).reshape(70, 3, 3, -1)
    if kernel.dot.b_values:
        x, w = x > 0, w > 0
    yield Trial(
        lg.plan_conv2d(x, w, kernel=kernel, **options), (x, w), reference.conv2d(x, w, **options)
    )


def _attentions(kernel: CpuKernel) -> Iterator[Trial]:
    rng, family = np.random.default_rng(0), kernel.dot.name
    dtype, bits = ("float32", 8) if family == "int8" else (family, None)
    for queries in [270] + [1] * (family == "float32"):
        arrays = tuple(
            rng.standard_normal((1, n, 40), np.float32).astype(dtype) for n in (queries, 300, 300)
        )
        plan = lg.plan_attention(*arrays, causal=queries > 1, bits=bits, kernel=kernel)
        expected = reference.attention(*arrays, causal=queries > 1)
        yield Trial(plan, arrays, expected, 1e-5 if family == "float32" else 0.08)


def _layers(kernel: CpuKernel) -> Iterator[Trial]:
    rng = np.random.default_rng(0)
    widths = [x for x in (4, 5, 6) if kernel.dot is grouped.dot(x) and kernel.method == "stream"]
    widths += [8] * (kernel.method == "split" or bool(kernel.dot.b_values))
    widths += [7] * (kernel.method == "paired" or bool(kernel.dot.b_values))
    for bits, (m, n, k) in itertools.product(widths, _SHAPES):
        weight, x = rng.standard_normal((n, k)), rng.standard_normal((m, k), np.float32)
        layer = lg.Linear(weight, bits=bits)
        if bits == 8 and kernel.dot.b_values:
            layer = lg.Linear.of(from_floats([weight], bits, None, small_sums=True))
        if bits == 6:  # as a GGUF file has them: with offsets, and a scale for each group of x
            scale, offset = rng.standard_normal((2, n, -(-k // 16))) / 64
            given = Groups(rng.integers(0, 64, (n, k), np.uint8), bits, 16, scale, offset=offset)
            layer = lg.Linear.of(from_groups(given))
        expected = reference.linear(Weights.from_state(layer.state_dict()), x)
        yield Trial(layer.plan(x, kernel=kernel), (x,), expected, 1e-3)


def trials_for(kernel: CpuKernel) -> Iterator[Trial]:
    if kernel.method == "stream":
        yield from _layers(kernel)
        if panels.layout_of(kernel.dot) != panels.layout_of(isa.packer(formats.I8)[1]):
            return  # it reads nothing that `pack` makes
    own = {
        "implicit": _convolutions,
        "depthwise": _convolutions,
        "attention": _attentions,
        "paired": _layers,
        "centred": _layers,
        "split": _layers,
    }
    yield from own.get(kernel.method, _products)(kernel)
