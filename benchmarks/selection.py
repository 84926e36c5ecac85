"""How often the default kernel is within 10% of the fastest candidate, on seeded shapes."""

import argparse
import functools
import math

import numpy as np

import lowgemm as lg
from lowgemm.dispatch.tuning import measure

TYPES = (np.int8, np.int8, np.uint8, np.float32, np.int16)


def problems(seed, count):
    """Sizes are log-uniform in 1..4096; each operand is row-major or column-major."""
    rng = np.random.default_rng(seed)
    while count:
        m, n, k = (int(size) for size in np.exp(rng.uniform(0, math.log(4096), 3)))
        if m * n * k < 2**28:
            dtype = TYPES[rng.integers(len(TYPES))]
            a, b = (rng.integers(-30000, 30000, shape).astype(dtype) for shape in ((m, k), (k, n)))
            yield (
                np.asarray(a, order=rng.choice(list("CCCF"))),
                np.asarray(b, order=rng.choice(list("CF"))),
            )
            count -= 1


def rivals_of(plan):
    least = min(candidate.cost for candidate in plan.candidates)
    return [candidate.kernel for candidate in plan.candidates if candidate.cost < 10 * least]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    lg.set_num_threads(1)
    losses = []
    for a, b in problems(args.seed, args.count):
        default = lg.plan(a, b)
        rivals = rivals_of(default)
        times = measure([functools.partial(lg.plan(a, b, kernel=k), a, b) for k in rivals], 7)
        losses.append(times[rivals.index(default.kernel)] / min(times))
        if losses[-1] > 1.1:
            fastest = f"{rivals[np.argmin(times)]} ({1e6 * min(times):.1f} us)"
            print(f"{losses[-1]:.2f}x  {default.problem}: {default.kernel}, not {fastest}")
    share = np.mean(np.array(losses) <= 1.1)
    print(f"{share:.1%} of {len(losses)} within 10%; worst {max(losses):.2f}x")


if __name__ == "__main__":
    main()
