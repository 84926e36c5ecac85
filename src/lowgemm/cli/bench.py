"""Time lowgemm beside whichever peers are installed, and beside this machine's limits."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import lowgemm as lg
from lowgemm.bench import chart, limits, peers, timing
from lowgemm.bench.jobs import JOBS
from lowgemm.cli import bench_models, info
from lowgemm.cpu.codegen import compiler
from lowgemm.model.bars import Bar

# These would hold NumPy's BLAS to the kernels of another CPU, which flatters us.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "jobs",
        nargs="*",
        metavar="JOB",
        help=f"default: all of {', '.join(JOBS)}. Or `models`, and any of its cases",
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure there")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG chart there")


def _row(job: str, shape: str, threads: int) -> dict[str, Any]:
    case = JOBS[job].make(*map(int, shape.split("x")))
    if not case.is_right(case.ours):
        raise ValueError(f"lowgemm is wrong on {job} {shape}; please report `lowgemm verify`")
    calls = {"lowgemm": case.ours} | case.right_peers()
    times = timing.best_times(calls, 0.005)
    floor = limits.floor(case.family, case.products, case.nbytes, threads)
    ours = times.pop("lowgemm")
    best = min(times, key=times.__getitem__, default=None)
    row = {"job": job, "shape": shape, "seconds": ours, "floor": floor, "peers": times}
    return row | {"best": best, "ratio": best and times[best] / ours}


def run(arguments: argparse.Namespace) -> int:
    if any(name in os.environ for name in _HANDICAPS):  # NumPy has already read them
        fair = {name: x for name, x in os.environ.items() if name not in _HANDICAPS}
        return subprocess.call([sys.executable, "-m", "lowgemm", *arguments.argv], env=fair)
    lg.set_num_threads(arguments.threads)
    peers.limit_threads(threads := lg.get_num_threads())
    setting = f"{compiler.host_cpu()}, {threads} thread{'s' * (threads > 1)}"
    with warnings.catch_warnings(action="ignore"):  # peers announce their deprecations
        if arguments.jobs[:1] == ["models"]:
            figures, picture = bench_models.run(arguments.jobs[1:], setting)
        else:
            figures, picture = _run_jobs(arguments.jobs, setting)
    if arguments.json:
        figures = {"cpu": compiler.host_cpu(), "threads": threads} | figures
        arguments.json.write_text(json.dumps(figures, indent=1))
    if arguments.chart:
        arguments.chart.write_text(picture)
    return 0


def _run_jobs(names: list[str], setting: str) -> tuple[dict[str, Any], str]:
    """Returns the figures and a chart."""
    if unknown := set(names) - set(JOBS):
        raise ValueError(f"there is no job {min(unknown)!r}; choose from {', '.join(JOBS)}")
    threads, rows = lg.get_num_threads(), []
    machine = {f"{name} GOP/s": 2e-9 * limits.peak(name) for name in ("int8", "float32")}
    machine |= {f"GB/s over {size} MB": 1e-9 * limits.bandwidth(size << 20) for size in (8, 128)}
    rates = ", ".join(f"{x:.0f} {name}" for name, x in machine.items())
    print(f"{info.report()}\none core: {rates}")
    print(f"\n{'job':12}{'shape':20}{'us':>10}{'floor':>10}{'speed-up':>10}  fastest right peer")
    cases = [(job, shape) for job in names or JOBS for shape in JOBS[job].shapes.split()]
    for job, shape in Bar(cases, unit="shape", leave=False, disable=None):
        try:
            rows.append(row := _row(job, shape, threads))
        except ModuleNotFoundError as error:  # the one that has the job's type
            Bar.write(f"{job:12}{shape:20}needs {error.name}")
            continue
        against = f"{row['ratio']:9.2f}x  {row['best']}" if row["best"] else "  no peer"
        times = f"{1e6 * row['seconds']:10.1f}{1e6 * row['floor']:10.1f}"
        Bar.write(f"{job:12}{shape:20}{times}{against}")

    by_job = {job: [x["ratio"] for x in rows if x["job"] == job and x["best"]] for job in JOBS}
    ratios = {job: statistics.geometric_mean(found) for job, found in by_job.items() if found}
    overall = statistics.geometric_mean(ratios.values()) if ratios else None
    print("\n" + ", ".join(f"{job} {ratio:.2f}x" for job, ratio in ratios.items()))
    print(title := setting + (f": {overall:.2f}x the fastest peer" if overall else ""))
    figures = {"one core": machine, "overall": overall, "jobs": ratios, "shapes": rows}
    return figures, chart.speed_ups(title, ratios)
