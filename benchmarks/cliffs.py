"""Hunts for cliffs: seeded random problems through every interface, beside the best correct peer.

Sizes run from 1 to 5,000, with primes and powers of two; operands come in every storage order.
Under LOWGEMM_ISA=avx2, pass --only-torch and cap torch too: ONEDNN_MAX_CPU_ISA=AVX2,
FBGEMM_ENABLE_INSTRUCTIONS=AVX2 and ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import itertools
import math
import statistics
import time
import warnings

import numpy as np
import torch

import lowgemm as lg
import lowgemm.torch
from lowgemm import reference
from lowgemm.bench import graph_peers, peers
from lowgemm.bench.case import integers
from lowgemm.bench.jobs import JOBS
from lowgemm.compat import mkldnn
from lowgemm.dispatch import tuning

PRIMES = (2, 3, 5, 7, 13, 31, 61, 127, 257, 509, 1021, 2039, 4093)
COLD_BYTES = 96 << 20
RETRIES = 2


def sizes(rng):
    def one():
        kind = rng.integers(4)
        return int(
            (rng.choice(PRIMES), 2 ** rng.integers(13))[kind]
            if kind < 2
            else math.exp(rng.uniform(0, math.log(5000)))
        )

    return next(
        shape for shape in iter(lambda: (one(), one(), one()), None) if math.prod(shape) < 2**30
    )


def operand(rng, rows, columns, order=None):
    order = order or rng.choice(["C", "C", "F", "F", "padded", "strided"])
    width = {"padded": 1 << columns.bit_length(), "strided": 2 * columns}.get(order, columns)
    x = integers(np.int8, rows, width)
    return (
        np.asfortranarray(x)
        if order == "F"
        else x[:, ::2]
        if order == "strided"
        else x[:, :columns]
    )


def products(a, b):
    """Each peer's way to the int32 product, from the operands as they are."""
    calls = {
        "torch": peers.torch_int8(a, b),
        "numpy": lambda: (np.float64(a) @ np.float64(b)).astype(np.int32),
    }
    if min(*a.strides, *b.strides) < 1 or 1 not in a.strides or 1 not in b.strides:
        calls["torch"] = lambda: peers.torch_int8(
            np.ascontiguousarray(a), np.ascontiguousarray(b)
        )()
    # onnxruntime is given a shifted copy of A, which would spare it the cost of a view.
    return calls | ({"ort": graph_peers.onnx_int8(a, b, "ab")} if a.flags.c_contiguous else {})


def plain(rng, m, n, k):
    a, b = operand(rng, m, k), operand(rng, k, n)
    plan = lg.plan(a, b)
    ours = (lambda: lg.matmul(a, b), lambda: plan(a, b))[rng.integers(2)]
    return plan.problem, ours, products(a, b)


def tensors(rng, m, n, k):
    a, b = operand(rng, m, k, "C"), operand(rng, k, n, rng.choice(list("CF")))
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    return lg.plan(a, b).problem, lambda: lg.matmul(x, y), {"torch": lambda: torch._int_mm(x, y)}


def staged(rng, m, n, k):
    a, b, scale = operand(rng, m, k), operand(rng, k, n), rng.uniform(1e-4, 1e-3, n)
    zeros = {
        "a_zero": integers(np.int8, m, 1),
        "b_zero": integers(np.int8, n),
    }
    zeros = dict(itertools.compress(zeros.items(), rng.integers(2, size=2)))
    stages = [
        lg.Requantize(scale, rounding=x) for x in ("half_even", "half_away", "double", "single")
    ]
    stage = (*stages, lg.Dequantize(scale, activation="relu"), None)[rng.integers(6)]

    def finished(product):
        def call():
            sums = np.asarray(product())
            if zeros:
                za, zb = (np.int32(zeros.get(name, 0)) for name in ("a_zero", "b_zero"))
                sums = sums - za * b.sum(0, np.int32) - zb * (a.sum(1, np.int32)[:, None] - k * za)
            return sums if stage is None else reference.apply(stage, sums)

        return call

    theirs = {name: finished(product) for name, product in products(a, b).items()}
    return (
        lg.plan(a, b, **zeros, output=stage).problem,
        lambda: lg.matmul(a, b, **zeros, output=stage),
        theirs,
    )


def new_shapes(rng, m, n, k):
    a, b = operand(rng, m + 8, k, "C"), operand(rng, k, n, "C")
    rows = [a[: m + extra] for extra in range(8)]
    theirs = [peers.torch_int8(x, b) for x in rows]
    return (
        f"{m}+ x {n} x {k}",
        lambda: [lg.matmul(x, b) for x in rows][-1],
        {"torch": lambda: [call() for call in theirs][-1]},
    )


