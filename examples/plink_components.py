"""Principal components of a PLINK `.bed` file with missing calls, read where it lies.

Needs `pip install bed-reader`, which writes the simulated file and reads it back as a check.
"""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from bed_reader import open_bed, to_bed

import lowgemm as lg

SAMPLES, VARIANTS, POPULATIONS = 601, 200_000, 3
HEADER_BYTES = 3


def simulate(path):
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.1, 0.9, VARIANTS) + rng.normal(0, 0.03, (POPULATIONS, VARIANTS))
    genotypes = np.empty((SAMPLES, VARIANTS), np.int8)
    for sample, row in enumerate(genotypes):
        row[:] = (rng.random((2, VARIANTS)) < frequencies[sample % POPULATIONS]).sum(0)
        row[rng.random(VARIANTS) < 0.02] = -127  # a missing call
    to_bed(path, genotypes)


def components(path, count):
    """By subspace iteration on Z = G - mean * called, in which a missing call counts as zero."""
    bed = np.memmap(path, np.uint8, "r", HEADER_BYTES, (VARIANTS, -(-SAMPLES // 4)))
    genotypes, called = (
        lg.Bits(bed, 2, count=SAMPLES, order="little", values=values)
        for values in ([2, 0, 1, 0], [1, 0, 1, 1])
    )
    ones = np.ones(SAMPLES, np.int8)
    mean = ((genotypes @ ones) / (called @ ones)).astype(np.float32)[:, None]
    basis = np.random.default_rng(1).standard_normal((SAMPLES, count + 2), np.float32)
    for _ in range(12):
        basis = np.linalg.qr(basis).Q
        loadings = genotypes @ basis - mean * (called @ basis)
        previous, basis = basis, genotypes.T @ loadings - called.T @ (mean * loadings)
    return (previous @ np.linalg.eigh(previous.T @ basis).eigenvectors)[:, : -count - 1 : -1]


with tempfile.TemporaryDirectory() as folder:
    simulate(path := Path(folder, "people.bed"))
    components(path, POPULATIONS - 1)  # compiles
    tracemalloc.start()
    start = time.perf_counter()
    found = components(path, POPULATIONS - 1)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{path.stat().st_size / 1e6:.0f} MB file: {seconds:.1f} s, {peak / 1e6:.0f} MB allocated"
    )
    with open_bed(path) as file:
        floats = file.read(dtype="float32")

floats -= np.nanmean(floats, 0)
np.nan_to_num(floats, copy=False)
expected = np.linalg.eigh(floats @ floats.T).eigenvectors[:, -(POPULATIONS - 1) :]
agreement = np.linalg.svdvals(expected.T @ found).min()
print(f"bed-reader's floats take {floats.nbytes / 1e6:.0f} MB; the least cosine is {agreement:.6f}")
