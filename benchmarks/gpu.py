"""lowgemm beside `torch._int_mm`, eager dequantization and `torch.compile`, on a GPU.

The goal is twice torch's speed with dequantization. Device times come from CUDA graphs, so they
leave out the host. The sections that take longest come last, in case time runs out.
"""

import collections
import functools
import statistics

import torch
import triton
import triton.language as tl
from triton.testing import do_bench_cudagraph

import lowgemm as lg
from lowgemm.dispatch.tuning import measure

DEVICE = "cuda"
SHAPES = [
    *(
        (m, n, k)
        for m in (1, 16, 128, 2048)
        for n, k in ((4096, 4096), (11008, 4096), (4096, 11008))
    ),
    *[(32, 32000, 2048), (512, 3072, 768), (512, 768, 3072), (8192, 8192, 8192)],
    *[(7, 5003, 1999), (333, 1001, 777), (1500, 1283, 5120), (4099, 4099, 1031)],
]
# Those for which it is worth compiling every tiling, and waiting for torch to tune.
MAIN_SHAPES = [(2048, 4096, 4096), (16, 11008, 4096), (128, 4096, 4096), (512, 3072, 768)]
STREAMED_WEIGHTS = (8, 11008, 4096)  # several, so that none is still in L2 when its turn comes


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE)


def seconds(call):
    call()
    return do_bench_cudagraph(call, rep=20) / 1e3


def padded(x, least_rows):
    """`torch._int_mm` needs over 16 rows, and multiples of 8."""
    rows, columns = x.shape
    return torch.nn.functional.pad(x, (0, -columns % 8, 0, max(-rows % 8, least_rows - rows)))


def dequantized(a, w, row_scale, scale):
    return (torch._int_mm(a, w.T) * row_scale * scale).bfloat16()


class Product:
    """Random operands and scales, and the same padded for torch."""

    def __init__(self, m, n, k):
        self.name, self.operations = f"{m} x {n} x {k}", 2 * m * n * k
        self.a, self.w = int8(m, k), int8(n, k)
        self.big_a, self.big_w = padded(self.a, 24), padded(self.w, 8)
        row_scale = torch.rand(len(self.big_a), 1, device=DEVICE)
        scale = torch.rand(len(self.big_w), device=DEVICE)
        self.for_torch = (self.big_a, self.big_w, row_scale, scale)
        self.stage = lg.Dequantize(scale[:n], row_scale=row_scale[:m], dtype=torch.bfloat16)
        expected = torch._int_mm(self.big_a, self.big_w.T)[:m, :n]
        assert torch.equal(lg.matmul(self.a, self.w.T), expected), self.name

    def fused_seconds(self, kernel=None):
        return seconds(lambda: lg.matmul(self.a, self.w.T, output=self.stage, kernel=kernel))

    def rate(self, time):
        return f"{1e-12 * self.operations / time:.0f} TOP/s"


def beside_eager(p):
    b, big_b, fused = p.w.T.contiguous(), p.big_w.T.contiguous(), p.fused_seconds()
    ratios = {
        "int32": seconds(lambda: torch._int_mm(p.big_a, p.big_w.T))
        / seconds(lambda: lg.matmul(p.a, p.w.T)),
        "fused": seconds(lambda: dequantized(*p.for_torch)) / fused,
    }
    ours = seconds(lambda: lg.matmul(p.a, b))
    try:
        torch._int_mm(p.big_a, big_b)
    except RuntimeError:  # cuBLAS has no kernel for some shapes in this layout
        return fused, ratios
    return fused, ratios | {"row-major B": seconds(lambda: torch._int_mm(p.big_a, big_b)) / ours}


def beside_compiled(p):
    torch.compiler.reset()
    compiled = torch.compile(dequantized, mode="max-autotune-no-cudagraphs")
    fused = p.fused_seconds()
    return fused, {"fused": seconds(lambda: compiled(*p.for_torch)) / fused}


def compare(title, measure_ratios, shapes):
    print(f"\nSpeed-up over {title}")
    columns = collections.defaultdict(list)
    for shape in shapes:
        fused, ratios = measure_ratios(product := Product(*shape))
        cells = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items())
        print(f"{product.name}: {product.rate(fused)} fused; {cells}")
        for name, ratio in ratios.items():
            columns[name].append(ratio)
    for name, ratios in columns.items():
        print(f"geometric mean of {len(ratios)}, {name}: {statistics.geometric_mean(ratios):.2f}x")


def every_tiling(p):
    """What the cost model is to be tuned by."""
    plan = lg.plan(p.a, p.w.T, output=p.stage)
    print(f"\n{p.name}, fused")
    for kernel in (each.kernel for each in plan.candidates if each.supported):
        print(
            f"  {kernel}: {p.rate(p.fused_seconds(kernel))}", "(chosen)" * (kernel is plan.kernel)
        )


def bandwidth(m):
    weights = int8(*STREAMED_WEIGHTS)
    a, spare = int8(m, weights.shape[-1]), torch.empty_like(weights)
    copying = 2 * weights.numel() / seconds(lambda: spare.copy_(weights))
    reading = weights.numel() / seconds(lambda: [lg.matmul(a, w.T) for w in weights])
    print(f"M = {m}: {reading / 1e9:.0f} GB/s, {reading / copying:.0%} of the copy bandwidth")


@triton.jit
def bare(x, y, z):
    tl.store(z, tl.load(x) + tl.load(y))


def host_time():
    a, out = int8(64, 64), torch.empty(64, 64, dtype=torch.int32, device=DEVICE)
    b = a.T
    ours, theirs = measure(
        [functools.partial(lg.plan(a, b), a, b, out), lambda: bare[(1,)](a, a, out)], 50
    )
    print(f"host time of a planned call: {1e6 * ours:.1f} us, {ours / theirs:.2f}x a bare launch")


def main():
    print(torch.cuda.get_device_properties(DEVICE).name)
    host_time()
    for few in (1, 16):
        bandwidth(few)
    compare("eager torch", beside_eager, SHAPES)
    for shape in MAIN_SHAPES:
        every_tiling(Product(*shape))
    compare("torch.compile", beside_compiled, MAIN_SHAPES)


if __name__ == "__main__":
    main()
