"""Compiles, with no GPU, the kernels that real calls would launch. It needs its own process."""

from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import lowgemm as lg
from lowgemm.cuda import launch, tilings
from lowgemm.model import devices


def main(generation, shared_bytes, instruction):
    target, compiled = GPUTarget("cuda", generation, 32), []
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    devices.on_gpu = lambda x: isinstance(x, torch.Tensor) or getattr(x, "is_cuda", False)
    tilings.card = lambda device: tilings.Card("", generation, 108, shared_bytes)

    def start(kernel, grid, *args, **options):
        compiled.append(kernel.warmup(*args, grid=grid, enable_fp_fusion=False, **options))
        assert compiled[-1].asm["cubin"]
        assert compiled[-1].metadata.shared <= shared_bytes

    launch.start = start
    x, scale = torch.zeros(1024, 1024, dtype=torch.int8), np.ones(1024)
    stage = lg.Dequantize(scale, row_scale=scale[:, None], dtype=torch.bfloat16)
    for candidate in lg.plan(x, x.T).candidates:
        if candidate.supported:
            compiled.clear()
            lg.matmul(x, x.T, output=stage, kernel=candidate.kernel)
            ptx, tiled = compiled[0].asm["ptx"], candidate.kernel.method == "tiled"
            assert (instruction if tiled else "mma") in ptx
            assert ("cp.async.bulk.tensor" in ptx) == (tiled and generation >= 90)
            assert "fma.rn" not in ptx

    u = torch.zeros(2, 100, 1001, dtype=torch.uint8)
    for rounding, rows in [("half_even", 1), ("half_away", 100), ("double", 1), ("single", 100)]:
        lg.matmul(
            u[:, :rows],
            u.mT,
            a_zero=3,
            b_zero=u[0, :, 0],
            output=lg.Requantize(0.1, rounding=rounding),
        )
    lg.matmul(
        u.bool(),
        lg.pack(u.mT),
        out=torch.zeros(2, 100, 100, dtype=torch.int32),
        output=lg.Blend(2, 2),
    )
    lg.matmul(x[0], x, dtype=np.int64)
    lg.Linear(np.ones((70, 75)), activation="gelu")(torch.zeros(3, 75, dtype=torch.bfloat16))
    print("compiled")
