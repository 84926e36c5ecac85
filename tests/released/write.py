"""Stores objects with the lowgemm that is installed, beside what that release computes with them.

Run it once for each release. `tests/test_released.py` requires every later one to open the files.
"""

import functools
import operator
import pickle
from pathlib import Path

import numpy as np
import torch
from torch import nn

import lowgemm as lg
import lowgemm.torch


def model():
    layers = [nn.Linear(24, 16), nn.GELU(), nn.Linear(16, 16, bias=False), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


def layers(rng):
    """(layer, its state dict, x, its result, its dequantized weight), by name."""
    weight, bias = rng.standard_normal((9, 75)) + rng.standard_normal(75), rng.standard_normal(9)
    weight[0] *= 100
    weight[1] = 0
    x = rng.standard_normal((4, 75), np.float32)
    made = {
        "8 bits": lg.Linear(weight, bias),
        "relu": lg.Linear(weight, bias, activation="relu"),
        "unconditioned": lg.Linear(weight, condition=False),
        "4 bits": lg.Linear(weight, bias, bits=4, activation="gelu"),
        **{f"{bits} bits": lg.Linear(weight, bias, bits=bits) for bits in (5, 6, 7)},
        "given 2 bits": lg.Linear(
            lg.Quantized(np.int8(np.sign(weight)), np.ones((9, 5)), bits=2, group=16)
        ),
        "groups": lg.Linear(weight, bias, group=24),
        "given": lg.Linear(lg.quantize(weight), bias),
        "given zero points": lg.Linear(lg.quantize(weight, axis=0, signed=False, symmetric=False)),
        "given 4 bits": lg.Linear(lg.quantize(weight, bits=4, group=16, symmetric=False)),
    }
    return {name: (f, f.state_dict(), x, f(x), f.dequantize()) for name, f in made.items()}


def convolutions(rng):
    """As `layers`."""
    weight, bias = rng.standard_normal((5, 3, 3, 64)), rng.standard_normal(5)
    x = rng.standard_normal((2, 4, 5, 64), np.float32)
    made = {
        "long filters": lg.Conv2d(weight, bias, padding=1, activation="relu"),
        "short filters": lg.Conv2d(weight[:, :1, :2], stride=2),
        "7-bit filters": lg.Conv2d(weight, bits=7, padding="same"),
        "sensitive filters": lg.Conv2d(weight[:4, ..., :8].repeat(2, 0), groups=8),
    }
    return {name: (f, f.state_dict(), x, f(x), f.dequantize()) for name, f in made.items()}


def with_results(calls):
    """(a call that takes no more arguments, its result), by name."""
    return {name: (call, call()) for name, call in calls.items()}


def products(rng):
    a, b = rng.integers(-128, 128, (3, 20), np.int8), rng.integers(-128, 128, (20, 11), np.int8)
    scale = rng.uniform(1e-3, 4e-3, 11)
    multiplier = lg.Multiplier.from_scale(scale)
    stages = {
        "Requantize": lg.Requantize(scale, zero=3, dtype=np.uint8, clamp=(1, 200)),
        "Multiplier": lg.Requantize(multiplier, rounding="double"),
        "Dequantize": lg.Dequantize(scale, row_scale=scale[:3, None], bias=1, activation="relu"),
        "Blend": lg.Blend(0.5, offset=np.arange(11)),
    }
    calls = {name: functools.partial(lg.matmul, a, b, output=x) for name, x in stages.items()}
    for dtype in (np.int8, np.int16, np.int64, np.float32):
        packed = lg.pack(b.astype(dtype))
        calls[f"Packed {dtype.__name__}"] = functools.partial(lg.matmul, a.astype(dtype), packed)
    calls["Packed vector"] = functools.partial(lg.matmul, a, lg.pack(b[:, 0]))
    calls["Select"] = functools.partial(lg.matmul, a, b, kernel=lg.Select(method="tiled"))
    filters = lg.pack_filters(b.T.reshape(11, 2, 2, 5))
    calls["Filters"] = functools.partial(lg.conv2d, a.reshape(1, 3, 4, 5), filters)
    bits = lg.Bits(b.view(np.uint8), 2, count=41, order="little", values=[2, 0, 1, 0])
    calls["Bits"] = functools.partial(lg.matmul, a, bits)
    calls["Packed 2 bits"] = functools.partial(lg.matmul, a, lg.pack(b >> 6))
    quantized = lg.quantize(rng.standard_normal((3, 20)), bits=4, group=8, symmetric=False)
    calls["Quantized"] = functools.partial(operator.methodcaller("dequantize"), quantized)
    return with_results(calls)


def for_torch():
    """Models, as (model, its state dict, x, its result), and a product."""
    x, models = torch.randn(5, 24), {}
    for bits in (8, 4):
        quantized = lowgemm.torch.quantize(model(), bits=bits)
        models[bits] = (quantized, quantized.state_dict(), x, quantized(x))
    a = torch.randint(-9, 9, (4, 4), dtype=torch.int8)
    stage = lg.Dequantize(0.3, dtype=torch.bfloat16)
    return models, with_results({"bfloat16": functools.partial(lg.matmul, a, a, output=stage)})


def for_transformers(folder):
    """Saves a mixture of experts there, and returns some tokens with its logits."""
    import transformers

    sizes = dict.fromkeys(["hidden_size", "moe_intermediate_size", "head_dim", "vocab_size"], 32)
    counts = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 1)
    config = transformers.Qwen3MoeConfig(**sizes, **counts, num_experts=2, num_experts_per_tok=1)
    mixture = transformers.AutoModelForCausalLM.from_config(config).eval()
    lowgemm.torch.quantize(mixture, bits=4).save_pretrained(folder)
    ids = torch.arange(6)[None]
    return ids, mixture(ids).logits.detach()


def with_convolution():
    layers = nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 16)
    return nn.Sequential(*layers).eval()


def compiled_model():
    compiled, x = lowgemm.torch.compile(with_convolution()), torch.randn(2, 32, 3, 3)
    return compiled, compiled.state_dict(), x, compiled(x)


if __name__ == "__main__":
    rng, folder = np.random.default_rng(0), Path(__file__).with_name(lg.__version__)
    torch.manual_seed(0)
    folder.mkdir()
    (folder / "layers.pickle").write_bytes(pickle.dumps(layers(rng) | convolutions(rng)))
    (folder / "products.pickle").write_bytes(pickle.dumps(products(rng)))
    torch.save(for_torch(), folder / "torch.pt")
    torch.save(compiled_model(), folder / "compiled.pt")
    torch.save(for_transformers(folder / "mixture"), folder / "logits.pt")
