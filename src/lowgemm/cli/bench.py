"""Time lowgemm beside whichever peers are installed, and beside this machine's limits."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import lowgemm as lg
from lowgemm.bench import chart, limits, peers
from lowgemm.bench.jobs import JOBS, Case
from lowgemm.cli import info
from lowgemm.cpu.codegen import compiler
from lowgemm.dispatch.tuning import measure

_ROUNDS = 3
_SETTLE_SECONDS = 0.12  # for the last contender's workers to stop spinning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"default: all of {', '.join(JOBS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure there")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG chart there")


def _limit_peers(threads: int) -> None:
    for name in peers.NAMES:
        with contextlib.suppress(ImportError):
            getattr(peers.module(name), "set_num_threads", int)(threads)
    threadpool_limits(threads)


def _is_right(case: Case, call: peers.Contender) -> bool:
    result = call()
    result = np.asarray(result.int_repr() if getattr(result, "is_quantized", False) else result)
    error, size = np.linalg.norm(result - case.expected), np.linalg.norm(case.expected)
    return bool(error <= case.error * size)


def _row(job: str, shape: str, threads: int) -> dict[str, Any]:
    case = JOBS[job].make(*map(int, shape.split("x")))
    if not _is_right(case, case.ours):
        raise ValueError(f"lowgemm is wrong on {job} {shape}; please report `lowgemm verify`")
    calls = {"lowgemm": case.ours}
    for name, make in case.peers.items():
        with contextlib.suppress(ImportError):
            call = make()
            calls |= {name: call} if _is_right(case, call) else {}
    times = dict.fromkeys(calls, np.inf)
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_SETTLE_SECONDS * (threads > 1))
            rounds = 1 if times[name] > 10 * times["lowgemm"] else 5
            times[name] = min(times[name], *measure([call], rounds))
    floor = limits.floor(case.family, case.products, case.nbytes, threads)
    ours = times.pop("lowgemm")
    best = min(times, key=times.__getitem__, default=None)
    row = {"job": job, "shape": shape, "seconds": ours, "floor": floor, "peers": times}
    return row | {"best": best, "ratio": best and times[best] / ours}


def run(arguments: argparse.Namespace) -> int:
    if unknown := set(arguments.jobs) - set(JOBS):
        raise ValueError(f"there is no job {min(unknown)!r}; choose from {', '.join(JOBS)}")
    lg.set_num_threads(arguments.threads)
    threads, rows = lg.get_num_threads(), []
    _limit_peers(threads)
    machine = {f"{name} GOP/s": 2e-9 * limits.peak(name) for name in ("int8", "float32")}
    machine |= {f"GB/s over {size} MB": 1e-9 * limits.bandwidth(size << 20) for size in (8, 128)}
    rates = ", ".join(f"{x:.0f} {name}" for name, x in machine.items())
    print(f"{info.report()}\none core: {rates}")
    print(f"\n{'job':12}{'shape':16}{'us':>10}{'floor':>10}{'speed-up':>10}  fastest right peer")
    cases = [(job, shape) for job in arguments.jobs or JOBS for shape in JOBS[job].shapes.split()]
    with warnings.catch_warnings(action="ignore"):  # peers announce their deprecations
        for job, shape in tqdm(cases, unit="shape", leave=False, disable=None):
            rows.append(row := _row(job, shape, threads))
            against = f"{row['ratio']:9.2f}x  {row['best']}" if row["best"] else "  no peer"
            times = f"{1e6 * row['seconds']:10.1f}{1e6 * row['floor']:10.1f}"
            tqdm.write(f"{job:12}{shape:16}{times}{against}")

    by_job = {job: [x["ratio"] for x in rows if x["job"] == job and x["best"]] for job in JOBS}
    ratios = {job: statistics.geometric_mean(found) for job, found in by_job.items() if found}
    overall = statistics.geometric_mean(ratios.values()) if ratios else None
    print("\n" + ", ".join(f"{job} {ratio:.2f}x" for job, ratio in ratios.items()))
    title = f"{compiler.host_cpu()}, {threads} thread{'s' * (threads > 1)}"
    title += f": {overall:.2f}x the fastest peer" if overall else ""
    print(title)
    if arguments.json:
        setting = {"cpu": compiler.host_cpu(), "threads": threads, "one core": machine}
        figures = {"overall": overall, "jobs": ratios, "shapes": rows}
        arguments.json.write_text(json.dumps(setting | figures, indent=1))
    if arguments.chart:
        arguments.chart.write_text(chart.svg(title, ratios))
    return 0
