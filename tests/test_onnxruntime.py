"""Against onnxruntime's integer operators. A has 7 bits, as without VNNI it saturates pairs."""

import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import seeded, values

import lowgemm as lg


def run(op, result_type, *inputs, domain="", **attributes):
    onnxruntime, helper = originals.module("onnxruntime"), originals.module("onnx.helper")
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    kind = helper.np_dtype_to_tensor_dtype
    graph = helper.make_graph(
        [helper.make_node(op, list(feed), ["y"], domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(name, kind(x.dtype), x.shape) for name, x in feed.items()],
        [helper.make_tensor_value_info("y", kind(np.dtype(result_type)), None)],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


@pytest.mark.parametrize("b_type", [np.int8, np.uint8])
@pytest.mark.parametrize("seed", range(4))
def test_integer_requantized_and_float_results(seed, b_type):
    rng = seeded(seed)
    m, n, k = rng.integers(1, 200, 3)
    a, b = values(rng, np.uint8, 2, m, k) >> 1, values(rng, b_type, k, n)
    za, zb, zy = np.uint8(60), values(rng, b_type, n), np.uint8(131)
    sa = np.float32(0.02)
    sb = np.float32(rng.uniform(0.001, 0.01, n))
    sy = np.float32(0.11)
    bias = values(rng, "f4", n)

    def ours(stage=None):
        return lg.matmul(a, b, a_zero=za, b_zero=zb, output=stage)

    assert_array_equal(ours(), run("MatMulInteger", np.int32, a, b, za, zb))
    theirs = run("QLinearMatMul", np.uint8, a, sa, za, b, sb, zb, sy, zy)
    assert_array_equal(ours(lg.Requantize(sa * sb / sy, zero=zy, dtype=np.uint8)), theirs)
    theirs = run(
        "MatMulIntegerToFloat", np.float32, a, b, sa, sb, za, zb, bias, domain="com.microsoft"
    )
    assert_allclose(ours(lg.Dequantize(sb, row_scale=sa, bias=bias)), theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("groups", [1, 2, 16])
def test_convolutions_have_the_same_bits(groups):
    rng = seeded(groups)
    for _ in range(8):
        window, stride, dilation, *padding = rng.integers(1, (5, 3, 3, 3, 3), (2, 5)).T.tolist()
        x = values(rng, np.uint8, 2, 11, 12, 16) >> 1
        w = values(rng, np.uint8, 32, *window, 16 // groups)
        zx = np.uint8(60)
        zw = np.uint8(121)
        zy = np.uint8(131)
        bias = values(rng, np.int16, 32).astype("i4")
        sx, sw, sy = np.float32(0.02), rng.uniform(0.001, 0.01, 32).astype("f4"), np.float32(0.11)
        ours = {
            "stride": stride,
            "dilation": dilation,
            "padding": padding,
            "groups": groups,
            "x_zero": zx,
            "w_zero": zw,
        }
        theirs = {
            "strides": stride,
            "dilations": dilation,
            "pads": np.ravel(padding, "F").tolist(),
            "group": groups,
        }
        images, filters = (np.moveaxis(each, 3, 1).copy() for each in (x, w))

        sums = run("ConvInteger", np.int32, images, filters, zx, zw, **theirs)
        assert_array_equal(lg.conv2d(x, w, **ours), np.moveaxis(sums, 1, 3))
        result = run(
            "QLinearConv", np.uint8, images, sx, zx, filters, sw, zw, sy, zy, bias, **theirs
        )
        stage = lg.Requantize(sx * sw / sy, zero=zy, dtype=np.uint8)
        assert_array_equal(
            lg.conv2d(x, w, bias=bias, output=stage, **ours), np.moveaxis(result, 1, 3)
        )
