"""Running a layer on a torch tensor's own memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from lowgemm.cpu.linear.layer import Style, Team
from lowgemm.cpu.runtime import tensors
from lowgemm.model import devices

if TYPE_CHECKING:
    from lowgemm.api.linear import Linear


def apply(layer: Linear, x: torch.Tensor, style: Style, team: Team) -> torch.Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("x requires grad, but a quantized layer has none; use torch.no_grad()")
    if devices.on_gpu(x):
        result: torch.Tensor = layer._on_gpu(x, style)
        return result
    if not x.is_cpu:
        raise ValueError(f"x is on {x.device}, but a layer runs on the CPU or a CUDA device")
    tensors.admit(torch)
    dtype = x.dtype
    if dtype is torch.float32 or dtype is torch.float16:
        return torch.from_numpy(layer._run(x.numpy(force=True), style, team))
    if dtype is torch.bfloat16:
        bits = x.detach().resolve_neg().view(torch.uint16).numpy()
        return torch.from_numpy(layer._run(bits, style, team)).view(dtype)
    if not dtype.is_floating_point:
        raise TypeError(f"x must hold floats, got type {dtype}; for integers call matmul")
    return apply(layer, x.float(), style, team).to(dtype)
