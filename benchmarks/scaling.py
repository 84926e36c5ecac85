"""Speed from one thread to all. The goal is an efficiency of 80% at 16 threads.

Efficiency is the speed-up over the number of threads. Two threads on one core cannot reach 100%.
"""

import functools
import sys

import numpy as np

import lowgemm as lg
from lowgemm.bench.case import integers
from lowgemm.dispatch.tuning import measure


def jobs(size):
    """Each one's name and call. `size` is the side of the largest matrix."""
    rng = np.random.default_rng(0)
    int8 = functools.partial(integers, np.int8)
    for side in (size, size // 4, size // 16):
        yield (
            f"int8, {side} cubed",
            functools.partial(lg.matmul, int8(side, side), int8(side, side)),
        )
    weights = lg.pack(int8(size, 4 * size))
    for rows in (1, 128):
        name = f"int8, {rows} x {4 * size} x {size}, packed"
        yield name, functools.partial(lg.matmul, int8(rows, size), weights)
    floats = rng.standard_normal((size // 2, size // 2), np.float32)
    yield f"float32, {size // 2} cubed", functools.partial(lg.matmul, floats, floats)
    for bits in (8, 4):
        layer = lg.Linear(floats, bits=bits)
        yield f"Linear, {bits} bits, {size // 2} cubed", functools.partial(layer, floats)
    queries, corpus = int8(64, 384), int8(64 * size, 384)
    yield f"topk, 64 in {len(corpus)} x 384", functools.partial(lg.topk, queries, corpus, 10)


def main():
    most = lg.get_num_threads()
    counts = [*(1 << power for power in range(1, (most - 1).bit_length())), most]
    if most < 16:
        print(f"16 threads are NOT MEASURED: this process may use {most}")
    print(f"{'':36}{'ms on 1':>9}  efficiency on" + "".join(f"{count:6}" for count in counts))
    for name, call in jobs(512 if "--small" in sys.argv else 4096):
        seconds = {}
        for count in (1, *counts):
            lg.set_num_threads(count)
            [seconds[count]] = measure([call])
        cells = "".join(f"{seconds[1] / seconds[count] / count:6.0%}" for count in counts)
        print(f"{name:36}{1e3 * seconds[1]:9.3f}{'':15}{cells}")


if __name__ == "__main__":
    main()
