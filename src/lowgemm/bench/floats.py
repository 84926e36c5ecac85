"""Jobs that multiply floats. Those of types that NumPy lacks need `ml_dtypes`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import lowgemm as lg
from lowgemm.bench import graph_peers, peers
from lowgemm.bench.case import Case, as_floats, integers, normal, product
from lowgemm.bench.peers import Contender, module, tensor

_ERRORS = {"float16": 5e-4, "float32": 2e-6, "float64": 1e-14}


def plain(m: int, n: int, k: int, dtype: str) -> Case:
    a, b, is_half = normal(dtype, m, k), normal(dtype, k, n), dtype == "float16"

    def torch(widen: bool) -> Contender:
        x, y = tensor(a), tensor(b)
        return (lambda: (x.float() @ y.float()).half()) if widen else lambda: x @ y

    def numpy() -> Contender:
        if is_half:
            return lambda: (a.astype("f4") @ b.astype("f4")).astype(dtype)
        return lambda: a @ b

    others: dict[str, Any] = {"numpy": numpy, "torch": lambda: torch(is_half)}
    others["onnxruntime"] = lambda: graph_peers.onnx("MatMul", {"a": a, "b": b}, "ab", dtype)
    if is_half and m <= 64:  # on more rows it takes minutes
        others["torch_float16"] = lambda: torch(False)
    case = product(a, b, None, a.itemsize, **others)
    return case._replace(family="float32" if is_half else dtype, error=_ERRORS[dtype])


def bfloat16(m: int, n: int, k: int) -> Case:
    a, w = (normal(module("ml_dtypes").bfloat16, rows, k) for rows in (m, n))

    def onednn() -> Contender:
        operators = module("torch").ops.mkldnn
        weight = operators._reorder_linear_weight(tensor(w), m)
        return functools.partial(
            operators._linear_pointwise, tensor(a), weight, None, "none", [], ""
        )

    case = product(
        a,
        w.T,
        lg.pack(w.T),
        2,
        torch=lambda: functools.partial(module("torch").mm, tensor(a), tensor(w).T),
        onednn=onednn,
        numkong=lambda: peers.numkong_dots(a, w, prepacked=True, dtype="bf16"),
    )
    return case._replace(family="bfloat16", error=3e-3)


def float8(m: int, n: int, k: int) -> Case:
    a, w = (normal(module("ml_dtypes").float8_e4m3fn, rows, k) for rows in (m, n))

    def scaled() -> Contender:
        torch = module("torch")
        arguments = tensor(a), tensor(w).T, torch.ones(()), torch.ones(())
        return functools.partial(torch._scaled_mm, *arguments, out_dtype=torch.float32)

    def widened() -> Contender:
        x, y = tensor(a), tensor(w)
        return lambda: x.float().numpy() @ y.float().numpy().T

    case = product(
        a,
        w.T,
        lg.pack(w.T),
        torch=scaled,
        numpy=widened,
        numkong=lambda: peers.numkong_dots(a, w, prepacked=True, dtype="e4m3"),
    )
    return case._replace(family="bfloat16", error=2e-6)


def mixed(m: int, n: int, k: int) -> Case:
    """float32 by int8. NumPy gets the integers as floats, in four times the memory."""
    a, w = normal(np.float32, m, k), integers(np.int8, n, k)

    def torch() -> Contender:
        multiply = module("torch")._weight_int8pack_mm
        return functools.partial(multiply, tensor(a), tensor(w), tensor(np.ones(n, np.float32)))

    case = product(a, w.T, torch=torch, numpy=lambda: as_floats(a, w.T))
    return case._replace(family="float32", error=2e-6)
