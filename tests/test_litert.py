"""The rounding of each of LiteRT's kernels, as the arithmetic page lists them."""

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import seeded

import lowgemm as lg
from lowgemm.model.stages import ROUNDINGS

flatbuffers = originals.module("flatbuffers")
schema = originals.module("ai_edge_litert.schema_py_generated")
runtime = originals.module("ai_edge_litert.interpreter")


def run(operator, options, resolver, *tensors):
    """A tensor is (values, scales, zero point, their axis), and the last is the result."""
    model, described = schema.ModelT(version=3, buffers=[schema.BufferT()]), []
    for values, scales, zero, axis in tensors:
        quantization = schema.QuantizationParametersT(
            scale=np.atleast_1d(scales), zeroPoint=[zero] * np.size(scales), quantizedDimension=axis
        )
        kind = getattr(schema.TensorType, values.dtype.name.upper())
        described.append(schema.TensorT(list(values.shape), kind, quantization=quantization))
    for tensor, (values, *_) in zip(described[1:-1], tensors[1:-1], strict=True):
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
    *inputs, result = range(len(tensors))
    options_type = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
    node = schema.OperatorT(0, inputs, [result], options_type, options)
    code = getattr(schema.BuiltinOperator, operator)
    model.operatorCodes = [schema.OperatorCodeT(code, version=3, builtinCode=code)]
    model.subgraphs = [schema.SubGraphT(described, [0], [result], [node])]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = runtime.Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=runtime.OpResolverType[resolver],
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, tensors[0][0])
    interpreter.invoke()
    return interpreter.get_tensor(result)


@pytest.mark.parametrize("scales", [1, 32])
@pytest.mark.parametrize(
    ("operator", "resolver", "rounding"),
    [
        ("FULLY_CONNECTED", "AUTO", "half_even"),
        ("CONV_2D", "AUTO", "half_even"),
        ("DEPTHWISE_CONV_2D", "AUTO", "half_even"),
        ("FULLY_CONNECTED", "BUILTIN_REF", "half_away"),
        ("CONV_2D", "BUILTIN_REF", "double"),
        ("DEPTHWISE_CONV_2D", "BUILTIN_REF", "double"),
    ],
)
def test_it_has_that_rounding_and_no_other(operator, resolver, rounding, scales):
    rng, matching = seeded(operator, scales), set(ROUNDINGS)
    m, n, k = 400, 32, 1 if operator == "DEPTHWISE_CONV_2D" else 8
    x, w = rng.integers(-20, 20, (m, k), np.int8), rng.integers(-9, 9, (n, k), np.int8)
    bias, y = rng.integers(-99, 99, n, np.int32), np.zeros((m, n), np.int8)
    options, pixels, weight, axis = {
        "FULLY_CONNECTED": (schema.FullyConnectedOptionsT(), ..., w, 0),
        "CONV_2D": (schema.Conv2DOptionsT(0, 1, 1), (None, None), w[:, None, None], 0),
        "DEPTHWISE_CONV_2D": (
            schema.DepthwiseConv2DOptionsT(0, 1, 1, n),
            (None, None),
            w.T[None, None],
            3,
        ),
    }[operator]
    with_ties = 0.5, 2.0 ** -rng.integers(1, 4, scales), 1
    for given in (with_ties, (0.731, rng.uniform(0.1, 0.3, scales), 0.917)):
        sx, sw, sy = map(np.float32, given)
        tensors = (x[pixels], sx, 3, 0), (weight, sw, 0, axis), (bias, sx * sw, 0, 0)
        theirs = run(operator, options, resolver, *tensors, (y[pixels], sy, -2, 0)).reshape(m, n)
        scale = sx * sw / sy if resolver == "AUTO" else np.float64(sx) * sw / sy
        stages = {name: lg.Requantize(scale, zero=-2, rounding=name) for name in ROUNDINGS}
        ours = {
            name: lg.matmul(x, w.T, a_zero=3, bias=bias, output=s) for name, s in stages.items()
        }
        assert_array_equal(ours[rounding], theirs)
        matching &= {name for name in ROUNDINGS if (ours[name] == theirs).all()}
    assert matching == {rounding}


@pytest.mark.parametrize(
    ("resolver", "rounding"), [("AUTO", "half_even"), ("BUILTIN_REF", "double")]
)
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolutions_have_the_same_bits(depthwise, resolver, rounding):
    rng = seeded(depthwise)
    for _ in range(12):
        window, stride, dilation = rng.integers(1, (5, 3, 3), (2, 3)).T.tolist()
        channels, padding = int(rng.choice([3, 16, 21])), str(rng.choice(["same", "valid"]))
        filters, groups = (2 * channels, channels) if depthwise else (19, 1)
        x = rng.integers(-128, 128, (2, 11, 12, channels), np.int8)
        w = rng.integers(-127, 128, (filters, *window, channels // groups), np.int8)
        bias = rng.integers(-9999, 9999, filters, np.int32)
        sx = np.float32(0.731)
        sw = rng.uniform(1e-4, 2e-3, filters).astype("f4")
        sy = np.float32(0.917)
        stage = lg.Requantize(
            sx * sw / sy if resolver == "AUTO" else np.float64(sx) * sw / sy,
            zero=-2,
            rounding=rounding,
        )
        steps = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        ours = lg.conv2d(x, w, x_zero=3, bias=bias, output=stage, **steps)

        options = (
            schema.DepthwiseConv2DOptionsT(depthMultiplier=2)
            if depthwise
            else schema.Conv2DOptionsT()
        )
        options.strideH, options.strideW = stride
        options.dilationHFactor, options.dilationWFactor = dilation
        options.padding = getattr(schema.Padding, padding.upper())
        weight = (w.swapaxes(0, 3), sw, 0, 3) if depthwise else (w, sw, 0, 0)
        tensors = (x, sx, 3, 0), weight, (bias, sx * sw, 0, 0), (ours, sy, -2, 0)
        assert_array_equal(
            ours, run("DEPTHWISE_" * depthwise + "CONV_2D", options, resolver, *tensors)
        )
