"""Small transformers models of real architectures, with random weights."""

import originals

torch, transformers = originals.module("torch"), originals.module("transformers")

SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}
TEXT = SMALL | {"vocab_size": 100}
DECODER = TEXT | {"num_key_value_heads": 1}
WHISPER = {
    f"{side}_{name}": x
    for side in ("encoder", "decoder")
    for name, x in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 128))
}
MODELS = {
    "Bert": TEXT,
    "MPNet": TEXT,
    "Roberta": TEXT,
    "T5": {
        "d_model": 64,
        "d_kv": 32,
        "d_ff": 128,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": 100,
    },
    "GPT2": {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 100},
    "Llama": DECODER,
    "ViT": SMALL | {"image_size": 32, "patch_size": 8},
    "Dinov2": SMALL | {"image_size": 32, "patch_size": 8},
    "ResNet": {"hidden_sizes": [64, 128], "depths": [1, 1]},
    "Whisper": WHISPER | {"d_model": 64, "max_source_positions": 20},
}
MORE = {
    "Qwen2": DECODER,
    "Qwen3": DECODER | {"head_dim": 64},
    "Qwen3Moe": DECODER
    | {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
    },
    "Mixtral": DECODER | {"num_local_experts": 4},
    "GptOss": DECODER | {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32},
}


def built(name, head="Model", **settings):
    config = getattr(transformers, f"{name}Config")(**(MODELS | MORE)[name] | settings)
    return getattr(transformers, name + head)(config).eval()


def tokens(rows, length):
    ids = torch.randint(5, 90, (rows, length))
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(length) >= torch.arange(rows)[:, None]).long(),
    }


def inputs_for(model):
    inputs = {
        "input_ids": tokens(3, 9),
        "pixel_values": {"pixel_values": torch.randn(2, 3, 32, 32)},
        "input_features": {"input_features": torch.randn(2, 80, 40)},
    }[model.main_input_name]
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(5, 90, (len(inputs[model.main_input_name]), 4))
    return inputs


def assert_near(actual, expected, error=0.02):
    """A last bit can move a rounding, so a quantized model is not the same to the bit."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).abs().max() <= error * expected.abs().max()
