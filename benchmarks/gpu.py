"""lowgemm beside `torch._int_mm`, eager dequantization and `torch.compile`, on a GPU.

This script has not yet been run. Device times come from CUDA graphs, so they leave out the host.
"""

import functools
import itertools
import statistics

import torch
import triton
import triton.language as tl
from triton.testing import do_bench_cudagraph

import lowgemm as lg
from lowgemm.selection.tuning import measure

SHAPES = [
    *(
        (m, n, k)
        for m in (1, 16, 128, 2048)
        for n, k in ((4096, 4096), (11008, 4096), (4096, 11008))
    ),
    *[(32, 32000, 2048), (512, 3072, 768), (512, 768, 3072), (8192, 8192, 8192)],
    *[(7, 5003, 1999), (333, 1001, 777), (1500, 1283, 5120), (4099, 4099, 1031)],
]


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda")


def seconds(call):
    call()
    return do_bench_cudagraph(call, rep=20) / 1e3


def padded(x, least_rows):
    """`torch._int_mm` needs over 16 rows, and multiples of 8."""
    rows, columns = x.shape
    return torch.nn.functional.pad(x, (0, -columns % 8, 0, max(-rows % 8, least_rows - rows)))


def dequantized(a, w, row_scale, scale):
    return (torch._int_mm(a, w.T) * row_scale * scale).bfloat16()


def compare(m, n, k):
    a, w = int8(m, k), int8(n, k)
    b, big_a, big_w = w.T.contiguous(), padded(a, 24), padded(w, 8)
    big_b = big_w.T.contiguous()
    row_scale, scale = (
        torch.rand(len(big_a), 1, device="cuda"),
        torch.rand(len(big_w), device="cuda"),
    )
    stage = lg.Dequantize(scale[:n], row_scale=row_scale[:m], dtype=torch.bfloat16)
    assert torch.equal(lg.matmul(a, w.T), torch._int_mm(big_a, big_w.T)[:m, :n])
    torch.compiler.reset()
    compiled = torch.compile(dequantized, mode="max-autotune-no-cudagraphs")
    fused, theirs = (
        seconds(lambda: lg.matmul(a, w.T, output=stage)),
        (big_a, big_w, row_scale, scale),
    )
    ratios = {
        "int32": seconds(lambda: torch._int_mm(big_a, big_w.T))
        / seconds(lambda: lg.matmul(a, w.T)),
        "row-major B": seconds(lambda: torch._int_mm(big_a, big_b))
        / seconds(lambda: lg.matmul(a, b)),
        "fused, eager": seconds(lambda: dequantized(*theirs)) / fused,
        "fused, compiled": seconds(lambda: compiled(*theirs)) / fused,
    }
    cells = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items())
    print(f"{m} x {n} x {k}: fused {2e-12 * m * n * k / fused:.0f} TOP/s; {cells}", flush=True)
    return ratios


def bandwidth(m, n=11008, k=4096, copies=8):
    """With the weights rotated, so that none is in L2."""
    a, weights = int8(m, k), int8(copies, n, k)
    spare = torch.empty_like(weights)
    copying = 2 * weights.numel() / seconds(lambda: spare.copy_(weights))
    reading = weights.numel() / seconds(lambda: [lg.matmul(a, w.T) for w in weights])
    print(f"M = {m}: {reading / 1e9:.0f} GB/s, {reading / copying:.0%} of the copy bandwidth")


@triton.jit
def bare(x, y, z):
    tl.store(z, tl.load(x) + tl.load(y))


def host_time():
    a, out = int8(64, 64), torch.empty(64, 64, dtype=torch.int32, device="cuda")
    b = a.T
    ours, theirs = measure(
        [functools.partial(lg.plan(a, b), a, b, out), lambda: bare[(1,)](a, a, out)], 50
    )
    print(f"host time of a planned call: {1e6 * ours:.1f} us, {ours / theirs:.2f}x a bare launch")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    rows = list(itertools.starmap(compare, SHAPES))
    for name in rows[0]:
        print(
            f"geometric mean, {name}: {statistics.geometric_mean(row[name] for row in rows):.2f}x"
        )
    for few in (1, 16):
        bandwidth(few)
    host_time()
