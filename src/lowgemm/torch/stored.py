"""How a quantized layer appears in a state dict, and a quantized model in its config.

Beside its arrays, a layer stores a *marker* under the name "weight". Loaders only warn of a missing
key, and would leave a float model with random weights, but a key of the wrong shape is an error to
them all, with or without lowgemm. The marker ends with a checksum of the arrays. That also names
the layer, so one that is tied to an embedding is stored once.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowgemm.model.formats import Array

METHOD = "lowgemm"  # as transformers knows it
VERSION = 1  # of what a Hugging Face folder holds; each layer has a format number too

_TEXT = b"quantized by lowgemm: import lowgemm.torch, or quantize the model, before loading. "
_CHECKSUM_BYTES = 16

# The layers that have been read, for the markers that come without their arrays.
loaded: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def marker_of(arrays: Mapping[str, Array]) -> bytes:
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        checksum.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return _TEXT + checksum.digest()[:_CHECKSUM_BYTES]


def as_tensor(marker: bytes) -> Tensor:
    """A file is sorted by type. As bytes, markers would lie among the codes, whose pages would be
    mapped with them."""
    return torch.from_numpy(np.frombuffer(marker, np.uint8).astype(np.int64))


def has_markers_shape(shape: Any) -> bool:
    return tuple(shape) == (len(_TEXT) + _CHECKSUM_BYTES,)


def marker_in(value: Any) -> bytes | None:
    """A loader may have cast it to a float, all of which hold bytes exactly."""
    if not (isinstance(value, Tensor) and has_markers_shape(value.shape)) or value.is_meta:
        return None
    found = value.to(torch.uint8).numpy(force=True).tobytes()
    return found if found.startswith(_TEXT) else None


def declare(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Make a Hugging Face model's `save_pretrained` write what its `from_pretrained` can read."""
    model.config.quantization_config = {"quant_method": METHOD, "version": VERSION, **settings}  # type: ignore[union-attr]
    # Saving undoes the loader's renamings, which is fine, and its operations, which need floats.
    conversions = vars(model).get("_weight_conversions") or []
    vars(model)["_weight_conversions"] = [x for x in conversions if not hasattr(x, "operations")]


def is_declared(model: nn.Module) -> bool:
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    return config is not None and dict(config).get("quant_method") == METHOD
