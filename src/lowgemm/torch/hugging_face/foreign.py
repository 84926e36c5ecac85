"""`from_checkpoint`: loading a model that another tool quantized, with its codes unchanged."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lowgemm.api.experts import Experts
from lowgemm.api.given_weights import from_groups
from lowgemm.api.linear import Linear
from lowgemm.model.float_mode import standard_floats
from lowgemm.torch import stored
from lowgemm.torch.hugging_face.checkpoint import Checkpoint, Source
from lowgemm.torch.workers import Workers


def from_checkpoint(
    name: str | os.PathLike[str],
    gguf_file: str | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """A transformers model, from a GGUF file or a compressed-tensors model. No float copy is made.

    Args:
        name: A GGUF file, a folder, or the name of a model on the Hugging Face Hub.
        gguf_file: The file to read, in that folder or model.
        dtype: Of the activations, and of the weights that the checkpoint has in float.
    """
    import huggingface_hub

    path = Path(name)
    if not path.exists():
        if path.suffix == ".gguf" or path.is_absolute():
            raise FileNotFoundError(f"there is no file or folder {name}")
        wanted = [gguf_file] if gguf_file else ["*.json", "model*.safetensors"]
        path = Path(huggingface_hub.snapshot_download(str(name), allow_patterns=wanted))
    path = path / gguf_file if gguf_file else path
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            from lowgemm.torch.hugging_face import compressed

            model = _built(compressed.read(path, stack), dtype)
            if (path / "generation_config.json").exists() and model.can_generate():
                model.generation_config = type(model.generation_config).from_pretrained(path)
        else:
            from lowgemm.torch.hugging_face import gguf

            model = _built(gguf.read(path), dtype)
    return model  # type: ignore[no-any-return]


def _built(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """transformers gets a marker for each layer, as if it were loading a model that we saved."""
    model_class, config, state, sources = checkpoint
    names = sorted(sources, key=lambda x: sources[x].size, reverse=True)
    with Workers("loading", sum(x.size for x in sources.values())) as workers:
        for name in names:
            workers.start(functools.partial(_layer, name, sources[name]), sources[name].size)
        layers = workers.results()
    for name, layer in zip(names, layers, strict=True):
        header = np.frombuffer(layer.fingerprint(layer.as_bytes()), np.uint8)
        marker = stored.marker_of({"header": header})
        stored.loaded[marker], state[name] = layer, stored.as_tensor(marker)
    config.quantization_config = {"quant_method": stored.METHOD}
    model, notes = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    if notes["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {min(notes['missing_keys'])}")
    return model


@standard_floats()
def _layer(name: str, source: Source) -> Linear | Experts:
    try:
        weights = dataclasses.replace(from_groups(source.read()), parts=source.experts)
    except ValueError as error:
        raise ValueError(f"in {name!r}, {error}") from error
    return Experts.of(weights) if source.experts > 1 else Linear.of(weights)
