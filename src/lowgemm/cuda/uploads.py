"""Getting a call's small host arrays to the GPU. One number travels as a kernel's argument."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from lowgemm.cuda import interop, layer
from lowgemm.model import devices
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.formats import Array
from lowgemm.model.stages import Stage


class Uploaded(NamedTuple):
    """A stage, as kernels take it."""

    parameters: dict[str, Any]  # tensors and NumPy scalars
    values: dict[Hashable, Any]  # for `launches.values`
    kind: Hashable  # equal for stages that the same launches serve


_uploaded: weakref.WeakKeyDictionary[Stage, dict[Hashable, Uploaded]] = weakref.WeakKeyDictionary()


def addend(values: Array, device: torch.device) -> torch.Tensor | int:
    return values.astype(np.int64).item() if values.size == 1 else interop.upload(values, device)


def of_stage(stage: Stage, device: torch.device) -> Uploaded:
    """A stage is immutable, so an upload serves all work that is sure to run after it.

    A layer waits for its own, as it does for its weights. That serves every stream and graph.
    """
    is_layer = stage.source != STRIDED
    queue = device if is_layer else interop.current_queue(device)
    made = _uploaded.setdefault(stage, {}) if queue else {}
    if queue not in made:
        uploaded = _upload(stage, device)
        if is_layer:
            torch.cuda.synchronize(device)
        made[queue] = uploaded
    return made[queue]


def _upload(stage: Stage, device: torch.device) -> Uploaded:
    def uploaded(name: str, values: Any) -> Any:
        if not devices.on_gpu(values):
            is_number = values.size == 1 and values.dtype != np.bool_
            return values.flat[0] if is_number else interop.upload(values, device)
        if (tensor := interop.as_tensor(values)).device != device:
            raise ValueError(f"the stage's {name} is on {tensor.device}, but a is on {device}")
        return tensor.detach()  # whose shape and strides its owner cannot change

    parameters = {name: uploaded(name, x) for name, x in stage.parameters.items()}
    every = parameters
    if stage.source != STRIDED:
        every = parameters | {
            n: interop.upload(x, device) for n, x in layer.conditioning(stage).items()
        }
    forms = [
        (x.shape, x.dtype)
        if isinstance(parameters[name], np.generic)
        else interop.form(parameters[name])
        for name, x in stage.parameters.items()
    ]
    return Uploaded(
        parameters, {name: _bits(x) for name, x in every.items()}, (stage._native[0], *forms)
    )


def _bits(value: Any) -> Any:
    if isinstance(value, np.floating):
        return int(np.float64(value).view(np.int64))
    return int(value) if isinstance(value, np.integer) else value
