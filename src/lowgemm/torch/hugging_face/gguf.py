"""Reading a GGUF file: its tensors, under the names and in the order that transformers has them."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from lowgemm.api.given_weights import Groups
from lowgemm.model.formats import Array
from lowgemm.torch.hugging_face import gguf_blocks
from lowgemm.torch.hugging_face.checkpoint import Checkpoint, Source, stacked

# llama.cpp's converter rewrites the weights of each in its own way, and we undo it for these.
_ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe")
_FLOATS = ("F32", "F16", "BF16")


def read(path: Path) -> Checkpoint:
    try:
        reader = gguf.GGUFReader(path)
        architecture = reader.fields["general.architecture"].contents()
    except (ValueError, KeyError, IndexError) as error:
        raise ValueError(f"{path} is not a whole GGUF file: {error}") from error
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"{path} holds a {architecture!r} model; lowgemm reads {', '.join(_ARCHITECTURES)}"
        )
    tensors = {x.name: x for x in reader.tensors}
    for name, kind in ((x.name, x.tensor_type.name) for x in reader.tensors):
        if kind not in (known := (*_FLOATS, *gguf_blocks.READERS)):
            raise ValueError(f"{name} has type {kind}; lowgemm reads {', '.join(known)}")

    config = _config(path, reader, architecture, tensors)
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        expected = [name for name, _ in model_class(config).named_parameters()]
    [number] = (x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    checkpoint = Checkpoint(model_class, config, {}, {})
    for name in expected:
        if match := re.fullmatch(r".*\.(\d+)\.mlp\.experts\.(gate_up|down)_proj", name):
            own = [f"blk.{match[1]}.ffn_{x}_exps.weight" for x in match[2].split("_")]
        else:
            own = [names.get_name(name, try_suffixes=(".weight", ".bias")) or name]
        if missing := set(own) - tensors.keys():
            raise ValueError(f"{path} lacks the tensor {min(missing)}")
        parts = [tensors.pop(x) for x in own]
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        rotary_heads = heads.get(name.split(".")[-2], 0) if architecture == "llama" else 0
        if parts[0].tensor_type.name in _FLOATS:
            floats = torch.cat([_floats(x, rotary_heads) for x in parts], -2 if match else 0)
            checkpoint.floats[name] = floats
        else:
            count = int(parts[0].shape[2]) if match else 1
            get = functools.partial(_groups, path, parts, count, rotary_heads)
            checkpoint.quantized[name] = Source(get, sum(x.n_elements for x in parts), count)
    if tensors:
        raise ValueError(
            f"{path} has a tensor that transformers' model has no place for: {min(tensors)}"
        )
    return checkpoint


def _config(path: Path, reader: Any, architecture: str, tensors: dict[str, Any]) -> Any:
    """transformers reads most of it, but would pass over the scaling of positions."""
    config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)

    def field(name: str) -> Any:
        found = reader.fields.get(f"{architecture}.{name}")
        return found and found.contents()

    usual_width = config.hidden_size // config.num_attention_heads
    config.head_dim = field("attention.key_length") or usual_width
    if architecture == "qwen3moe":
        config.moe_intermediate_size = field("expert_feed_forward_length")
        config.norm_topk_prob = True
    if (kind := field("rope.scaling.type")) in ("linear", "yarn"):
        config.rope_parameters |= {"rope_type": kind, "factor": field("rope.scaling.factor")}
        if kind == "yarn":
            length = field("rope.scaling.original_context_length")
            config.rope_parameters["original_max_position_embeddings"] = length
    if "rope_freqs.weight" in tensors:
        _scale_as_llama_3(config, torch.tensor(tensors.pop("rope_freqs.weight").data))
    return config


def _scale_as_llama_3(config: Any, divisors: torch.Tensor) -> None:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config.rope_parameters |= {
        "rope_type": "llama3",
        "factor": float(divisors.max()),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    if not torch.allclose(ROPE_INIT_FUNCTIONS["llama3"](config)[0] * divisors, plain, 1e-3, 0):
        raise ValueError("the file scales its rotary frequencies in a way that lowgemm lacks")


def _in_halves(rows: Array, heads: int) -> Array:
    """llama.cpp rotates neighbouring pairs of a head's outputs, and transformers its two halves."""
    if not heads:
        return rows
    return rows.reshape(heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _floats(tensor: Any, heads: int) -> torch.Tensor:
    values = torch.from_numpy(np.array(_in_halves(tensor.data, heads)))
    return values.view(torch.bfloat16) if tensor.tensor_type.name == "BF16" else values


def _groups(path: Path, tensors: list[Any], experts: int, heads: int) -> Groups:
    parts = []
    for tensor in tensors:
        # Read, and not mapped, so that the file does not stay in memory beside the layers.
        data = np.fromfile(path, np.uint8, tensor.n_bytes, offset=tensor.data_offset)
        rows = tensor.n_elements // int(tensor.shape[0])
        block = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
        blocks = _in_halves(data.reshape(rows, -1), heads).reshape(-1, block)
        parts.append(gguf_blocks.groups_in(tensor.tensor_type.name, blocks, rows))
    return stacked(parts, experts)
