"""Other libraries' ways to the same results. Each is imported only when it is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import lowgemm as lg
from lowgemm.model.formats import Array

Contender = Callable[[], Any]

NAMES = ("torch", "onnxruntime", "numkong", "faiss")  # torch first: it and faiss bring OpenMP


def module(name: str) -> Any:
    return importlib.import_module(name)


def integers(rng: np.random.Generator, dtype: Any, *shape: int) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def tensor(array: Array) -> Any:
    return module("torch").from_numpy(array)


def torch_int8(a: Array, b: Array) -> Contender:
    multiply, left, right = module("torch")._int_mm, tensor(a), tensor(b)
    return lambda: multiply(left, right)


def fbgemm_weight(w: Array, scale: Array) -> Any:
    torch = module("torch")
    zeros = torch.zeros(len(w), dtype=torch.int64)
    weight = torch._make_per_channel_quantized_tensor(tensor(w), tensor(scale).double(), zeros, 0)
    return torch.ops.quantized.linear_prepack(weight, None)


def onnx(
    op: str, inputs: dict[str, Any], fed: str, result_type: Any, **attributes: Any
) -> Contender:
    """A one-node session. Inputs not named in `fed` are constants, so it prepacks them."""
    runtime, helper = module("onnxruntime"), module("onnx.helper")
    kind, feed = helper.np_dtype_to_tensor_dtype, {name: inputs[name] for name in fed}
    graph = helper.make_graph(
        [helper.make_node(op, list(inputs), ["y"], **attributes)],
        op,
        [helper.make_tensor_value_info(name, kind(x.dtype), x.shape) for name, x in feed.items()],
        [helper.make_tensor_value_info("y", kind(np.dtype(result_type)), None)],
        [
            module("onnx.numpy_helper").from_array(np.asarray(x), name)
            for name, x in inputs.items()
            if name not in feed
        ],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = lg.get_num_threads(), 3
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feed)[0]


def onnx_int8(a: Array, b: Array, fed: str) -> Contender:
    """Its fast path is uint8 by int8, so it is given A already shifted by a zero point of 128."""
    inputs = {"a": a.view(np.uint8) ^ 128, "b": b, "z": np.uint8(128)}
    return onnx("MatMulInteger", inputs, fed, np.int32)


def numkong_dots(a: Array, w: Array, prepacked: bool = False) -> Contender:
    """a @ w.T"""
    library = module("numkong")

    def pack() -> Any:
        return library.dots_pack(np.ascontiguousarray(w), dtype="int8")

    packed = pack() if prepacked else None
    return lambda: library.dots_packed(a, packed if prepacked else pack())


def faiss_search(queries: Array, corpus: Array, k: int, quantized: bool) -> Contender:
    faiss, depth = module("faiss"), corpus.shape[1]
    index = faiss.IndexFlatIP(depth)
    if quantized:
        index = faiss.IndexScalarQuantizer(
            depth, faiss.ScalarQuantizer.QT_8bit_direct_signed, faiss.METRIC_INNER_PRODUCT
        )
    index.add(corpus.astype(np.float32))
    floats = queries.astype(np.float32)
    return lambda: index.search(floats, k)[0]
