"""Writing a transformers model for llama.cpp, with the `gguf` package."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from lowgemm.bench.peers import module

_ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE"}


def write(model: Any, path: Any, kind: str = "F32", more: Mapping[str, Any] | None = None) -> None:
    """It has no vocabulary, so it is fed token numbers. Matrices get that type."""
    gguf = module("gguf")
    config, architecture = model.config, gguf.MODEL_ARCH[_ARCHITECTURES[model.config.model_type]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_key_length(width := model.model.layers[0].self_attn.head_dim)
    writer.add_value_length(width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = dict(more or {})
    for name, weight in model.named_parameters():
        values, count = weight.detach().float(), heads.get(name.split(".")[-2])
        if count and config.model_type == "llama":  # llama.cpp rotates neighbours, and not halves
            values = values.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if match := re.search(r"(\d+)\.mlp\.experts\.(\w+)_proj", name):
            for part, stack in zip(
                own := match[2].split("_"), values.chunk(len(own), 1), strict=True
            ):
                tensors[f"blk.{match[1]}.ffn_{part}_exps.weight"] = stack
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    for name, values in tensors.items():
        own = gguf.GGMLQuantizationType[
            kind if values.ndim > 1 and "gate_inp" not in name else "F32"
        ]
        writer.add_tensor(name, gguf.quantize(values.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
