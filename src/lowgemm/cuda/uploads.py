"""Getting a call's small host arrays to the GPU. One number travels as a kernel's argument."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from lowgemm.cuda import interop
from lowgemm.model import devices
from lowgemm.model.formats import Array
from lowgemm.model.stages import Stage

_made: weakref.WeakKeyDictionary[Stage, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def addend(values: Array, device: torch.device) -> torch.Tensor | int:
    return values.astype(np.int64).item() if values.size == 1 else interop.upload(values, device)


def once(make: Callable[[Stage, torch.device], Any], stage: Stage, device: torch.device) -> Any:
    """A stage is immutable, so what is made of it serves all work on one `current_queue`."""
    queue = interop.current_queue(device)
    made = _made.setdefault(stage, {}) if queue else {}
    if (make, queue) not in made:
        made[make, queue] = make(stage, device)
    return made[make, queue]


def parameters(stage: Stage, device: torch.device) -> dict[str, Any]:
    """Tensors and NumPy scalars, by name."""
    found: dict[str, Any] = once(_parameters, stage, device)
    return found


def _parameters(stage: Stage, device: torch.device) -> dict[str, Any]:
    def uploaded(name: str, values: Any) -> Any:
        if not devices.on_gpu(values):
            is_number = values.size == 1 and values.dtype != np.bool_
            return values.flat[0] if is_number else interop.upload(values, device)
        if (tensor := interop.as_tensor(values)).device != device:
            raise ValueError(f"the stage's {name} is on {tensor.device}, but a is on {device}")
        return tensor

    return {name: uploaded(name, values) for name, values in stage.parameters.items()}
