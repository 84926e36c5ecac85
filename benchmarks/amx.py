"""AMX beside VNNI and `torch._int_mm`, on one thread and on all. The goal is 1.5 times torch.

The "default" column shows whether selection picks the faster of the first two.
"""

import statistics
import sys
import time

import numpy as np

import lowgemm as lg
from lowgemm.bench import peers
from lowgemm.bench.case import integers
from lowgemm.dispatch.tuning import measure

# M, N and K. The few rows are around where AMX takes over from VNNI.
SHAPES = [
    *((m, 4096, 4096) for m in (4, 8, 16, 32, 128)),
    *[(64, 64, 64), (256, 256, 256), (128, 1536, 384), (512, 3072, 768), (512, 768, 3072)],
    *[(333, 1001, 777), (1024, 1024, 1024), (4096, 4096, 4096)],
]
SMALL_SHAPES = [(16, 64, 128), (70, 70, 70)]
SETTLE_SECONDS = 0.05  # for the last contender's workers to stop spinning


def contenders(m, n, k, torch):
    """torch takes plain operands, so the ratio is for those. A packed B is shown as well."""
    rng = np.random.default_rng(0)
    a, b = integers(np.int8, m, k), peers.integers(rng, np.int8, k, n)
    packed, by_columns = lg.pack(b), np.asfortranarray(b)
    calls = {
        "amx": lambda: lg.matmul(a, b, kernel="amx"),
        "vnni": lambda: lg.matmul(a, b, kernel="avx512vnni"),
        "default": lambda: lg.matmul(a, b),
        "amx packed": lambda: lg.matmul(a, packed, kernel="amx"),
        "vnni packed": lambda: lg.matmul(a, packed, kernel="avx512vnni"),
    }
    if torch:
        calls |= {"torch": peers.torch_int8(a, b), "torch B.T": peers.torch_int8(a, by_columns)}
    expected = calls["vnni"]()
    for name, call in calls.items():
        assert np.array_equal(call(), expected), f"{name} differs from VNNI"
    return calls


def compare(shapes, threads, torch):
    lg.set_num_threads(threads)
    if torch:
        torch.set_num_threads(threads)
    print(f"\nGOP/s with {threads} thread{'s' * (threads > 1)}")
    ratios = []
    for m, n, k in shapes:
        rates = {}
        for name, call in contenders(m, n, k, torch).items():
            time.sleep(SETTLE_SECONDS * (threads > 1))
            rates[name] = 2e-9 * m * n * k / measure([call], 3)[0]
        print(f"{f'{m} x {n} x {k}':20}", ", ".join(f"{x} {rate:.0f}" for x, rate in rates.items()))
        if torch:
            ratios.append(rates["default"] / max(rates["torch"], rates["torch B.T"]))
    if torch:
        print(
            f"default over torch's best, geometric mean: {statistics.geometric_mean(ratios):.2f}x"
        )


def main():
    try:
        import torch
    except ImportError:
        torch = None
        print("torch is not installed, so it is NOT MEASURED")
    for threads in sorted({1, lg.get_num_threads()}):
        compare(SMALL_SHAPES if "--small" in sys.argv else SHAPES, threads, torch)


if __name__ == "__main__":
    main()
