"""A genomic relationship matrix from simulated genotypes, which stay on disk as one byte each."""

import tempfile
import time
from pathlib import Path

import numpy as np

import lowgemm as lg

FAMILIES, MARKERS = 250, 100_000  # a family is a mother, a father and two children
rng = np.random.default_rng(0)
frequency = rng.uniform(0.05, 0.5, MARKERS)

with tempfile.TemporaryDirectory() as folder:
    x = np.lib.format.open_memmap(
        Path(folder, "genotypes.npy"), "w+", np.int8, (4 * FAMILIES, MARKERS)
    )
    for family in x.reshape(FAMILIES, 4, MARKERS):
        parents = rng.random((2, 2, MARKERS)) < frequency  # two copies of each marker
        family[:2] = parents.sum(1)
        family[2:] = np.where(rng.random((2, 2, MARKERS)) < 0.5, parents[:, 0], parents[:, 1]).sum(
            1
        )

    # VanRaden's matrix is Z @ Z.T, for Z = X less each marker's mean. Centring the exact integer
    # product instead gives the same, and X is never converted to floats.
    start = time.perf_counter()
    gram = lg.matmul(x, x.T)
    seconds, p = time.perf_counter() - start, x.mean(0) / 2
    del x, family

centred = gram - gram.mean(0) - gram.mean(1, keepdims=True) + gram.mean()
relationship = centred / (2 * p * (1 - p)).sum()
print(f"{len(gram)} people and {MARKERS:,} markers: the product took {seconds:.2f} s")
for name, (i, j), expected in [
    ("self", (0, 0), 1),
    ("parents", (0, 1), 0),
    ("parent, child", (0, 2), 0.5),
    ("siblings", (2, 3), 0.5),
]:
    print(f"{name:14} {np.diag(relationship[i::4, j::4]).mean():6.3f}  (expected {expected})")
