"""Reading a model that compressed-tensors or llm-compressor wrote, with weights of 4 or 8 bits."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from lowgemm.api.given_weights import Groups
from lowgemm.model.formats import Array
from lowgemm.model.weights import INPUT_GROUPS, unstack_codes
from lowgemm.torch.hugging_face.checkpoint import Checkpoint, Source, stacked
from lowgemm.torch.hugging_face.saved import opened

_OWN = re.compile(
    r".*\.(weight_(packed|shape|scale|zero_point)|(input|output|[qkv])_(scale|zero_point))"
)
# Files have a layer for each expert, where transformers has stacks. By name: the stack and place.
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_STACKS = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
}
_STACKS |= {"w1": _STACKS["gate_proj"], "w3": _STACKS["up_proj"], "w2": _STACKS["down_proj"]}
# The settings of a scheme's weights that can be read.
_READABLE = {
    "type": ("int",),
    "num_bits": (4, 8),
    "strategy": ("tensor", "channel", "group"),
    "format": ("int-quantized", "pack-quantized"),
}


def read(folder: Path, stack: contextlib.ExitStack) -> Checkpoint:
    """The files stay open until the stack is closed."""
    config = transformers.AutoConfig.from_pretrained(folder)
    _check(folder, vars(config).get("quantization_config") or {})
    files = opened(stack, sorted(folder.glob("model*.safetensors")), "pt")
    if key := next((x for x in files if x.endswith(".weight_g_idx")), None):
        raise ValueError(f"{key} reorders the inputs of its groups, which lowgemm does not do")

    layers = [x.removesuffix(".weight_scale") for x in files if x.endswith(".weight_scale")]
    pieces: dict[str, list[tuple[int, int, str]]] = {}
    for layer in layers:
        if (match := _EXPERT.fullmatch(layer)) and match[3] in _STACKS:
            name, place = _STACKS[match[3]]
            pieces.setdefault(f"{match[1]}.{name}", []).append((int(match[2]), place, layer))
        else:
            pieces[f"{layer}.weight"] = [(0, 0, layer)]
    quantized = {}
    for name, own in pieces.items():
        names = [layer for *_, layer in sorted(own)]
        size = sum(math.prod(_shape(files, x)) for x in names)
        get = functools.partial(_all_groups, files, names)
        quantized[name] = Source(get, size, len({expert for expert, *_ in own}))
    codes = {f"{x}.weight" for x in layers}
    floats = {x: files[x].get_tensor(x) for x in files if x not in codes and not _OWN.fullmatch(x)}
    return Checkpoint(_model_class(config), config, floats, quantized)


def _check(folder: Path, settings: dict[str, Any]) -> None:
    if settings.get("quant_method") != "compressed-tensors":
        raise ValueError(
            f"{folder} holds no compressed-tensors model; load others with from_pretrained"
        )
    if settings.get("transform_config"):
        raise ValueError("the model has transforms around its layers, which lowgemm does not run")
    for scheme in settings.get("config_groups", {}).values():
        weights = scheme.get("weights") or {}
        found = {name: weights.get(name) for name in _READABLE}
        found["format"] = scheme.get("format") or settings.get("format")
        if weights and any(x not in _READABLE[name] for name, x in found.items()):
            raise ValueError(
                "lowgemm reads integer weights of 4 or 8 bits, with a scale for each tensor, "
                f"channel or group; the model has {', '.join(map(str, found.values()))}"
            )


def _model_class(config: Any) -> Any:
    [name, *_] = config.architectures or [""]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ValueError(f"transformers has no model of the architecture {name!r}")
    return found


def _shape(files: dict[str, Any], layer: str) -> list[int]:
    if (key := f"{layer}.weight_shape") in files:
        return files[key].get_tensor(key).tolist()  # type: ignore[no-any-return]
    return files[f"{layer}.weight"].get_slice(f"{layer}.weight").get_shape()  # type: ignore[no-any-return]


def _all_groups(files: dict[str, Any], layers: list[str]) -> Groups:
    return stacked([_groups(files, x) for x in layers])


def _groups(files: dict[str, Any], layer: str) -> Groups:
    def part(name: str) -> Any:
        if (key := f"{layer}.{name}") not in files:
            return None
        tensor = files[key].get_tensor(key)
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    rows, depth = _shape(files, layer)
    packed = part("weight_packed")
    zero = part("weight_zero_point")
    # Signed values are packed with half their range added, which makes them our codes.
    if packed is None:
        bits, codes = 8, part("weight").view(np.uint8) ^ 128
    else:
        bits = 8 if packed.shape[1] * 4 >= depth else 4
        codes = _unpacked(packed, bits, depth)
    scale = np.array(part("weight_scale"), ndmin=2)
    if zero is not None and zero.dtype == np.int32:
        zero = _unpacked(zero.T, bits, rows).T
    else:
        zero = (0 if zero is None else zero.astype(np.int32)) + (1 << bits - 1)
    # With one scale for a row, it is repeated for groups, so that inputs can have their own.
    size = depth // scale.shape[1] if scale.shape[1] > 1 else max(INPUT_GROUPS)
    scale, zero = (np.broadcast_to(x, (rows, -(-depth // size))) for x in (scale, zero))
    return Groups(codes, bits, size, scale, zero)


def _unpacked(words: Array, bits: int, count: int) -> Array:
    return unstack_codes(np.ascontiguousarray(words, "<i4").view(np.uint8), bits, 1)[:, :count]
