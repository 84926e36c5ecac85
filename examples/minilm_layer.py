"""Multiply by a real weight matrix of all-MiniLM-L6-v2 in int8, and print the error and the speed.

Needs `pip install ".[examples]"`, and downloads the model (90 MB) from huggingface.co.
"""

import timeit

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import lowgemm as lg

tensors = load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
weight = tensors["encoder.layer.0.intermediate.dense.weight"]  # 1536 x 384
bias = tensors["encoder.layer.0.intermediate.dense.bias"]

# Inputs: the model's own embeddings of 128 tokens, normalised as its first layer does.
tokens = tensors["embeddings.word_embeddings.weight"][2000:2128]
x = (tokens - tokens.mean(1, keepdims=True)) / tokens.std(1, keepdims=True)
x = x * tensors["embeddings.LayerNorm.weight"] + tensors["embeddings.LayerNorm.bias"]


def to_int8(rows):
    scale = abs(rows).max(1, keepdims=True) / 127
    return np.rint(rows / scale).astype(np.int8), scale


(x8, x_scale), (w8, w_scale) = to_int8(x), to_int8(weight)
packed = lg.pack(w8.T)
stage = lg.Dequantize(w_scale.T, row_scale=x_scale, bias=bias)
calls = {
    "lowgemm int8": lambda: lg.matmul(x8, packed, output=stage),
    "NumPy float32": lambda: x @ weight.T + bias,
}

exact = np.float64(x) @ weight.T + bias
print(f"{x.shape} @ {weight.T.shape} on {lg.plan(x8, packed, output=stage).kernel}")
for name, call in calls.items():
    error = np.linalg.norm(call() - exact) / np.linalg.norm(exact)
    seconds = min(timeit.repeat(call, number=10, repeat=20)) / 10
    print(f"{name:14} relative error {error:.1e}  {1e6 * seconds:7.0f} us")
