"""Jobs from neural networks: fused stages, linear layers, convolutions and attention."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import lowgemm as lg
from lowgemm import reference
from lowgemm.bench import graph_peers, peers
from lowgemm.bench.case import Case, exact, integers, normal, rng, then
from lowgemm.bench.graph_peers import LiteTensor, onnx, xnnpack
from lowgemm.bench.peers import Contender, module, tensor
from lowgemm.model.formats import Array

# Each peer gets the signedness that it is fastest on: the same problem, with other zero points.
_X_ZERO, _Y_ZERO, _ONE = 120, 131, np.float32(1)
_ERRORS = {8: 0.015, 7: 0.03, 4: 0.105}


def _flipped(x: Array) -> Array:
    return (x.view(np.uint8) ^ 128).view(np.uint8 if x.dtype == np.int8 else np.int8)


def _unsigned(result: Array) -> Array:
    return _flipped(result) if result.dtype == np.int8 else result


def _scales(count: int, depth: int) -> Array:
    return np.asarray(rng.uniform(0.5, 1, count) / (100 * depth**0.5), np.float32)


def _in_onnx(x: Array, w: Array, scale: Array) -> dict[str, Any]:
    inputs = {"x": x, "xs": _ONE, "xz": np.uint8(_X_ZERO), "w": np.ascontiguousarray(w)}
    return inputs | {
        "ws": scale,
        "wz": np.zeros(len(scale), np.int8),
        "ys": _ONE,
        "yz": np.uint8(_Y_ZERO),
    }


def _in_xnnpack(
    operator: str, x: Array, w: LiteTensor, bias: Array, shape: tuple[int, ...], **options: Any
) -> Contender:
    first = LiteTensor(_flipped(x), 1, _X_ZERO - 128)
    last = LiteTensor(np.empty(shape, np.int8), 1, _Y_ZERO - 128)
    return xnnpack(operator, first, w, LiteTensor(bias, w.scale), last, **options)


def _in_torch(x: Array) -> Any:
    return module("torch")._make_per_tensor_quantized_tensor(tensor(x), 1.0, _X_ZERO)


def requantize(m: int, n: int, k: int) -> Case:
    a, w, scale = integers(np.uint8, m, k), integers(np.int8, n, k), _scales(n, k)
    weight, stage = lg.pack(w.T), lg.Requantize(scale, zero=_Y_ZERO, dtype=np.uint8)
    expected = reference.apply(stage, exact(a - float(_X_ZERO), w.T).astype(np.int32))

    def torch() -> Contender:
        multiply = module("torch").ops.quantized.linear
        return functools.partial(
            multiply, _in_torch(a), peers.fbgemm_weight(w, scale), 1.0, _Y_ZERO
        )

    others = {
        "torch": torch,
        "onnxruntime": lambda: onnx("QLinearMatMul", _in_onnx(a, w.T, scale), "x", np.uint8),
        "xnnpack": lambda: _in_xnnpack(
            "FULLY_CONNECTED", a, LiteTensor(w, scale), np.zeros(n, np.int32), (m, n)
        ),
    }
    ours = functools.partial(lg.matmul, a, weight, a_zero=_X_ZERO, output=stage)
    return Case(ours, others, expected, m * n * k, m * k + k * n + m * n, normal_form=_unsigned)


def linear(m: int, n: int, k: int, bits: int) -> Case:
    """At 7 bits, the peers keep their 8."""
    x, weight, is_small = normal(np.float32, m, k), normal(np.float32, n, k), bits == 4
    given = lg.quantize(
        weight, bits=4 if is_small else 8, signed=False, axis=0, group=32 if is_small else None
    )
    w, scale = _flipped(given.values), given.scale[:, 0]

    def torch() -> Contender:
        multiply = module("torch").ops.quantized.linear_dynamic
        return functools.partial(multiply, tensor(x), peers.fbgemm_weight(w, scale), False)

    def onnxruntime() -> Contender:
        if not is_small:
            inputs = {"x": x, "b": w.T.copy(), "s": scale}
            return onnx("DynamicQuantizeMatMul", inputs, "x", "f4", domain="com.microsoft")
        nibbles = (given.values[:, ::2] | given.values[:, 1::2] << 4).reshape(n, -1, 16)
        options = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": 4}
        inputs = {"x": x, "b": nibbles, "s": given.scale}
        return onnx("MatMulNBits", inputs, "x", np.float32, domain="com.microsoft", **options)

    others = {"onnxruntime": onnxruntime, "numpy": lambda: lambda: x @ weight.T}
    others["openvino"] = lambda: graph_peers.openvino_linear(x, given)
    if not is_small:
        rest = (
            LiteTensor(w, scale),
            LiteTensor(np.zeros(n, "f4")),
            LiteTensor(np.empty((m, n), "f4")),
        )
        others |= {
            "torch": torch,
            "xnnpack": lambda: xnnpack("FULLY_CONNECTED", LiteTensor(x), *rest),
        }
    layer = lg.Linear(weight, bits=bits)
    nbytes = 4 * m * (k + n) + layer.nbytes
    return Case(
        lambda: layer(x), others, exact(x, weight.T), m * n * k, nbytes, error=_ERRORS[bits]
    )


def conv(side: int, channels: int, filters: int, window: int, stride: int, groups: int = 1) -> Case:
    """One square image, in bytes, with a scale for each filter and TensorFlow's "same" padding."""
    x = integers(np.uint8, 1, side, side, channels)
    w = integers(np.int8, filters, window, window, channels // groups).clip(-127)
    bias, scale = integers(np.int16, filters).astype(np.int32), _scales(filters, w[0].size)
    options: dict[str, Any] = {"stride": stride, "padding": "same", "x_zero": _X_ZERO, "bias": bias}
    options["output"] = lg.Requantize(scale, zero=_Y_ZERO, dtype=np.uint8)
    expected, planes = reference.conv2d(x, w, groups=groups, **options), w.transpose(0, 3, 1, 2)
    before, more = divmod(max((expected.shape[1] - 1) * stride + window - side, 0), 2)

    def onnxruntime() -> Contender:
        steps = {"strides": [stride] * 2, "pads": [before] * 2 + [before + more] * 2}
        inputs = _in_onnx(x, planes, scale) | {"bias": bias}
        return onnx(
            "QLinearConv",
            inputs,
            "x",
            "u1",
            domain="com.microsoft",
            channels_last=1,
            group=groups,
            **steps,
        )

    def lite() -> Contender:
        steps = {"strideW": stride, "strideH": stride}  # its default padding is "same"
        if groups == 1:
            return _in_xnnpack("CONV_2D", x, LiteTensor(w, scale), bias, expected.shape, **steps)
        taps = LiteTensor(w.swapaxes(0, 3), scale, axis=3)
        return _in_xnnpack(
            "DEPTHWISE_CONV_2D", x, taps, bias, expected.shape, depthMultiplier=1, **steps
        )

    def torch(engine: str) -> Contender:
        """It pads both sides alike, so it is given the rest."""
        image = np.pad(x, [(0, 0), (0, more), (0, more), (0, 0)], constant_values=_X_ZERO)
        settings = tensor((bias * scale).astype("f4")), [stride] * 2, [before] * 2, [1, 1], groups
        packed = peers.torch_filters(engine, np.ascontiguousarray(planes), scale, *settings)
        run = module("torch").ops.quantized.conv2d
        call = functools.partial(run, _in_torch(image).permute(0, 3, 1, 2), packed, 1.0, _Y_ZERO)
        return then(call, lambda y: y.permute(0, 2, 3, 1))

    others = {"onnxruntime": onnxruntime, "xnnpack": lite}
    others |= {engine: functools.partial(torch, engine) for engine in ("fbgemm", "onednn")}
    ours = functools.partial(lg.conv2d, x, lg.pack_filters(w, groups=groups), **options)
    sizes = expected.size * w[0].size, x.size + w.size + expected.size
    # Peers round in other ways, which moves a few last bits.
    return Case(ours, others, expected, *sizes, error=1e-3, normal_form=_unsigned)


def depthwise(side: int, channels: int, window: int, stride: int) -> Case:
    return conv(side, channels, channels, window, stride, groups=channels)


def attention(batch: int, heads: int, queries: int, keys: int, width: int) -> Case:
    q, k, v = (normal(np.float32, batch, heads, rows, width) for rows in (queries, keys, keys))

    def torch() -> Contender:
        attend = module("torch").nn.functional.scaled_dot_product_attention
        return functools.partial(attend, *map(tensor, (q, k, v)))

    def onnxruntime() -> Contender:
        """It is given the heads of each query side by side, as it wants them."""
        inputs = {"q": q.swapaxes(1, 2).reshape(batch, queries, -1), "k": k, "v": v}
        call = onnx(
            "MultiHeadAttention", inputs, "qkv", "f4", domain="com.microsoft", num_heads=heads
        )
        return then(call, lambda y: y.reshape(batch, queries, heads, width).swapaxes(1, 2))

    others = {"torch": torch, "onnxruntime": onnxruntime}
    sizes = (2 * q.size * keys, 2 * (q.nbytes + k.nbytes))
    return Case(
        lambda: lg.attention(q, k, v), others, reference.attention(q, k, v), *sizes, "float32", 3e-6
    )
