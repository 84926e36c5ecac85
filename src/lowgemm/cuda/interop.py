"""Torch tensors and CuPy arrays, as torch tensors on the caller's device and stream."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from lowgemm.cuda.tilings import ALIGNMENT
from lowgemm.model import devices
from lowgemm.model.formats import Array

# The handles that CUDA reserves for its two kinds of default stream. 0 also means the legacy one.
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


def needs_copy(array: Any) -> bool:
    """Torch has no negative strides, and kernels know nothing of its pending negations."""
    if devices.is_cupy(array):
        return bool(min(array.strides, default=0) < 0)
    return isinstance(array, torch.Tensor) and array.is_neg()


def as_tensor(array: Any) -> Any:
    """It shares the array's memory, unless that `needs_copy`."""
    if devices.is_cupy(array):
        return torch.utils.dlpack.from_dlpack(array.copy() if needs_copy(array) else array)
    return array.resolve_neg() if needs_copy(array) else array


def form(tensor: torch.Tensor) -> Hashable:
    """All of a tensor that a compiled launch may depend on."""
    alignment = tensor.data_ptr() % ALIGNMENT
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment, tensor.is_neg()


def like(model: Any, tensor: torch.Tensor) -> Any:
    """A result of the same kind as an input."""
    if not devices.is_cupy(model):
        return tensor
    # Given the tensor itself, CuPy would name its stream, and torch refuses the per-thread default
    # one. A capsule skips that exchange, which is needless as both are on the same stream.
    capsule = torch.utils.dlpack.to_dlpack(tensor)  # type: ignore[attr-defined]
    return sys.modules["cupy"].from_dlpack(capsule)


def upload(array: Array, device: torch.device) -> torch.Tensor:
    """Queue a copy on the current stream. Only one from pinned memory spares the host a wait."""
    return torch.from_numpy(np.array(array)).pin_memory().to(device, non_blocking=True)


def current_queue(device: torch.device) -> Hashable | None:
    """Names the work that is sure to run after an `upload` made now.

    None while a graph is being captured, since the copy is then only recorded.
    """
    if torch.cuda.is_current_stream_capturing():
        return None
    stream = torch._C._cuda_getCurrentRawStream(device.index)  # as Triton asks, which is quick
    return device, stream, threading.get_ident() if stream == _PER_THREAD_STREAM else None


def device_of(array: Any) -> torch.device:
    return torch.device(f"cuda:{array.device.id}" if devices.is_cupy(array) else array.device)


def name_of(device: torch.device) -> str:
    return f"cuda:{device.index or 0}"


@contextlib.contextmanager
def callers_stream(array: Any) -> Iterator[None]:
    """Triton launches on torch's current device and stream, so those are made the array's own."""
    device = device_of(array)
    if devices.is_cupy(array):
        stream = sys.modules["cupy"].cuda.get_current_stream(device.index).ptr
        own = (
            torch.cuda.ExternalStream(stream, device)
            if stream > _LEGACY_STREAM
            else torch.cuda.default_stream(device)
        )
        with torch.cuda.device(device), torch.cuda.stream(own):
            yield
    else:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
