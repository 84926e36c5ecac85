"""What is timed. A job makes a `Case` from a shape, which is (M, N, K) unless it says otherwise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import lowgemm as lg
from lowgemm.bench import peers
from lowgemm.bench.peers import Contender, module, tensor
from lowgemm.model.formats import Array

rng = np.random.default_rng(0)
integers = functools.partial(peers.integers, rng)


class Case(NamedTuple):
    ours: Contender
    peers: dict[str, Callable[[], Contender]]  # making a call fails if its library is not installed
    expected: Array
    products: float  # that the result needs, at the least
    nbytes: float  # that must be read or written, at the least
    family: str = "int8"  # whose instruction peak bounds it
    error: float = 0  # relative, that is allowed


def _exact(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64))


def _product(
    a: Array, b: Array, right: Any = None, itemsize: int = 4, **others: Callable[[], Contender]
) -> Case:
    expected, right = _exact(a, b), b if right is None else right
    nbytes = a.nbytes + b.nbytes + expected.size * itemsize
    return Case(lambda: lg.matmul(a, right), others, expected, expected.size * a.shape[-1], nbytes)


def _as_floats(a: Array, b: Array) -> Contender:
    """It is spared the conversion, and is exact while sums stay under 2**24."""
    left, right = a.astype(np.float32), b.astype(np.float32)
    return lambda: left @ right


def plain(m: int, n: int, k: int) -> Case:
    a, b = integers(np.int8, m, k), integers(np.int8, k, n)
    return _product(
        *(a, b),
        torch=lambda: peers.torch_int8(a, b),
        onnxruntime=lambda: peers.onnx_int8(a, b, "ab"),
        numkong=lambda: peers.numkong_dots(a, b.T),
        numpy=lambda: lambda: (a.astype(np.float32) @ b.astype(np.float32)).astype(np.int32),
    )


def _then(call: Contender, finish: Callable[[Any], Any]) -> Contender:
    return lambda: finish(call())


def transposed(m: int, n: int, k: int) -> Case:
    a, w = integers(np.int8, m, k), integers(np.int8, n, k)
    return _product(
        *(a, w.T),
        torch=lambda: peers.torch_int8(a, w.T),
        numkong=lambda: peers.numkong_dots(a, w),
        torch_swapped=lambda: _then(peers.torch_int8(w, a.T), lambda c: c.T),
        numkong_swapped=lambda: _then(peers.numkong_dots(w, a), lambda c: np.asarray(c).T),
        numpy=lambda: _as_floats(a, w.T),
    )


def packed(m: int, n: int, k: int, a_bits: int = 8, b_bits: int = 8) -> Case:
    a, w = integers(np.int8, m, k) >> (8 - a_bits), integers(np.int8, n, k) >> (8 - b_bits)
    b = w.T.copy()
    return _product(
        *(a, b, lg.pack(b)),
        torch=lambda: peers.torch_int8(a, b),
        torch_transposed=lambda: peers.torch_int8(a, w.T),
        onnxruntime=lambda: peers.onnx_int8(a, b, "a"),
        numkong=lambda: peers.numkong_dots(a, w, prepacked=True),
        numpy=lambda: _as_floats(a, b),
    )


def batched(batch: int, m: int, n: int, k: int) -> Case:
    a, b = integers(np.int8, batch, m, k), integers(np.int8, batch, k, n)

    def torch_loop() -> Contender:
        out, multiply = tensor(np.empty((batch, m, n), np.int32)), module("torch")._int_mm
        views = list(zip(tensor(a), tensor(b), out, strict=True))
        return lambda: ([multiply(x, y, out=z) for x, y, z in views], out)[1]

    return _product(
        a,
        b,
        torch=torch_loop,
        onnxruntime=lambda: peers.onnx_int8(a, b, "ab"),
        numpy=lambda: _as_floats(a, b),
    )


def requantize(m: int, n: int, k: int) -> Case:
    a, w, one = integers(np.uint8, m, k), integers(np.int8, n, k), np.float32(1)
    scale = (rng.uniform(0.5, 1, n) / (100 * k**0.5)).astype(np.float32)
    expected = np.clip(np.rint(_exact(a - 120.0, w.T).astype(np.float32) * scale) + 131, 0, 255)
    weight, stage = lg.pack(w.T), lg.Requantize(scale, zero=131, dtype=np.uint8)
    inputs = {"a": a, "as": one, "az": np.uint8(120)}
    inputs |= {"b": w.T.copy(), "bs": scale, "bz": np.zeros(n, np.int8)}

    def torch() -> Contender:
        x = module("torch")._make_per_tensor_quantized_tensor(tensor(a), 1.0, 120)
        multiply = module("torch").ops.quantized.linear
        return functools.partial(multiply, x, peers.fbgemm_weight(w, scale), 1.0, 131)

    def onnxruntime() -> Contender:
        return peers.onnx("QLinearMatMul", inputs | {"ys": one, "yz": np.uint8(131)}, "a", np.uint8)

    ours = functools.partial(lg.matmul, a, weight, a_zero=120, output=stage)
    others = {"torch": torch, "onnxruntime": onnxruntime}
    return Case(ours, others, expected, m * n * k, m * k + k * n + m * n)


def linear(m: int, n: int, k: int, bits: int = 8) -> Case:
    x, weight = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (n, k)))
    given = lg.quantize(weight, bits=bits, signed=bits == 8, axis=0, group={4: 32}.get(bits))
    w, scale = given.values, given.scale.squeeze(1) if bits == 8 else given.scale

    def torch() -> Contender:
        multiply = module("torch").ops.quantized.linear_dynamic
        return functools.partial(multiply, tensor(x), peers.fbgemm_weight(w, scale), False)

    def onnxruntime() -> Contender:
        if bits == 8:
            inputs = {"x": x, "b": w.T.copy(), "s": scale}
            return peers.onnx("DynamicQuantizeMatMul", inputs, "x", "f4", domain="com.microsoft")
        inputs = {"x": x, "b": (w[:, ::2] | w[:, 1::2] << 4).reshape(n, -1, 16), "s": scale}
        options = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": 4}
        return peers.onnx("MatMulNBits", inputs, "x", np.float32, domain="com.microsoft", **options)

    others = {"onnxruntime": onnxruntime, "numpy": lambda: lambda: x @ weight.T}
    others |= {"torch": torch} if bits == 8 else {}
    layer = lg.Linear(weight, bits=bits)
    nbytes = 4 * m * (k + n) + layer.nbytes
    ours, error = functools.partial(layer, x), 0.015 if bits == 8 else 0.105
    return Case(ours, others, _exact(x, weight.T), m * n * k, nbytes, error=error)


def gram(m: int, k: int) -> Case:
    x = rng.integers(0, 3, (m, k), np.int8)
    floats = functools.partial(x.astype, np.float32)
    case = _product(
        x,
        x.T,
        torch=lambda: peers.torch_int8(x, x.T),
        numpy=lambda: _then(floats, lambda y: y @ y.T),
    )
    return case._replace(products=case.products / 2, nbytes=case.nbytes - x.nbytes)


def wide(m: int, n: int, k: int, small: bool = False) -> Case:
    a, b = integers(np.int16, m, k), integers(np.int16, k, n)
    others = {"numpy_float64": lambda: lambda: _exact(a, b).astype(np.int64)}
    if small:
        a, b = rng.integers(0, 100, (m, k)), rng.integers(-100, 100, (k, n))

        def torch() -> Contender:
            """It is told that the values fit a byte."""
            multiply, left, right = module("torch")._int_mm, tensor(a), tensor(b)
            return lambda: multiply(left.char(), right.char()).long()

        others["torch"] = torch
    if m * n * k < 1e7:
        others["numpy"] = lambda: lambda: np.matmul(a, b, dtype=np.int64)
    return _product(a, b, None, 8, **others)._replace(family="int8" if small else "int16")


def floats(m: int, n: int, k: int, dtype: Any = np.float32) -> Case:
    a, b = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in ((m, k), (k, n)))

    def torch(widen: bool) -> Contender:
        x, y = tensor(a), tensor(b)
        return (lambda: (x.float() @ y.float()).half()) if widen else lambda: x @ y

    half = dtype == np.float16
    others = {
        "onnxruntime": lambda: peers.onnx("MatMul", {"a": a, "b": b}, "ab", dtype),
        "numpy": lambda: (
            (lambda: (a.astype("f4") @ b.astype("f4")).astype(dtype)) if half else lambda: a @ b
        ),
        "torch": lambda: torch(half),
    }
    case = _product(a, b, None, a.itemsize, **others)
    return case._replace(family="float32", error=5e-4 if half else 2e-6)


def search(q: int, n: int, k: int) -> Case:
    queries, corpus = integers(np.int8, q, k), integers(np.int8, n, k)
    expected = -np.sort(np.partition(-_as_floats(queries, corpus.T)(), 10)[:, :10])
    others = {
        "torch": lambda: _then(peers.torch_int8(queries, corpus.T), lambda c: c.topk(10).values),
        "faiss": lambda: peers.faiss_search(queries, corpus, 10, quantized=False),
        "faiss_int8": lambda: peers.faiss_search(queries, corpus, 10, quantized=True),
        "numkong": lambda: _then(
            peers.numkong_dots(corpus, queries),
            lambda c: -np.sort(np.partition(-np.asarray(c).T, 10)[:, :10]),
        ),
    }
    return Case(lambda: lg.topk(queries, corpus, 10)[0], others, expected, q * n * k, (q + n) * k)


class Job(NamedTuple):
    make: Callable[..., Case]
    shapes: str  # such as "4x4x4 8x8x8"


JOBS = {
    "tiny": Job(plain, "4x4x4 8x8x8 16x16x16 32x32x32 10x50x20 64x64x64"),
    "skinny": Job(plain, "1x768x768 1x4096x4096 4x3072x768 8x4096x4096 4096x4x1024"),
    "skinny_t": Job(transposed, "1x768x768 1x4096x4096 4x3072x768 8x4096x4096 2x50000x384"),
    "large": Job(plain, "128x3072x768 3136x64x576 196x256x1024 1000x1000x1000 2048x2048x2048"),
    "packed": Job(
        packed,
        "1x768x768 1x4096x4096 2x32000x2048 8x4096x4096 32x1536x384 12544x32x27 512x768x3072",
    ),
    "narrow": Job(
        functools.partial(packed, a_bits=5, b_bits=7), "128x3072x768 1024x1024x1024 2048x2048x2048"
    ),
    "batched": Job(batched, "12x128x128x64 96x64x64x32 32x1x512x128 10000x4x4x4 1000x16x16x16"),
    "requantize": Job(requantize, "1x1000x1280 12544x32x27 3136x144x24 196x96x576 128x768x768"),
    "linear8": Job(linear, "1x384x384 1x3072x768 16x1536x384 128x768x3072 3136x64x576"),
    "linear4": Job(
        functools.partial(linear, bits=4), "1x1536x576 1x4096x4096 8x4096x4096 128x3072x768"
    ),
    "gram": Job(gram, "500x10000 2000x5000"),
    "int16": Job(wide, "16x16x16 1x2048x2048 256x256x256 1024x1024x1024"),
    "int64": Job(functools.partial(wide, small=True), "64x64x64 300x300x300 1000x1000x1000"),
    "float32": Job(floats, "8x8x8 64x64x64 1x768x768 8x4096x1024 128x3072x768 1024x1024x1024"),
    "float16": Job(
        functools.partial(floats, dtype=np.float16), "32x32x32 1x2048x2048 16x3072x768 512x512x512"
    ),
    "search": Job(search, "1x200000x384 16x200000x384 256x100000x768"),
}
