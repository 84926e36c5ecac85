"""Jobs that multiply integers."""

from __future__ import annotations

import functools

import numpy as np

import lowgemm as lg
from lowgemm.bench import peers
from lowgemm.bench.case import Case, as_floats, exact, integers, product, rng, then
from lowgemm.bench.graph_peers import onnx_int8
from lowgemm.bench.peers import Contender, module, tensor
from lowgemm.model.formats import Array


def plain(m: int, n: int, k: int) -> Case:
    a, b = integers(np.int8, m, k), integers(np.int8, k, n)
    return product(
        a,
        b,
        torch=lambda: peers.torch_int8(a, b),
        onnxruntime=lambda: onnx_int8(a, b, "ab"),
        numkong=lambda: peers.numkong_dots(a, b.T),
        numpy=lambda: lambda: (a.astype(np.float32) @ b.astype(np.float32)).astype(np.int32),
    )


def transposed(m: int, n: int, k: int) -> Case:
    a, w = integers(np.int8, m, k), integers(np.int8, n, k)
    return product(
        a,
        w.T,
        torch=lambda: peers.torch_int8(a, w.T),
        numkong=lambda: peers.numkong_dots(a, w),
        torch_swapped=lambda: then(peers.torch_int8(w, a.T), lambda c: c.T),
        numkong_swapped=lambda: then(peers.numkong_dots(w, a), lambda c: np.asarray(c).T),
        numpy=lambda: as_floats(a, w.T),
    )


def packed(m: int, n: int, k: int, a_bits: int = 8, b_bits: int = 8) -> Case:
    return _packed(integers(np.int8, m, k) >> (8 - a_bits), integers(np.int8, n, k) >> (8 - b_bits))


def subbyte(bits: int, m: int, n: int, k: int) -> Case:
    return packed(m, n, k, b_bits=bits)


def ternary(m: int, n: int, k: int) -> Case:
    return _packed(*(rng.integers(-1, 2, (rows, k), np.int8) for rows in (m, n)))


def _packed(a: Array, w: Array) -> Case:
    b = w.T.copy()
    return product(
        a,
        b,
        lg.pack(b),
        torch=lambda: peers.torch_int8(a, b),
        torch_transposed=lambda: peers.torch_int8(a, w.T),
        onnxruntime=lambda: onnx_int8(a, b, "a"),
        numkong=lambda: peers.numkong_dots(a, w, prepacked=True),
        numpy=lambda: as_floats(a, b),
    )


def batched(batch: int, m: int, n: int, k: int) -> Case:
    a, b = integers(np.int8, batch, m, k), integers(np.int8, batch, k, n)

    def torch_loop() -> Contender:
        out, multiply = tensor(np.empty((batch, m, n), np.int32)), module("torch")._int_mm
        views = list(zip(tensor(a), tensor(b), out, strict=True))
        return lambda: ([multiply(x, y, out=z) for x, y, z in views], out)[1]

    return product(
        a,
        b,
        torch=torch_loop,
        onnxruntime=lambda: onnx_int8(a, b, "ab"),
        numpy=lambda: as_floats(a, b),
    )


def gram(m: int, k: int) -> Case:
    x = rng.integers(0, 3, (m, k), np.int8)
    floats = functools.partial(x.astype, np.float32)
    case = product(
        x,
        x.T,
        torch=lambda: peers.torch_int8(x, x.T),
        numpy=lambda: then(floats, lambda y: y @ y.T),
    )
    return case._replace(products=case.products / 2, nbytes=case.nbytes - x.nbytes)


def wide(m: int, n: int, k: int, small: bool = False) -> Case:
    a, b = integers(np.int16, m, k), integers(np.int16, k, n)
    others = {"numpy_float64": lambda: lambda: exact(a, b).astype(np.int64)}
    if small:
        a, b = rng.integers(0, 100, (m, k)), rng.integers(-100, 100, (k, n))

        def torch() -> Contender:
            """It is told that the values fit a byte."""
            multiply, left, right = module("torch")._int_mm, tensor(a), tensor(b)
            return lambda: multiply(left.char(), right.char()).long()

        others["torch"] = torch
    if m * n * k < 1e7:
        others["numpy"] = lambda: functools.partial(np.matmul, a, b, dtype=np.int64)
    return product(a, b, None, 8, **others)._replace(family="int8" if small else "int16")


def boolean(m: int, n: int, k: int) -> Case:
    a, w = (rng.integers(0, 2, (rows, k), np.int8) for rows in (m, n))

    def numkong() -> Contender:
        module("numkong")
        return lambda: peers.numkong_dots(np.packbits(a, 1), np.packbits(w, 1), dtype="uint1")()

    others = {"torch": lambda: peers.torch_int8(a, w.T), "numkong": numkong}
    return product(a.view(bool), w.view(bool).T, None, 4, **others)
