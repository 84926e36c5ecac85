"""Large int8 products on one thread, as a share of the instruction peak measured in the same run.

The peak is a loop of nothing but the kernel's own multiply-add, on registers. Set LOWGEMM_ISA to
measure another instruction set.
"""

import ctypes
import functools
import statistics
from dataclasses import dataclass

import numpy as np

import lowgemm as lg
from lowgemm.cpu import isa
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import I8, I64, POINTER
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.runtime import compiler
from lowgemm.selection.tuning import measure

SHAPES = [(128, 3072, 768), (3136, 64, 576), (196, 256, 1024), (1000,) * 3, (2048,) * 3]
CHAINS, STEPS = 14, 100_000


@dataclass(frozen=True)
class Peak(Routine):
    dot: Dot

    parameters = (POINTER, I64)

    def emit(self, f, memory, steps):
        dot, factor = self.dot, self.dot.factor(I8)
        b = f.load(memory, factor, dot.elements)
        accs = [f.variable(f.load(memory + 64 * i, dot.sums, dot.lanes)) for i in range(CHAINS)]
        with f.loop(0, steps):
            for acc in accs:  # each is its own factor, so that nothing can be hoisted
                acc.set(dot.multiply(f, acc, acc.view(dot.partner(factor)), b))
        for i, acc in enumerate(accs):
            f.store(memory + 64 * i, acc.get())


def main():
    lg.set_num_threads(1)
    best, rng = isa.best(), np.random.default_rng(0)
    dot, memory = best.dots[0], rng.integers(0, 256, 64 * CHAINS, np.uint8)
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(
        compiler.address(Peak(best.target, dot))
    )
    shares = []
    for m, n, k in SHAPES:
        a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
        calls = [functools.partial(lg.matmul, a, b), lambda: loop(memory.ctypes.data, STEPS)]
        ours, bare = measure(calls, 30)
        rate, peak = 2e-9 * m * n * k / ours, 2e-9 * CHAINS * STEPS * dot.elements / bare
        shares.append(rate / peak)
        print(f"{best} {m} x {n} x {k}: {rate:.0f} of {peak:.0f} GOP/s, {shares[-1]:.1%}")
    print(f"geometric mean {statistics.geometric_mean(shares):.1%}")


if __name__ == "__main__":
    main()
