"""Time and anonymous memory on memory maps of 4 GB and of a tenth of that, and a huge result.

Needs Linux, 5 GB of disk in the temporary folder, and 12 GB of memory.
"""

import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import lowgemm as lg

rng = np.random.default_rng(0)


def anonymous():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def watched(call):
    """The result, the seconds, and the most anonymous memory that was added meanwhile."""
    done, samples = threading.Event(), [anonymous()]

    def watch():
        while not done.wait(0.005):
            samples.append(anonymous())

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    result, seconds = call(), time.perf_counter() - start
    done.set()
    watcher.join()
    return result, seconds, max(samples) - samples[0]


def scaling(name, folder, shapes, high, call):
    times = []
    for shape in shapes:
        data = np.memmap(Path(folder, "data"), np.int8, "w+", shape=shape)
        for part in np.array_split(data.reshape(-1), 200):
            part[:] = rng.integers(0, high, len(part), np.int8)
        data.flush()
        runs = [watched(lambda data=data: call(data)) for _ in range(2)]
        times.append(min(seconds for _, seconds, _ in runs))
        beyond = max(memory - np.asarray(result).nbytes for result, _, memory in runs)
        print(f"{name} of {shape}: {times[-1]:.2f} s, {max(beyond, 0) >> 20} MB beyond the result")
    print(f"  ten times the data takes {times[1] / times[0]:.1f} times as long")


with tempfile.TemporaryDirectory() as folder:
    queries = rng.integers(-128, 128, (16, 384), np.int8)
    for metric in ("dot", "cosine"):
        shapes = [(1_120_000, 384), (11_200_000, 384)]
        scaling(
            f"{metric} search",
            folder,
            shapes,
            128,
            lambda x, m=metric: lg.topk(queries, x, 10, metric=m),
        )
    scaling(
        "Gram matrix", folder, [(2000, 200_000), (2000, 2_000_000)], 3, lambda x: lg.matmul(x, x.T)
    )

a = rng.integers(-128, 128, (47_000, 16), np.int8)
b = rng.integers(-128, 128, (16, 47_000), np.int8)
result = lg.matmul(a, b)
right = all(
    np.array_equal(result[i : i + 1000], np.float32(a[i : i + 1000]) @ np.float32(b))
    for i in range(0, len(a), 1000)
)
print(f"a result of {result.size:,} elements is {'right' if right else 'WRONG'}")
