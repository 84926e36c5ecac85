"""Fit the cost model's constants to this CPU, and write them to `costs.json` with its name.

Every plausible kernel is timed on seeded problems, on one thread. Two things are then fitted. What
counts most is the time lost by choosing the kernel with the least estimate. The other is the size
of the estimates, which chooses the number of threads. A constant that sways neither stays put.
"""

import argparse
import functools
import json
from dataclasses import replace

import numpy as np
from selection import problems, rivals_of
from tqdm import tqdm

import lowgemm as lg
from lowgemm.bench import limits
from lowgemm.cpu import isa
from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.methods import cost
from lowgemm.dispatch.tuning import measure
from lowgemm.model.problem import SIZE_CLASSES

SIZE_WEIGHT = 0.1  # beside 1 for a choice
CLOSE = 0.05
LESSER_WEIGHT = 0.25  # of a choice among only those kernels that a lesser CPU has
INERTIA = 1.5  # the residual for changing a constant by a factor of e
STEPS = 6


class Traced(float):
    """A number that carries its derivatives by the logarithm of each constant."""

    def __new__(cls, value, slope=0.0):
        self = super().__new__(cls, value)
        self.slope = slope
        return self

    def __add__(self, other):
        return Traced(float(self) + float(other), self.slope + getattr(other, "slope", 0.0))

    def __mul__(self, other):
        slope = self.slope * float(other) + getattr(other, "slope", 0.0) * float(self)
        return Traced(float(self) * float(other), slope)

    __radd__, __rmul__ = __add__, __mul__


def cycles_per_second():
    dot = next(x for each in isa.usable() for x in each.dots if x.name == "float32")
    return limits.peak("float32") * dot.cycles / dot.elements


def cropped(matrix):
    rows, columns = (max(x for x in SIZE_CLASSES if x <= size) for size in matrix.shape)
    return matrix[:rows, :columns].copy("K")


def plans(seed, count):
    """For each problem, its rivals' plans and their arguments. One in ten is a layer's."""
    for number, (a, b) in enumerate(problems(seed, count)):
        if number % 3 == 0:  # real shapes are often round
            a, b = map(cropped, (a, b))
        if number % 10:
            yield [lg.plan(a, b, kernel=kernel) for kernel in rivals_of(lg.plan(a, b))], (a, b)
        else:
            x = np.ascontiguousarray(a, np.float32)
            yield [lg.Linear(b.T, bits=4 if number % 20 else 8).plan(x)], (x,)


def timings(seed, count):
    """For each problem and kernel: the cycles it took, and the problem, rounded and as it was."""
    rate, one = cycles_per_second(), np.ones((1, 1), np.int8)
    idle = functools.partial(lg.plan(one[:0], one), one[:0], one)
    for rivals, operands in tqdm(plans(seed, count), total=count, unit="problem", disable=None):
        *seconds, overhead = measure([*(functools.partial(x, *operands) for x in rivals), idle])
        found = []
        for plan, taken in zip(rivals, seconds, strict=True):
            rounded, transposed = plan.kernel.oriented(plan.problem)
            m, n = (plan.problem.m, plan.problem.n)[:: -1 if transposed else 1]
            exact = replace(rounded, m=m, n=n, k=plan.problem.k)
            found.append((plan.kernel, taken * rate, overhead * rate, rounded, exact))
        yield found


def residuals(measured):
    """Each is a row: a logarithmic error, and then its derivatives."""

    def error(kernel, cycles, overhead, problem, memory=lambda x: x):
        estimate = kernel.cycles(problem) + memory(cost.memory(problem)) + overhead
        return np.array([np.log(float(estimate) / cycles), *estimate.slope / float(estimate)])

    def choice(rivals):
        """The time that is lost on average, if close estimates are taken as a toss-up."""
        # Memory costs every rival the same, so choices are to say nothing about it.
        errors = np.array([error(*timing, rounded, float) for *timing, rounded, _ in rivals])
        taken = np.log([cycles for _, cycles, *_ in rivals])
        lost, estimates = taken - taken.min(), taken + errors[:, 0]
        chances = np.exp((estimates.min() - estimates) / CLOSE)
        chances /= chances.sum()
        mean, root = chances @ lost, np.sqrt(chances @ lost + 1e-3)
        return np.array([root, *chances * (mean - lost) @ errors[:, 1:] / (2 * CLOSE * root)])

    for rivals in measured:
        for contest in contests(rivals):
            yield choice(contest) * (1 if len(contest) == len(rivals) else LESSER_WEIGHT)
        yield from (SIZE_WEIGHT * error(*timing, exact) for *timing, _, exact in rivals)


def contests(rivals):
    """The constants serve every CPU, so the choice is also made as lesser CPUs would make it."""
    found = {
        tuple(x for x in rivals if set(x[0].target.features) <= set(cap.target.features))
        for cap in isa.usable()
    }
    return [contest for contest in found if len(contest) > 1]


def fit(measured):
    """Gauss-Newton, in logarithms so that no constant turns negative."""
    names, start = zip(*vars(cost.COSTS).items(), strict=True)
    change, identity = np.zeros(len(names)), np.eye(len(names))
    for step in range(STEPS + 1):
        values = start * np.exp(change)
        vars(cost.COSTS).update(zip(names, map(Traced, values, values * identity), strict=True))
        rows = np.array(list(residuals(measured)))
        if step in (0, STEPS):
            print(f"misfit {'after' if step else 'before'}: {np.square(rows[:, 0]).sum():.2f}")
        system = np.vstack([rows, INERTIA * np.column_stack([change, identity])])
        change -= np.linalg.lstsq(system[:, 1:], system[:, 0])[0].clip(-0.5, 0.5) / 2
    return {name: float(f"{value:.3g}") for name, value in zip(names, values, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100, help="selection.py judges on others")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--output", type=argparse.FileType("w"), help="default: the package's file")
    args = parser.parse_args()
    lg.set_num_threads(1)
    cycles = fit(list(timings(args.seed, args.count)))
    source = {"cpu": compiler.host_cpu(), "isa": str(isa.best()), "problems": args.count}
    with args.output or cost.COSTS_FILE.open("w") as file:
        print(json.dumps(source | {"cycles": cycles}, indent=2), file=file)


if __name__ == "__main__":
    main()
