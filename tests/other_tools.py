"""Quantizing a transformers model with other projects' own tools. The benchmarks use it too."""

import re
import subprocess

import gguf
import torch

ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE"}


def write_gguf(model, path, kind="F32", more=None):
    """With the `gguf` package, and no vocabulary. Matrices get that type."""
    config, architecture = model.config, gguf.MODEL_ARCH[ARCHITECTURES[model.config.model_type]]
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

    names, tensors = (
        gguf.get_tensor_name_map(architecture, config.num_hidden_layers),
        dict(more or {}),
    )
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


def llama_quantize(source, path, kind):
    subprocess.run(["llama-quantize", source, path, kind], check=True, capture_output=True)


@torch.no_grad()
def write_compressed(model, folder, preset, **changes):
    """With compressed-tensors, by each group's range. The model is used up."""
    from compressed_tensors import ModelCompressor, quantization

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        groups = layer.weight.view(*torch.atleast_2d(layer.weight_scale).shape, -1)
        found = quantization.utils.calculate_qparams(*groups.aminmax(dim=-1), scheme.weights)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).copy_(values.view_as(getattr(layer, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def decompressed(folder):
    """The same weights in float32, by compressed-tensors."""
    import transformers

    config = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32
    )