def cold_weights(rng, m, n, k):
    a, w = operand(rng, min(m, 32), k, "C"), operand(rng, n, k, "C")
    w = w if k > 1 else w.repeat(2, 1)
    a = a if k > 1 else a.repeat(2, 1)  # torch is wrong on transposed vectors
    weights = [w.copy() for _ in range(min(COLD_BYTES // w.size + 1, 64))]
    ours = itertools.cycle([lg.pack(x.T) for x in weights])
    theirs = itertools.cycle([peers.torch_int8(a, x.T) for x in weights])
    return (
        f"{len(a)} x {n} x {k}",
        lambda: lg.matmul(a, next(ours)),
        {"torch": lambda: next(theirs)()},
    )


def compat(rng, m, n, k):
    a, b = operand(rng, m, k, "F"), operand(rng, k, n, "F")
    c, flat = np.empty(m * n, np.int32), (a.ravel("F"), b.ravel("F"))

    def ours():
        mkldnn.gemm_s8s8s32("N", "N", "F", m, n, k, 1, flat[0], m, 0, flat[1], k, 0, 0, c, m, c0)
        return result

    c0, result = np.zeros(1, np.int32), c.reshape(n, m).T
    return f"{m} x {n} x {k}", ours, products(a, b)


def layer(rng, m, n, k):
    x, linear = torch.from_numpy(rng.standard_normal((m, k), np.float32)), torch.nn.Linear(k, n)
    theirs = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(linear))[0]
    ours = lowgemm.torch.quantize(linear)
    return f"{m} x {n} x {k}", lambda: ours(x), {"torch": lambda: theirs(x)}


def from_job(name, shape_of):
    """A job of `lowgemm bench`, at a shape that it was not tuned on."""

    def kind(rng, m, n, k):
        case = JOBS[name].make(*(shape := shape_of(rng, m, n, k)))
        return "x".join(map(str, shape)), case.ours, case.right_peers()

    kind.__name__ = name
    return kind


def image(rng, m, n, k):
    window, stride = int(rng.choice([1, 3, 3, 5])), int(rng.choice([1, 1, 2]))
    return math.isqrt(m) + 2, min(k, 512), min(n, 512), window, stride


def filtered_search(rng, m, n, k):
    queries, corpus = integers(np.int8, min(m, 64), k), integers(np.int8, 20 * n, k)
    where = rng.random(len(corpus)) < rng.choice([0.02, 0.3, 0.9])
    where[:10] = True
    floats, rows = torch.from_numpy(queries).float(), torch.from_numpy(corpus).float()
    return (
        f"{len(queries)} x {where.sum()} of {len(corpus)} x {k}",
        lambda: lg.topk(queries, corpus, 10, where=where)[0],
        {"torch": lambda: (floats @ rows[torch.from_numpy(where)].T).topk(10).values},
    )


def compiled(rng, m, n, k):
    torch._dynamo.reset()
    layers = torch.nn.LayerNorm(k), torch.nn.Linear(k, n), torch.nn.GELU(), torch.nn.Linear(n, k)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(m, k)
    theirs, ours = torch.ao.quantization.quantize_dynamic(model), lowgemm.torch.compile(model)
    return f"{m} x {n} x {k}", lambda: ours(x), {"torch": lambda: theirs(x)}


BYTES = (plain, plain, plain, staged, staged, tensors, new_shapes, cold_weights, compat, layer)
FORMATS = "float32 float16 bfloat16 float8 float64 mixed int16 ternary boolean requantize"
SHAPES = dict.fromkeys(FORMATS.split(), lambda rng, *sizes: sizes) | {
    "subbyte": lambda rng, *sizes: (int(rng.choice([2, 4])), *sizes),
    "linear4": lambda rng, m, n, k: (m, n, -(-k // 32) * 32),
    "hamming": lambda rng, m, n, k: (min(m, 64), 20 * n, -(-k // 64) * 64),
    "conv": image,
    "depthwise": lambda rng, *sizes: (
        (x := image(rng, *sizes))[0],
        x[1] + 1,
        3 + x[3] // 4 * 2,
        x[4],
    ),
    "attention": lambda rng, m, n, k: (1, k % 8 + 1, min(m, 999), min(n, 999), 16 * (k % 7 + 1)),
}
OTHERS = (*itertools.starmap(from_job, SHAPES.items()), filtered_search, compiled)


def confirmed(calls, ratio_of, is_cliff):
    """What looks like a cliff is timed for longer, since a noisy moment looks the same."""
    times = tuning.measure(calls, 4)
    for _ in range(RETRIES):
        if is_cliff(ratio_of(*times)):
            time.sleep(0.1)
            times = list(map(min, times, tuning.measure(calls, 12)))
    return ratio_of(*times), times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="default: all")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only-torch", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    peers.limit_threads(1)
    torch.set_grad_enabled(False)
    rng, ratios, slowdowns = np.random.default_rng(args.seed), [], []
    kinds = [x for x in BYTES + OTHERS if x.__name__ in args.kinds or not args.kinds]
    for kind in itertools.islice(itertools.cycle(kinds), args.count):
        lg.set_num_threads(1)
        what, ours, theirs = kind(rng, *sizes(rng))
        result = np.array(ours())
        # torch saturates under an AVX2 cap, and its layer is inexact; both still set the pace.
        if args.only_torch:
            theirs = {name: x for name, x in theirs.items() if name.startswith("torch")}
        elif kind in BYTES and kind is not layer:
            theirs = {name: x for name, x in theirs.items() if np.array_equal(x(), result)}
        if not theirs:
            print(f"no peer is right on {kind.__name__} {what}")
            continue
        calls = [ours, *theirs.values()]
        ratio, alone = confirmed(calls, lambda own, *others: min(others) / own, lambda x: x < 0.9)
        calls = [lambda n=n, call=ours: (lg.set_num_threads(n), call()) for n in (1, 2)]
        slowdown, _ = confirmed(calls, lambda one, two: two / one, lambda x: x > 1.1)
        ratios.append(ratio)
        slowdowns.append(slowdown)
        problem = f"{kind.__name__} {what}: {1e6 * alone:.1f} us"
        if ratio < 0.9:
            print(f"{ratio:.2f}x  {problem}", flush=True)
        if slowdown > 1.1:
            print(f"two threads take {slowdown:.2f}x  {problem}", flush=True)
    behind, mean = sum(ratio < 0.9 for ratio in ratios), statistics.geometric_mean(ratios)
    print(
        f"{behind} of {len(ratios)} under 0.9x; "
        f"worst {min(ratios):.2f}x, geometric mean {mean:.2f}x"
    )
    print(
        f"{sum(x > 1.1 for x in slowdowns)} over 10% slower on two threads; "
        f"worst {max(slowdowns):.2f}x"
    )


if __name__ == "__main__":
    main()
