"""Quantizing a transformers model with other projects' own tools. The benchmarks use it too."""

import subprocess

import torch

from lowgemm.bench.models import gguf_file

write_gguf = gguf_file.write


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
