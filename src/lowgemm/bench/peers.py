"""Other libraries' ways to the same results. Each is imported only when it is asked for."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from lowgemm.model.formats import Array

Contender = Callable[[], Any]

_NAMES = ("torch", "onnxruntime", "numkong", "faiss")  # torch first: it and faiss bring OpenMP


def module(name: str) -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # so it sends nothing
    return importlib.import_module(name)


def limit_threads(threads: int) -> None:
    for name in _NAMES:
        with contextlib.suppress(ImportError):
            getattr(module(name), "set_num_threads", int)(threads)
    threadpool_limits(threads)


def tensor(array: Array) -> Any:
    """By way of its bits, as torch cannot read the types of `ml_dtypes`."""
    torch = module("torch")
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def torch_int8(a: Array, b: Array) -> Contender:
    multiply, left, right = module("torch")._int_mm, tensor(a), tensor(b)
    return lambda: multiply(left, right)


def _by_channel(w: Array, scale: Array) -> Any:
    torch = module("torch")
    zeros = torch.zeros(len(w), dtype=torch.int64)
    return torch._make_per_channel_quantized_tensor(tensor(w), tensor(scale).double(), zeros, 0)


def fbgemm_weight(w: Array, scale: Array) -> Any:
    return module("torch").ops.quantized.linear_prepack(_by_channel(w, scale), None)


def torch_filters(engine: str, w: Array, scale: Array, *settings: Any) -> Any:
    torch = module("torch")
    usual, torch.backends.quantized.engine = torch.backends.quantized.engine, engine
    try:
        return torch.ops.quantized.conv2d_prepack(_by_channel(w, scale), *settings)
    finally:
        torch.backends.quantized.engine = usual


def numkong_dots(a: Array, w: Array, prepacked: bool = False, dtype: str = "int8") -> Contender:
    """a @ w.T"""
    library = module("numkong")

    def pack() -> Any:
        return library.dots_pack(np.ascontiguousarray(w), dtype=dtype)

    packed = pack() if prepacked else None
    return lambda: library.dots_packed(a, packed if prepacked else pack())
