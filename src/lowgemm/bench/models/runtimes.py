"""The peers. Converted models are kept in the cache folder, as calibrating them takes minutes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

import lowgemm as lg
from lowgemm.bench.graph_peers import openvino_settings
from lowgemm.bench.models import ctranslate2_worker, gguf_file
from lowgemm.bench.peers import module
from lowgemm.model.formats import Array


def _kept(name: str, make: Callable[[str], object]) -> str:
    folder = platformdirs.user_cache_path("lowgemm-bench", ensure_exists=True)
    path, done = (folder / f"{name.replace('/', '-')}{end}" for end in ("", ".done"))
    if not done.exists():
        make(str(path))
        done.touch()
    return str(path)


class Network(NamedTuple):
    """A module with tensors in and one out, at one shape."""

    name: str
    module: Any
    example: tuple[Any, ...]
    calibration: Callable[[], list[tuple[Any, ...]]]

    @property
    def attends(self) -> bool:
        return any("attention" in name for name, _ in self.module.named_modules())


def openvino(network: Network, in_int8: bool) -> Callable[..., Array]:
    library = module("openvino")

    def convert(path: str) -> None:
        model = library.convert_model(
            module("torch").export.export(network.module, network.example)
        )
        model.reshape({i: list(x.shape) for i, x in enumerate(network.example)})
        if in_int8:
            nncf, batches = module("nncf"), network.calibration()
            nncf.set_log_level(logging.ERROR)
            kind = nncf.ModelType.TRANSFORMER if network.attends else None
            data = nncf.Dataset(batches, lambda batch: [x.numpy() for x in batch])
            model = nncf.quantize(model, data, subset_size=len(batches), model_type=kind)
        library.save_model(model, path, compress_to_fp16=False)

    path = _kept(f"{network.name}{'.int8' * in_int8}.xml", convert)
    settings = openvino_settings() | {"NUM_STREAMS": 1}
    request = library.Core().compile_model(path, "CPU", settings).create_infer_request()
    options = {"share_inputs": True, "share_outputs": True}
    return lambda *inputs: request.infer([x.numpy() for x in inputs], **options)[0]


def onnxruntime(network: Network) -> Callable[..., Array]:
    """Its advice is dynamic quantization for transformers, and static for convolutions."""
    library, tools = module("onnxruntime"), module("onnxruntime.quantization")
    names = [f"x{i}" for i in range(len(network.example))]

    def feed(inputs: tuple[Any, ...]) -> dict[str, Array]:
        return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}

    def convert(path: str) -> None:
        options = {"input_names": names, "dynamo": False, "opset_version": 17}
        module("torch").onnx.export(
            network.module, network.example, floats := f"{path}.f", **options
        )
        if network.attends:
            tools.quantize_dynamic(floats, path, ["MatMul"], per_channel=True)
        else:
            feeds = map(feed, network.calibration())
            reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
            unsigned = tools.QuantType.QUInt8
            tools.quantize_static(floats, path, reader, per_channel=True, activation_type=unsigned)
        Path(floats).unlink()

    settings = library.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = lg.get_num_threads(), 3
    session = library.InferenceSession(_kept(f"{network.name}.onnx", convert), settings)
    return lambda *inputs: session.run(None, feed(inputs))[0]


def ctranslate2(stack: contextlib.ExitStack, kind: str, name: str) -> Callable[..., Any]:
    converter = module("ctranslate2").converters.TransformersConverter(name)
    path = _kept(f"{name}.ct2", lambda path: converter.convert(path, None, "int8", force=True))
    return ctranslate2_worker.started(stack, kind, path)


@functools.cache
def _llama_cpp() -> tuple[Any, Any]:
    """With the callback that silences it, which must stay alive."""
    library = module("llama_cpp")
    library.llama_log_set(quiet := library.llama_log_callback(lambda *_: None), None)
    library.llama_backend_init()
    return library, quiet


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"llama.cpp failed with status {status}")


class LlamaCpp:
    """Through its C interface, which has the least overhead."""

    def __init__(self, stack: contextlib.ExitStack, name: str, model: Any, kind: str) -> None:
        self._c = c = _llama_cpp()[0]

        def quantize(path: str) -> None:
            source = _kept(f"{name}.gguf", lambda path: gguf_file.write(model, path))
            settings = c.llama_model_quantize_default_params()
            settings.ftype = getattr(c, f"LLAMA_FTYPE_MOSTLY_{kind}")
            _check(c.llama_model_quantize(source.encode(), path.encode(), ctypes.byref(settings)))

        path = _kept(f"{name}.{kind}.gguf", quantize)
        weights = c.llama_model_load_from_file(path.encode(), c.llama_model_default_params())
        stack.callback(c.llama_model_free, weights)
        settings = c.llama_context_default_params()
        settings.n_ctx, settings.n_threads = 1024, lg.get_num_threads()
        settings.n_threads_batch = settings.n_threads
        self._context = c.llama_init_from_model(weights, settings)
        self._words = model.config.vocab_size
        stack.callback(c.llama_free, self._context)

    def _steps(self, feeds: Iterator[list[int]]) -> Iterator[Array]:
        """The logits after each feed, from an empty cache."""
        c = self._c
        c.llama_memory_clear(c.llama_get_memory(self._context), False)
        for ids in feeds:
            held = (c.llama_token * len(ids))(*ids)
            _check(c.llama_decode(self._context, c.llama_batch_get_one(held, len(ids))))
            yield np.ctypeslib.as_array(c.llama_get_logits_ith(self._context, -1), (self._words,))

    def generate(self, prompt: list[int], count: int) -> None:
        feeds = [prompt]
        for logits in self._steps(iter(feeds)):
            feeds += [[int(logits.argmax())]] * (len(feeds) < count)

    def logits(self, ids: list[int]) -> Array:
        return np.array([x.copy() for x in self._steps([i] for i in ids)])
