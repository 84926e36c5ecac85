"""Giving the memory of float weights back to the system."""

from __future__ import annotations

import ctypes
import itertools
import sys

import torch
from torch import nn


def leave_mapped_files(model: nn.Module) -> None:
    """transformers maps a checkpoint, all of which stays in memory while one tensor lies in it."""
    copies = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_cpu and tensor.numel() and not tensor.untyped_storage().resizable():
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if key not in copies:
                with torch.inference_mode(tensor.is_inference()):
                    copies[key] = tensor.detach().clone()
            tensor.data = copies[key]


def give_back_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
