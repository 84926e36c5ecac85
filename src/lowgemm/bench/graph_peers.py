"""Peers that run only graphs, each given a graph of one operation. Constants are prepacked."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import lowgemm as lg
from lowgemm.bench.peers import Contender, module
from lowgemm.model.formats import Array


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


def openvino_settings() -> dict[str, Any]:
    return {"INFERENCE_NUM_THREADS": lg.get_num_threads(), "ENABLE_CPU_PINNING": False}


def openvino_linear(x: Array, weight: lg.Quantized) -> Contender:
    """On unsigned codes. It keeps them compressed, and quantizes x in groups as it runs."""
    openvino = module("openvino")
    ops, kind = openvino.opset13, getattr(openvino.Type, f"u{weight.bits}")
    codes = weight.values.reshape(*weight.scale.shape, -1) if weight.group else weight.values
    stored = (codes, weight.zero.reshape(-1)[:1].reshape([1] * codes.ndim))
    steps = ops.subtract(*(ops.convert(ops.constant(each, kind), "f32") for each in stored))
    matrix = ops.multiply(steps, weight.scale.reshape(*codes.shape[:-1], 1))
    matrix = ops.reshape(matrix, weight.shape, False) if weight.group else matrix
    rows = ops.parameter(x.shape, x.dtype)
    graph = openvino.Model([ops.matmul(rows, matrix, False, True)], [rows])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32}
    compiled = openvino.Core().compile_model(graph, "CPU", openvino_settings() | settings)
    request = compiled.create_infer_request()
    request.set_input_tensor(openvino.Tensor(x, shared_memory=True))
    # The base class's method skips the conversions of the Python wrapper.
    infer, result = super(type(request), request).infer, request.get_output_tensor().data
    return lambda: (infer({}, True, False), result)[1]


class LiteTensor(NamedTuple):
    values: Array
    scale: Any = None  # one, or one for each place along `axis`
    zero: int = 0
    axis: int = 0


def xnnpack(operator: str, *tensors: LiteTensor, **options: Any) -> Contender:
    """Through LiteRT. The tensors are its input, its constants and then its result."""
    schema, last = module("ai_edge_litert.schema_py_generated"), len(tensors) - 1

    def described(number: int, tensor: LiteTensor) -> Any:
        kind = getattr(schema.TensorType, tensor.values.dtype.name.upper())
        made = schema.TensorT(shape=tensor.values.shape, type=kind, buffer=number % last)
        if tensor.scale is not None:
            scales = np.array(tensor.scale, np.float32, ndmin=1)
            made.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[tensor.zero] * len(scales), quantizedDimension=tensor.axis
            )
        return made

    settings = operator.title().replace("_", "") + "Options"
    node = schema.OperatorT(
        inputs=list(range(last)),
        outputs=[last],
        builtinOptionsType=getattr(schema.BuiltinOptions, settings),
        builtinOptions=getattr(schema, settings + "T")(**options),
    )
    code = getattr(schema.BuiltinOperator, operator)
    contents = [np.frombuffer(x.values.tobytes(), np.uint8) for x in tensors[1:-1]]
    graph = schema.SubGraphT([described(*x) for x in enumerate(tensors)], [0], [last], [node])
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(code, builtinCode=code, version=3)],
        subgraphs=[graph],
        buffers=[schema.BufferT(data=x) for x in (None, *contents)],
    )
    builder = module("flatbuffers").Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = module("ai_edge_litert.interpreter").Interpreter(
        model_content=bytes(builder.Output()), num_threads=lg.get_num_threads()
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, tensors[0].values)  # once, so it is spared that copy
    result = interpreter.tensor(last)
    return lambda: (interpreter.invoke(), result())[1]
