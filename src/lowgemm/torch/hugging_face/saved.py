"""Reading the layers of a saved model."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lowgemm.api.conv_layer import Conv2d
from lowgemm.api.experts import Experts
from lowgemm.api.linear import Linear
from lowgemm.torch import stored
from lowgemm.torch.workers import Workers

ARRAYS = (
    "format",
    "codes",
    "scale",
    "bias",
    "balance",
    "mean",
    "centred",
    "group_scale",
    "group_zero",
    "group_offset",
    "parts",
)


def opened(stack: contextlib.ExitStack, paths: Sequence[Any], framework: str) -> dict[str, Any]:
    """The file that has each key. They are not mapped, as pages that were read would stay."""
    files: dict[str, Any] = {}
    for path in paths:
        try:
            file = stack.enter_context(safe_open(path, framework, backend="pread"))
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        files |= dict.fromkeys(file.keys(), file)
    return files


def layers_in(paths: Sequence[str]) -> dict[bytes, Any]:
    """By their markers. The largest come first, when there is most room for their temporaries."""
    with contextlib.ExitStack() as stack:
        files = opened(stack, [x for x in paths if str(x).endswith(".safetensors")], "numpy")
        sizes = {
            key.removesuffix("codes"): math.prod(file.get_slice(key).get_shape())
            for key, file in files.items()
            if key.endswith(".codes") and key.removesuffix("codes") + "format" in files
        }
        workers = stack.enter_context(Workers("loading", sum(sizes.values()), "B"))
        for prefix in sorted(sizes, key=sizes.__getitem__, reverse=True):
            workers.start(functools.partial(_read, files, prefix), sizes[prefix])
        return dict(workers.results())


def _read(files: dict[str, Any], prefix: str) -> tuple[bytes, Any]:
    keys = {name: prefix + name for name in (*ARRAYS, "weight") if prefix + name in files}
    try:
        arrays = {name: files[key].get_tensor(key) for name, key in keys.items()}
        marker = np.asarray(arrays.pop("weight", ()), np.uint8).tobytes()
        kind: Any = Conv2d if arrays["codes"].ndim > 2 else Experts if "parts" in keys else Linear
        layer = kind.from_state_dict(arrays)
        if marker != stored.marker_of(arrays):
            raise ValueError("the file is damaged: the layer does not match its checksum")
    except (ValueError, TypeError) as error:
        raise ValueError(f"in layer {prefix.removesuffix('.')!r}, {error}") from error
    return marker, layer
